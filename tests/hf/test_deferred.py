"""Code that runs on deferred tensors gives what it gives on ordinary ones."""

import random

import pytest
import torch
from support import assert_identical

pytest.importorskip("transformers")
from torchfp8._scaling import Scaling
from torchfp8._tensor.form import Form
from torchfp8._tensor.stored import store
from torchfp8._tensor.wrapper import values_of
from torchfp8.hf._merging import formula
from torchfp8.hf._merging.adapted import Decoded
from torchfp8.hf._merging.deferred import Deferred, Deferring


@pytest.fixture(autouse=True)
def small_bands(monkeypatch):
    monkeypatch.setattr(formula, "SMALL", 24)
    monkeypatch.setattr("torchfp8.hf._merging.operators._SHORT_PRODUCT", 4)


def deferred(x):
    (values := formula.Held(x)).weight_depth = 0
    return Deferred.of(formula.Layout.of(x), values)


def integers(rng, *shape):
    generator = torch.Generator().manual_seed(rng.randrange(2**30))
    return torch.randint(-2, 3, shape, generator=generator).double()


def reshaped(rng, x):
    shape, rest = [], x.numel()
    for _ in range(rng.randrange(3)):
        shape.append(rng.choice([n for n in range(1, rest + 1) if rest % n == 0]))
        rest //= shape[-1]
    return x.reshape(*shape, rest)


def like(rng, x, pool):
    """Something that broadcasts to `x`, and shares no memory with it."""
    if (others := [y for y in pool if y.shape == x.shape]) and rng.random() < 0.5:
        return rng.choice(others).clone()
    return integers(rng, *[rng.choice([1, n]) for n in x.shape[rng.randrange(x.dim()) :]])


def assigned(x, values):
    (x := x.detach()).data = values
    values += 1
    return x


def places(rng, shape, count=5):
    """Of different elements, as [dimension, count]."""
    flat = rng.sample(range(shape.numel()), min(count, shape.numel()))
    return torch.stack(torch.unravel_index(torch.tensor(flat), shape))


def put(rng, x):
    at = places(rng, x.shape)
    at[0] -= rng.choice([0, 0, len(x)])
    return x.index_put_(tuple(at), integers(rng, rng.choice([1, at.shape[1]])), rng.random() < 0.5)


def put_rows(rng, x):
    rows = torch.tensor(rng.sample(range(len(x)), rng.randint(1, len(x))))
    return x.index_put_((rows,), x[rows].flip(0) + integers(rng, *x.shape[1:]))


def sparse(rng, x):
    at = places(rng, x.shape).repeat(1, 2)
    return torch.sparse_coo_tensor(at, integers(rng, at.shape[1]), x.shape, check_invariants=True)


def window(rng, x, dim):
    first = rng.randrange(-x.shape[dim], x.shape[dim])
    end = rng.choice([None, 99, first % x.shape[dim] + 3])
    return x[(slice(None),) * dim + (slice(first, end, rng.choice([1, 1, 2])),)]


def upsampled(rng, x):
    images, size = x.reshape(1, -1, *x.shape[-2:]), rng.randint(1, 4)
    filters = integers(rng, images.shape[1], 2, *[size] * min(x.dim(), 2))
    return [torch.conv_transpose1d, torch.conv_transpose2d][x.dim() > 1](images, filters, stride=2)


def rounded(x):
    return x.mul(8).add(0.123).floor()


