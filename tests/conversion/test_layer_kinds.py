"""Subclasses, parametrizations, replaced forwards, and parents that bypass their layers."""

import abc
import copy
import functools
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import (
    StackedLinear,
    assert_fp8_rounding_of,
    assert_identical,
    converted_copy,
    converted_names,
    fp8_linear,
    reasons,
    results,
)
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import torchfp8


class OnlyInit(nn.Linear):
    def reset_parameters(self):
        super().reset_parameters()
        self.weight.data.mul_(2)


class Abstract(nn.Linear, abc.ABC):
    pass


class CallsSuper(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class CallsSuperInHelper(nn.Linear):
    def forward(self, x):
        return self.project(x).tanh()

    def project(self, x):
        return super().forward(x)


class CallsBaseByName(nn.Linear):
    def forward(self, x):
        return nn.Linear.forward(self, x).tanh()


class CallsFunctional(nn.Linear):
    def forward(self, x):
        return F.linear(x, weight=self.weight, bias=self.bias).tanh()


class InheritsFunctional(CallsFunctional):
    pass


class CastsWeight(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.type_as(x), self.bias.type_as(x)).tanh()


class NamesItsCast(nn.Linear):
    def forward(self, x):
        weight = self.weight.float()
        weight = weight.to(dtype=x.dtype)
        return F.linear(x, weight, self.bias.to(x.dtype)).tanh()


class ReplacesItsCast(nn.Linear):
    def forward(self, x):
        weight = self.weight.to(x.dtype)
        weight = weight.tril()
        return F.linear(x, weight)


class Masked(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.tril(), self.bias)


class Grouped(nn.Linear):
    def forward(self, x):
        return torch.einsum("bi,oi->bo", x, self.weight)


class WithSidePath(nn.Linear):
    def forward(self, x, side):
        return F.linear(x, self.weight), F.linear(x, side)


TANH_LAYERS = [CallsSuper, CallsSuperInHelper, CallsBaseByName, CallsFunctional, InheritsFunctional]


@pytest.fixture
def x(device):
    return torch.randn(8, 32, device=device)


@pytest.mark.parametrize("cls", [OnlyInit, Abstract, *TANH_LAYERS])
def test_a_subclass_keeps_its_forward_and_runs_in_fp8(device, x, cls):
    layer = torchfp8.convert_to_float8(cls(32, 16, device=device))
    expected = fp8_linear(x, layer.weight, layer.bias)
    expected = expected.tanh() if cls in TANH_LAYERS else expected
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(each, cls)
        assert reasons(each) == {"": None}
        assert_identical(each(x), expected)
        assert type(torchfp8.convert_from_float8(each)) is cls


@pytest.mark.parametrize("cls", [CallsSuper, CallsFunctional])
def test_a_subclass_compiles_to_one_graph(device, x, cls):
    layer = torchfp8.convert_to_float8(cls(32, 16, device=device))
    assert_identical(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))


@pytest.mark.parametrize("cls", [CastsWeight, NamesItsCast])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_subclass_that_casts_its_weight_runs_in_fp8(device, x, cls, dtype):
    layer, x = torchfp8.convert_to_float8(cls(32, 16, device=device)), x.to(dtype)
    expected = fp8_linear(x, layer.weight.to(dtype), layer.bias.to(dtype)).tanh()
    gradient = torch.autograd.grad(expected.sum(), layer.weight)
    for each in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        assert_identical(each(x), expected)
        assert_identical(torch.autograd.grad(each(x).sum(), layer.weight), gradient)


@pytest.mark.parametrize("stores", [False, True])
def test_a_stacked_weight_is_multiplied_as_one_matrix(device, x, stores):
    layer = StackedLinear(32, 16, stack=3).to(device).requires_grad_(not stores)
    flat = nn.Linear(32, 48, bias=False, device=device).requires_grad_(not stores)
    flat.weight.data = layer.weight.data.flatten(0, 1).clone()
    for each in (layer, flat):
        torchfp8.convert_to_float8(each, "rowwise", store_frozen=stores)
    assert not torchfp8.large_enough(layer, "")
    expected = [each.flatten() for each in results(flat, x)]
    for call in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        assert_identical([each.flatten() for each in results(layer, x, call)], expected)
    assert torchfp8.summary(layer).fp8_share == 1


