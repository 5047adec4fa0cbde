"""Which code is known: transformers' classes by table, and users' own by their trace."""

import importlib
import inspect
import re

import pytest
import torch
import torch.nn.functional as F
from support import (
    HIGH_PRECISION,
    Mlp,
    Reads,
    WrittenOutNorm,
    assert_identical,
    converted_copy,
    largest_error,
    results,
    without_sharing,
)
from torch import nn, rsqrt
from torch.nn.functional import silu

import torchfp8
from torchfp8._conversion import families
from torchfp8._conversion.fusion import recognition

SHAPE = (3, 16, 32)
LOG, CALLS = [], 0


class ImportedSilu(Mlp):
    def forward(self, x):
        return self.down(silu(self.gate(x)) * self.up(x))


class Asserts(Mlp):
    def forward(self, x):
        assert x.dim() == 3
        assert isinstance(x, torch.Tensor), "no tensor"
        if x.shape[-1] != self.gate.in_features or not torch.isfinite(x).all():
            raise ValueError("bad input")
        return self.down(F.silu(self.gate(x)) * self.up(x))


def swiglu(gate, up):
    return F.silu(gate) * up


class UsesHelper(Mlp):
    def forward(self, x):
        return self.down(swiglu(self.gate(x), self.up(x)))


class NamesItsArguments(Mlp):
    def __init__(self, width):
        super().__init__(width)
        self.down = nn.Linear(40, width)
        del self.gate

    def forward(self, x):
        gate, up = torch.chunk(dim=-1, input=self.up(x), chunks=2)
        return self.down(F.gelu(gate, approximate="none").mul(up))


class OwnLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class Divides(WrittenOutNorm):
    def forward(self, x):
        wide = x.float()
        deviation = ((wide * wide).sum(-1, keepdim=True) / x.shape[-1] + self.epsilon).sqrt()
        return (wide / deviation * self.weight).to(x.dtype)


class MetaNorm(WrittenOutNorm):
    def _norm(self, x):
        return x * rsqrt(torch.mean(x**2, dim=-1, keepdim=True) + self.epsilon)

    def forward(self, x):
        return self._norm(x.float()).type_as(x) * self.weight


def is_fused(module):
    return type(module).__name__.startswith("Fused")


def runs_fused(model, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    return any(re.match("torchfp8::_(norm|activation)", event.name) for event in profile.events())


@pytest.mark.parametrize(
    "kind", [ImportedSilu, Asserts, UsesHelper, NamesItsArguments, OwnLayerNorm, Divides, MetaNorm]
)
def test_other_spellings_are_fused(kind):
    model, x = nn.Sequential(kind(32), nn.Linear(32, 32)), torch.randn(SHAPE)
    fused = converted_copy(model, HIGH_PRECISION, fuse=True)
    assert runs_fused(fused, x)
    assert largest_error(results(fused, x), results(model, x)) < 1e-5


def test_a_fused_module_keeps_its_checks():
    model = converted_copy(Asserts(), fuse=True)
    with pytest.raises(AssertionError):
        model(torch.randn(4, 32))
    with pytest.raises(ValueError, match="bad input"):
        model(torch.full(SHAPE, torch.nan))


class Logs(Mlp):
    def forward(self, x):
        LOG.append(x)
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Counts(Mlp):
    def forward(self, x):
        global CALLS
        CALLS += 1
        return self.down(F.silu(self.gate(x)) * self.up(x))


class CallsTwice(Mlp):
    def forward(self, x):
        self.gate(x)
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Prunes(Mlp):
    def forward(self, x):
        self.up.weight.data = self.up.weight.data * 0.5
        return self.down(F.silu(self.gate(x)) * self.up(x))


class SetsAChildsAttribute(Mlp):
    def forward(self, x):
        self.up.last = x
        return self.down(F.silu(self.gate(x)) * self.up(x))


class ComparesIdentity(Mlp):
    def forward(self, x):
        hidden = F.silu(self.gate(x)) * self.up(x)
        return self.down(hidden * 0.5 if x.dtype is torch.bfloat16 else hidden)


class ComparesIdentityInside(Mlp):
    def forward(self, x):
        def is_narrow(tensor):
            return tensor.dtype is torch.bfloat16

        hidden = F.silu(self.gate(x)) * self.up(x)
        return self.down(hidden * 0.5 if is_narrow(x) else hidden)


class LooksInASet(Mlp):
    def forward(self, x):
        hidden = F.silu(self.gate(x)) * self.up(x)
        return self.down(hidden * 0.5 if x.dtype in {torch.bfloat16, torch.float16} else hidden)


class ReadsItsDevicesName(Mlp):
    def forward(self, x):
        hidden = F.silu(self.gate(x)) * self.up(x)
        return self.down(hidden * 0.5 if f"{x.device}" == "cpu" else hidden)


class ReadsItsDevicesType(Mlp):
    def forward(self, x):
        hidden = F.silu(self.gate(x)) * self.up(x)
        return self.down(hidden * 0.5 if x.device.type == "cpu" else hidden)


class MatchesItsShape(Mlp):
    def forward(self, x):
        hidden = F.silu(self.gate(x)) * self.up(x)
        match x.shape:
            case (*_, _):
                return self.down(hidden * 0.5)
        return self.down(hidden)


class CatchesEverything(Mlp):
    def forward(self, x):
        hidden = F.silu(self.gate(x)) * self.up(x)
        try:
            return self.down(hidden.clamp(max=7))
        except:  # noqa: E722
            return self.down(hidden)


class ImportsItsLog(Mlp):
    def forward(self, x):
        from test_recognition import LOG

        LOG.append(x)
        return self.down(F.silu(self.gate(x)) * self.up(x))


class HalvesTwoCalls(Mlp):
    def forward(self, x):
        return self.down(F.silu(self.up(x).chunk(2, -1)[0]) * self.up(x).chunk(2, -1)[1])


class GatesItself(Mlp):
    def forward(self, x):
        up = self.up(x)
        return self.down(F.silu(up) * up)


class ActivatesItsInput(Mlp):
    def forward(self, x):
        F.relu(x, inplace=True)
        return self.down(F.silu(self.gate(x)) * self.up(x))


class ChecksAChildsOutput(Mlp):
    def forward(self, x):
        gate = self.gate(x)
        assert gate.isfinite().all()
        return self.down(F.silu(gate) * self.up(x))


class AsksForAChildsBias(Mlp):
    def forward(self, x):
        hidden = F.silu(self.gate(x)) * self.up(x)
        return self.down(hidden * 0.5 if self.gate.bias is None else hidden)


class CutsTheGradient(WrittenOutNorm):
    def forward(self, x):
        wide = x.float()
        normalized = wide * torch.rsqrt(wide.data.pow(2).mean(-1, keepdim=True) + self.epsilon)
        return normalized.type_as(x) * self.weight


class WritesItsInput(WrittenOutNorm):
    def forward(self, x):
        wide = x.float()
        wide *= torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.epsilon)
        return wide.type_as(x) * self.weight