# Each takes the generator, a tensor, one of its dimensions, and all the tensors so far.
STEPS = [
    lambda rng, x, dim, pool: reshaped(rng, x),
    lambda rng, x, dim, pool: x.permute(rng.sample(range(x.dim()), x.dim())),
    lambda rng, x, dim, pool: x.transpose(dim, -1).contiguous(),
    lambda rng, x, dim, pool: x.unsqueeze(dim).select(dim + 1, rng.randrange(x.shape[dim])),
    lambda rng, x, dim, pool: x.chunk(2, dim)[-1],
    lambda rng, x, dim, pool: x.narrow(dim, x.shape[dim] // 2, 1).squeeze(dim)[None],
    lambda rng, x, dim, pool: x[(slice(None),) * dim + ([-1, 0, 0],)],
    lambda rng, x, dim, pool: x.index_copy(dim, torch.tensor([0]), x.narrow(dim, -1, 1) + 1),
    lambda rng, x, dim, pool: x - like(rng, x, pool),
    lambda rng, x, dim, pool: x.data.add_(like(rng, x, pool)),
    lambda rng, x, dim, pool: x.copy_(like(rng, x, pool)),
    lambda rng, x, dim, pool: x.mul_(-1),
    lambda rng, x, dim, pool: x.cumsum_(dim),
    lambda rng, x, dim, pool: torch.neg(like(rng, x, pool).expand(x.shape), out=x),
    lambda rng, x, dim, pool: x @ integers(rng, x.shape[-1], rng.randint(1, 9)),
    lambda rng, x, dim, pool: x @ x.mT if x.dim() > 1 and x.shape[-2] < 30 else x,
    lambda rng, x, dim, pool: x.norm(1, dim, keepdim=x.dim() == 1 or rng.random() < 0.5),
    lambda rng, x, dim, pool: rounded(torch.fft.fft(x, dim=dim).conj().imag),
    lambda rng, x, dim, pool: x.float().double(),
    lambda rng, x, dim, pool: integers(rng, 12, 1) * integers(rng, 1, 10),
    lambda rng, x, dim, pool: torch.eye(9, dtype=x.dtype),
    lambda rng, x, dim, pool: torch.diag(x.flatten()[:10]),
    lambda rng, x, dim, pool: torch.block_diag(*integers(rng, 4, 3, 2)),
    lambda rng, x, dim, pool: (x @ integers(rng, x.shape[-1]))[None],
    lambda rng, x, dim, pool: assigned(x, integers(rng, *x.shape)),
    lambda rng, x, dim, pool: window(rng, x, dim),
    lambda rng, x, dim, pool: x.unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:]) + 1,
    lambda rng, x, dim, pool: torch.zeros(7, 9, dtype=x.dtype),
    lambda rng, x, dim, pool: put(rng, x),
    lambda rng, x, dim, pool: put_rows(rng, x),
    lambda rng, x, dim, pool: x.flatten().scatter_add_(0, torch.tensor([0, 0]), integers(rng, 2)),
    lambda rng, x, dim, pool: x.add_(sparse(rng, x), alpha=2),
    lambda rng, x, dim, pool: sparse(rng, x).to_dense(),
    lambda rng, x, dim, pool: rounded(torch.fft.ifft2(x.reshape(len(x), -1), norm="forward").real),
    lambda rng, x, dim, pool: upsampled(rng, x) if x.numel() < 200 else x,
    lambda rng, x, dim, pool: torch.stack([x, -x], dim - x.dim()),
    lambda rng, x, dim, pool: torch.cat([x, -window(rng, x, dim)], dim),
    lambda rng, x, dim, pool: (
        integers(rng, 9, 6) @ (integers(rng, 6, len(x)) @ x.reshape(len(x), -1))
    ),
]


def run(seed, pool):
    rng = random.Random(seed)
    for _ in range(10):
        x = rng.choice(pool[-4:])
        pool.append(rng.choice(STEPS)(rng, x, rng.randrange(x.dim()), pool))
    return pool


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("first_seed", range(0, 300, 50))
def test_random_programs_with_views_and_writes(first_seed):
    for seed in range(first_seed, first_seed + 50):
        given = [integers(random.Random(seed), *shape) for shape in ((12, 10), (4, 6, 5))]
        before = [x.clone() for x in given]
        expected = run(seed, [x.clone() for x in given])
        with Deferring():
            got = run(seed, list(map(deferred, given)))
        torch.testing.assert_close(list(map(values_of, got)), expected, rtol=1e-9, atol=0)
        assert_identical(given, before)


def test_a_chain_of_products_may_end_in_a_vector():
    x, v = integers(random.Random(0), 40, 30), integers(random.Random(1), 30)
    with Deferring():
        got = deferred(x).T @ (deferred(x) @ v)
    assert_identical(values_of(got), x.T @ (x @ v))


def test_an_index_past_the_end_is_an_error():
    with pytest.raises(IndexError):
        values_of(deferred(torch.ones(64)).index_put_((torch.tensor([64]),), torch.ones(1)))


@pytest.mark.parametrize("change", [torch.Tensor.t_, lambda x: x.as_strided((2, 2), (1, 3))])
def test_code_that_depends_on_memory_is_refused(change):
    with pytest.raises(NotImplementedError, match="merge_and_unload"):
        change(deferred(torch.ones(8, 8)))


@pytest.mark.parametrize("is_written", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(300, 200), (3, 100, 72)])
@pytest.mark.parametrize(
    "scaling",
    [Scaling(tile=x) for x in ((0, 0), (1, 0), (128, 128))]
    + [Scaling(tile=(1, 32), rounding="e8m0")],
)
def test_a_stored_weight_is_decoded_in_parts_as_it_is_whole(scaling, shape, transposed, is_written):
    form = Form(scaling, shape, transposed)
    weight = store(torch.randn(form.shown_shape).exp(), form)
    if is_written:
        with pytest.warns(UserWarning, match="was changed"):
            weight += 0.1
    assert_identical(Decoded(weight).values(), weight.decoded())
    box = tuple(range(size // 2 + 1, size) for size in weight.shape)
    part = formula.part_of(weight.decoded(), Decoded(weight).box, box)
    assert_identical(Decoded(weight).values(box), part)