def test_such_a_subclass_may_be_missing_from_a_scaling_state():
    model = nn.Sequential(CastsWeight(16, 16), nn.Linear(16, 16))
    state = torchfp8.scaling_state_dict(converted_copy(model, "delayed", skip="0"))
    with pytest.warns(UserWarning, match="no history for 1 weight"):
        torchfp8.load_scaling_state_dict(converted_copy(model, "delayed"), state)


def test_only_the_layers_own_weight_is_redirected(device, x):
    layer = torchfp8.convert_to_float8(WithSidePath(32, 16, device=device))
    side = torch.randn(16, 32, device=device)
    assert_identical(layer(x, side=side), (fp8_linear(x, layer.weight), F.linear(x, side)))


@pytest.mark.parametrize("cls", [Masked, Grouped, ReplacesItsCast])
def test_a_subclass_with_other_arithmetic_keeps_it_and_is_shown_not_to_run(device, x, cls):
    model = nn.Sequential(cls(32, 32), nn.Linear(32, 32)).to(device)
    expected = model[0](x)
    torchfp8.convert_to_float8(model)(x)
    assert_identical(model[0](x), expected)
    assert [record.ran for record in torchfp8.summary(model)] == [False, True]


def test_a_subclass_without_source_runs_in_fp8():
    namespace = {"nn": nn, "F": F}
    exec(
        "class Typed(nn.Linear):\n def forward(self, x): return F.linear(x, self.weight)", namespace
    )
    layer, x = converted_copy(namespace["Typed"](32, 32)), torch.randn(4, 32)
    assert_identical(layer(x), fp8_linear(x, layer.weight))


def test_a_subclass_of_float8_linear_cannot_be_restored():
    class Native(torchfp8.Float8Linear):
        pass

    model = nn.Sequential(torchfp8.Float8Linear(16, 16), Native(16, 16))
    with pytest.raises(TypeError, match="1 is a Native"):
        torchfp8.convert_from_float8(model)
    assert converted_names(model) == ["0", "1"]


@pytest.mark.parametrize("cls", [nn.Linear, Abstract, OnlyInit])
@pytest.mark.parametrize("added", ["before", "after"])
@pytest.mark.parametrize("removed", ["before", "after"])
def test_parametrizations_come_and_go_in_any_order(device, x, cls, added, removed):
    layer = cls(32, 16, device=device)
    adding = [parametrizations.weight_norm, torchfp8.convert_to_float8]
    for step in adding if added == "before" else adding[::-1]:
        step(layer)
    assert reasons(layer) == {"": None}
    assert_identical(copy.deepcopy(layer)(x), fp8_linear(x, layer.weight, layer.bias))
    layer(x).sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())

    if removed == "before":
        parametrize.remove_parametrizations(layer, "weight")
        assert_identical(layer(x), fp8_linear(x, layer.weight, layer.bias))
    torchfp8.convert_from_float8(layer)
    assert_identical(layer(x), F.linear(x, layer.weight, layer.bias))
    if removed == "after":
        parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is cls


def test_pickling_follows_torchs_rule_for_parametrizations(device, x):
    layer = torchfp8.convert_to_float8(CallsSuper(32, 16, device=device))
    parametrize.register_parametrization(layer, "weight", nn.Tanh())
    with pytest.raises(RuntimeError, match="only supported through state_dict"):
        pickle.dumps(layer)
    parametrize.remove_parametrizations(layer, "weight")
    assert_identical(pickle.loads(pickle.dumps(layer))(x), layer(x))


def test_an_earlier_copy_of_a_parametrized_layer_stays_unconverted(device, x):
    layer = parametrizations.weight_norm(nn.Linear(32, 16, device=device))
    assert_fp8_rounding_of(converted_copy(layer)(x), layer(x))


def test_conversion_and_summary_do_not_advance_spectral_norm():
    layer = parametrizations.spectral_norm(nn.Linear(32, 16))
    before = copy.deepcopy(layer.state_dict())
    assert torchfp8.summary(torchfp8.convert_to_float8(layer)).fp8_share == 1
    assert_identical(layer.state_dict(), before)


def test_a_parametrization_that_defeats_the_redirection_is_reported():
    model = converted_copy(nn.Sequential(CallsFunctional(32, 16), nn.Linear(16, 16)))
    parametrizations.weight_norm(model[0])
    model(torch.randn(4, 32))
    assert "Converted, but never ran in FP8: 0" in str(torchfp8.summary(model))


