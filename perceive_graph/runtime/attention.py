"""`attend`, and the two operators that stand for it in a compiled graph."""

from typing import Any

import torch
from torch import Tensor

from perceive_graph.backends.autocast import autocast, without_autocast
from perceive_graph.compiler.binding.batch import Batch, Columns
from perceive_graph.compiler.binding.handle import batch_of
from perceive_graph.compiler.binding.lower import lower
from perceive_graph.compiler.support.arguments import require_batch

_KEPT_RECTANGLES = 8
_FAR = 2**62


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    backend: str = "auto",
    *,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    layer: int | str | None = None,
    queries: Columns | None = None,
    keys: Columns | None = None,
) -> Tensor:
    """Attention under the batch's mask, on [B, H, L, D]. Padding rows and empty rows give zeros.

    `backend` is "auto", "dense", "sdpa", "flex" or "triton". `k` and `v` may have fewer heads.
    With `queries`, `q` holds only those rows; with `keys`, `k` and `v` hold only those.
    """
    require_batch(batch)
    out: Tensor
    if not torch.compiler.is_compiling():
        attention = _lowered(batch, layer, queries, keys)
        out = attention(
            q,
            k,
            v,
            backend,
            scale=scale,
            softcap=softcap,
            bias=bias,
            sinks=sinks,
            dropout_p=dropout_p,
        )
    else:
        assert softcap is bias is sinks is None
        q, k, v = autocast(q), autocast(k), autocast(v)
        seed = torch.randint(2**62, (), device="cpu") if dropout_p else None
        number, kind = (layer, None) if isinstance(layer, int) else (None, layer)
        view = *_spelled(queries), *_spelled(keys), number, kind
        out = _forward(q, k, v, batch.memo["handle"], seed, *view, backend, scale, dropout_p)
    return out


def empty_output(q: Tensor, v: Tensor) -> Tensor:
    """Stored as [B, L, H, D], so that a model joins the heads without a copy."""
    size, heads, length, _ = q.shape
    width = v.shape[3]
    strides = length * heads * width, width, heads * width, 1
    return q.new_empty_strided((size, heads, length, width), strides)


def _lowered(
    batch: Batch, layer: int | str | None, queries: Columns | None, keys: Columns | None
) -> Any:
    """Layers that name the same rectangle get the same batch, and so share its plan."""
    batch = batch.layer(layer)
    if queries is not None or keys is not None:
        recent = batch.memo.setdefault("rectangles", {})
        name = _name(queries), _name(keys)
        if name not in recent:
            recent[name] = batch.select(queries, keys)
        batch = recent[name]
        if len(recent) > _KEPT_RECTANGLES:
            del recent[next(iter(recent))]
    return lower(batch, "attention")


def _name(columns: Columns | None) -> object:
    if isinstance(columns, Tensor) and columns.dtype in (torch.int32, torch.int64):
        return columns.dtype, columns.shape, columns.numpy(force=True).tobytes()
    return type(columns), repr(columns)


def _spelled(columns: Columns | None) -> tuple[Tensor | None, str | None, list[int] | None]:
    """An operator has no union types, so each way to name columns is an argument of its own."""
    if isinstance(columns, slice):
        step = 1 if columns.step is None else columns.step
        end = _FAR if step > 0 else -_FAR
        start = -end if columns.start is None else columns.start
        return None, None, [start, end if columns.stop is None else columns.stop, step]
    return (None, columns, None) if isinstance(columns, str) else (columns, None, None)


def _restored(handle: Tensor, seed: Tensor | None, *arguments: Any) -> tuple[Any, dict[str, Any]]:
    *sides, number, kind, backend, scale, dropout_p = arguments
    queries, keys = (
        slice(*bounds) if bounds else columns if selector is None else selector
        for columns, selector, bounds in (sides[:3], sides[3:])
    )
    attention = _lowered(batch_of(handle), number if kind is None else kind, queries, keys)
    options = {"backend": backend, "scale": scale, "dropout_p": dropout_p}
    return attention, options | {"seed": 0 if seed is None else int(seed)}


def _run_forward(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> Tensor:
    attention, options = _restored(*arguments)
    with torch.no_grad():
        out: Tensor = attention(q, k, v, **options)
    promised = empty_output(q, v)
    return out if out.stride() == promised.stride() else promised.copy_(out)


def _run_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> list[Tensor]:
    attention, options = _restored(*arguments)
    # Autograd is switched off inside an operator; leaving inference mode switches it on again.
    with torch.inference_mode(False), without_autocast(q):
        leaves = [each.detach().requires_grad_() for each in (q, k, v)]
        grads = torch.autograd.grad(attention(*leaves, **options), leaves, grad)
        return [each.contiguous() for each in grads]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in inputs))
    ctx.others = [None if isinstance(each, Tensor) else each for each in inputs]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    inputs = [other if tensor is None else tensor for tensor, other in pairs]
    return *_backward(grad, *inputs), *[None] * (len(inputs) - 3)


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor handle, Tensor? seed, "
    "Tensor? query_columns, str? query_selector, SymInt[]? query_slice, "
    "Tensor? key_columns, str? key_selector, SymInt[]? key_slice, "
    "SymInt? layer_number, str? layer_kind, str backend, float? scale, float dropout_p"
)
# Each batch has calls of its own, so a CUDA graph must not replay those of an earlier one.
_OPTIONS: dict[str, Any] = {"mutates_args": (), "tags": (torch.Tag.cudagraph_unsafe,)}
_forward = torch.library.custom_op(
    "perceive_graph::attend", _run_forward, schema=f"({_ARGUMENTS}) -> Tensor", **_OPTIONS
)
_backward = torch.library.custom_op(
    "perceive_graph::attend_backward",
    _run_backward,
    schema=f"(Tensor grad, {_ARGUMENTS}) -> Tensor[]",
    **_OPTIONS,
)
_forward.register_fake(lambda q, k, v, *_: empty_output(q, v))
_backward.register_fake(lambda grad, *inputs: [each.new_empty(each.shape) for each in inputs[:3]])
_forward.register_autograd(_differentiate, setup_context=_keep_inputs)
