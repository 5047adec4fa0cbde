"""A transformers model on the meta device: its names, shapes and roles, without its memory."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel


def skeleton_of(cls: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        return cls(copy.deepcopy(config))


def saved_skeleton(
    directory: Path | str, trust_remote_code: bool, **options: Any
) -> tuple[PreTrainedModel, PreTrainedConfig, dict[str, Any]]:
    """With the saved configuration, as `options` change it, and the options that are no part of it.

    Its class is the one that saved it, or else the causal language model for its configuration.
    """
    try:
        config, rest = AutoConfig.from_pretrained(
            directory, return_unused_kwargs=True, trust_remote_code=trust_remote_code, **options
        )
        rest.pop("name_or_path", None)
        is_built_in = type(config).__module__.startswith("transformers.")
        for name in config.architectures or ():
            if is_built_in and hasattr(transformers, name):
                return skeleton_of(getattr(transformers, name), config), config, rest
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(
                copy.deepcopy(config), trust_remote_code=trust_remote_code
            )
        return skeleton, config, rest
    except (KeyError, StrictDataclassError) as error:
        raise ValueError(
            f"{Path(directory, 'config.json')} has a value that transformers does not take: {error}"
        ) from error
