import collections
import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchfp8

HIGH_PRECISION = torchfp8.Recipe(None, None, None)
PRESETS = ["tensorwise", "rowwise", "rowwise_with_gw_hp", "delayed", "blockwise", "mxfp8"]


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


def converted(model, recipe="tensorwise", **options):
    return torchfp8.convert_to_float8(copy.deepcopy(model), recipe, **options)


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


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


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
