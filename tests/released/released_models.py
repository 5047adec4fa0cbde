"""The classes that the stored files name, and the steps whose results they hold.

The files refer to this module and its classes by name, so none may be renamed.
"""

from collections import OrderedDict
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

FILES = Path(__file__).parent / "files"
FILES_2 = FILES.with_name("files_2")
WIDTH = 16


class WrittenOutNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.epsilon = nn.Parameter(torch.rand(WIDTH) + 0.5), 1e-6

    def forward(self, x):
        wide = x.to(torch.float32)
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.epsilon)
        return self.weight * wide.to(x.dtype)


class GatedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.activation = nn.SiLU()

    def forward(self, x):
        return self.down(self.activation(self.gate(x)) * self.up(x))


class Siblings(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.left(x) * self.right(x)


class CallsSuper(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class CallsFunctional(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, self.bias) * 2


class Attends(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True, **options)

    def forward(self, x):
        memory = x.repeat(1, 1, self.attention.kdim // WIDTH)
        return self.attention(x, memory, memory)[0]


class OwnExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, WIDTH, WIDTH) / 4)

    def forward(self, x):
        offsets = torch.tensor([1, 1, 4], dtype=torch.int32)
        return torch._grouped_mm(x.flatten(0, 1), self.weight.mT, offsets).view_as(x)


class OnEmbeddings(nn.Module):
    """Lets `step` train a transformers language model, by its own loss."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        labels = torch.tensor([[3, 20], [7, 1]])
        output = self.model(inputs_embeds=x, labels=labels, use_cache=False)
        return x * output.loss


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH))


def with_every_role():
    """Only `body` is a layer that conversion takes by default."""
    sides = {"body": (WIDTH, WIDTH), "narrow": (WIDTH, 4), "wide": (4, WIDTH)}
    sides |= {"router": (WIDTH, WIDTH), "lm_head": (WIDTH, WIDTH)}
    return nn.Sequential(OrderedDict((name, nn.Linear(*each)) for name, each in sides.items()))


def language_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": 32}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2))


def mixture():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return MixtralForCausalLM(
        MixtralConfig(**sizes, **heads, num_hidden_layers=1, num_local_experts=2)
    )


def batch(magnitude=1.0):
    """The same values on every version of torch, which a random generator does not promise."""
    return magnitude * (torch.arange(4.0 * WIDTH) * 37 % 61 - 30).view(2, 2, WIDTH) / 19


def step(model, magnitude=1.0):
    """The output and the input's gradient. The parameters' gradients are left on them."""
    x = batch(magnitude).requires_grad_()
    output = model(x)
    (output * batch().flip(-1)).sum().backward()
    return [output.detach(), x.grad]


def fit(plugin, epochs, resume=None):
    """The trainer, after training `mlp()`, and each step's loss."""
    import lightning

    losses = []

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = mlp()

        def training_step(self, x):
            loss = F.mse_loss(self.network(x), x.flip(-1))
            losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)

    extras = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = lightning.Trainer(
        plugins=plugin, accelerator="cpu", max_epochs=epochs, **dict.fromkeys(extras, False)
    )
    # The smaller batch comes first, so a resumed run's first scale is the stored history's.
    batches = torch.utils.data.DataLoader([batch(1.0), batch(1.7)], batch_size=None)
    trainer.fit(Regression(), batches, ckpt_path=resume)
    return trainer, losses


def train(callback, folder, resume=None):
    """Each step's loss, from transformers' Trainer. It saves a checkpoint after 2 of 4 steps."""
    import accelerate
    import transformers

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        logging_steps=1,
        per_device_train_batch_size=1,
        optim="sgd",
        learning_rate=0.5,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    rows = [{"input_ids": list(range(12)), "labels": list(range(12))}] * 4
    trainer = transformers.Trainer(
        language_model(), arguments, train_dataset=rows, callbacks=[callback]
    )
    trainer.train(resume_from_checkpoint=resume)
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]
