"""The family table: what torchfp8 knows of transformers' model types.

Each row was read from that type's modelling file. fusion/probe.py checks a class against its row
before it is fused, and a test runs every row.
"""

import inspect
import re
import types
from typing import NamedTuple

from torch import nn

from torchfp8._nn.patterns import Attention, DecoderLayer, Mlp, Pattern, WrittenOutNorm

_RMS = WrittenOutNorm("weight", "variance_epsilon", rounds_before_weight=True)
_RMS_IN_FP32 = _RMS._replace(rounds_before_weight=False)
_GEMMA_RMS = _RMS_IN_FP32._replace(adds_one=True)
_GATED = Mlp(("gate_proj", "up_proj"), "down_proj", "act_fn")
_PACKED = Mlp(("gate_up_proj",), "down_proj", "activation_fn", packed=True)
_PLAIN = Mlp(("up_proj",), "down_proj", "act_fn")
_OWN_ROPE = Attention(rotates=False)
_SANDWICH = DecoderLayer(
    ("input_layernorm", "post_attention_layernorm"),
    ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)
_POST_NORM = DecoderLayer((None, "post_attention_layernorm"), (None, "post_feedforward_layernorm"))
_GLM_LAYER = DecoderLayer(
    ("input_layernorm", "post_self_attn_layernorm"),
    ("post_attention_layernorm", "post_mlp_layernorm"),
)


class Family(NamedTuple):
    """None leaves such classes to their own code, in which attention and MLPs share their casts."""

    layer: DecoderLayer | None = DecoderLayer()
    attention: Attention | None = Attention()
    mlp: Mlp | None = _GATED
    norm: WrittenOutNorm | None = _RMS
    #: Whether its language model passes its head's output to `self.loss_function`, perhaps scaled
    #: or soft-capped, and otherwise only returns it.
    fuses_loss: bool = True


def _rows(model_types: str, family: Family) -> dict[str, Family]:
    return dict.fromkeys(model_types.split(), family)


_UNFUSED = Family(None, None, None, None)
FAMILIES = {
    **_rows("llama mistral ministral ministral3 smollm3 qwen2 qwen3 qwen2_5_vl qwen3_vl", Family()),
    **_rows("qwen2_moe qwen3_moe olmoe glm4_moe", Family()),
    **_rows("qwen2_vl qwen3_vl_moe", Family(fuses_loss=False)),
    **_rows("mixtral minimax_m2", Family(mlp=None)),
    **_rows("deepseek_v2 deepseek_v3", Family(attention=None)),
    **_rows("ernie4_5 ernie4_5_moe hunyuan_v1_dense", Family(attention=_OWN_ROPE)),
    **_rows("gemma2 gemma3", Family(_SANDWICH, norm=_GEMMA_RMS)),
    **_rows("olmo2 olmo3", Family(_POST_NORM, norm=_RMS_IN_FP32)),
    **_rows("cohere cohere2", Family(None, _OWN_ROPE, norm=None)),
    **_rows("qwen3_5 qwen3_5_moe qwen3_next", Family(None, _OWN_ROPE, norm=_GEMMA_RMS)),
    "gemma": Family(norm=_GEMMA_RMS),
    "phi3": Family(
        DecoderLayer(idle=("resid_attn_dropout", "resid_mlp_dropout")),
        Attention(("qkv_proj",)),
        _PACKED,
    ),
    "phimoe": Family(mlp=None, norm=None),
    "glm4": Family(_GLM_LAYER, _OWN_ROPE, _PACKED),
    "gpt_oss": Family(attention=_OWN_ROPE, mlp=None, norm=_RMS_IN_FP32),
    "helium": Family(attention=_OWN_ROPE, norm=_RMS_IN_FP32),
    "exaone4": Family(_POST_NORM, _OWN_ROPE),
    "olmo": Family(norm=None),
    "granite": Family(None),
    "granitemoe": Family(None, mlp=None),
    "arcee": Family(mlp=_PLAIN),
    "nemotron": Family(None, mlp=_PLAIN, norm=None),
    "llama4": Family(None, _OWN_ROPE, _GATED._replace(activation="activation_fn")),
    **_rows("apertus seed_oss glm phi starcoder2 stablelm opt gptj gpt_neo", _UNFUSED),
    **_rows("bloom codegen dbrx falcon falcon_h1 gpt2 gpt_bigcode gpt_neox mpt jamba", _UNFUSED),
    **_rows("gemma3n gemma4 granitemoehybrid hunyuan_v1_moe lfm2 lfm2_moe minimax", _UNFUSED),
    **_rows("nanochat llava mistral3", _UNFUSED),
    **_rows(
        "bert roberta xlm_roberta distilbert electra vit dinov2 clip siglip siglip2 mllama "
        "t5 mt5 bart mbart whisper",
        _UNFUSED._replace(fuses_loss=False),
    ),
}

