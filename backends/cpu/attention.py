"""The attention path "fused": the CPU kernel, under autograd."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from perceive_graph.backends.attention.guard import needs_gradients
from perceive_graph.backends.cpu import threads
from perceive_graph.backends.cpu.kernel.call import VECTOR, Job, KernelCall, Mask, Strided
from perceive_graph.backends.cpu.memory import empty
from perceive_graph.backends.cpu.plan import TilePlan, make_plan
from perceive_graph.backends.cpu.tasks import backward_tasks, tile_tasks
from perceive_graph.backends.derivatives import first_order
from perceive_graph.plugins import Array, Batch, BindError, Scores

DTYPES = torch.float32, torch.bfloat16, torch.float16
LEAST_WORK = 2**24  # pairs of all heads, times the head size: about half a millisecond of SDPA


def worthwhile(q: Tensor, k: Tensor) -> bool:
    """Whether `auto` should take the kernel. It reads only shapes, and compiles nothing."""
    _, heads, rows, _ = q.shape
    fills_a_vector = heads * rows >= VECTOR * k.shape[1]
    return q.dtype in DTYPES and fills_a_vector and q.numel() * k.shape[2] >= LEAST_WORK


def attend(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores) -> Tensor:
    """Attention on [B, H, L, D]. What is hidden has no effect, be it NaN or infinite."""
    for tensor in q, k, v, scores.bias, scores.sinks:
        if tensor is not None and not tensor.is_cpu:
            raise BindError(f"the 'fused' path runs on the CPU, not on {tensor.device}")
    if q.dtype not in DTYPES:
        raise BindError(f"the 'fused' path takes float32, bfloat16 and float16, not {q.dtype}")
    group = q.shape[1] // k.shape[1]
    plan = batch.kept(("fused plan", group), partial(make_plan, batch.visibility, group))
    inputs = q, k, v, scores.bias, scores.sinks
    if needs_gradients(*inputs):
        out: Tensor = _Attention.apply(*inputs, plan, scores)
        return out
    return _narrowed(_forward(q, k, v, plan, scores, softmax=None), v)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
        bias, sinks, ctx.plan, scores = others
        ctx.scores = scores._replace(bias=None, sinks=None)
        softmax = q.new_empty((*q.shape[:3], 3), dtype=torch.float32)
        out = _forward(q, k, v, ctx.plan, scores, softmax)
        ctx.save_for_backward(q, k, v, bias, sinks, out, softmax)
        return _narrowed(out, v)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias, sinks, out, softmax = ctx.saved_tensors
        scores = ctx.scores._replace(bias=bias, sinks=sinks)
        tensors = _inputs(q, k, v, scores)
        d_q, d_k, d_v = (_empty_like(tensors[name]) for name in "qkv")
        d_bias = softmax.new_zeros(*q.shape[:3], k.shape[2]) if ctx.needs_input_grad[3] else None
        softmax = softmax.float().clone(memory_format=torch.contiguous_format)
        tensors |= {"out": _readable(out.to(d_q.dtype)), "d_out": _readable(d_out)}
        tensors |= {"softmax": softmax, "d_q": d_q, "d_k": d_k, "d_v": d_v, "d_bias": d_bias}
        mask, costs = ctx.plan.mask(), ctx.plan.costs.sum(axis=1)
        tasks = backward_tasks(mask, costs, k.shape[1], torch.get_num_threads())
        _run(Job.BACKWARD, mask, tasks, tensors, scores)
        d_sinks = _sinks_gradient(sinks, softmax) if ctx.needs_input_grad[4] else None
        # Autograd sums the bias's gradient over the dimensions that were broadcast.
        return _narrowed(d_q, q), _narrowed(d_k, k), _narrowed(d_v, v), d_bias, d_sinks, None, None


def _forward(
    q: Tensor, k: Tensor, v: Tensor, plan: TilePlan, scores: Scores, softmax: Tensor | None
) -> Tensor:
    tensors = _inputs(q, k, v, scores)
    # With the heads inside, a model joins them without a copy.
    out = empty((*q.shape[:3], tensors["v"].shape[3]), tensors["v"].dtype, heads_inside=True)
    tensors |= {"out": out, "softmax": softmax}
    mask = plan.mask()
    _run(Job.FORWARD, mask, tile_tasks(mask, len(q), k.shape[1]), tensors, scores)
    return out


def _run(job: Job, mask: Mask, tasks: Array, tensors: dict[str, Any], scores: Scores) -> None:
    strided: dict[str, Any] = {
        name: _strided(tensor) for name, tensor in tensors.items() if tensor is not None
    }
    call = KernelCall(
        job,
        mask,
        key_width=tensors["k"].shape[3],
        value_width=tensors["v"].shape[3],
        scale=float(scores.scale),
        softcap=float(scores.softcap or 0),
        dropout_p=float(scores.dropout_p),
        seed=scores.seed % 2**63,
        **strided,
    )
    if not threads.run(call, tasks):
        # A weight of zero hides a key only while the key's numbers are finite.
        threads.run(call._replace(careful=1), tasks)


def _inputs(q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> dict[str, Any]:
    tensors = {"q": _readable(q), "k": _readable(k), "v": _readable(v)}
    if scores.bias is not None:
        tensors["bias"] = _in_memory(scores.bias.float()).expand(*q.shape[:3], k.shape[2])
    if scores.sinks is not None:
        tensors["sinks"] = _in_memory(scores.sinks.float())[:, None, None].expand(*q.shape[:3], 1)
    return tensors


def _in_memory(tensor: Tensor) -> Tensor:
    """Torch may leave a negation pending, and gives some zero gradients no memory at all."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    if not tensor.data_ptr():
        raise BindError(f"the 'fused' path cannot read a {type(tensor).__name__} without memory")
    return tensor.resolve_neg()


def _readable(tensor: Tensor) -> Tensor:
    """In float32 or bfloat16. Rows are contiguous whole vectors, and strides are whole floats."""
    if tensor.dtype == torch.float16:
        tensor = tensor.float()
    if missing := -tensor.shape[3] % VECTOR:
        tensor = pad(tensor, (0, missing))
    tensor = _in_memory(tensor)
    *outer, inner = tensor.stride()
    if inner != 1 or (tensor.dtype == torch.bfloat16 and any(stride % 2 for stride in outer)):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _strided(tensor: Tensor) -> Strided:
    item, head, row, column = tensor.stride()
    if tensor.dtype == torch.bfloat16:
        return Strided(tensor.data_ptr(), item // 2, head // 2, row // 2, bfloat16=1)
    return Strided(tensor.data_ptr(), item, head, row, column)


def _empty_like(tensor: Tensor) -> Tensor:
    return empty(tensor.shape, tensor.dtype, heads_inside=tensor.stride(1) < tensor.stride(2))


def _narrowed(tensor: Tensor, like: Tensor) -> Tensor:
    if tensor.shape[3] == like.shape[3]:
        return tensor.to(like.dtype)
    return tensor[..., : like.shape[3]].to(like.dtype, copy=True)


def _sinks_gradient(sinks: Tensor, softmax: Tensor) -> Tensor:
    top, inverse_total, mean = softmax.unbind(3)
    weights = (sinks.float()[:, None] - top).exp() * inverse_total
    return -(weights * mean).where(inverse_total != 0, 0).sum((0, 2))
