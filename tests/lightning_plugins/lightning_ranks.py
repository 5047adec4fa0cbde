"""Runs on each of two ranks. One launch serves every strategy, as starting is most of the cost."""

import sys
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
from lightning_models import batches, loss_of, make_trainer, module_class, network
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import torchfp8
from torchfp8.lightning import FabricFloat8Precision, Float8Precision

PACKAGE = "lightning.pytorch"
FSDP2 = {"data_parallel_size": 2, "tensor_parallel_size": 1}
BF16 = {"weights_dtype": torch.bfloat16, "recipe": "delayed"}


def shard(model, device_mesh):
    for module in (model[0], model):
        fully_shard(module, mesh=device_mesh["data_parallel"])
    return model


class Sharded(module_class(PACKAGE)):
    def configure_model(self):
        shard(self.network, self.device_mesh)


class Gathered(Sharded):
    def configure_model(self):
        torchfp8.convert_to_float8(self.network, "delayed", fsdp_all_gather=True)
        super().configure_model()


def fit(model, options, epochs, checkpoint=None):
    sharded = isinstance(model, Sharded)
    strategy = lightning.pytorch.strategies.ModelParallelStrategy(**FSDP2) if sharded else "ddp"
    plugin = Float8Precision(**options)
    trainer = make_trainer(PACKAGE, plugin, DEVICE, devices=2, strategy=strategy, max_epochs=epochs)
    trainer.fit(model, batches(), ckpt_path=checkpoint)
    return trainer


def check_layer(layer, sharded):
    assert isinstance(layer, torchfp8.Float8Linear)
    assert isinstance(layer.weight, DTensor) == sharded
    if not sharded:
        theirs = layer.weight.detach().clone()
        dist.broadcast(theirs, src=0)
        assert torch.equal(theirs, layer.weight)


def check_trainer(cls, options):
    whole, resumed = cls(), cls()
    fit(whole, options, epochs=6)
    check_layer(whole.network[0].to(DEVICE), sharded=issubclass(cls, Sharded))
    assert sum(whole.losses[-2:]) < sum(whole.losses[:2]) / 2, whole.losses
    checkpoint = FOLDER / f"{cls.__name__}-{options['weights_dtype']}"
    fit(cls(), options, epochs=3).save_checkpoint(checkpoint)
    fit(resumed, options, epochs=6, checkpoint=checkpoint)
    assert resumed.losses == whole.losses[6:], (cls, resumed.losses, whole.losses)


def check_fabric(strategy):
    plugin = FabricFloat8Precision(**BF16)
    fabric = lightning.Fabric(accelerator=DEVICE, devices=2, strategy=strategy, plugins=plugin)
    fabric.launch()
    model = fabric.setup(network())
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), lr=0.1))
    batch = fabric.to_device(list(batches())[fabric.global_rank])
    losses = []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(loss_of(model, batch))
        fabric.backward(losses[-1])
        optimizer.step()
    assert losses[-1] < losses[0] / 2, losses
    check_layer(model.module[0], sharded=strategy != "ddp")


if __name__ == "__main__":
    DEVICE, FOLDER = sys.argv[1], Path(sys.argv[2])
    check_trainer(module_class(PACKAGE), BF16)
    check_trainer(Sharded, BF16)
    check_trainer(
        Sharded, BF16 | {"weights_dtype": torch.float32, "fallback_compute_dtype": torch.half}
    )
    check_trainer(Gathered, BF16)
    check_fabric("ddp")
    check_fabric(lightning.fabric.strategies.ModelParallelStrategy(shard, **FSDP2))
    dist.destroy_process_group()
