"""Sees which of torch's non-reentrant checkpoints are running on this thread.

Each pushes saved-tensor hooks, one pair for its forward and another for each recomputation. Both
close over one object, which lives as long as the checkpoint can recompute and so stands for it.
"""

import inspect
import weakref
from dataclasses import dataclass, field
from types import FunctionType

import torch
from torch.autograd.graph import saved_tensors_hooks

from torchfp8._torch_compat import saved_tensor_hooks

_answers: weakref.WeakKeyDictionary[object, dict[object, bool | None]] = weakref.WeakKeyDictionary()


@dataclass
class Checkpoints:
    #: The checkpoint of the innermost recomputation, and a hook that is unique to that run of it.
    recomputed: object = None
    recomputation: object = None
    #: Those that have begun since, and are in their forward.
    entered: list[object] = field(default_factory=list)
    #: The innermost hook since then that is not torch's: it may be another library's checkpoint.
    foreign_hook: object = None


def running_checkpoints() -> Checkpoints:
    if (hooks := saved_tensor_hooks()) is None:
        return Checkpoints()
    pack, cells = hooks[0], None
    if isinstance(pack, FunctionType) and pack.__module__ == "torch.utils.checkpoint":
        hook = inspect.unwrap(pack)  # Newer releases of torch wrap it in `torch._dynamo.disable`.
        cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
        if "target_frame_ref" in cells:
            return Checkpoints(cells["target_frame_ref"].cell_contents(), pack)
        if "frame" not in cells:
            raise RuntimeError(
                f"torchfp8.autocast cannot follow the checkpoints of torch {torch.__version__}. "
                "Use use_reentrant=True, or upgrade torchfp8."
            )
    # torch shows only the top of the stack, so that is lifted for a moment.
    top = saved_tensors_hooks(*hooks)
    top.__exit__()
    try:
        found = running_checkpoints()
    finally:
        top.__enter__()
    if cells is None:
        found.foreign_hook = pack
    else:
        found.entered.append(cells["frame"].cell_contents)
    return found


def as_in_forward(question: object, answer: bool) -> bool:
    """`answer`, or in a recomputation the one that its forward had for `question`.

    A recomputation must save the tensors that forward saved, so it must take the same path.
    """
    if torch.compiler.is_dynamo_compiling() or saved_tensor_hooks() is None:
        return answer
    running = running_checkpoints()
    if running.recomputed is not None:
        earlier = _answers.get(running.recomputed, {}).get(question)
        answer = answer if earlier is None else earlier
    for checkpoint in running.entered:
        answers = _answers.setdefault(checkpoint, {})
        if answers.setdefault(question, answer) != answer:
            answers[question] = None  # The checkpointed function changes it, and will again.
    return answer
