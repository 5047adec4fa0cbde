"""A tiny LightningModule, for whichever of Lightning's packages a test names."""

import importlib

import torch
from torch import nn
from torch.utils.data import DataLoader

WIDTH = 32


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(WIDTH, 48), nn.LayerNorm(48), nn.Linear(48, 17), nn.GELU(), nn.Linear(17, 3)
    )


def batches():
    """Each batch is smaller in magnitude than the last, so that delayed scales lag."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(32, WIDTH, generator=generator) * torch.linspace(1.5, 0.5, 32)[:, None]
    return DataLoader(list(zip(x, x[:, :3], strict=True)), batch_size=8)


def loss_of(model, batch):
    x, target = batch
    return nn.functional.mse_loss(model(x).float(), target.float())


def module_class(package):
    class Regression(importlib.import_module(package).LightningModule):
        def __init__(self, **optimizer_options):
            super().__init__()
            self.network = network()
            self.optimizer_options = optimizer_options
            self.losses = []

        def training_step(self, batch):
            loss = loss_of(self.network, batch)
            self.losses.append(loss.item())
            return loss

        def validation_step(self, batch):
            self.log("loss", loss_of(self.network, batch))

        def predict_step(self, batch):
            return self.network(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(
                self.parameters(), lr=0.1, momentum=0.5, **self.optimizer_options
            )

    return Regression


def make_trainer(package, plugin, device, **options):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    options = {"devices": 1, **quiet, **options}
    return importlib.import_module(package).Trainer(plugins=plugin, accelerator=device, **options)
