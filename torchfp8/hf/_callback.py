"""FP8 in transformers' Trainer, and in the trainers that derive from it."""

import base64
import functools
import inspect
import io
import warnings
import weakref
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import PrinterCallback, ProgressCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from torchfp8._conversion import fused_loss
from torchfp8._conversion.sites import converted_sites
from torchfp8._convert import convert_to_float8
from torchfp8._diagnostics.monitor import monitor
from torchfp8._diagnostics.report import Report
from torchfp8._diagnostics.summary import summary
from torchfp8._recipe import Recipe, as_recipe
from torchfp8._trl import compares_batches, replace_tensorwise, trainer_calling
from torchfp8.hf._accelerate import ScalingState, refuse_accelerates_fp8

# Note [Histories in the Trainer's state]
# A callback is never told which checkpoint is resumed, but it is given that checkpoint's
# TrainerState. So the histories travel in it, under this key of `stateful_callbacks`. They are not
# an ExportableState, which only rank 0 is asked for, and which may be rebuilt from JSON arguments.
STATE_KEY = "torchfp8.scaling"


class Float8Callback(TrainerCallback):
    """Converts the Trainer's model before it is wrapped, and checkpoints its delayed histories.

    Args:
        recipe: A preset's name or a `Recipe`. None keeps the model's own, or else is "tensorwise".
            Where the loss compares batches, as DPO's and GRPO's do, "rowwise" takes its place.
        log_summary: Whether to print `torchfp8.summary` after the first step.
        monitor_every: Prints `torchfp8.monitor`'s report of every step that is a multiple of this,
            logs each layer's effect, and keeps the last report in `report`.
        conversion: Any other argument of `convert_to_float8`. With `store_frozen=True`, the model
            is converted before the Trainer moves it to its device.

    Example:
        callback = torchfp8.hf.Float8Callback("rowwise", fuse=True)
        trainer = Trainer(model, arguments, train_dataset=data, callbacks=[callback])
        trainer.train()
    """

    def __init__(
        self,
        recipe: str | Recipe | None = None,
        *,
        log_summary: bool = True,
        monitor_every: int | None = None,
        **conversion: object,
    ) -> None:
        known = list(inspect.signature(convert_to_float8).parameters)[2:]
        if unknown := [name for name in conversion if name not in known]:
            raise TypeError(f"convert_to_float8 has no option {unknown[0]!r}. It has {known}.")
        if monitor_every is not None and (type(monitor_every) is not int or monitor_every < 1):
            raise ValueError(f"monitor_every is {monitor_every!r}. Pass 1 or more steps, or None.")
        self.recipe, self.conversion = None if recipe is None else as_recipe(recipe), conversion
        self.log_summary, self.monitor_every = log_summary, monitor_every
        self.report: Report | None = None
        self._converted: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._monitoring, self._owes_summary = ExitStack(), False
        if conversion.get("store_frozen"):
            _store_before_trainers_move_models()

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object
    ) -> None:
        trainer = trainer_calling(self)
        self._converted.clear()  # An earlier trainer's model may need another recipe in this one.
        self._convert(_model(given))
        if trainer is not None and trainer.model_init is not None:
            self._follow_model_init(trainer)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object
    ) -> None:
        self._monitoring.close()  # An earlier run may have been interrupted in a step.
        model = self._convert(_model(given))  # `add_callback` may have come after the constructor.
        fused_loss.forget_runs(model)  # This trainer may compute its own loss.
        self._owes_summary = self.log_summary
        saved = _stateful(state).pop(STATE_KEY, None)
        if state.global_step == 0 or not _has_histories(model):
            return
        if saved is None or saved["step"] != state.global_step:
            warnings.warn(
                "This checkpoint holds no delayed histories, so scaling starts afresh and the run "
                "will differ slightly from one that never stopped.",
                stacklevel=2,
            )
            return
        data = io.BytesIO(zlib.decompress(base64.b64decode(str(saved["histories"]))))
        ScalingState(model).load_state_dict(torch.load(data, weights_only=True))

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object
    ) -> None:
        if self._monitors(state.global_step + 1):
            self.report = self._monitoring.enter_context(monitor(_model(given)))

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object
    ) -> None:
        self._monitoring.close()
        if self._owes_summary and state.is_world_process_zero:
            print(summary(_model(given)), flush=True)
        self._owes_summary = False
        if self.report is not None and self._monitors(state.global_step):
            effects = {k: x for k, x in self.report.as_dict().items() if k.endswith("/effect")}
            logs = {**effects, "epoch": state.epoch or 0.0}
            state.log_history.append({**logs, "step": state.global_step})
            # `Trainer.log` would cancel this step's log of the loss, and print every figure.
            trainer = trainer_calling(self)
            for each in trainer.callback_handler.callbacks if trainer else ():
                if type(each) not in (PrinterCallback, ProgressCallback):
                    each.on_log(args, state, control, logs=dict(logs), **given)
            if state.is_world_process_zero:
                print(f"FP8 at step {state.global_step}:\n{self.report}", flush=True)
        if control.should_save:
            _attach_histories(state, _model(given))

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object
    ) -> None:
        if control.should_save:
            _attach_histories(state, _model(given))

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object
    ) -> None:
        # A later callback, or a new best metric, decides on a checkpoint without notice.
        if _attach_histories(state, _model(given)) and args.should_save:
            folder = Path(args.output_dir or "", f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
            if folder.is_dir():
                state.save_to_json(str(folder / TRAINER_STATE_NAME))
        _stateful(state).pop(STATE_KEY, None)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object
    ) -> None:
        self._monitoring.close()

    def _convert(self, model: nn.Module) -> nn.Module:
        refuse_accelerates_fp8()
        if model not in self._converted:
            convert_to_float8(model, self.recipe, **self.conversion)  # type: ignore[arg-type]
            self._converted.add(model)
        return model

    def _store(self, model: nn.Module, trainer: Trainer) -> None:
        """A stored weight keeps its scaling, so the trainer's recipe must come first."""
        if self.recipe is None and compares_batches(trainer):
            convert_to_float8(model, **self.conversion | {"store_frozen": None})  # type: ignore[arg-type]
            replace_tensorwise(model)
        self._convert(model)

    def _follow_model_init(self, trainer: Trainer) -> None:
        """No event comes between a call of `model_init` and the moving or wrapping of its model."""
        make = trainer.call_model_init
        vars(trainer)["call_model_init"] = lambda *trial: self._convert(make(*trial))

    def _monitors(self, step: int) -> bool:
        return self.monitor_every is not None and step % self.monitor_every == 0


