"""An operator with one spoiled argument returns or raises. A crash takes the test's worker down."""

import contextlib
import resource

import pytest
import torch
from test_opcheck import samples

ops = torch.ops.torchfp8
TENSOR, ROW, LINE = "e4m3/0x0/none", "e4m3/1x0/pow2", "e4m3/1x128/pow2"


def all_samples():
    """With those whose results are partly unwritten, or which have opchecks of their own."""
    yield from samples("cpu")
    x, weight, amaxes = torch.rand(9, 64), torch.rand(64), torch.rand(4)
    table = ops._group_table(torch.tensor([2, 2, 8], dtype=torch.int32), 9)
    saved = ops.quantize(x, LINE)[:2]
    yield "_grouped_quantize", "tokens", (x, table, 3, ROW, ROW, None, 128)
    yield "_gate_forward", "casts", (x, None, None, table, 3, "silu", False, LINE, ROW)
    yield (
        "_gate_backward",
        "casts",
        (x[:, :32], *saved, None, None, table, 3, "silu", False, ROW, ROW),
    )
    norm = (x, weight, weight, 1e-5, True, torch.float32, "lines", True, None)
    statistics = ops._norm_forward(*norm)[1]
    yield "_norm_forward", "", norm
    yield "_norm_backward", "", (x, x, weight, statistics, True, True, True, x)
    yield "_norm_quantize", "", (x, statistics, weight, weight, torch.float32, LINE, True, None)
    yield "_activation", "", (x, x, "silu", False, True, "lines")
    yield "_activation_forward", "", (x, x, "silu", f"rows={TENSOR}", True, amaxes)
    yield "_activation_backward", "", (x, *saved, *saved, "silu", False, *[f"rows={ROW}"] * 3)
    heads, angles = [torch.rand(1, 9, 2, 32) for _ in range(3)], torch.rand(1, 9, 32)
    rope = (angles, angles, [weight[:32]] * 2, 1e-5)
    yield "_rope_forward", "", (heads, *rope)
    yield "_rope_backward", "", (heads, *rope, heads[:2])
    yield "_rope", "", ([torch.rand(1, 9, 192)], 32, 2, 2, *rope)
    yield "_came_from_fp8", "", (x,)
    yield "_write_stored", "", (*saved, LINE, x * 1.01, x)
    yield "_add_scaled_mm", "", (torch.rand(9, 9), *saved, LINE, *saved, LINE)
    layers = [torch.rand(64, 64, requires_grad=True) for _ in range(3)], [None] * 3, None, []
    settings = ("rowwise", False, False, "silu", False, x, False, False)
    yield "_block", "", (x, [weight, None], 1e-5, False, torch.float32, *layers, [], [], *settings)
    loss = (x, torch.rand(20, 64), torch.arange(9), None, -100, "mean", 30.0, "rowwise")
    yield "_linear_cross_entropy", "fp8", loss


def spoiled(value):
    if isinstance(value, torch.Tensor):
        value = value.detach()
        flat = value.flatten()
        yield from (
            None,
            value[None],
            flat,
            flat[:1],
            flat[:0],
            value.new_ones(()),
            value.to("meta"),
        )
        yield from (value.double(), value.to(torch.int32), value.to(torch.float16))
        for dim in range(value.dim()):
            size = value.shape[dim]
            yield from (value.narrow(dim, 0, size // 2), value.narrow(dim, 0, 0))
            yield value.index_select(dim, torch.arange(size * 17) % max(size, 1))
        if value.dtype in (torch.int32, torch.int64):
            yield from (value * 100_000, -value - 1, value.flip(0), value + 1)
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from (0, -1, value + 1, value * 16 + 16, 2**31, -(2**62))
    elif isinstance(value, str):
        yield from ("", "?", TENSOR, "e5m2/128x128/pow2", "e4m3/1x32/e8m0", "e4m3/32x1/e8m0")
    elif isinstance(value, torch.dtype):
        yield from (torch.int8, torch.float64)
    elif isinstance(value, (list, tuple)):
        yield from ([], [*value, *value], value[1:])
        for i, item in enumerate(value):
            yield from ([*value[:i], other, *value[i + 1 :]] for other in spoiled(item))
    elif value is None:
        yield torch.rand(3)


@pytest.fixture(autouse=True)
def _huge_results_are_refused():
    """A spoiled size may ask for more memory than there is, which must not be granted."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)


CASES = {f"{name} {variant}": (name, arguments) for name, variant, arguments in all_samples()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_it_never_crashes(case):
    name, arguments = CASES[case]
    operator, refusals = getattr(ops, name).default, 0
    operator(*arguments)
    for i, value in enumerate(arguments):
        for other in spoiled(value):
            refusals += 1
            with contextlib.suppress(RuntimeError, ValueError, TypeError, IndexError, MemoryError):
                result = operator(*arguments[:i], other, *arguments[i + 1 :])
                if isinstance(result, torch.Tensor) and result.requires_grad:
                    result.sum().backward()
                refusals -= 1
    assert refusals > 0


def test_a_spoiled_table_is_named():
    table = ops._group_table(torch.tensor([4, 4, 19], dtype=torch.int32), 20)
    for x, given in ((torch.randn(0, 32), table), (torch.randn(20, 32), table * 100_000)):
        with pytest.raises(ValueError, match="not one that _group_table returned"):
            ops._grouped_quantize(x, given, 3, ROW, ROW)
