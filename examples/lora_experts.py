"""Trains LoRA on an FP8 mixture's attention and experts under FSDP2, and exports it as FP8.

    torchrun --nproc-per-node 2 examples/lora_experts.py MODEL

Run it again with more --steps, and it resumes.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from corpus import CorpusError, read_text
from finetune import held_out_loss, loss_of, split_sequences
from options import TEXT_HELP, positive
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoTokenizer

import torchfp8

# Runs in a process of its own, where importing torchfp8 fails.
EVALUATE = """
import sys
sys.modules["torchfp8"] = None
import torch
from transformers import AutoConfig, AutoModelForCausalLM
config = AutoConfig.from_pretrained(sys.argv[1])
config.quantization_config["dequantize"] = True  # Else, beside a GPU, it wants its own kernels.
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], config=config).requires_grad_(False)
rows = torch.tensor([[[*map(int, line.split())]] for line in sys.stdin])
loss = sum(model(input_ids=row, labels=row).loss for row in rows) / len(rows)
print(f"Held-out loss of the export, without torchfp8: {loss:.4f}")
"""


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="an FP8 checkpoint's folder, or its name on the Hub")
    add("--scheme", choices=("block", "row", "mx"), default="block", help="default: %(default)s")
    add("--text", type=Path, metavar="PATH", help=TEXT_HELP)
    add("--output", type=Path, default=Path("out/lora-experts"), help="default: %(default)s")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--steps", type=positive, default=20, help="in all, with those of earlier runs")
    add("--batch", type=positive, default=2, help="sequences in a rank's step")
    add("--length", type=positive, default=128, help="tokens in a sequence")
    add("--eval-sequences", type=positive, default=16)
    add("--learning-rate", type=float, default=1e-3)
    return parser


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def adapted_and_sharded(model: nn.Module, device: str) -> nn.Module:
    """Only each rank's shard of the FP8 bytes reaches its GPU."""
    layers = model.get_decoder().layers
    lora = peft.LoraConfig(
        target_modules=r".*\.self_attn\.\w+_proj",
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    torch.manual_seed(0)
    model = peft.get_peft_model(model, lora)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    return model


def train(model: nn.Module, sequences: Tensor, options: argparse.Namespace) -> None:
    """Its checkpoints hold only the adapters and their optimizer."""
    adapters = {name: x for name, x in model.named_parameters() if x.requires_grad}
    optimizer = torch.optim.AdamW(adapters.values(), lr=options.learning_rate)
    # An interrupted save has no .metadata.
    saved = [int(x.parent.name[5:]) for x in options.output.glob("step-*/.metadata")]
    if done := max(saved, default=0):
        state = {"adapters": adapters, "optimizer": get_optimizer_state_dict(model, optimizer)}
        dcp.load(state, checkpoint_id=options.output / f"step-{done}")
        set_optimizer_state_dict(model, optimizer, state["optimizer"])
        say(f"Resumed after step {done}")
    model.train()
    for step in range(done + 1, options.steps + 1):
        draws = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
        rows = torch.randint(len(sequences), (options.batch,), generator=draws)
        (loss := loss_of(model, sequences[rows])).backward()
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step}: loss {loss.item():.4f}")
        if step % 10 == 0 or step == options.steps:
            state = {"adapters": adapters, "optimizer": get_optimizer_state_dict(model, optimizer)}
            dcp.save(state, checkpoint_id=options.output / f"step-{step}")


def run(options: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(read_text(options.text), verbose=False).input_ids
    training, held_out = split_sequences(tokens, options.length, options.eval_sequences)
    model = adapted_and_sharded(torchfp8.hf.load(options.model), options.device)

    def report(when: str) -> None:
        say(f"Held-out loss {when}: {held_out_loss(model, held_out, options.batch):.4f}")
        model.reshard()  # Without a backward pass, FSDP2 leaves the root gathered.

    report("before")
    train(model, training, options)
    report("after")
    torchfp8.hf.export(model, fp8 := options.output / "fp8", scheme=options.scheme, overwrite=True)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(fp8)
        lines = "\n".join(" ".join(map(str, row)) for row in held_out.tolist())
        subprocess.run([sys.executable, "-c", EVALUATE, fp8], input=lines, text=True, check=True)


def main() -> None:
    parser = argument_parser()
    options = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error(f"start it with torchrun: torchrun --nproc-per-node 2 {parser.prog} MODEL")
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    try:
        run(options)
    except (CorpusError, OSError) as error:
        parser.error(str(error))
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