@functools.cache
def _store_before_trainers_move_models() -> None:
    """The Trainer's constructor moves the model before its first event, and has no hook.

    A device that has room only for the stored weights would be full by then. So this wraps the
    constructor, and does nothing in a trainer that is given no callback with `store_frozen`.
    """
    construct = Trainer.__init__

    @functools.wraps(construct)
    def store_and_construct(trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        names = list(inspect.signature(construct).parameters)[1:]
        given = dict(zip(names, args, strict=False)) | kwargs
        for each in given.get("callbacks") or ():
            if isinstance(each, Float8Callback) and each.conversion.get("store_frozen"):
                if given.get("model") is None:
                    each._follow_model_init(trainer)
                else:
                    each._store(given["model"], trainer)
        construct(trainer, *args, **kwargs)

    Trainer.__init__ = store_and_construct  # type: ignore[method-assign, assignment]


def _model(given: dict[str, object]) -> nn.Module:
    return cast(nn.Module, given["model"])


def _stateful(state: TrainerState) -> dict[str, dict[str, object]]:
    return cast("dict[str, dict[str, object]]", state.stateful_callbacks)


def _has_histories(model: nn.Module) -> bool:
    return any(state.amax_states() for _, state in converted_sites(model))


def _attach_histories(state: TrainerState, model: nn.Module) -> bool:
    """Whether this step's had to be added. See Note [Histories in the Trainer's state]."""
    is_current = _stateful(state).get(STATE_KEY, {}).get("step") == state.global_step
    if is_current or not _has_histories(model):
        return False
    data = io.BytesIO()
    torch.save(ScalingState(model).state_dict(), data)
    text = base64.b64encode(zlib.compress(data.getvalue())).decode("ascii")
    _stateful(state)[STATE_KEY] = {"step": state.global_step, "histories": text}
    return True
