"""FP8 in Axolotl, as a plugin that its YAML file names."""

import difflib
import re
from collections.abc import Mapping, MutableMapping

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel, PositiveInt, field_validator, model_validator
from torch import nn

from torchfp8._recipe import as_recipe
from torchfp8.hf._callback import Float8Callback

__all__ = ["Float8Plugin"]

_KEY = "torchfp8"
# These read a layer's weight and never call the layer. With LoRA, Axolotl turns them on unasked.
_LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel")
# Axolotl's settings that would leave nothing in FP8, and why.
_CONFLICTS = {
    "fp8": "it replaces the linear layers with torchao's",
    "qat": "it replaces the linear layers with torchao's",
    **dict.fromkeys(_LORA_KERNELS, "that kernel bypasses the FP8 layers"),
    **dict.fromkeys(
        ("load_in_4bit", "load_in_8bit", "gptq"),
        "its layers cannot compute in FP8. `store_frozen: true` keeps frozen weights in 8 bits",
    ),
}


class Float8Plugin(BasePlugin):
    """Trains in FP8. The keys under `torchfp8` are the arguments of `hf.Float8Callback`.

    Example:
        plugins:
          - torchfp8.axolotl.Float8Plugin
        torchfp8:
          recipe: rowwise
          skip: [layers.0]
    """

    def register(self, cfg: MutableMapping[str, object]) -> None:
        """Axolotl calls this before it validates the file and fills in its defaults."""
        for key in _LORA_KERNELS:
            if cfg.get(key) is None:
                cfg[key] = False

    def get_input_args(self) -> str:
        return f"{__name__}.{_Float8Args.__name__}"

    def add_callbacks_pre_trainer(
        self, cfg: Mapping[str, Mapping[str, object] | None], model: nn.Module
    ) -> list[Float8Callback]:
        """The callback converts after LoRA and Axolotl's patches, and before FSDP2 shards."""
        return [Float8Callback(**cfg.get(_KEY) or {})]  # type: ignore[arg-type]


class _Options(BaseModel):
    """None leaves an option at its default."""

    recipe: str | None = None
    skip: str | list[str] | None = None
    fsdp_all_gather: bool | None = None
    fuse: bool | None = None
    fuse_loss: bool | None = None
    experts: bool | None = None
    store_frozen: bool | None = None
    log_summary: bool | None = None
    monitor_every: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: object) -> object:
        known = ", ".join(cls.model_fields)
        if not isinstance(given, Mapping):
            raise ValueError(f"{_KEY} is {given!r}. Give it indented keys, out of: {known}.")
        for key in given:
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key), list(cls.model_fields), n=1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                raise ValueError(f"{_KEY} has no key {key!r}.{hint} It has: {known}.")
        return given

    @field_validator("recipe")
    @classmethod
    def _check_recipe(cls, name: str | None) -> str | None:
        if name is not None:
            as_recipe(name)
        return name


class _Float8Args(BaseModel):
    """Axolotl makes this a base of its own schema, so the validator sees the whole file."""

    torchfp8: _Options | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_beside_torchfp8(cls, cfg: Mapping[str, object]) -> Mapping[str, object]:
        for key in cfg.keys() - cls.model_fields.keys():  # Axolotl drops these in silence.
            if key in _Options.model_fields or re.match("torch.?fp8", key, re.IGNORECASE):
                raise ValueError(f"{key} is no key of Axolotl's. Indent options under `{_KEY}:`.")
        for key, reason in _CONFLICTS.items():
            if cfg.get(key):
                raise ValueError(f"Remove {key} to train with torchfp8: {reason}.")
        return cfg
