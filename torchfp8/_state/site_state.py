"""All that torchfp8 keeps for one converted weight."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, SupportsIndex, TypeGuard

import torch
from torch import Tensor, nn

from torchfp8._native import ops
from torchfp8._recipe import History, Recipe
from torchfp8._state.autocast import current_setting
from torchfp8._state.checkpoints import as_in_forward
from torchfp8._state.history import AmaxState
from torchfp8._state.reuse import ReusedWeight
from torchfp8._tensor.float8_tensor import DTYPES
from torchfp8._torch_compat import is_tracing_operators, set_while_tracing, untraced

# For each expert. By calculation, casting its weights cancels an H100's gain below 600 to 800.
FEWEST_PAYING_ROWS = 700
_ATTRIBUTE = "_float8"
_TRANSIENT = (
    "observer",
    "reuse",
    "stack",
    "ran",
    "traced",
    "has_few_rows",
    "_for_autocast_untraced",
)

# Called with the recipe, delayed scaling's amaxes if any, the input, the weight and the output.
Observer = Callable[[Recipe, Tensor | None, Tensor, Tensor, Tensor], None]


class Call(NamedTuple):
    """One call's settings, as constants and tensors that a compiled graph can hold."""

    recipe: str
    delayed_amaxes: Tensor | None
    pending: Tensor | None
    compiling: bool
    #: False where `autocast` changes the history, which ranks may then not have shared.
    has_own_history: bool


class Parallel(Protocol):
    """What a site leaves to torchfp8.distributed."""

    #: Whether FP8 gather was asked for.
    fp8_gather: bool
    #: Whether the ranks' histories are known to be equal, and not empty.
    has_shared_history: bool
    #: Whether it was gathered with the one scale of its stack.
    shares_stack_scale: bool

    def gathers_fp8(self) -> bool: ...

    def master_shard(self) -> Tensor | None:
        """This rank's rows of the weight in high precision, if it is gathered as FP8."""

    def gather_note(self) -> str | None:
        """How the weight is gathered, for `summary`."""

    def on_new_weight(self, module: nn.Module, weight: Tensor) -> None:
        """Runs before a DTensor is assigned as the weight."""

    def on_sharded(self, module: nn.Module) -> None:
        """Runs as `fully_shard` finishes with the module."""

    def linear(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        history: History | None,
        call: Call,
    ) -> Tensor:
        """The layer, where the input or the weight is a DTensor."""


class SiteGroup(list["SiteState"]):
    """Sites that were converted together, in one order on every rank."""

    def __init__(self) -> None:
        self.stochastic_shapes: set[tuple[int, ...]] = set()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[type[SiteGroup], tuple[()]]:
        return SiteGroup, ()  # Whichever members are copied join the copy.


