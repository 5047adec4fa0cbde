"""nn.MultiheadAttention's projections in FP8."""

import copy
import pickle
import random

import pytest
import torch
from support import assert_identical, converted_copy, converted_names, relative_error
from torch import nn

import torchfp8

HIGH_PRECISION = torchfp8.Recipe(None, None, None)
WIDTH, HEADS, BATCH = 32, 4, 3


def random_call(draw, device):
    """A module and its arguments, with every option drawn at random."""
    flip = lambda: draw.random() < 0.5  # noqa: E731
    kind = draw.choice(["self", "cross", "three inputs", "separate weights"])
    widths = {"kdim": 48, "vdim": 16} if kind == "separate weights" else {}
    module = nn.MultiheadAttention(
        WIDTH, HEADS, 0.0, flip(), flip(), flip(), batch_first=flip(), device=device, **widths
    ).train(flip())
    for name, parameter in module.named_parameters():
        if "bias" in name:
            nn.init.normal_(parameter, std=0.3)
    is_batched, queries, keys = draw.random() < 0.8, 5, 5 if kind == "self" else 7

    def tokens(count, width):
        leading = (BATCH, count) if module.batch_first else (count, BATCH)
        shape = (*leading, width) if is_batched else (count, width)
        return torch.randn(shape, device=device, requires_grad=True)

    def mask(*shape):
        hidden = (torch.rand(shape, device=device) < 0.3) & (torch.arange(keys, device=device) > 0)
        return torch.randn(shape, device=device) if has_float_masks else hidden

    query = tokens(queries, WIDTH)
    key = query if kind == "self" else tokens(keys, module.kdim)
    value = key if kind in ("self", "cross") else tokens(keys, module.vdim)
    has_float_masks, batch = flip(), (BATCH,) * is_batched
    options = {"need_weights": flip(), "average_attn_weights": flip()}
    if flip():
        options["key_padding_mask"] = mask(*batch, keys)
    if flip():
        options["attn_mask"] = mask(*[HEADS * BATCH**is_batched] * flip(), queries, keys)
    elif kind == "self" and not has_float_masks and flip():
        causal = torch.ones(keys, keys, dtype=torch.bool, device=device).triu(1)
        options |= {"attn_mask": causal, "is_causal": True}
    return module, (query, key, value), options


def results(module, inputs, options):
    output, weights = module(*inputs, **options)
    grads = torch.autograd.grad(output.sin().sum(), [*inputs, *module.parameters()])
    return [output, *[weights] * (weights is not None), *grads]


def test_every_option_gives_the_originals_results(device):
    draw = random.Random(0)
    for _ in range(150):
        module, inputs, options = random_call(draw, device)
        expected = results(module, inputs, options)
        exact = results(converted_copy(module, HIGH_PRECISION), inputs, options)
        torch.testing.assert_close(exact, expected, rtol=1e-4, atol=1e-5)
        assert exact[0].stride() == expected[0].stride()
        in_fp8 = results(converted_copy(module, "rowwise"), inputs, options)
        assert 1e-3 < relative_error(in_fp8[0], expected[0]) < 0.15
        assert max(map(relative_error, in_fp8, expected)) < 0.3


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("is_nested", [False, True])
def test_inference_matches_torchs_fast_path(device, is_nested):
    module = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True, device=device).eval()
    x = torch.randn(BATCH, 5, WIDTH, device=device)
    x = torch.nested.as_nested_tensor([x[0], x[1, :2], x[2, :4]]) if is_nested else x
    with torch.no_grad():
        actual, expected = (
            (y.to_padded_tensor(0.0) if is_nested else y, weights)
            for y, weights in (
                each(x, x, x) for each in (converted_copy(module, HIGH_PRECISION), module)
            )
        )
        assert not torch.equal(converted_copy(module)(x, x, x)[1], actual[1])
    torch.testing.assert_close(actual, expected, check_stride=not is_nested)


def transformer(device):
    return nn.Transformer(WIDTH, HEADS, 1, 1, 48, 0.0, batch_first=True, device=device)


