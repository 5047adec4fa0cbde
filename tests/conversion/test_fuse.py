import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import (
    PRESETS,
    Block,
    Mlp,
    Reads,
    WrittenOutNorm,
    assert_identical,
    converted_copy,
    hooked_everywhere,
    largest_error,
    results,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchfp8

SHAPE, HIDDEN = (3, 16, 32), (3, 16, 80)
HIGH_PRECISION = torchfp8.Recipe(None, None, None)
NORMS = {
    "RMSNorm": nn.RMSNorm,
    "RMSNorm without weight": lambda width: nn.RMSNorm(width, 1e-3, elementwise_affine=False),
    "LayerNorm": nn.LayerNorm,
    "LayerNorm without bias": lambda width: nn.LayerNorm(width, bias=False),
    "LayerNorm without weight": lambda width: nn.LayerNorm(width, elementwise_affine=False),
    "written out": WrittenOutNorm,
}


def fused_names(model):
    return [name for name, each in model.named_modules() if type(each).__name__[:5] == "Fused"]


@pytest.mark.parametrize("norm", NORMS)
def test_a_fused_block_computes_what_the_original_does(device, norm):
    model, x = Block(NORMS[norm]).to(device), torch.randn(SHAPE, device=device)
    fused = converted_copy(model, HIGH_PRECISION, fuse=True)
    assert fused_names(fused) == ["first_norm", "second_norm", "mlp"]
    assert isinstance(fused.first_norm, type(model.first_norm))
    assert list(fused.state_dict()) == list(model.state_dict())
    assert largest_error(results(fused, x), results(model, x)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("norm", [nn.RMSNorm, nn.LayerNorm, WrittenOutNorm])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_norm_keeps_its_dtype_and_roundings(device, dtype, norm, autocast):
    model = Block(norm).to(device, dtype)
    # Small enough for the default epsilon to matter.
    x = (3e-4 * torch.randn(64, 16, 32, device=device)).to(dtype)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        actual, expected = converted_copy(model, fuse=True).first_norm(x), model.first_norm(x)
    torch.testing.assert_close(actual, expected)
    if expected.dtype != torch.float32:
        assert (actual != expected).float().mean() < 0.002


@pytest.mark.parametrize("recipe", PRESETS)
def test_reported_amaxes_give_the_results_of_measured_ones(device, recipe):
    model = Block().to(device, torch.bfloat16)
    handed, measured = (converted_copy(model, recipe, fuse=True) for _ in range(2))
    hooked_everywhere(measured.mixer)  # The block shares nothing, and its MLP stays one Function.
    for _ in range(2):
        x = torch.randn(SHAPE, device=device, dtype=torch.bfloat16)
        assert_identical(results(handed, x), results(measured, x))


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@pytest.mark.parametrize("fuse", [False, True])
def test_no_pass_measures_what_the_activation_wrote(device, recipe, fuse):
    model = converted_copy(Block().to(device), recipe, fuse=fuse)
    with Reads() as forward:
        output = model(torch.randn(SHAPE, device=device))
    with Reads() as backward:
        output.sum().backward()
    passes = forward.amaxes[SHAPE], forward.amaxes[HIDDEN], backward.amaxes[HIDDEN]
    assert passes == ((2, 0, 0) if fuse else (2, 1, 2))


def scale_in_place(module, args, output):
    output.mul_(50)


def scale_through_data(module, args, output):
    output.data.mul_(50)


def scale_gradient_through_data(module, args, output):
    output.register_hook(lambda grad: scale_through_data(module, args, grad))


def replace_gradient(module, args, output):
    output.register_hook(lambda grad: 50 * grad)


@pytest.mark.parametrize(
    ("where", "hook"),
    [
        ("first_norm", scale_in_place),
        ("first_norm", scale_through_data),
        ("mlp.gate", scale_gradient_through_data),
        ("mlp.gate", replace_gradient),
    ],
)
def test_an_amax_is_dropped_when_its_tensor_changes(device, where, hook):
    model, x = Block().to(device), torch.randn(SHAPE, device=device)
    model.get_submodule(where).register_forward_hook(hook)
    handed, measured = (converted_copy(model, fuse=True) for _ in range(2))
    hooked_everywhere(measured.mixer)
    assert_identical(results(handed, x), results(measured, x))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recipe", ["rowwise", "delayed"])
def test_checkpointing_changes_nothing(device, recipe, reentrant):
    model = Block().to(device)
    plain, recomputed = (converted_copy(model, recipe, fuse=True) for _ in range(2))
    for x in torch.randn(2, *SHAPE, device=device):
        actual = results(
            recomputed, x, lambda x: checkpoint(recomputed, x, use_reentrant=reentrant)
        )
        assert_identical(actual, results(plain, x))


def test_it_compiles_as_one_graph(device):
    torch._dynamo.reset()
    model = Block(WrittenOutNorm).to(device)
    fused = converted_copy(model, fuse=True)
    compiled = torch.compile(fused, fullgraph=True, dynamic=True, backend="aot_eager")
    x = torch.randn(SHAPE, device=device)
    expected = converted_copy(model)  # Compiled norms run their own code.
    torchfp8.convert_to_float8(expected.mlp, fuse=True)
    assert_identical(results(fused, x, compiled), results(expected, x))


def test_with_fp8_off_it_is_the_original_model(device):
    model, x = Block().to(device), torch.randn(SHAPE, device=device)
    fused = converted_copy(model, fuse=True)
    with torchfp8.autocast(enabled=False):
        assert_identical(results(fused, x), results(model, x))


def test_inference_copies_and_converting_back(device):
    model, x = Block(WrittenOutNorm).to(device), torch.randn(SHAPE, device=device)
    fused = torchfp8.convert_to_float8(converted_copy(model, fuse=True), fuse=True)
    expected = fused(x).detach()
    with torch.inference_mode():
        assert_identical(fused(x), expected)
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert fused_names(twin) == fused_names(fused)
        assert_identical(twin(x), expected)
        torchfp8.convert_from_float8(twin)
        for restored, original in zip(twin.modules(), model.modules(), strict=True):
            assert type(restored) is type(original)
            assert vars(restored).keys() == vars(original).keys()


class TwoPlusWeight(WrittenOutNorm):
    def forward(self, x):
        wide = x.float()
        normalized = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.epsilon)
        return (normalized * (2.0 + self.weight)).type_as(x)


class EpsilonOutside(WrittenOutNorm):
    def forward(self, x):
        wide = x.float()
        normalized = wide * (torch.rsqrt(wide.pow(2).mean(-1, keepdim=True)) + self.epsilon)
        return normalized.type_as(x) * self.weight


class ShiftedLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x) + 1