class AutocastStates:
    """The histories that recipes of `autocast` need, each made when `length_<n>` is first read.

    A compiled graph takes its state as an input. So a layer that shares a graph gets its own as
    Dynamo's guard looks for it, and a layer that never runs under such a recipe gets none.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __getattr__(self, name: str) -> AmaxState:
        if not name.startswith("length_"):
            raise AttributeError(name)
        state = AmaxState(int(name.removeprefix("length_")), self.device)
        if type(state.history) is Tensor:  # A dry run's is fake.
            vars(self)[name] = state
        return state


class SiteState:
    """A module holds one for each converted parameter, under `attribute_for(parameter)`."""

    #: torchfp8.distributed sets this, so that the layers below it need not import it.
    make_parallel: ClassVar[Callable[[SiteState], Parallel]]
    #: Likewise set from above. A pickle brings a converted model to a process without conversion.
    on_unpickled: ClassVar[Callable[[], object]]
    #: The `fuse` that its model was converted with.
    fuse: bool | None = None
    #: The name of the recipe that was asked for, where experts take another.
    replaced_recipe: str | None = None
    #: Whether its GEMM may add a residual. That rounds once, and an adapter or a hook twice.
    adds_residual = True
    #: Why `store_frozen=True` left the weight in high precision.
    why_not_stored: str | None = None
    #: Whether its casts round stochastically: Note [Weights on FP8's grid].
    is_stochastic = False
    #: Its weight's, when that was last looked at.
    shape: tuple[int, ...] | None = None

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.set_recipe(recipe, device)
        self.group, self.for_autocast = SiteGroup(), AutocastStates(device)
        self.parallel = SiteState.make_parallel(self)
        self.__setstate__({})

    def __getstate__(self) -> dict[str, object]:
        """A copy is outside `monitor` and `reuse_weights`, since nothing would ever end those."""
        own = {name: x for name, x in vars(self).items() if name not in _TRANSIENT}
        return own | {"fuse": self.fuse}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if state:
            SiteState.on_unpickled()
        if "cohort" in state:  # Its name in older pickles.
            self.group = vars(self).pop("cohort")
        if state and "fuse" not in state:  # In older pickles, fusion was off unless asked for.
            self.fuse = bool(vars(self).pop("asked_to_fuse", False))
        #: The sites that are one GEMM with it, itself included: Note [Stacks].
        self.stack: tuple[SiteState, ...] = ()
        self.observer: Observer | None = None
        self.reuse: ReusedWeight | None = None
        #: Whether it has run in FP8 eagerly, and whether it has been compiled to.
        self.ran = self.traced = False
        self.has_few_rows = False
        self._for_autocast_untraced = untraced(self.for_autocast)
        self.group.append(self)

    def set_recipe(self, recipe: Recipe, device: torch.device) -> None:
        self.recipe, history = recipe, recipe.history
        self.amax_state = None if history is None else AmaxState(history.amax_history_len, device)

    def join(self, group: SiteGroup) -> None:
        self.group.remove(self)
        self.group = group
        group.append(self)

    def is_observed(self) -> bool:
        """`monitor` may end, or begin, between a checkpoint's forward and its recomputation."""
        return as_in_forward(self, self.observer is not None)

    def mark_run(self) -> None:
        """Tells `summary` that the site runs in FP8. Code that bypasses `project` must call it."""
        if torch.compiler.is_dynamo_compiling():
            set_while_tracing(self, "traced")
        else:
            self.ran = True

    def mark_rows(self, rows: int, experts: int) -> None:
        """Tells `summary` whether a training call gave experts too few rows to pay for casts."""
        has_few = rows < FEWEST_PAYING_ROWS * experts
        if not torch.compiler.is_dynamo_compiling():
            self.has_few_rows = has_few
        elif torch.fx.experimental.symbolic_shapes.statically_known_true(has_few):
            set_while_tracing(self, "has_few_rows")

    def recipe_in_effect(self) -> Recipe | None:
        """The recipe for a call made now. None where `torchfp8.autocast` has FP8 off."""
        setting = current_setting()
        if setting is None:
            return self.recipe
        if not setting.enabled:
            return None
        return self.recipe if setting.recipe is None else setting.recipe

    def state_for(self, settings: History, device: torch.device) -> AmaxState:
        """The layer's own state if its length suits `settings`, else one kept for autocast."""
        own, state = self.recipe.history, self.amax_state
        if state is None or own is None or own.amax_history_len != settings.amax_history_len:
            state = self.autocast_state(operator.index(settings.amax_history_len))
        state.move_to(device)
        return state

    def autocast_state(self, length: int) -> AmaxState:
        return getattr(self._for_autocast_untraced, f"length_{length}")

    def amax_states(self) -> list[AmaxState]:
        """The layer's own state, and those that it keeps for autocast."""
        states = (self.amax_state, *vars(self.for_autocast).values())
        return [each for each in states if isinstance(each, AmaxState)]

    def notice_weight(self, weight: Tensor | None) -> None:
        """Once stochastic, it stays so, and those of its shape follow it.

        A sample's noise would otherwise tell like blocks apart, and each would be compiled anew.
        """
        local = getattr(weight, "_local_tensor", weight)
        own = getattr(local, "master", local)  # That of a shard that is gathered as FP8.
        if weight is None or nn.parameter.is_lazy(weight):
            return
        self.shape, shapes = tuple(weight.shape), self.group.stochastic_shapes
        if self.shape in shapes:
            self.is_stochastic = True
        elif self.is_stochastic or (_is_readable(own) and ops._came_from_fp8(own)):
            shapes.add(self.shape)
            for state in self.group:
                state.is_stochastic |= state.shape == self.shape

    def notice_loaded_weights(self) -> None:
        for state in self.amax_states():
            state.notice_loaded_weights()
        self.parallel.has_shared_history = False

    def move_to(self, device: torch.device) -> None:
        self.for_autocast.device = device
        for state in self.amax_states():
            state.move_to(device)


def text_for(recipe: Recipe, states: Sequence[SiteState]) -> str:
    """The recipe as the operators take it, for one call that multiplies by these weights."""
    for state in states:
        if state.is_stochastic:
            return recipe.text + ";stochastic"
    return recipe.text


def _is_readable(x: Any) -> TypeGuard[Tensor]:
    """A wrapper that shards or offloads a weight may leave it without memory."""
    if type(x) not in (Tensor, nn.Parameter) or is_tracing_operators() or x.is_meta:
        return False
    return x.dtype in DTYPES and x.layout == torch.strided and x.untyped_storage().nbytes() > 0


def attribute_for(parameter: str) -> str:
    return _ATTRIBUTE if parameter == "weight" else f"{_ATTRIBUTE}_{parameter}"


def states_of(module: nn.Module) -> list[SiteState]:
    return [value for value in vars(module).values() if isinstance(value, SiteState)]