@pytest.mark.parametrize(
    "reparametrize", [nn.utils.weight_norm, lambda m: prune.l1_unstructured(m, "weight", 0.5)]
)
def test_weights_that_a_hook_computes(device, x, reparametrize):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        layer = reparametrize(nn.Linear(32, 16, device=device))
    torchfp8.convert_to_float8(layer)
    assert_identical(layer(x), fp8_linear(x, layer.weight, layer.bias))
    assert torchfp8.summary(layer).fp8_share == 1


def test_a_layer_that_fully_shard_has_reclassed(device, x):
    fsdp = pytest.importorskip("torch.distributed.fsdp")
    layer = torchfp8.convert_to_float8(CallsSuper(32, 16, device=device))
    # fully_shard's own class, without the process group that sharding needs.
    members = {"__module__": fsdp.fully_shard.__module__}
    layer.__class__ = type(f"FSDP{type(layer).__name__}", (fsdp.FSDPModule, type(layer)), members)
    assert converted_names(layer) == [""]
    torchfp8.convert_from_float8(layer)
    assert type(layer).__mro__[1:3] == (fsdp.FSDPModule, CallsSuper)
    assert_identical(layer(x), F.linear(x, layer.weight, layer.bias).tanh())


@pytest.mark.parametrize("order", ["hook first", "hook second", "hook removed"])
def test_accelerate_hooks(device, x, order):
    hooks = pytest.importorskip("accelerate.hooks")

    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return output * 2

    layer = nn.Linear(32, 16, device=device)
    if order == "hook second":
        torchfp8.convert_to_float8(layer)
    hooks.add_hook_to_module(layer, Doubling())
    if order == "hook removed":
        hooks.remove_hook_from_module(layer)
    factor = 1 if order == "hook removed" else 2
    assert converted_names(torchfp8.convert_to_float8(layer)) == [""]
    assert_identical(layer(x), factor * fp8_linear(x, layer.weight, layer.bias))
    torchfp8.convert_from_float8(layer)
    assert_identical(layer(x), factor * F.linear(x, layer.weight, layer.bias))


def wrap_forward(layer):
    inner = layer.forward
    layer.forward = functools.wraps(inner)(lambda x: inner(x))


def test_a_replaced_forward_is_shown_as_converted_only_if_it_is():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3)))
    wrap_forward(model[0])
    torchfp8.convert_to_float8(model)
    wrap_forward(model[1])
    model[2].forward = lambda x: F.linear(x, model[2].weight)
    with torchfp8.monitor(model) as report:
        model(torch.randn(4, 32))
    assert converted_names(model) == list({record.name for record in report}) == ["1"]
    assert reasons(model)["0"] == reasons(model)["2"] == "its forward is replaced on the instance"
    with pytest.raises(ValueError, match="forward of 1 was replaced"):
        torchfp8.convert_from_float8(model)


def test_a_layer_that_a_known_parent_only_reads_is_skipped():
    transformers = pytest.importorskip("transformers")
    config = transformers.MambaConfig(hidden_size=32, num_hidden_layers=1, time_step_rank=16)
    found = reasons(converted_copy(transformers.MambaModel(config)))
    assert found["layers.0.mixer.dt_proj"] == "MambaMixer reads its weight without calling it"


def test_a_subclass_is_read_as_it_is_now(monkeypatch):
    x = torch.randn(8, 32)
    converted_copy(CallsSuper(32, 16))
    monkeypatch.setattr(CallsSuper, "forward", CallsFunctional.forward)
    layer = converted_copy(CallsSuper(32, 16))
    assert_identical(layer(x), fp8_linear(x, layer.weight, layer.bias).tanh())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("padded", [False, True])
def test_the_encoder_runs_fp8_in_eval(device, padded):
    layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True, device=device)
    plain = nn.TransformerEncoder(layer, 2).eval()
    model = torchfp8.convert_to_float8(converted_copy(plain))
    x = torch.randn(2, 6, 32, device=device)
    lengths = torch.tensor([[6], [3]], device=device)
    mask = torch.arange(6, device=device) >= lengths if padded else None
    with torch.no_grad():
        expected = plain(x, src_key_padding_mask=mask)
        for each in (model, pickle.loads(pickle.dumps(model))):
            assert_fp8_rounding_of(each(x, src_key_padding_mask=mask), expected)
        assert_identical(
            torchfp8.convert_from_float8(model)(x, src_key_padding_mask=mask), expected
        )
    assert not any(module._forward_pre_hooks for module in model.modules())