# Of the models with several towers, those that compute their loss as their language model does.
_MULTIMODAL = ("Gemma3", "Llava", "Mistral3", "Qwen2_5_VL", "Qwen3_5", "Qwen3VL")

_MODELLING_FILE = re.compile(r"transformers\.models\.(\w+)\.modeling_\1")
# A row describes the language model's classes, by the ends of their names.
_KINDS = ("DecoderLayer", "Attention", "MLP", "RMSNorm")
_OTHER_CLASSES = re.compile("Vision|Cross|Patch|Weightless")
_SHARING_KINDS = ("Attention", "Attention2", "MLP", "FFN", "GatedActDense")
# Packages whose decorators only note a function's results, rename its arguments, checkpoint it, or
# pick a kernel.
_WRAPPERS = (
    "transformers.utils.",
    "transformers.modeling_layers",
    "torch.utils._contextlib",
    "kernels._internals.layer.",
)


def family_of(cls: type) -> Family | None:
    """Its row, if `cls` is in a modelling file and has the forward that was written there."""
    found = _MODELLING_FILE.fullmatch(cls.__module__)
    is_unpatched = home_of(getattr(cls, "forward", None)) == cls.__module__
    return FAMILIES.get(found[1]) if found and is_unpatched else None


def pattern_of(cls: type) -> Pattern | None:
    family = family_of(cls)
    if family is None or _OTHER_CLASSES.search(cls.__name__):
        return None
    patterns = zip(_KINDS, (family.layer, family.attention, family.mlp, family.norm), strict=True)
    return next((x for kind, x in patterns if cls.__name__.endswith(kind)), None)


def is_language_model(cls: type) -> bool:
    is_multimodal = cls.__name__.removesuffix("ForConditionalGeneration") in _MULTIMODAL
    return is_multimodal or cls.__name__.endswith(("ForCausalLM", "GPT2LMHeadModel"))


def shares_casts(cls: type) -> bool:
    if hasattr(cls, "set_processor"):  # diffusers' attention, whose forward calls a processor.
        return is_diffusers_code(cls, "forward")
    return cls.__name__.endswith(_SHARING_KINDS) and family_of(cls) is not None


def is_diffusers_code(cls: type, method: str) -> bool:
    homes = (cls.__module__, home_of(getattr(cls, method, None)) or "")
    return all(home.startswith("diffusers.") for home in homes)


def home_of(function: object) -> str | None:
    """The module whose code this is, under known decorators. A patch cannot copy that."""
    if isinstance(function, nn.Module):  # `kernels` makes a function a module.
        forward = type(function).forward
        is_kernels = (home_of(forward) or "").startswith("kernels.")
        function = inspect.getclosurevars(forward).nonlocals.get("func") if is_kernels else None
    if not isinstance(function, types.FunctionType):
        return None
    home = function.__globals__.get("__name__", "")
    if home.startswith(_WRAPPERS) and hasattr(function, "__wrapped__"):
        return home_of(function.__wrapped__)
    return home
