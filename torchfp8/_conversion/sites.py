"""A model's sites: the one list that conversion, reports, checkpoints and FSDP2 all walk."""

from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.nn.utils import parametrize

from torchfp8._conversion import classes, experts
from torchfp8._conversion.adapters import adapter_for
from torchfp8._conversion.roles import Role, Roles
from torchfp8._state.site_state import SiteState, attribute_for


@dataclass(eq=False)
class Site:
    """One matrix parameter of one module, converted or not."""

    module: nn.Module
    parameter: str
    #: Whether it is stored as [in_features, out_features].
    transposed: bool
    role: Role = Role.BODY
    #: Whether a module around it lists it in `_keep_in_fp32_modules`, or the strict form.
    is_kept_in_fp32: bool = False
    #: Every name under which the module is registered.
    module_names: list[str] = field(default_factory=list)
    #: Each parent of the module, and its name for it.
    parents: list[tuple[nn.Module, str]] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The module's first name, with the parameter's unless that is `weight`."""
        own = "" if self.parameter == "weight" else self.parameter
        return ".".join(filter(None, (self.module_names[0], own)))

    @property
    def state(self) -> SiteState | None:
        """None unless the site is converted."""
        return vars(self.module).get(attribute_for(self.parameter))

    @property
    def declined(self) -> str | None:
        """Why an earlier conversion left it out, if that was its caller's choice."""
        return vars(self.module).get(f"{attribute_for(self.parameter)}_declined")

    @declined.setter
    def declined(self, reason: str | None) -> None:
        name = f"{attribute_for(self.parameter)}_declined"
        if reason is None:
            vars(self.module).pop(name, None)
        else:
            vars(self.module)[name] = reason

    @property
    def shape(self) -> tuple[int, ...]:
        """[out_features, in_features], however the weight is stored. Experts come before them."""
        module = self.module
        if not parametrize.is_parametrized(module, self.parameter):
            weight = getattr(module, self.parameter, None)
            if isinstance(weight, Tensor) and not nn.parameter.is_lazy(weight):
                return self._in_order(weight.shape)
        if self.role is Role.EXPERT or self.parameter != "weight":
            return self._in_order(max(self.stored_weights(), key=Tensor.numel).shape)
        sides = ("nf", "nx") if self.transposed else ("out_features", "in_features")
        return tuple(getattr(module, side) for side in sides)

    def _in_order(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], *shape[:-3:-1]) if self.transposed else tuple(shape)

    def owners(self) -> list[nn.Module]:
        """The parents whose FP8 forward multiplies by this weight, as attention's does."""
        adapted = ((parent, child, adapter_for(type(parent))) for parent, child in self.parents)
        return [
            parent for parent, child, adapter in adapted if adapter and child in adapter.children
        ]

    def stored_weights(self) -> list[Tensor]:
        """The tensors that make up the weight. Computing it could advance a parametrization."""
        module, name = self.module, self.parameter
        if parametrize.is_parametrized(module, name):
            originals = module.get_submodule(f"parametrizations.{name}")
            return [*originals.parameters(recurse=False), *originals.buffers(recurse=False)]
        own = module.named_parameters(recurse=False)
        if name in vars(module) and (parts := [x for key, x in own if key.startswith(f"{name}_")]):
            return list(parts)  # Pruning and the older weight_norm compute the weight in a hook.
        weight = getattr(module, name, None)
        return [weight] if isinstance(weight, Tensor) else []


def sites(model: nn.Module) -> list[Site]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    modules = dict(model.named_modules(remove_duplicate=False))
    found: dict[tuple[int, str], Site] = {}
    for name, module in modules.items():
        for own in sites_of(module):
            site = found.setdefault((id(module), own.parameter), own)
            site.module_names.append(name)
            if name:
                parent, _, child = name.rpartition(".")
                site.parents.append((modules[parent], child))
    roles = Roles(modules)
    for site in found.values():
        site.is_kept_in_fp32 = roles.is_kept_in_fp32(site.module_names, site.parameter)
        if site.role is Role.BODY:
            site.role = roles.of(site.module, site.module_names, site.stored_weights(), site.shape)
    return list(found.values())


def sites_of(module: nn.Module) -> list[Site]:
    """The module's own, without names, parents or a role that only the model shows."""
    adapter = adapter_for(type(module))
    if adapter is None:
        stacks, transposed = experts.stacks_of(module, classes.original_class(module))
        return [Site(module, name, transposed, Role.EXPERT) for name in stacks]
    # A module with several kinds of weight registers those that it lacks as None.
    names = [
        x for x in adapter.parameters if x == "weight" or module._parameters.get(x, x) is not None
    ]
    return [Site(module, name, adapter.transposed) for name in names]


def converted_sites(model: nn.Module) -> list[tuple[Site, SiteState]]:
    return [(site, state) for site in sites(model) if (state := site.state) is not None]