class OverDimensionOne(WrittenOutNorm):
    def forward(self, x):
        wide = x.float()
        normalized = wide * torch.rsqrt(wide.pow(2).mean(1, keepdim=True) + self.epsilon)
        return normalized.type_as(x) * self.weight


class AsksForTheMode(WrittenOutNorm):
    def forward(self, x):
        wide = x.float() if torch.is_grad_enabled() else 2 * x.float()
        normalized = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.epsilon)
        return normalized.type_as(x) * self.weight


class StaysNarrow(WrittenOutNorm):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.epsilon) * self.weight


@pytest.mark.parametrize(
    "kind",
    [
        Logs,
        Counts,
        CallsTwice,
        Prunes,
        SetsAChildsAttribute,
        ComparesIdentity,
        ComparesIdentityInside,
        LooksInASet,
        ReadsItsDevicesName,
        ReadsItsDevicesType,
        MatchesItsShape,
        CatchesEverything,
        ImportsItsLog,
        HalvesTwoCalls,
        GatesItself,
        ActivatesItsInput,
        ChecksAChildsOutput,
        AsksForAChildsBias,
        CutsTheGradient,
        WritesItsInput,
        OverDimensionOne,
        AsksForTheMode,
        StaysNarrow,
    ],
)
def test_a_side_effect_or_other_arithmetic_is_neither_fused_nor_run(kind):
    model, random_state = nn.Sequential(kind(32), nn.Linear(32, 32)), torch.get_rng_state()
    with pytest.warns(UserWarning, match="nothing was fused"):
        assert not is_fused(converted_copy(model, fuse=True)[0])
    assert (LOG, CALLS) == ([], 0)
    assert torch.equal(random_state, torch.get_rng_state())


def relu_forward(self, x):
    return self.down(F.relu(self.gate(x)) * self.up(x))


PATCHES = {
    "the class": (
        ImportedSilu,
        lambda patch, _: patch.setattr(ImportedSilu, "forward", relu_forward),
    ),
    "a global": (ImportedSilu, lambda patch, _: patch.setitem(globals(), "silu", F.relu)),
    "a helper": (UsesHelper, lambda patch, _: patch.setitem(globals(), "swiglu", torch.mul)),
    "a method": (MetaNorm, lambda patch, _: patch.setattr(MetaNorm, "_norm", lambda _, x: x)),
    "a method of the instance": (MetaNorm, lambda _, x: setattr(x, "_norm", F.normalize)),
    "an attribute": (MetaNorm, lambda _, x: setattr(x, "epsilon", 0.5)),
}


