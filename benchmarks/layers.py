"""Forward and backward of modules: Linears, a whole block, the size sweep and host time."""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from benchmarks.floors import Ceilings, LinearShape
from benchmarks.measure import Builder, Measurement, Pool, Race, peak_memory
from benchmarks.rivals import OURS, Rival, builders_of, lineup, training_step
from benchmarks.settings import Settings
from examples.stock_llama import Block

LINEARS = "Linear, forward and backward"
BLOCK = "Block, forward and backward"
BLOCK_MEMORY = "Block, peak memory beyond weights and inputs"
SWEEP = "Square Linear by width, eager"
HOST = "Host time of a Linear's forward and backward"

HOST_SIDE = 128  # The least that every rival takes.


def step_builders(
    settings: Settings, module: nn.Module, rivals: Iterable[Rival], pool: Pool, *constants: Tensor
) -> dict[str, Builder]:
    return builders_of(
        settings, rivals, lambda rival: training_step(settings, module, rival, pool, *constants)
    )


def linear_builders(
    settings: Settings, rivals: Iterable[Rival], shape: LinearShape
) -> dict[str, Builder]:
    tokens, inputs, outputs = shape
    layer = nn.Linear(inputs, outputs, bias=False, device=settings.device, dtype=settings.dtype)
    return step_builders(
        settings, layer, rivals, Pool(settings, (tokens, inputs), (tokens, outputs))
    )


def race_linear(
    race: Race, ceilings: Ceilings, table: str, case: str, rivals: list[Rival], shape: LinearShape
) -> Iterator[Measurement]:
    results = race.run(table, case, linear_builders(race.settings, rivals, shape))
    for rival, result in zip(rivals, results, strict=True):
        result.floor = ceilings.linear(race.settings, shape, rival.recipe)
        yield result


def linears(settings: Settings, ceilings: Ceilings) -> Iterator[Measurement]:
    rivals = lineup(settings)
    for name, features in settings.linear_shapes().items():
        shape = (settings.sizes.tokens, *features)
        case = "{} {}x{} to {}".format(name, *shape)
        yield from race_linear(Race(settings, checked=True), ceilings, LINEARS, case, rivals, shape)


def sweep(settings: Settings, ceilings: Ceilings) -> Iterator[Measurement]:
    rivals = [Rival(), *(Rival(OURS, recipe) for recipe in settings.recipes)]
    for width in settings.sizes.sweep_widths:
        race, shape = Race(settings, checked=True), (settings.sizes.tokens, width, width)
        yield from race_linear(race, ceilings, SWEEP, str(width), rivals, shape)


def host(settings: Settings, ceilings: Ceilings) -> Iterator[Measurement]:
    race, case = Race(settings, host=True), f"{HOST_SIDE} cubed"
    yield from race_linear(race, ceilings, HOST, case, lineup(settings), (HOST_SIDE,) * 3)


def block(settings: Settings, ceilings: Ceilings) -> Iterator[Measurement]:
    sizes, rivals = settings.sizes, lineup(settings)
    with settings.device:
        module = Block(sizes.block).to(settings.dtype)
    shape = (sizes.sequences, sizes.length, sizes.block.dim)
    pool = Pool(settings, shape, shape)
    builders = step_builders(settings, module, rivals, pool, *module.tables(pool[0][0]))

    race, case = Race(settings, checked=True), "x".join(map(str, shape))
    for rival, result in zip(rivals, race.run(BLOCK, case, builders), strict=True):
        result.floor = ceilings.block(settings, rival.recipe)
        yield result
    yield from peak_memory(BLOCK_MEMORY, case, race)
