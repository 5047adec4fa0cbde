"""Models, steps and comparisons that tests share."""

import collections
import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchfp8

HIGH_PRECISION = torchfp8.Recipe(None, None, None)
PRESETS = ["tensorwise", "rowwise", "rowwise_with_gw_hp", "delayed", "blockwise", "mxfp8"]
WIDTH = 32


def tanh_mlp(device, recipe="tensorwise", dtype=torch.float32):
    """The same three-layer model on every call. With recipe=None it is unconverted."""
    torch.manual_seed(1)
    options = {"device": device, "dtype": dtype}

    def layer():
        if recipe is None:
            return nn.Linear(WIDTH, WIDTH, **options)
        return torchfp8.Float8Linear(WIDTH, WIDTH, recipe=recipe, **options)

    return nn.Sequential(layer(), nn.Tanh(), layer(), nn.Tanh(), layer())


def batch(device, step=0, tokens=24):
    """Its amax rises and falls with `step`, so that a scale from the wrong step shows."""
    x = torch.randn(tokens, WIDTH, generator=torch.Generator().manual_seed(step))
    return (x * (1.0, 2.3, 0.7, 3.1)[step % 4]).to(device).requires_grad_()


def take_gradients(model, x):
    gradients = [x.grad, *(parameter.grad for parameter in model.parameters())]
    model.zero_grad()
    return gradients


def run_step(model, x, forward=None):
    """The output, then every gradient."""
    output = (model if forward is None else forward)(x)
    output.square().sum().backward()
    return [output.detach(), *take_gradients(model, x)]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    difference = (actual.double() - expected.double()).norm()
    return (difference / expected.double().norm().clamp(min=1e-300)).item()


def gemm_tolerance(device):
    """An H100 accumulates FP8 products with about 14 bits, and fewer under fast_accum."""
    return 1e-5 if device == "cpu" else 3e-3


class OperatorLog(TorchDispatchMode):
    """Lists the operators that run, by names such as "torchfp8.scaled_mm"."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torchfp8.Float8Tensor in types:
            return NotImplemented  # The tensor goes first, and what it calls comes back here.
        self.names.append(str(func.overloadpacket))
        return func(*args, **(kwargs or {}))


def codes_of(data):
    """FP8 data or E8M0 scales as bytes, on the CPU."""
    return data.view(torch.uint8).cpu()


def mlp(device):
    return nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32)).to(device)


def converted_copy(model, *args, **kwargs):
    return torchfp8.convert_to_float8(copy.deepcopy(model), *args, **kwargs)


def fp8_linear(x, weight, bias=None, recipe="tensorwise"):
    return torch.ops.torchfp8.linear(x, weight, bias, recipe)


def assert_fp8_rounding_of(actual, expected, limit=0.15):
    """The lower bound fails a layer that quietly ran in high precision."""
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    assert 1e-4 < relative_error(actual, expected) < limit


def reasons(model):
    return {record.name: record.reason for record in torchfp8.summary(model)}


def converted_names(model):
    return [record.name for record in torchfp8.summary(model) if record.converted]


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


class WrittenOutNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)
        self.epsilon = 1e-6

    def forward(self, x):
        wide = x.float()
        normalized = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.epsilon)
        return normalized.type_as(x) * self.weight


@torchfp8.allow_shared_casts
class Mlp(nn.Module):
    def __init__(self, width=32, hidden=80):
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class StackedLinear(nn.Linear):
    """Several projections in one weight, as torchtitan keeps gate and up."""

    def __init__(self, inputs, outputs, stack=2):
        super().__init__(inputs, stack * outputs, bias=False)
        self.weight = nn.Parameter(self.weight.detach().unflatten(0, (stack, outputs)))

    def project(self, x, weight):
        return nn.functional.linear(x, weight.flatten(0, -2))

    def forward(self, x):
        return self.project(x, self.weight)


@torchfp8.allow_shared_casts
class Qkv(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x):
        return self.q(x) + 2 * self.k(x) + 3 * self.v(x)


@torchfp8.allow_shared_casts
class Block(nn.Module):
    def __init__(self, norm=nn.RMSNorm, width=32):
        super().__init__()
        self.first_norm, self.mixer = norm(width), Qkv(width)
        self.second_norm, self.mlp = norm(width), Mlp(width)

    def forward(self, x):
        x = x + self.mixer(self.first_norm(x))
        return x + self.mlp(self.second_norm(x))


def without_sharing(model, recipe="tensorwise"):
    """A copy whose layers are converted one by one, so that none knows of another."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            torchfp8.convert_to_float8(layer, recipe)
    return model


def hooked_everywhere(model):
    """Nothing passes between modules that have a hook, so each layer measures for itself."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(lambda *_: None)
    return model


def results(model, x, call=None):
    """The output and every gradient of one step."""
    x = x.detach().clone().requires_grad_()
    model.zero_grad()
    output = (model if call is None else call)(x)
    weights = torch.linspace(-1, 2, output.numel(), device=x.device).view_as(output)
    (output * weights).sum().backward()
    return [output.detach(), x.grad, *(p.grad for p in model.parameters() if p.requires_grad)]


def largest_error(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return max(((a.double() - e.double()).norm() / e.double().norm()).item() for a, e in pairs)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.results = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func._schema.name.partition("::")[2])
        result = func(*args, **(kwargs or {}))
        self.results += result if isinstance(result, list | tuple) else [result]
        return result


class Reads(TorchDispatchMode):
    """Counts the passes that torchfp8's casts make over tensors, by their shape."""

    def __init__(self):
        super().__init__()
        self.casts, self.amaxes = collections.Counter(), collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func._schema.name.removeprefix("torchfp8::")
        if name == "quantize":
            x, rows, columns, rows_amax, columns_amax = (*args, None, None, None, None)[:5]
            rows = rows if len(args) > 1 else "e4m3/0x0/none"
            self.casts[tuple(x.shape)] += 1
            self.amaxes[tuple(x.shape)] += any(
                scaling is not None and "x0/" in scaling and amax is None
                for scaling, amax in ((rows, rows_amax), (columns, columns_amax))
            )
        elif name in ("_amax_candidates", "_line_amax"):
            self.amaxes[tuple(args[0].shape)] += 1
        return func(*args, **(kwargs or {}))