@pytest.mark.filterwarnings("ignore:fuse=True found no")
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("what", PATCHES)
def test_a_patched_module_runs_its_present_code(what, when, monkeypatch):
    kind, patch = PATCHES[what]
    model, x = nn.Sequential(kind(32), nn.Linear(32, 32)), torch.randn(SHAPE)
    fused, before = converted_copy(model, HIGH_PRECISION, fuse=True), model(x)
    patch(monkeypatch, model[0])
    if when == "before":
        fused = converted_copy(model, HIGH_PRECISION, fuse=True)
    else:
        patch(monkeypatch, fused[0])
    torch.testing.assert_close(fused(x), model(x))
    assert not torch.allclose(model(x), before)


LAYOUTS = {
    "heads": lambda x: x.transpose(1, 2),
    "rotated": lambda x: x.permute(2, 0, 1, 3),
    "a slice of heads": lambda x: x[:, :, ::2].transpose(1, 2),
    "a slice": lambda x: x[:, 1:4],
    "features outermost": lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
    "expanded": lambda x: x[:1].expand(3, -1, -1, -1).transpose(1, 2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", [WrittenOutNorm, nn.RMSNorm, nn.LayerNorm])
def test_a_norm_gives_the_originals_strides(device, kind, layout):
    model = nn.Sequential(kind(32), nn.Linear(32, 32)).to(device)
    x = LAYOUTS[layout](torch.randn(2, 5, 4, 32, device=device))
    actual, expected = converted_copy(model, fuse=True)[0](x), model[0](x)
    assert actual.stride() == expected.stride()
    torch.testing.assert_close(actual, expected)


def test_a_norm_is_recognised_among_fake_tensors():
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode():
        model = nn.Sequential(WrittenOutNorm(32), nn.Linear(32, 32))
        assert is_fused(torchfp8.convert_to_float8(model, fuse=True)[0])


@pytest.fixture(scope="module")
def known_classes():
    pytest.importorskip("transformers")
    names = (f"transformers.models.{x}.modeling_{x}" for x in families.FAMILIES)
    modules = map(importlib.import_module, names)
    return [
        cls
        for module in modules
        for cls in vars(module).values()
        if inspect.isclass(cls) and issubclass(cls, nn.Module) and cls.__module__ == module.__name__
    ]


def test_the_known_forwards_of_transformers_make_no_unseen_write(known_classes):
    escapes = re.compile(r"\.data\b|data_ptr|\.numpy\(|\bdist\.|distributed\.|_storage\(")
    methods = {
        x
        for cls in filter(families.shares_casts, known_classes)
        for x in vars(cls).values()
        if inspect.isfunction(x)
    }
    running = [x for x in methods if not re.search("init|resize|tie_", x.__name__)]
    assert len(running) > 150
    assert [x.__qualname__ for x in running if escapes.search(inspect.getsource(x))] == []


def test_the_tables_norms_round_as_their_traces_do(known_classes):
    norms = [x for x in known_classes if x.__name__.endswith("RMSNorm") and families.pattern_of(x)]
    assert len(norms) > 30
    for cls in norms:
        expected = families.pattern_of(cls)._replace(epsilon=0.25)
        assert recognition.by_trace(cls(32, eps=0.25)).pattern == expected, cls


@pytest.mark.parametrize(
    ("family", "casts_saved"),
    [("llama", 3), ("qwen3", 3), ("gemma2", 3), ("phi", 2), ("opt", 2), ("bert", 2), ("lora", 3)],
)
def test_transformers_layers_share_with_the_same_results(family, casts_saved):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        family.replace("lora", "llama"),
        hidden_size=32,
        word_embed_proj_dim=32,
        intermediate_size=48,
        ffn_dim=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=16,
        vocab_size=64,
        pad_token_id=0,
    )
    model, tokens = transformers.AutoModel.from_config(config).eval(), torch.randint(64, (2, 9))
    outcomes, casts = [], []
    for each in (converted_copy(model, fuse=False), without_sharing(model)):
        if family == "lora":
            peft = pytest.importorskip("peft")
            torch.manual_seed(0)
            peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["k_proj"]), each)
        for _ in range(2):
            with Reads() as reads:
                outcomes.append(each(tokens, output_hidden_states=True).last_hidden_state)
            outcomes[-1].square().sum().backward()
        casts.append(reads.casts.total())
    assert_identical(outcomes[:2], outcomes[2:])
    assert casts[1] - casts[0] == casts_saved
