"""The path "sdpa": dense attention on one part of the mask at a time, on any device and dtype.

The backward pass repeats each call, so only the inputs are kept and memory is linear.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from perceive_graph.backends.attention import dense
from perceive_graph.backends.attention.guard import guarded
from perceive_graph.backends.autocast import without_autocast
from perceive_graph.backends.derivatives import first_order
from perceive_graph.backends.planner.calls import SdpaCall, SdpaPlan, plan_of
from perceive_graph.plugins import Batch, Scores

_SEED_STEP = 0x9E3779B1  # from one call to the next; large, so that nearby seeds share no draws


def attend(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores) -> Tensor:
    return guarded(_attend, q, k, v, batch, scores)


def _attend(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores) -> Tensor:
    numbers = scores._replace(bias=None, sinks=None)
    out: Tensor = _InParts.apply(plan_of(batch), numbers, q, k, v, scores.bias, scores.sinks)
    return out


class _Part(NamedTuple):
    """What one call takes of an input, or adds to of its gradient."""

    view: Tensor
    key_axis: int | None = None  # if the view still holds all the keys

    def take(self, keys: Tensor) -> Tensor:
        return self.view if self.key_axis is None else self.view.index_select(self.key_axis, keys)

    def add(self, keys: Tensor, grad: Tensor) -> None:
        if self.key_axis is None:
            self.view.add_(grad)
        else:
            self.view.index_add_(self.key_axis, keys, grad.to(self.view.dtype))


def _part(name: str, tensor: Tensor, call: SdpaCall) -> _Part:
    item = slice(call.item, call.item + 1)
    match name:
        case "q":
            return _Part(tensor[item, :, call.rows])
        case "k" | "v":
            return _Part(tensor[item], key_axis=2)
        case "bias":
            size, _, queries, keys = tensor.shape
            view = tensor[item] if size > 1 else tensor
            view = view[:, :, call.rows] if queries > 1 else view
            return _Part(view, key_axis=3 if keys > 1 else None)
    return _Part(tensor)


_INPUTS = "q", "k", "v", "bias", "sinks"


class _InParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: SdpaPlan, scores: Scores, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.plan, ctx.scores = plan, scores
        q, _, v, *_ = inputs
        out: Tensor = q.new_zeros(*q.shape[:3], v.shape[3])
        with _without_cudnn(q):
            for call, keys, parts, its_scores in _calls(plan, scores, inputs):
                _part("q", out, call).view.copy_(_run(plan, call, keys, its_scores, **parts))
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        totals = {
            name: torch.zeros_like(each, dtype=torch.promote_types(each.dtype, torch.float32))
            for name, each, wanted in zip(_INPUTS, inputs, ctx.needs_input_grad[2:], strict=True)
            if wanted
        }
        with _without_cudnn(d_out), without_autocast(d_out):
            for call, keys, parts, its_scores in _calls(ctx.plan, ctx.scores, inputs):
                leaves = [parts[name].requires_grad_() for name in totals]
                with torch.enable_grad():
                    out = _run(ctx.plan, call, keys, its_scores, **parts)
                grads = torch.autograd.grad(out, leaves, _part("q", d_out, call).view)
                for (name, total), grad in zip(totals.items(), grads, strict=True):
                    _part(name, total, call).add(keys, grad)
        return None, None, *map(totals.get, _INPUTS)


def _calls(
    plan: SdpaPlan, scores: Scores, inputs: Sequence[Tensor | None]
) -> Iterator[tuple[SdpaCall, Tensor, dict[str, Tensor], Scores]]:
    """Each call with its keys, its parts of the inputs, and its own seed."""
    for number, call in enumerate(plan.calls):
        keys = plan.keys_of(call)
        parts = {
            name: _part(name, each.detach(), call).take(keys)
            for name, each in zip(_INPUTS, inputs, strict=True)
            if each is not None
        }
        yield call, keys, parts, scores._replace(seed=scores.seed + number * _SEED_STEP)


def _run(
    plan: SdpaPlan,
    call: SdpaCall,
    keys: Tensor,
    scores: Scores,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    scores = scores._replace(bias=bias, sinks=sinks)
    if not call.masked and bias is None and dense.fits_sdpa(q, scores):
        return _sdpa(q, k, v, None, scores.scale)
    seen = plan.mask_of(call, keys)
    if bias is not None:
        seen = seen & (bias != -torch.inf)
    blind = ~seen.any(dim=3, keepdim=True)
    if not dense.fits_sdpa(q, scores):
        return dense.by_formula(q, k, v, seen, blind, scores)
    mask = dense.additive_mask(q, bias, seen, blind)
    return _sdpa(q, k, v, mask, scores.scale).masked_fill(blind, 0)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Each key head counts as an item, so its query heads share it as a view.

    With `enable_gqa` and a mask, torch 2.11 would leave its fused CUDA kernels.
    """
    heads = k.shape[1], q.shape[1] // k.shape[1]
    k, v = (each[0, :, None].expand(*heads, -1, -1) for each in (k, v))
    if mask is not None and mask.shape[1] > 1:
        mask = mask.view(*heads, *mask.shape[2:])
    out = scaled_dot_product_attention(q.view(*heads, *q.shape[2:]), k, v, mask, scale=scale)
    return out.flatten(0, 1)[None]


@contextmanager
def _without_cudnn(like: Tensor) -> Iterator[None]:
    """cuDNN would build a graph for the shape of each call."""
    must_switch = like.is_cuda and torch.backends.cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
    if must_switch:
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if must_switch:
            torch.backends.cuda.enable_cudnn_sdp(True)
