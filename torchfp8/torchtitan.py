"""FP8 in torchtitan, as a transform of its model's config."""

import dataclasses
from collections.abc import Sequence

from torch import nn
from torchtitan.config.transform import ModelConfigTransform
from torchtitan.models.base.module import Module

from torchfp8._conversion.selection import Filter
from torchfp8._convert import convert_to_float8
from torchfp8._recipe import Recipe, as_recipe

__all__ = ["Float8Transform"]


@dataclasses.dataclass
class Float8Transform(ModelConfigTransform):
    """Has the model converted as it is built, before torchtitan parallelizes it.

    The fields are the arguments of `convert_to_float8`.

    Example:
        config = apply_transforms(config, [Float8Transform("rowwise", fsdp_all_gather=True)])
    """

    recipe: str | Recipe = "tensorwise"
    _: dataclasses.KW_ONLY
    filter_fn: Filter | None = None
    skip: str | Sequence[str] = ()
    fsdp_all_gather: bool | None = None
    experts: bool | None = None

    def __post_init__(self) -> None:
        as_recipe(self.recipe)  # A bad name is an error before the job starts.

    def transform(self, model: Module.Config) -> Module.Config:
        original, options = type(model), dict(vars(self))

        def build(config: Module.Config, **given: object) -> nn.Module:
            return convert_to_float8(original.build(config, **given), **options)

        # A config has slots, so only a subclass can change how it builds.
        converting = type(f"Float8{original.__name__}", (original,), {"build": build})
        fields = (field.name for field in dataclasses.fields(model) if field.init)
        return converting(**{name: getattr(model, name) for name in fields})
