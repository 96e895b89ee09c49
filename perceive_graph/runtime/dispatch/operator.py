"""The two operators that stand for `attend` in a compiled graph.

The batch enters as a handle, so a new batch compiles nothing. The forward operator runs a path
under ordinary autograd, and returns a handle to that record, from which the backward one goes on.
"""

from typing import Any

import torch
from torch import Tensor

from perceive_graph.backends.autocast import autocast, without_autocast
from perceive_graph.compiler.binding.batch import Batch, Columns
from perceive_graph.compiler.binding.handle import HANDLE_BYTES, handle_to, value_of
from perceive_graph.runtime.dispatch.choice import Attention
from perceive_graph.runtime.dispatch.inputs import draw_seed
from perceive_graph.runtime.dispatch.rectangles import rectangle
from perceive_graph.runtime.dispatch.self_check import own_autograd
from perceive_graph.runtime.dispatch.tracing import require_no_export

_OPEN_END = 2**62  # stands for None in a slice


def attend_in_graph(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    batch: Batch,
    backend: str,
    scale: float | None,
    softcap: float | None,
    dropout_p: float,
    layer: int | str | None,
    queries: Columns | None,
    keys: Columns | None,
) -> Tensor:
    require_no_export()
    tensors = autocast(q), autocast(k), autocast(v), bias, sinks
    wanted = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in tensors]
    seed = draw_seed() if dropout_p else None
    number, kind = (None, layer) if isinstance(layer, str) else (layer, None)
    options = backend, scale, softcap, dropout_p, seed
    view = batch.memo["handle"], number, kind, *_as_arguments(queries), *_as_arguments(keys)
    out: Tensor = _forward(*tensors, wanted, *options, *view)[0]
    return out


def _as_arguments(columns: Columns | None) -> tuple[Tensor | None, str | None, list[int] | None]:
    """An operator has no union types, so each way to name columns is an argument of its own."""
    if isinstance(columns, slice):
        step = 1 if columns.step is None else columns.step
        end = _OPEN_END if step > 0 else -_OPEN_END
        start = -end if columns.start is None else columns.start
        return None, None, [start, end if columns.stop is None else columns.stop, step]
    return (None, columns, None) if isinstance(columns, str) else (columns, None, None)


def _as_columns(numbers: Tensor | None, selector: str | None, bounds: Any) -> Columns | None:
    if bounds:
        return slice(*bounds)
    return numbers if selector is None else selector


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Any, sinks: Any, *arguments: Any) -> Tensor:
    backend, scale, softcap, dropout_p, seed, handle, number, kind, *sides = arguments
    layer = number if kind is None else kind
    batch = rectangle(value_of(handle)(), layer, _as_columns(*sides[:3]), _as_columns(*sides[3:]))
    options = {"scale": scale, "softcap": softcap, "bias": bias, "sinks": sinks}
    seed = 0 if seed is None else int(seed)
    return Attention(batch)(q, k, v, backend, dropout_p=dropout_p, seed=seed, **options)


def _run_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    (q, k, v, bias, sinks, wanted), others = arguments[:6], arguments[6:]
    if not any(wanted):
        with torch.no_grad(), without_autocast(q):
            out = _attend(q, k, v, bias, sinks, *others)
        return _empty_output(q, v).copy_(out), handle_to(None)
    with own_autograd(), without_autocast(q):
        # The record keeps copies, since the graph may reuse the memory of its own tensors.
        copies = [
            None if tensor is None else tensor.detach().clone().requires_grad_(is_wanted)
            for tensor, is_wanted in zip((q, k, v, bias, sinks), wanted, strict=True)
        ]
        out = _attend(*copies, *others)  # type: ignore[arg-type]
        # In torch 2.11, an edge straight into a custom function does not outlive its tensor.
        edge = torch.autograd.graph.get_gradient_edge(out.view_as(out))
    leaves = [each for each in copies if each is not None and each.requires_grad]
    return _empty_output(q, v).copy_(out.detach()), handle_to((edge, leaves))


def _run_backward(grad: Tensor, handle: Tensor, like: list[Tensor]) -> list[Tensor]:
    out, leaves = value_of(handle)
    with own_autograd(), without_autocast(grad):
        grads = torch.autograd.grad([out], leaves, [grad], retain_graph=True, allow_unused=True)
    # An operator's results are contiguous as promised, and share no memory with anything.
    return [
        leaf.new_zeros(leaf.shape) if found is None else leaf.new_empty(leaf.shape).copy_(found)
        for leaf, found in zip(leaves, grads, strict=True)
    ]


def _empty_output(q: Tensor, v: Tensor) -> Tensor:
    """Stored as [B, L, H, D], so that a model joins the heads without a copy."""
    size, heads, length, _ = q.shape
    width = v.shape[3]
    strides = length * heads * width, width, heads * width, 1
    return q.new_empty_strided((size, heads, length, width), strides)


def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_output(q, v), torch.empty(HANDLE_BYTES, dtype=torch.uint8, device="cpu")


def _keep_record(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.wanted, ctx.inputs = inputs[5], len(inputs)
    ctx.leaves = [(x.shape, x.dtype) for x, on in zip(inputs[:5], ctx.wanted, strict=True) if on]


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    like = [grad.new_empty((), dtype=dtype).expand(shape) for shape, dtype in ctx.leaves]
    grads = iter(_backward(grad, *ctx.saved_tensors, like))
    found = [next(grads) if is_wanted else None for is_wanted in ctx.wanted]
    return *found, *[None] * (ctx.inputs - len(found))


_SCHEMA = (
    "(Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, bool[] wanted, "
    "str backend, float? scale, float? softcap, float dropout_p, Tensor? seed, "
    "Tensor batch, SymInt? layer_number, str? layer_kind, "
    "Tensor? query_columns, str? query_selector, SymInt[]? query_slice, "
    "Tensor? key_columns, str? key_selector, SymInt[]? key_slice) -> (Tensor, Tensor)"
)
# Each batch has calls of its own, so a CUDA graph must not replay those of an earlier one.
_OPTIONS: dict[str, Any] = {"mutates_args": (), "tags": (torch.Tag.cudagraph_unsafe,)}
_forward = torch.library.custom_op(
    "perceive_graph::attend", _run_forward, schema=_SCHEMA, **_OPTIONS
)
_backward = torch.library.custom_op("perceive_graph::attend_backward", _run_backward, **_OPTIONS)
_forward.register_fake(_forward_shapes)
_backward.register_fake(lambda grad, handle, like: [each.new_empty(each.shape) for each in like])
_forward.register_autograd(_differentiate, setup_context=_keep_record)
