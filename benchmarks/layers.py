"""Forward and backward of modules: Linears, a whole block, the size sweep and host time."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from torch import Tensor, nn

from benchmarks.floors import Ceilings
from benchmarks.measure import Measurement, Pool, Race, Step, peak_memory
from benchmarks.rivals import OURS, Rival, lineup, training_step
from benchmarks.settings import Settings
from examples.llama import Block, rotary_table

LINEARS = "Linear, forward and backward"
BLOCK = "Block, forward and backward"
BLOCK_MEMORY = "Block, peak memory beyond weights and inputs"
SWEEP = "Square Linear by width, eager"
HOST = "Host time of a Linear's forward and backward"

HOST_SIDE = 128  # The least that every rival takes.


def step_builders(
    settings: Settings, module: nn.Module, rivals: Iterable[Rival], pool: Pool, *constants: Tensor
) -> dict[str, Callable[[], Step]]:
    return {
        rival.name: partial(training_step, settings, module, rival, pool, *constants)
        for rival in rivals
    }


def linear_builders(
    settings: Settings, rivals: Iterable[Rival], tokens: int, inputs: int, outputs: int
) -> dict[str, Callable[[], Step]]:
    layer = nn.Linear(inputs, outputs, bias=False, device=settings.device, dtype=settings.dtype)
    return step_builders(
        settings, layer, rivals, Pool(settings, (tokens, inputs), (tokens, outputs))
    )


def race_linear(
    settings: Settings,
    ceilings: Ceilings,
    table: str,
    case: str,
    rivals: list[Rival],
    features: tuple[int, int],
) -> Iterator[Measurement]:
    builders = linear_builders(settings, rivals, settings.sizes.tokens, *features)
    results = Race(settings, checked=True).run(table, case, builders)
    for rival, result in zip(rivals, results, strict=True):
        result.floor = ceilings.linear(settings, features, rival.recipe)
        yield result


def linears(settings: Settings, ceilings: Ceilings) -> Iterator[Measurement]:
    for name, features in settings.linear_shapes().items():
        case = f"{name} {settings.sizes.tokens}x{features[0]} to {features[1]}"
        yield from race_linear(settings, ceilings, LINEARS, case, list(lineup(settings)), features)


def sweep(settings: Settings, ceilings: Ceilings) -> Iterator[Measurement]:
    rivals = [Rival(), *(Rival(OURS, recipe) for recipe in settings.recipes)]
    for width in settings.sizes.sweep_widths:
        yield from race_linear(settings, ceilings, SWEEP, str(width), rivals, (width, width))


def host(settings: Settings, _: Ceilings) -> Iterator[Measurement]:
    builders = linear_builders(settings, lineup(settings), HOST_SIDE, HOST_SIDE, HOST_SIDE)
    yield from Race(settings, host=True).run(HOST, f"{HOST_SIDE} cubed", builders)


def block(settings: Settings, ceilings: Ceilings) -> Iterator[Measurement]:
    sizes, rivals = settings.sizes, list(lineup(settings, fuse=True))
    with settings.device:
        module = Block(sizes.block).to(settings.dtype)
    shape = (sizes.sequences, sizes.length, sizes.block.dim)
    rotary = rotary_table(sizes.block, sizes.length, settings.device).to(settings.dtype)
    builders = step_builders(settings, module, rivals, Pool(settings, shape, shape), rotary)

    race, case = Race(settings, checked=True), "x".join(map(str, shape))
    for rival, result in zip(rivals, race.run(BLOCK, case, builders), strict=True):
        result.floor = ceilings.block(settings, rival.recipe)
        yield result
    yield from peak_memory(BLOCK_MEMORY, case, race)
