"""The MLP as one Function, against its own layers called one by one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    HIGH_PRECISION,
    PRESETS,
    Mlp,
    Operators,
    assert_identical,
    converted_copy,
    largest_error,
    results,
)
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torchfp8
from examples.saved_bytes import saved_bytes

ops = torch.ops.torchfp8
SHAPE = (3, 16, 32)
# Saving in e4m3 moves a gradient by about what one more cast would.
SAVED_IN_FP8 = 0.1


class Packed(nn.Module):
    def __init__(self, width=32, hidden=128):
        super().__init__()
        self.both, self.down = nn.Linear(width, 2 * hidden), nn.Linear(hidden, width)
        self.act = nn.GELU("tanh")

    def forward(self, x):
        gate, up = self.both(x).chunk(2, dim=-1)
        return self.down(up * self.act(gate))


class Plain(nn.Module):
    """As timm writes it."""

    def __init__(self, width=32, hidden=80):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.act, self.norm = nn.GELU(), nn.Identity()
        self.drop, self.last = nn.Dropout(0.0), nn.Dropout(0.0)

    def forward(self, x):
        return self.last(self.down(self.norm(self.drop(self.act(self.up(x))))))


KINDS = {"gated": Mlp, "packed": Packed, "ragged": lambda: Packed(hidden=40), "plain": Plain}


def is_one_function(output):
    """Whether one node has the weights of several layers."""
    leaves = (getattr(node, "variable", None) for node, _ in output.grad_fn.next_functions)
    matrices = sum(x is not None and x.dim() == 2 for x in leaves)
    return "Float8Block" in output.grad_fn.name() and matrices > 1


def hooked(model):
    model.down.register_forward_pre_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_in_high_precision_it_is_the_original(device, kind):
    model, x = KINDS[kind]().to(device), torch.randn(SHAPE, device=device)
    fused = converted_copy(model, HIGH_PRECISION, fuse=True)
    assert is_one_function(fused(x))
    assert largest_error(results(fused, x), results(model, x)) < 1e-5


@pytest.mark.parametrize("recipe", PRESETS)
@pytest.mark.parametrize("kind", KINDS)
def test_it_computes_what_its_layers_do(device, kind, recipe):
    model = KINDS[kind]().to(device)
    whole, apart = (
        converted_copy(model, recipe, fuse=True),
        hooked(converted_copy(model, recipe, fuse=True)),
    )
    for size in (1, 3, 2):
        x = size * torch.randn(SHAPE, device=device)
        actual, expected = results(whole, x), results(apart, x)
        names = ["output", "input", *dict(model.named_parameters())]
        for name, own, other in zip(names, actual, expected, strict=True):
            # Only the down projection's input differs: here it comes from what was saved.
            limit = SAVED_IN_FP8 if name == "down.weight" and "hp" not in recipe else 1e-5
            assert largest_error([own], [other]) < limit, name
    assert_identical(*(torchfp8.scaling_state_dict(each) for each in (whole, apart)))


@pytest.mark.parametrize("kind", KINDS)
def test_saving_in_fp8_barely_moves_the_gradients(device, kind):
    model, x = KINDS[kind]().to(device), torch.randn(SHAPE, device=device)
    fused, unfused = (converted_copy(model, "blockwise", fuse=fuse) for fuse in (True, False))
    assert largest_error(results(fused, x), results(unfused, x)) < SAVED_IN_FP8


@pytest.mark.parametrize(
    ("recipe", "hook", "of_input", "of_hidden"),
    [("tensorwise", False, 1, 2), ("tensorwise", True, 1, 3), ("rowwise_with_gw_hp", False, 2, 4)],
)
def test_the_bytes_that_it_saves(device, recipe, hook, of_input, of_hidden):
    model = converted_copy(Mlp(128, 512).to(device, torch.bfloat16), recipe, fuse=True)
    x = torch.randn(64, 128, device=device, dtype=torch.bfloat16, requires_grad=True)
    expected = 64 * (128 * of_input + 512 * of_hidden)
    assert expected <= saved_bytes(hooked(model) if hook else model, x) <= 1.04 * expected


def test_only_gemms_write_anything_of_the_hidden_size_in_high_precision(device):
    model = converted_copy(Mlp().to(device), "blockwise", fuse=True)
    with Operators() as seen:
        model(torch.randn(SHAPE, device=device, requires_grad=True)).sum().backward()
    hidden = [x for x in seen.results if torch.is_tensor(x) and x.shape == (3, 16, 80)]
    assert len(hidden) == 3  # Gate, up, and the hidden activation's gradient.
    assert (seen.names.count("scaled_mm"), seen.names.count("_scaled_addmm")) == (8, 1)
    assert not {"add", "add_"} & set(seen.names)


@pytest.mark.parametrize("recipe", ["rowwise_with_gw_hp", "delayed"])
@pytest.mark.parametrize("trained", ["input", "gate.weight", "up.bias", "down.weight"])
def test_frozen_parts(device, recipe, trained):
    model, x = Mlp().to(device).requires_grad_(False), torch.randn(SHAPE, device=device)
    outcomes = []
    for each in (
        converted_copy(model, recipe, fuse=True),
        hooked(converted_copy(model, recipe, fuse=True)),
    ):
        leaf = (x if trained == "input" else each.get_parameter(trained)).requires_grad_()
        outcomes.append([torch.autograd.grad(each(x).square().sum(), leaf)[0] for _ in range(2)])
    assert largest_error(*outcomes) < 1e-5


@pytest.mark.parametrize("tile", [(0, 0), (1, 0), (128, 128)])
def test_weights_that_are_already_fp8(device, tile):
    model, x = Mlp().to(device), torch.randn(SHAPE, device=device)
    outcomes = []
    for each in (converted_copy(model, fuse=True), hooked(converted_copy(model, fuse=True))):
        for layer in each.children():
            weight = torchfp8.quantize(layer.weight.detach(), torchfp8.Scaling(tile=tile))
            layer.weight = nn.Parameter(weight, requires_grad=False)
        outcomes.append(results(each, x))
        with torch.inference_mode():
            assert_identical(each(x), outcomes[-1][0])
    assert largest_error(*outcomes) < 1e-5


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp8"])
def test_stored_weights(device, recipe):
    model, x = Mlp(128, 128).to(device).requires_grad_(False), torch.randn(5, 128, device=device)
    whole, apart = (converted_copy(model, recipe, fuse=True, store_frozen=True) for _ in range(2))
    assert whole(x.requires_grad_()).grad_fn.next_functions[0][0].variable is x
    assert largest_error(results(whole, x), results(hooked(apart), x)) < 1e-5


def test_autocast_regions_and_reused_weights(device):
    model, x = Mlp().to(device), torch.randn(SHAPE, device=device)
    fused, expected = (converted_copy(model, name, fuse=True) for name in ("tensorwise", "rowwise"))
    with torch.autocast(device, torch.bfloat16):
        with torchfp8.autocast(recipe="rowwise"), torchfp8.reuse_weights(fused):
            results(fused, x)
            with Operators() as seen:
                actual = results(fused, x)
        assert_identical(actual, results(expected, x))
    assert (actual[0].dtype, actual[1].dtype) == (torch.bfloat16, torch.float32)
    assert seen.names.count("quantize") == 2  # The input, and the output's gradient.


def test_selective_checkpointing_keeps_the_gemms(device):
    model, x = converted_copy(Mlp().to(device), fuse=True), torch.randn(SHAPE, device=device)

    def contexts():
        return create_selective_checkpoint_contexts([ops.scaled_mm.default])

    with Operators() as seen:
        actual = results(
            model, x, lambda x: checkpoint(model, x, use_reentrant=False, context_fn=contexts)
        )
    assert_identical(actual, results(model, x))
    assert seen.names.count("scaled_mm") == 8


def test_flops_reports_and_no_tokens(device):
    model, x = Mlp().to(device), torch.randn(SHAPE, device=device)
    fused, counts = converted_copy(model, fuse=True), []
    for each in (fused, model):
        with FlopCounterMode(display=False) as counter:
            results(each, x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]
    # That mode hooks every module, so the layers ran one by one. Here it counts only a backward.
    output = fused(x.requires_grad_())
    with FlopCounterMode(display=False) as counter:
        output.sum().backward()
    assert 3 * counter.get_total_flops() == 2 * counts[1]
    assert all(layer._float8.ran for layer in fused.children())
    with torchfp8.monitor(fused):
        assert not is_one_function(fused(x))
    assert [each.abs().sum() for each in results(fused, x[:0])] == [0] * 6


def test_a_dropout_that_starts_to_act_is_run(device):
    model, x = Plain().to(device), torch.randn(SHAPE, device=device)
    fused = converted_copy(model, fuse=True)
    fused.drop.p = 1.0
    assert_identical(fused(x), fused.down.bias.expand(SHAPE))
    assert is_one_function(fused.eval()(x))


@pytest.mark.parametrize(("kind", "recipe"), [("gated", "delayed"), ("packed", "blockwise")])
def test_compiled_it_is_one_graph_of_the_same_operators(device, kind, recipe):
    torch._dynamo.reset()
    eager = converted_copy(KINDS[kind]().to(device), recipe, fuse=True)
    twin = copy.deepcopy(eager)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    for x in torch.randn(2, *SHAPE, device=device):
        assert_identical(results(twin, x, compiled), results(eager, x))


def test_a_compiled_mlp_notices_patches_and_hooks(monkeypatch):
    torch._dynamo.reset()
    graphs = []
    model, x = converted_copy(Packed(), fuse=True), torch.randn(SHAPE)
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    changes = (
        lambda: None,
        lambda: setattr(model.act, "approximate", "none"),
        lambda: setattr(model.act, "approximate", "tanh"),
        lambda: monkeypatch.setattr(nn.GELU, "forward", lambda _, x: F.relu(x)),
        monkeypatch.undo,
        lambda: monkeypatch.setattr(Packed, "forward", lambda self, x: 2 * x),
    )
    for change in changes:
        change()
        assert_identical(compiled(x), model(x))
    assert ["torchfp8._block" in graph.code for graph in graphs] == [True, False, False, False]


class OwnLayerNorm(nn.LayerNorm):
    """As timm writes it."""

    fast = False

    def forward(self, x):
        if self.fast:
            return x
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


@pytest.mark.parametrize("affine", [False, True])
def test_a_layer_norm_with_a_forward_of_its_own(device, affine):
    model = nn.Sequential(OwnLayerNorm(32, 0.1, affine), nn.Linear(32, 32)).to(device)
    fused, x = converted_copy(model, HIGH_PRECISION, fuse=True), torch.randn(SHAPE, device=device)
    with Operators() as seen:
        assert largest_error(results(fused, x), results(model, x)) < 1e-5
    assert "_norm_forward" in seen.names
    fused[0].fast = True
    assert fused[0](x) is x
