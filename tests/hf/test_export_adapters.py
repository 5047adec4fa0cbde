"""What an export merges itself is what PEFT would merge."""

import copy
import itertools

import pytest
import torch
from support import assert_identical, relative_error
from torch import nn

transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
from tiny_models import tiny, tokens, with_lora  # noqa: E402

from torchfp8.hf import export, load  # noqa: E402
from torchfp8.hf.__main__ import main  # noqa: E402
from torchfp8.hf._publish import ShardWriter  # noqa: E402

HEAD = {"target_modules": ["lm_head"], "init_lora_weights": False}  # It is exported unrounded.


class Tripled(peft.tuners.lora.Linear):
    def get_delta_weight(self, adapter):
        return 3 * super().get_delta_weight(adapter)


@pytest.mark.parametrize("kind", ["plain", "two", "dora", "two doras", "subclass"])
def test_an_adapter_is_merged_as_by_peft_also_under_autocast(kind, tmp_path):
    config = peft.LoraConfig(**HEAD, use_dora="dora" in kind, use_rslora=True)
    if kind == "subclass":
        config._register_custom_module({nn.Linear: Tripled})
    model = peft.get_peft_model(tiny(dtype=torch.float32, vocab_size=300), config)
    if "two" in kind:
        model.add_adapter("other", peft.LoraConfig(**HEAD, r=3, use_dora="dora" in kind))
        model.base_model.set_adapter(["default", "other"])
    for magnitudes in model.lm_head.lora_magnitude_vector.parameters():
        magnitudes.data *= torch.rand_like(magnitudes) + 0.5
    before = copy.deepcopy(model.state_dict())
    with torch.autocast("cpu"):
        export(model, tmp_path)
    assert_identical(model.state_dict(), before)
    expected = model.merge_and_unload().lm_head.weight
    assert relative_error(load(tmp_path).lm_head.weight, expected) < 1e-6


def test_peft_merges_each_weight_only_as_it_is_written(tmp_path, monkeypatch):
    config = peft.IA3Config(target_modules=["gate_proj", "up_proj"], feedforward_modules=[])
    model, events = peft.get_peft_model(tiny(), config), []
    cls, add = peft.tuners.ia3.Linear, ShardWriter.add
    merge = cls.merge
    monkeypatch.setattr(cls, "merge", lambda layer: (events.append("merge"), merge(layer)))
    monkeypatch.setattr(ShardWriter, "add", lambda *args: (events.append(args[1]), add(*args)))
    export(model, tmp_path)
    following = [after for before, after in itertools.pairwise(events) if before == "merge"]
    assert following == [f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up")]


def test_a_factor_that_is_not_finite_is_refused_though_the_other_is_zero(tmp_path):
    model = with_lora(tiny())
    for name, factor in model.named_parameters():
        if "lora_" in name:
            factor.data.fill_(0 if "lora_B" in name else torch.inf)
    with pytest.raises(ValueError, match="holds Inf or NaN"):
        export(model, tmp_path)


@pytest.mark.parametrize(
    "copies",
    [
        {"modules_to_save": ["lm_head", "norm"]},
        {"trainable_token_indices": [3, 4]},
        {"use_dora": True},
    ],
)
def test_a_directorys_adapter_brings_the_modules_that_it_trained(copies, tmp_path):
    def trained(base, directory):
        model = with_lora(base, target_modules=["q_proj"], **copies)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and "lora_A" not in name:
                parameter.data *= -2
        model.save_pretrained(directory)
        return model

    export(base := tiny(dtype=torch.float32), tmp_path / "fp8")
    model = trained(load(tmp_path / "fp8"), tmp_path / "fp8")
    assert_identical(load(tmp_path / "fp8")(tokens()).logits, model(tokens()).logits)

    base.save_pretrained(tmp_path / "source")
    export(trained(base, tmp_path / "source"), tmp_path / "a")
    assert main(["export", str(tmp_path / "source"), str(tmp_path / "b")]) == 0
    assert_identical(*(load(tmp_path / name)(tokens()).logits for name in "ab"))
