"""Which of a model's tensors each key of a checkpoint belongs to."""

import itertools
import re
from collections import defaultdict

from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from torchfp8._conversion.roles import Role
from torchfp8._conversion.sites import sites
from torchfp8.hf._regrouping import Regrouping, Shapes, regrouping_by

# A model holds experts as stacks, and most checkpoints one by one. For each name of an expert's
# matrix: its stack, and its place among that expert's rows.
EXPERT_PARTS = {
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
    "down_proj": ("down_proj", 0),
}
_PARTS = EXPERT_PARTS | dict(zip(("w1", "w3", "w2"), EXPERT_PARTS.values(), strict=True))
_PART = re.compile(rf"(.+)\.(\d+)\.({'|'.join(_PARTS)})\.weight")


class Keys:
    """What a checkpoint's names and shapes show, before any tensor is read.

    Attributes:
        names: For each key, the tensor that it is loaded into, or else itself.
        unbuilt: The keys that the model has no tensor for, such as scales and a draft layer's.
        split: For each key that is loaded into several tensors, all of those.
        regroupings: For each tensor that is made of other keys' rows, or of reordered ones, how.
        stacks: By name, the sites of the model's experts.
        parts: For each stack that the checkpoint has one by one, the keys in the order of its rows.
        whole: For each key that is a whole stack, whether it is [experts, in, out].
    """

    def __init__(self, skeleton: PreTrainedModel, shapes: Shapes) -> None:
        own, transforms = skeleton.state_dict(), get_model_conversion_mapping(skeleton)
        renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]

        def place_of(key: str) -> tuple[str, str | None]:
            prefix = skeleton.base_model_prefix
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, own)
            return (name, pattern) if name in own else (key, None)

        # In transformers' order, since some renamings apply only after a certain key.
        places = {key: place_of(key) for key in sorted(shapes, key=loading.dot_natural_key)}
        self.names = {key: places[key][0] for key in shapes}
        by_pattern = {x: each for each in converters for x in each.source_patterns}
        converted = {
            key: (by_pattern[pattern], pattern) for key, (_, pattern) in places.items() if pattern
        }
        self.split = {
            key: [self.names[key].replace(several[0], each) for each in several]
            for key, (converter, _) in converted.items()
            if len(several := converter.target_patterns) > 1
        }
        self.regroupings = self._regroupings(skeleton, own, shapes, converted)
        self.stacks = {site.name: site for site in sites(skeleton) if site.role is Role.EXPERT}
        found: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)
        for match in filter(None, map(_PART.fullmatch, shapes)):
            (stack, place), name = _PARTS[match[3]], self.names[match[0]]
            name = name if name in own else place_of(f"{match[1]}.{stack}")[0]  # As Llama 4's.
            if name in self.stacks:
                # ERNIE's one list of experts fills the text's stack, and then the vision's.
                filled = self.split.get(match[0], [name])
                count = self.stacks[name].shape[0]
                turn = min(int(match[2]) // count, len(filled) - 1)
                found[filled[turn]][int(match[2]) - turn * count, place] = match[0]
        self.parts = {x: keys for x in found if (keys := self._in_order(x, found[x], shapes))}
        self.names |= {key: name for name, keys in self.parts.items() for key in keys}
        self.split = {x: to for x, to in self.split.items() if self.names[x] not in self.parts}
        self.unbuilt = {key for key, name in self.names.items() if name not in own}

        whole = {
            key: name
            for key, name in self.names.items()
            if name in self.stacks and sorted(shapes[key]) == sorted(own[name].shape)
        }
        # A square stack does not show how it lies, but it lies as the others do.
        is_turned = any(shapes[key] != own[name].shape for key, name in whole.items())
        self.whole = {key: self.stacks[name].transposed != is_turned for key, name in whole.items()}
        steps = [step for converter in converters for step in converter.operations]
        #: Whether the family's published stacks are the transposes of the model's.
        self.is_published_turned = any(isinstance(step, loading.Transpose) for step in steps)

    def tensors_of(self, key: str) -> list[str]:
        return self.split.get(key, [self.names[key]])

    def _regroupings(
        self,
        skeleton: PreTrainedModel,
        own: dict[str, Tensor],
        shapes: Shapes,
        converted: dict[str, tuple[loading.WeightConverter, str]],
    ) -> dict[str, Regrouping]:
        """`converted` has a key's converter, and the pattern of it that the key matches."""
        places = {key: x.source_patterns.index(pattern) for key, (x, pattern) in converted.items()}
        sources = defaultdict(list)
        for key in sorted(places, key=places.__getitem__):
            sources[self.names[key]].append(key)
        regroupings: dict[str, Regrouping] = {}
        for keys in sources.values():
            converter, given = converted[keys[0]][0], {key: shapes[key] for key in keys}
            targets = {x: tuple(own[x].shape) for x in self.tensors_of(keys[0]) if x in own}
            if found := regrouping_by(converter, skeleton, given, targets):
                regroupings |= dict.fromkeys(targets, found)
        return regroupings

    def _in_order(self, name: str, keys: dict[tuple[int, int], str], shapes: Shapes) -> list[str]:
        """Empty unless the stack is just these matrices, one below the other."""
        site, places = self.stacks[name], {place for _, place in keys}
        count, rows, columns = site.shape
        if missing := set(itertools.product(range(count), places)) - keys.keys():
            raise ValueError(
                f"the checkpoint lacks a matrix of expert {min(missing)[0]} of {name}."
            )
        fits = all(shapes[key] == (rows // len(places), columns) for key in keys.values())
        is_plain = fits and getattr(site.module, "is_concatenated", True)
        is_all = len(keys) == count * len(places)
        return [key for _, key in sorted(keys.items())] if is_plain and is_all else []


def as_saved(skeleton: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """As `save_pretrained` names and splits them."""
    # Without these, revert_weight_conversion walks the whole model for them in each call.
    if "_weight_conversions" not in vars(skeleton):
        mapping = get_model_conversion_mapping(skeleton, add_legacy=False)
        kept = [each for each in mapping if not isinstance(each, loading.PrefixChange)]
        vars(skeleton)["_weight_conversions"] = kept
    return loading.revert_weight_conversion(skeleton, tensors)
