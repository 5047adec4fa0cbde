"""FP8 checkpoints' settings: the layouts that `load` reads, and the schemes that `export` writes.

In each, `<layer>.weight` is e4m3 [N, K] without padding, and its scales multiply it.
"""

from pathlib import Path
from typing import Any, NamedTuple

from torchfp8._scaling import Scaling, is_mx
from torchfp8.hf._files import CONFIG, read_json

TENSOR = Scaling(tile=(0, 0))
ROW = Scaling(tile=(1, 0), rounding="pow2")
BLOCK = Scaling(tile=(128, 128), rounding="pow2")
MX = Scaling(tile=(1, 32), rounding="e8m0")
RECIPES = {
    TENSOR.tile: "tensorwise",
    ROW.tile: "rowwise",
    BLOCK.tile: "blockwise",
    MX.tile: "mxfp8",
}

# A method and its variant, as `_layouts_named` spells them, and what shares a scale. Where there
# are two, the shape of a weight's scales decides.
LAYOUTS = {
    "fp8 128x128": (BLOCK,),  # Qwen3, DeepSeek-V3, MiniMax
    "fp8 1x32": (MX,),
    "fp8": (TENSOR, BLOCK),  # Mistral. transformers takes no block size to mean 128x128.
    "mxfp8 1x32": (MX,),
    "mxfp8": (MX,),
    "fbgemm_fp8": (ROW,),  # Llama 3.1 405B
    "compressed_tensors float8 tensor": (TENSOR,),  # Red Hat
    "compressed_tensors float8 channel": (ROW,),  # Red Hat, GLM, Llama 4
    "compressed_tensors float8 block 128x128": (BLOCK,),
    "compressed_tensors float8 group 32": (MX,),
    "modelopt fp8": (TENSOR,),  # NVIDIA
    "modelopt fp8_per_channel_per_token": (ROW,),
    "modelopt fp8_pb_wo": (BLOCK,),
    "modelopt mxfp8": (MX,),
}
# Where config.json, or its text_config, may hold the settings. ModelOpt also has a file of its own.
SETTINGS_KEYS, MODELOPT_FILE = ("quantization_config", "compression_config"), "hf_quant_config.json"


def scalings_in(directory: Path) -> list[Scaling]:
    """What a checkpoint's weights may have, by its settings. It is empty if there are none."""
    config = read_json(path := directory / CONFIG)
    found = [x.get(key) for x in (config, config.get("text_config") or {}) for key in SETTINGS_KEYS]
    if not any(found) and (directory / MODELOPT_FILE).is_file():
        found = [read_json(path := directory / MODELOPT_FILE)]
    if (settings := next(filter(None, found), None)) is None:
        return []
    try:
        names = _layouts_named(settings)
    except (AttributeError, KeyError, TypeError):
        names = [repr(settings)]
    if unknown := [name for name in names if name not in LAYOUTS]:
        raise ValueError(
            f"{path} describes the layout {unknown[0]!r}, which torchfp8 does not read. It reads "
            "e4m3 weights with a scale for each tensor, row, 128x128 block or 32 elements, as: "
            f"{', '.join(LAYOUTS)}."
        )
    return [scaling for name in names for scaling in LAYOUTS[name]]


def left_out_in(directory: Path) -> list[str]:
    """The modules that an export lists as not quantized."""
    settings = read_json(directory / CONFIG).get(SETTINGS_KEYS[0]) or {}
    return settings.get("modules_to_not_convert") or settings.get("ignore") or []


def _layouts_named(settings: dict[str, Any]) -> list[str]:
    """Each setting that changes what the bytes mean is a word, so no unknown one passes unseen."""
    if algorithm := settings.get("quantization", settings).get("quant_algo"):
        return [_spelt("modelopt", algorithm)]
    method = _spelt(settings["quant_method"])
    if method != "compressed_tensors":
        code = _spelt(settings.get("fmt"))
        code = "" if "e4m3" in code or code in ("fp8", "float8") else code
        return [_spelt(method, code, settings.get("weight_block_size"))]
    is_sparse = (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
    changes = is_sparse and "sparse", settings.get("transform_config") and "rotated"
    names = []
    for group in (settings.get("config_groups") or {}).values():
        weights = group["weights"]
        code = f"{weights['type']}{weights.get('num_bits', 8)}"
        strategy = _spelt(weights.get("strategy") or "tensor")
        tile = weights.get("block_structure" if strategy == "block" else "group_size")
        offset = weights.get("symmetric") is False and "asymmetric"
        names.append(_spelt(method, code, strategy, tile != -1 and tile, offset, *changes))
    return names or [method]


def _spelt(*values: object) -> str:
    words = ("x".join(map(str, x)) if isinstance(x, list) else str(x) for x in values if x)
    return " ".join(word.strip() for word in words).lower().replace("-", "_")


class Scheme(NamedTuple):
    scaling: Scaling
    #: Follows a weight's key in that of its scales, for transformers.
    suffix: str
    #: Of N and K. Loaders infer a tile from the scales' shape, so they misread a partial one.
    multiples: tuple[int, int]

    def fits(self, shape: tuple[int, ...]) -> bool:
        return not any(side % each for side, each in zip(shape[-2:], self.multiples, strict=True))

    def has_tiles_of(self, scaling: Scaling) -> bool:
        own = self.scaling
        return (scaling.dtype, scaling.tile, is_mx(scaling)) == (own.dtype, own.tile, is_mx(own))


SCHEMES = {
    "block": Scheme(BLOCK, "_scale_inv", (128, 128)),
    "row": Scheme(ROW, "_scale", (1, 1)),
    "mx": Scheme(MX, "_scale_inv", (1, 32)),
}


def scheme_called(name: str) -> Scheme:
    if not isinstance(name, str) or name not in SCHEMES:
        raise ValueError(f"scheme is {name!r}. Use one of {list(SCHEMES)}.")
    return SCHEMES[name]


def quantization_config(name: str, left_out: list[str]) -> dict[str, Any]:
    if name != "row":
        return {
            "quant_method": "fp8" if name == "block" else "mxfp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(SCHEMES[name].scaling.tile),
            "modules_to_not_convert": left_out,
            "ignored_layers": left_out,  # For "mxfp8", vLLM reads only this.
        }
    floats = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**floats, "strategy": "channel", "dynamic": False},
        "input_activations": {**floats, "strategy": "token", "dynamic": True},
    }
    # transformers also opens a multimodal checkpoint as its text model, whose names are shorter.
    text_names = {each.replace("language_model.", "") for each in left_out}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": sorted(text_names.union(left_out)),
    }
