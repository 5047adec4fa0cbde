"""Trains the demo's model in FP8 with FSDP2 and optional tensor parallelism. Run it by torchrun.

With --checkpoints it saves as it goes, and the same command resumes from the latest save.
"""

import argparse
import itertools
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from corpus import Corpus, CorpusError, read_text
from llama import Llama, next_token_loss
from options import PRESETS, TEXT_HELP, positive
from setups import SETUPS, Setup, learning_rate_share
from sharding import apply_fsdp, apply_tensor_parallel
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy

import torchfp8

STEPS_PER_LINE = 10


def build_model(setup: Setup, arguments: argparse.Namespace, mesh: DeviceMesh) -> Llama:
    """Converts first, then parallelizes. No rank ever holds the whole model."""
    with torch.device("meta"):
        model = Llama(setup.model)
    torchfp8.convert_to_float8(
        model,
        arguments.recipe,
        filter_fn=lambda _, name: name != "output",
        fsdp_all_gather=True,
        fuse=arguments.fuse or None,
    )
    if mesh["tp"].size() > 1:
        apply_tensor_parallel(model, mesh["tp"])
    if arguments.compile:
        for block in model.layers:
            block.compile()
    on_gpu = mesh.device_type == "cuda"
    policy = MixedPrecisionPolicy(torch.bfloat16 if on_gpu else None, reduce_dtype=torch.float32)
    apply_fsdp(model, mesh["dp"], policy)
    model.to_empty(device=mesh.device_type)
    # On GPUs, DTensor gives each shard its part of one random stream. On CPUs it does not.
    torch.manual_seed(0 if on_gpu else dist.get_rank())
    model.init_weights()
    return model


def training_state(model: Llama, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    weights, moments = get_state_dict(model, optimizer)
    # Every rank has the same delayed histories, so the checkpoint keeps one copy.
    return {"model": weights, "optimizer": moments, "scaling": torchfp8.scaling_state_dict(model)}


def resume(model: Llama, optimizer: torch.optim.Optimizer, folder: Path) -> int:
    """Loads the latest whole checkpoint, if any, and returns the number of steps before it."""
    # torch writes .metadata last, so a save that was interrupted has none.
    names = (path.parent.name.removeprefix("step-") for path in folder.glob("step-*/.metadata"))
    done = max(map(int, filter(str.isdecimal, names)), default=0)
    if done:
        state = training_state(model, optimizer)
        dcp.load(state, checkpoint_id=folder / f"step-{done}")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        torchfp8.load_scaling_state_dict(model, state["scaling"])
        say(f"Resumed from {folder / f'step-{done}'}")
    return done


def train(setup: Setup, corpus: Corpus, arguments: argparse.Namespace, mesh: DeviceMesh) -> None:
    model, folder = build_model(setup, arguments, mesh), arguments.checkpoints
    say(torchfp8.summary(model))
    optimizer = torch.optim.AdamW(model.parameters(), setup.learning_rate, (0.9, 0.95))
    done = resume(model, optimizer, folder) if folder else 0
    # The ranks of one tensor-parallel group share a batch.
    batches = corpus.training_batches(setup.sequences, mesh["dp"].get_local_rank())

    for step, batch in enumerate(itertools.islice(batches, done, setup.steps), done + 1):
        inputs, targets = (tokens.to(mesh.device_type) for tokens in batch)
        share = learning_rate_share(step - 1, setup.steps)
        optimizer.param_groups[0]["lr"] = setup.learning_rate * share
        loss = next_token_loss(model(inputs), targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torchfp8.precompute_scales(model)

        if step % STEPS_PER_LINE == 0 or step == setup.steps:
            mean = loss.detach() / dist.get_world_size()
            dist.all_reduce(mean)
            say(f"step {step}: loss {mean.item():.6f}")
        if folder and (step % arguments.save_every == 0 or step == setup.steps):
            dcp.save(training_state(model, optimizer), checkpoint_id=folder / f"step-{step}")


def say(message: object) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tp", type=positive, default=1, metavar="N", help="ranks in a tensor-parallel group")
    add("--recipe", choices=PRESETS, default="tensorwise")
    add("--text", type=Path, metavar="PATH", help=TEXT_HELP)
    add("--steps", type=positive, help=", ".join(f"{s.steps} on {d}" for d, s in SETUPS.items()))
    add("--checkpoints", type=Path, metavar="DIR", help="where to save, and to resume from")
    add("--save-every", type=positive, default=100, metavar="STEPS", help="default: %(default)s")
    add("--fuse", action="store_true", help="also fuse the norms and MLPs")
    add("--compile", action="store_true", help="compile each block")
    add("--device", choices=SETUPS, default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def main() -> None:
    parser = argument_parser()
    arguments = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error(f"start it with torchrun: torchrun --nproc-per-node 2 {parser.prog}")
    setup, ranks, tp = SETUPS[arguments.device], int(os.environ["WORLD_SIZE"]), arguments.tp
    setup = replace(setup, steps=arguments.steps or setup.steps)
    if ranks % tp or setup.model.kv_heads % tp:
        parser.error(f"--tp {tp} must divide {ranks} ranks and {setup.model.kv_heads} key heads.")
    if arguments.device == "cuda":
        needed, found = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
        if found < needed:
            parser.error(f"{needed} ranks need a GPU each, and torch finds {found}.")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    try:
        corpus = Corpus(read_text(arguments.text), setup.length)
        if arguments.checkpoints:
            arguments.checkpoints.mkdir(parents=True, exist_ok=True)
    except (CorpusError, OSError) as error:
        parser.error(str(error))

    dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    mesh = init_device_mesh(arguments.device, (ranks // tp, tp), mesh_dim_names=("dp", "tp"))
    train(setup, corpus, arguments, mesh)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
