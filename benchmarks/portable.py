"""What the any-machine targets are judged on. It runs on the CPU, whatever the device."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torchfp8
from benchmarks.floors import Ceilings, cast_bytes
from benchmarks.kernels import COPY, COPY_BYTES, copy_step, measure_ceilings
from benchmarks.layers import linear_builders, race_linear, step_builders
from benchmarks.measure import Measurement, Pool, Race, Step, guarded, peak_memory
from benchmarks.rivals import OURS, TORCHAO, Rival, builders_of, compiled, converted, why_absent
from benchmarks.settings import Settings
from examples.saved_bytes import saved_bytes
from torchfp8._native import _C

QUANTIZE = "CPU tensorwise quantize, bf16"
LINEAR = "CPU Linear, fp32, forward and backward"
LINEAR_IN_BF16 = "CPU Linear, bf16, forward and backward"
OVERHEAD = "CPU host overhead"
SHARDED_OVERHEAD = "CPU host overhead under FSDP2, less its collectives"
SAVED = "Saved bytes of a Hugging Face model, bf16"
GROWTH_TIME = "CPU Linear at ten times the tokens, time"
GROWTH_MEMORY = "CPU Linear at ten times the tokens, peak memory"

DEFAULT = Rival(OURS, "tensorwise")
FUSED = Rival(OURS, "tensorwise", fuse=True)
PEER = Rival(TORCHAO, "tensorwise")
COMPILED_PEER = Rival(TORCHAO, "tensorwise", compiled=True)
FAMILIES = ("llama", "qwen3", "phi3", "gemma3_text")
TENFOLD = ", 10x the tokens"


def quantize_step(settings: Settings, rival: Rival, pool: Pool) -> Step:
    if rival.library == OURS:
        return lambda call: torchfp8.quantize(pool[call][0])
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
    from torchao.float8.float8_training_tensor import LinearMMConfig

    cast = hp_tensor_to_float8_dynamic
    cast = compiled(cast, settings.backend) if rival.compiled else cast
    config = LinearMMConfig()
    return lambda call: cast(pool[call][0], torch.float8_e4m3fn, config)


def quantize(settings: Settings) -> list[Measurement]:
    side = 4 * settings.sizes.portable_side
    pool = Pool(settings, (side, side), dtype=torch.bfloat16)
    builders = {COPY: partial(copy_step, pool)}
    rivals = (DEFAULT, PEER, COMPILED_PEER)
    builders |= builders_of(settings, rivals, lambda rival: quantize_step(settings, rival, pool))
    copy, *casts = Race(settings).run(QUANTIZE, f"{side}x{side}", builders)
    moved = cast_bytes((torchfp8.Scaling(), None), torch.bfloat16.itemsize, amax_supplied=False)
    for cast in casts:
        cast.floor = copy.value and copy.value * moved / COPY_BYTES
    return [copy, *casts]


def cube_rivals(settings: Settings) -> list[Rival]:
    recipes = dict.fromkeys((DEFAULT.recipe, *settings.recipes))
    return [Rival(), *(Rival(OURS, recipe) for recipe in recipes), PEER]


def cube(settings: Settings, ceilings: Ceilings, table: str, side: int) -> Iterator[Measurement]:
    race, rivals = Race(settings, checked=True), cube_rivals(settings)
    return race_linear(race, ceilings, table, f"{side} cubed", rivals, (side,) * 3)


def cube_in_bf16(settings: Settings, side: int) -> list[Measurement]:
    layer = nn.Linear(side, side, bias=False, dtype=torch.bfloat16)
    pool = Pool(settings, (side, side), (side, side), dtype=torch.bfloat16)
    builders = step_builders(settings, layer, cube_rivals(settings), pool)
    if not has_bf16_instructions():  # torch's own bf16 GEMM could then take minutes.
        builders = dict.fromkeys(builders, "needs AVX-512 BF16")
    return Race(settings, checked=True).run(LINEAR_IN_BF16, f"{side} cubed", builders)


def has_bf16_instructions() -> bool:
    return _C.cpu_gemm_dtype() == "bf16"


def sharded_step(side: int, rival: Rival, pool: Pool) -> Step:
    """FSDP2 has gathered the weight, and the layer is called without its hooks."""
    model = nn.Sequential(layer := nn.Linear(side, side, bias=False))
    if rival.library == OURS:
        torchfp8.convert_to_float8(model, rival.recipe, fsdp_all_gather=True)
        fully_shard(model, mesh=init_device_mesh("cpu", (1,))).unshard()

    def step(call: int) -> torch.Tensor:
        x, grad = pool[call]
        return torch.autograd.grad(model[0](x.requires_grad_()), (x, layer.weight), grad)[0]

    return step


def sharded_overhead(settings: Settings, side: int) -> list[Measurement]:
    pool = Pool(settings, (side, side), (side, side), dtype=torch.float32)
    builders = {x.name: partial(sharded_step, side, x, pool) for x in (Rival(), DEFAULT)}
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        return Race(settings).run(SHARDED_OVERHEAD, f"{side} cubed", builders)
    finally:
        dist.destroy_process_group()


def growth(settings: Settings, ceilings: Ceilings) -> Iterator[Measurement]:
    side, rivals = settings.sizes.portable_side, (Rival(), DEFAULT)
    builders, floors = {}, {}
    for suffix, shape in (("", (side, side, side)), (TENFOLD, (10 * side, side, side))):
        for rival, build in zip(
            rivals, linear_builders(settings, rivals, shape).values(), strict=True
        ):
            builders[rival.name + suffix] = build
            floors[rival.name + suffix] = ceilings.linear(settings, shape, rival.recipe)
    race, case = Race(settings), f"{side} cubed"
    for result in race.run(GROWTH_TIME, case, builders):
        result.floor = floors[result.rival]
        yield result
    yield from peak_memory(GROWTH_MEMORY, case, race)


def model_saved_bytes(family: str, rival: Rival, tokens: int) -> int:
    from transformers import AutoConfig, AutoModelForCausalLM

    # Llama-3-8B's proportions, down to about one width of vocabulary for each layer.
    config = AutoConfig.for_model(
        family,
        hidden_size=256,
        intermediate_size=896,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=64,
        vocab_size=512,
        pad_token_id=0,
        use_cache=False,
    )
    model = AutoModelForCausalLM.from_config(config).bfloat16().train()
    if rival.fuse:
        torchfp8.convert_to_float8(model, rival.recipe, fuse_loss=True)
    else:
        model.model = converted(model.model, rival, emulate=True)  # All but the output head.
    text = torch.randint(config.vocab_size, (1, tokens))
    return saved_bytes(model, text, labels=text)


def saved(settings: Settings) -> Iterator[Measurement]:
    tokens = settings.sizes.portable_side // 2
    for family, rival in product(FAMILIES, (Rival(), DEFAULT, FUSED, PEER)):
        result = Measurement(SAVED, f"{family}, {tokens} tokens", rival.name, "B")
        result.skipped = why_absent(rival, settings)
        if result.skipped is None:
            with guarded(result):
                result.value = model_saved_bytes(family, rival, tokens)
        yield result


def any_machine(settings: Settings, ceilings: Ceilings) -> Iterator[Measurement]:
    if settings.device.type != "cpu":
        settings = settings.on_cpu()
        ceilings = measure_ceilings(settings)
    yield from quantize(settings)
    yield from cube(settings, ceilings, LINEAR, 2 * settings.sizes.portable_side)
    yield from cube_in_bf16(settings, 2 * settings.sizes.portable_side)
    yield from cube(settings, ceilings, OVERHEAD, 16)
    yield from sharded_overhead(settings, 16)
    yield from saved(settings)
    yield from growth(settings, ceilings)
