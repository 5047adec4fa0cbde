"""torchao's AdamWFp8 and FlashOptim's AdamW, as far as each runs on the device at hand."""

import contextlib
import importlib.util
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

PACKAGES = {"AdamWFp8": "torchao", "FlashAdamW": "flashoptim"}
NAMES = [
    pytest.param(name, marks=pytest.mark.skipif(not importlib.util.find_spec(x), reason=f"no {x}"))
    for name, x in PACKAGES.items()
]


@contextlib.contextmanager
def optimizer_class(name, device, backend=None):
    """torchao's step runs eagerly, or is compiled by `backend`, since Inductor takes long."""
    if name == "FlashAdamW":
        import flashoptim

        with _interpreted(flashoptim.optimizers) if device == "cpu" else contextlib.nullcontext():
            yield flashoptim.FlashAdamW
        return
    from torchao.optim import AdamWFp8

    real = torch.compile

    def compile(function, **options):
        return real(function, backend=backend, **options) if backend else function

    with mock.patch("torch.compile", compile):
        yield AdamWFp8


class _Overlay:
    """A module, but for some of its names."""

    def __init__(self, module, **names):
        vars(self).update(names, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


@contextlib.contextmanager
def _interpreted(module):
    """Runs FlashOptim's own kernels in Triton's interpreter, which also writes through pointers.

    TRITON_INTERPRET=1 would have to precede Triton's import, and would hold for every other test.
    """
    import triton.language as tl
    from triton.runtime import Autotuner, JITFunction
    from triton.runtime.interpreter import InterpretedFunction

    class Kernel(InterpretedFunction):
        def run(self, *args, **kwargs):
            for each in filter(torch.is_tensor, args):
                each.data_ptr()  # As a GPU's launcher does. The interpreter takes the storage.
            return super().run(*args, **kwargs | {"BLOCK_SIZE_N": 4096})

    def interpreted(names):
        functions = {k: x.fn if isinstance(x, Autotuner) else x for k, x in names.items()}
        return {k: Kernel(x.fn) for k, x in functions.items() if isinstance(x, JITFunction)}

    def set_data(state, data):
        """The original refuses a CPU's tensor."""
        options = {"signed": state._signed, "sqrt": state._sqrt, "softsign": state._softsign}
        state._data, (state._quantized, state._scales) = None, module.quantize(data, **options)

    changes = interpreted(vars(module))
    changes["torch"] = _Overlay(torch, cuda=SimpleNamespace(is_available=lambda: True))
    changes["_get_sm_count"] = lambda: 1
    changes["libdevice"] = SimpleNamespace(  # The interpreter has none.
        pow=lambda base, power: base ** power.handle.data.item(),
        copysign=lambda x, sign: tl.where(sign < 0, -x, x),
    )
    # Triton 3.6 turns a loop's bounds into integers in a way that NumPy 2.4 refuses.
    changes["range"] = lambda *bounds: range(*(x.handle.data.item() for x in bounds))
    with (
        mock.patch.multiple(module, create=True, **changes),
        mock.patch.multiple(tl, **interpreted(vars(tl))),
        mock.patch.object(module._MaybeQuantizedTensor, "set_data", set_data),
    ):
        yield