@pytest.mark.parametrize("recipe", ["tensorwise", "delayed"])
def test_a_transformer_runs_all_its_weights_in_fp8(device, recipe):
    plain = transformer(device)
    model = converted_copy(plain, recipe)
    source, target = (torch.randn(BATCH, count, WIDTH, device=device) for count in (7, 5))
    assert list(model.state_dict()) == list(plain.state_dict())
    with torchfp8.monitor(model) as report:
        model(source, target).sin().sum().backward()
    assert report.uncalled == []
    assert torchfp8.summary(model).fp8_share == 1
    assert "decoder.layers.0.multihead_attn.in_proj_weight" in converted_names(model)

    restored = converted_copy(plain, recipe)
    torchfp8.load_scaling_state_dict(restored, torchfp8.scaling_state_dict(model))
    for twin in (restored, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_identical(twin(source, target), model(source, target))
    with torchfp8.autocast(enabled=False):
        assert_identical(model(source, target), plain(source, target))
    torchfp8.convert_from_float8(model)
    assert b"torchfp8" not in pickle.dumps(model)


def test_it_compiles_as_one_graph_and_keeps_autocasts_dtype(device):
    torch._dynamo.reset()
    plain = nn.MultiheadAttention(WIDTH, HEADS, add_bias_kv=True, device=device)
    module = converted_copy(plain)
    query, key = (torch.randn(n, BATCH, WIDTH, device=device, requires_grad=True) for n in (5, 7))
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    options = {"key_padding_mask": torch.zeros(BATCH, 7, dtype=torch.bool, device=device)}
    torch.testing.assert_close(
        *(results(m, (query, key, key), options) for m in (compiled, module))
    )
    with torch.autocast(device, torch.bfloat16):
        dtypes = [[x.dtype for x in m(query, key, key, **options)] for m in (module, plain)]
    assert dtypes[0] == dtypes[1]


def test_a_filter_sees_only_out_proj_and_decides_for_the_module():
    seen = []

    def not_cross(module, name):
        seen.append(module)
        return "multihead_attn" not in name

    model = converted_copy(nn.TransformerDecoderLayer(WIDTH, HEADS, 48), filter_fn=not_cross)
    assert all(isinstance(module, nn.Linear) for module in seen)
    assert converted_names(model) == [
        *("self_attn.in_proj_weight", "self_attn.out_proj"),
        *("linear1", "linear2"),
    ]
    assert type(model.multihead_attn) is nn.MultiheadAttention


def test_the_torchao_names_leave_it_alone_as_torchao_does():
    from torchfp8.compat.torchao import convert_to_float8_training

    model = convert_to_float8_training(nn.TransformerDecoderLayer(WIDTH, HEADS, 48))
    assert converted_names(model) == ["linear1", "linear2"]


@pytest.mark.parametrize("skipped", ["in_proj_weight", "out_proj"])
def test_either_projection_can_be_skipped(skipped):
    plain, x = nn.MultiheadAttention(WIDTH, HEADS), torch.randn(5, WIDTH)
    module = converted_copy(plain, skip=[skipped])
    with torchfp8.monitor(module) as report:
        assert relative_error(module(x, x, x)[0], plain(x, x, x)[0]) < 0.1
    assert {each.name for each in report} == {"in_proj_weight", "out_proj"} - {skipped}
    assert "MultiheadAttention" in repr(module)
    assert type(torchfp8.convert_from_float8(module)) is nn.MultiheadAttention


def test_a_subclass_with_its_own_attention_keeps_it_and_is_shown_not_to_run():
    class Own(nn.MultiheadAttention):
        def forward(self, x):
            return (x @ self.in_proj_weight.T)[..., :WIDTH] @ self.out_proj.weight.T

    plain, x = nn.Sequential(Own(WIDTH, HEADS), nn.Linear(WIDTH, WIDTH)), torch.randn(3, WIDTH)
    model = converted_copy(plain)
    assert torch.equal(model[0](x), plain[0](x))
    model(x)
    assert [record.ran for record in torchfp8.summary(model)] == [False, False, True]


def test_a_state_from_before_attention_converted_still_loads():
    model = converted_copy(transformer("cpu"), "delayed")
    model(torch.randn(BATCH, 7, WIDTH), torch.randn(BATCH, 5, WIDTH)).sin().sum().backward()
    state = {key: x for key, x in torchfp8.scaling_state_dict(model).items() if "attn" not in key}
    state["format_version"] = torch.tensor(1)
    torchfp8.load_scaling_state_dict(model, state)
    loaded = torchfp8.scaling_state_dict(model)
    assert all(torch.equal(loaded[key], state[key]) for key in state if key != "format_version")
    assert not any(x.any() for key, x in loaded.items() if "attn" in key)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attn_mask": torch.zeros(1, 5)}, r"attn_mask has the shape \(1, 5\)"),
        ({"key_padding_mask": torch.zeros(5, BATCH)}, "key_padding_mask has the shape"),
        ({"attn_mask": torch.zeros(5, 5, dtype=torch.int64)}, "Use bool"),
        ({"is_causal": True}, "Pass the mask too"),
    ],
)
def test_a_bad_mask_is_refused(options, message):
    x = torch.randn(5, BATCH, WIDTH)
    with pytest.raises((RuntimeError, AssertionError), match=message):
        converted_copy(nn.MultiheadAttention(WIDTH, HEADS))(x, x, x, **options)
