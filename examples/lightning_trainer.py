"""Trains a small network in FP8 with Lightning's Trainer. Only the `plugins=` line is about FP8."""

import argparse
from collections.abc import Sequence

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import torchfp8
from torchfp8.lightning import Float8Precision

FEATURES = 64


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(
            nn.LayerNorm(FEATURES), nn.Linear(FEATURES, 256), nn.GELU(), nn.Linear(256, FEATURES)
        )

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        x, target = batch
        return nn.functional.mse_loss(self.network(x), target)

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def make_data(samples: int) -> DataLoader:
    x = torch.randn(samples, FEATURES)
    return DataLoader(TensorDataset(x, x.roll(1, dims=1).tanh()), batch_size=128)


def main(argv: Sequence[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="tensorwise")
    parser.add_argument("--accelerator", default="auto")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args(argv)

    torch.manual_seed(0)
    model, training, validation = Regression(), make_data(4096), make_data(512)
    trainer = lightning.Trainer(
        plugins=Float8Precision(weights_dtype=torch.bfloat16, recipe=arguments.recipe),
        accelerator=arguments.accelerator,
        devices=arguments.devices,
        max_steps=arguments.steps,
        logger=False,
        enable_checkpointing=False,
    )
    before = trainer.validate(model, validation, verbose=False)[0]["loss"]
    trainer.fit(model, training, validation)
    after = trainer.validate(model, validation, verbose=False)[0]["loss"]
    trainer.print(f"{torchfp8.summary(model)}\nValidation loss: {before:.4f} -> {after:.4f}")
    return before, after


if __name__ == "__main__":
    main()