class Reglu(Mlp):
    def forward(self, x):
        return self.down(F.relu(self.gate(x)) * self.up(x))


class DropsWhenTraining(Mlp):
    def forward(self, x):
        hidden = F.silu(self.gate(x)) * self.up(x)
        return self.down(F.dropout(hidden) if self.training else hidden)


class KeepsItsHidden(Mlp):
    def forward(self, x):
        self.hidden = F.silu(self.gate(x)) * self.up(x)
        return self.down(self.hidden)


class ClampsInPlace(Mlp):
    def forward(self, x):
        gate = self.gate(x)
        gate.clamp_(max=7)
        return self.down(F.silu(gate) * self.up(x))


class AnyActivation(Mlp):
    def __init__(self, width, activation=None):
        super().__init__(width)
        self.activation = activation or nn.Tanh()

    def forward(self, x):
        return self.down(self.up(x) * self.activation(self.gate(x)))


@pytest.mark.parametrize(
    "kind",
    [
        *(TwoPlusWeight, EpsilonOutside, ShiftedLayerNorm),
        *(Reglu, DropsWhenTraining, KeepsItsHidden, ClampsInPlace, AnyActivation),
    ],
)
def test_a_look_alike_is_left_alone(kind):
    model = nn.Sequential(kind(32), nn.Linear(32, 32))
    with pytest.warns(UserWarning, match="nothing was fused"):
        assert fused_names(converted_copy(model, fuse=True)) == []


def test_an_activation_that_is_replaced_or_hooked_later_still_runs(device):
    model, x = AnyActivation(32, nn.SiLU()).to(device), torch.randn(SHAPE, device=device)
    fused, unfused = converted_copy(model, fuse=True), converted_copy(model)
    assert fused_names(fused) == [""]
    for each in (fused, unfused):
        each.activation.register_forward_hook(lambda module, args, output: 2 * output)
    assert_identical(fused(x), unfused(x))
    fused.activation = unfused.activation = nn.ReLU()
    assert_identical(fused(x), unfused(x))


@pytest.mark.parametrize("shape", [20, 8200, (4, 8)])
def test_a_norm_past_the_kernel_is_reported(shape):
    model = nn.ModuleDict({"odd": nn.LayerNorm(shape), "layer": nn.Linear(32, 32)})
    with pytest.warns(UserWarning, match="such as odd"):
        assert fused_names(converted_copy(model, fuse=True)) == []


def hugging_face_model(family, **settings):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        family,
        hidden_size=64,
        intermediate_size=224,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=16,
        vocab_size=128,
        pad_token_id=0,
        use_cache=False,
        **settings,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("family", "fused"),
    [
        *(("llama", 4), ("mistral", 4), ("qwen3", 6), ("olmo2", 6), ("gemma", 4), ("phi3", 4)),
        *(("gemma3_text", 8), ("gpt2", 4), ("bert", 5), ("gpt_neox", 4)),
    ],
)
def test_hugging_face_families(device, family, fused):
    model, tokens = hugging_face_model(family).to(device), torch.randint(128, (2, 9), device=device)
    twin = converted_copy(model.eval(), HIGH_PRECISION, fuse=True)
    assert len(fused_names(twin)) == fused
    # Softmax ignores a bias on the keys, whose gradient is therefore only rounding.
    names = [name for name, _ in model.named_parameters() if not name.endswith("key.bias")]
    gradients = [
        torch.autograd.grad(each(tokens, labels=tokens).loss, list(map(each.get_parameter, names)))
        for each in (twin, model)
    ]
    assert largest_error(*gradients) < 1e-4


def test_a_hugging_face_llama_saves_at_most_three_quarters(device):
    from examples.saved_bytes import saved_bytes

    model = hugging_face_model("llama").to(device, torch.bfloat16)
    tokens = torch.randint(128, (2, 128), device=device)
    fused, plain = (
        saved_bytes(each, tokens, labels=tokens)
        for each in (converted_copy(model, fuse=True), model)
    )
    assert fused <= 0.75 * plain


def test_gradients_keep_their_parameters_dtype_where_autograd_would_not_cast(device):
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)).to(device, torch.bfloat16)
    torchfp8.convert_to_float8(model, fuse=True)
    assert type(model[0]) is not nn.LayerNorm
    for parameter in model.parameters():
        parameter.grad_dtype = None
    model(torch.randn(SHAPE).to(device, torch.bfloat16)).sum().backward()
    assert [parameter.grad.dtype for parameter in model.parameters()] == [torch.bfloat16] * 4
