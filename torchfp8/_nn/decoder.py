"""A decoder layer's forward. docs/architecture.md draws it.

Attention has too many variants to copy. So its projections and the rotary embedding run first, and
its own code then runs on a stand-in, whose layers answer with those results.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn

from torchfp8._nn.mlp import mlp
from torchfp8._nn.patterns import (
    Attention,
    DecoderLayer,
    Mlp,
    all_hold,
    bypassable_pattern,
    match_of,
)
from torchfp8._nn.rope import rotated_heads
from torchfp8._nn.stand_in import Answering, StandIn, base_of_adapter, is_call_replaced, member
from torchfp8._nn.sublayer import (
    Around,
    add_residual,
    apart,
    normalize,
    project_input,
    project_output,
)
from torchfp8._state.checkpoints import as_in_forward
from torchfp8._torch_compat import constant_to_dynamo, has_hooks, hooks_around

_RECORDER = "transformers.utils.output_capturing"


def decoder_layer(
    layer: Any, pattern: DecoderLayer, h: Tensor, arguments: dict[str, Any]
) -> Tensor:
    self_attn, around = member(layer, "self_attn"), _around(layer, pattern.attention_norms)
    if _takes_norms(self_attn):
        h, _ = self_attn(hidden_states=h, float8_around=around, **arguments)
    else:
        x, residual = normalize(h, around)
        h = add_residual(self_attn(hidden_states=x, **arguments)[0], around, residual)

    feed_forward, around = member(layer, "mlp"), _around(layer, pattern.mlp_norms)
    if isinstance(dense := bypassable_pattern(feed_forward), Mlp) and not dense.idle:
        return mlp(feed_forward, dense, h, around)
    x, residual = normalize(h, around)
    output = feed_forward(x)  # A mixture may return its router's scores too.
    return add_residual(output[0] if isinstance(output, tuple) else output, around, residual)


def attention(
    module: Any, pattern: Attention, own_forward: Callable[..., Any], h: Tensor, **arguments: Any
) -> Any:
    around = arguments.pop("float8_around", None)
    *layers, o_proj = [member(module, name) for name in (*pattern.projections, "o_proj")]
    state = getattr(base_of_adapter(layers[0]), "_float8", None)
    outputs, residual = project_input(h, around, layers, state is not None and len(state.stack) > 0)

    last = partial(project_output, layer=o_proj, around=around, residual=residual)
    # An earlier call would be the attention function's, which cannot be told from this one.
    later = o_proj if around is None else _refuse_second_output
    replaced = {"o_proj": _answering_once(o_proj, last, later)}
    heads, rest = None, pattern.after_rotation
    if rest is not None and all_hold(rest.assumptions, module):
        heads = rotated_heads(module, layers, outputs, arguments.get("position_embeddings"))
    answers: list[Any]
    if heads is None or rest is None:
        answers = apart(outputs, layers)
    else:
        answers = heads if len(layers) == len(heads) else [_Packed(heads)]
        own_forward = rest.forward
        for name in ("q_norm", "k_norm") if "q_norm" in module._modules else ():
            norm = member(module, name)
            replaced[name] = _answering_once(norm, lambda x: x, norm)
    del outputs  # With rotated heads, nothing needs their memory any more.
    for name, layer, answer in zip(pattern.projections, layers, answers, strict=True):
        replaced[name] = _answering_once(layer, lambda _, answer=answer: answer, layer)
    return own_forward(StandIn(module, replaced), h, **arguments)


def _around(layer: nn.Module, names: tuple[str | None, str | None]) -> Around:
    before, after = names
    return Around(
        member(layer, before) if before else None, member(layer, after) if after else None
    )


def _takes_norms(module: nn.Module) -> bool:
    """A hook on it must see its usual input and output."""
    if match_of(module) is None:
        return False
    records = not has_hooks(module) or all(
        getattr(x, "__module__", None) == _RECORDER and _records_weights(x)
        for x in list(hooks_around(module))
    )
    return as_in_forward((module, _RECORDER), records and not is_call_replaced(module))


@constant_to_dynamo
def _records_weights(hook: Callable[..., object]) -> bool:
    """Whether this recorder of transformers takes attention's second output, and reads no other."""
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    return "index" in cells and cells["index"].cell_contents == 1


def _answering_once(layer: nn.Module, first: Callable[..., Any], later: Any) -> Answering:
    """A registered attention function is handed the stand-in, and may use its layers as well."""
    calls = [first]
    return Answering(layer, {"_float8_answer": lambda x: (calls.pop() if calls else later)(x)})


def _refuse_second_output(_: Tensor) -> NoReturn:
    raise RuntimeError(
        "the attention function calls o_proj, to which a fused decoder layer adds the residual. "
        "Call torchfp8.convert_to_float8(model, fuse=False)."
    )


class _Packed:
    """Stands for the output of one projection, which attention slices into q, k and v."""

    def __init__(self, heads: list[Tensor]) -> None:
        self.heads = heads

    def __getitem__(self, index: tuple[object, slice]) -> Tensor:
        return self.heads[0 if index[1].start is None else 2 if index[1].stop is None else 1]
