"""The kernels as torch operators, which autograd, `torch.compile` and dispatch modes understand.

Both take q, k, v, a flattened map and the fields of `Scores`.
"""

from typing import Any

import torch
from torch import Tensor

from perceive_graph.backends.triton import kernels
from perceive_graph.backends.triton.launches import Launcher
from perceive_graph.plugins import Scores

_OPERANDS = (
    "Tensor q, Tensor k, Tensor v, Tensor[] mask, SymInt[] slots, "
    "float scale, float? softcap, Tensor? bias, Tensor? sinks, float dropout_p, SymInt seed"
)


def launch_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: list[Tensor], slots: list[int], *scores: Any
) -> tuple[Tensor, Tensor]:
    launcher = Launcher(q, k, v, mask, slots, Scores(*scores))
    out, log_sum = _forward_results(q, k, v)
    splits = launcher.splits()
    if splits == 1:
        launcher.launch(kernels.forward, out, log_sum)
    else:
        shape = q.shape[0], q.shape[1] * splits, q.shape[2]
        parts = log_sum.new_empty(*shape, v.shape[3]), log_sum.new_empty(shape)
        launcher.launch(kernels.forward, *parts, splits=splits)
        launcher.launch(kernels.merge_splits, *parts, splits, out, log_sum)
    return out, log_sum


def launch_backward(
    out: Tensor,
    log_sum: Tensor,
    d_out: Tensor,
    learns_bias: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: list[Tensor],
    slots: list[int],
    *fields: Any,
) -> tuple[Tensor | None, ...]:
    scores = Scores(*fields)
    launcher = Launcher(q, k, v, mask, slots, scores)
    d_q, d_k, d_v, d_bias, d_sinks = _backward_results(
        out, log_sum, d_out, learns_bias, q, k, v, mask, slots, *scores
    )
    log_sum, delta = log_sum.contiguous(), log_sum.new_empty(log_sum.shape)
    shares = None if d_sinks is None else torch.empty_like(delta)
    launcher.launch(kernels.backward_queries, out, d_out, log_sum, delta, d_q, d_bias, shares)
    launcher.launch(kernels.backward_keys, d_out, log_sum, delta, d_k, d_v)
    if shares is not None:
        torch.sum(shares, dim=(0, 2), out=d_sinks)
    return d_q, d_k, d_v, d_bias, d_sinks


def _by_token(like: Tensor, width: int) -> Tensor:
    """[B, H, L, width], stored as [B, L, H, width], which is how a model's projections have it."""
    size, heads, length, _ = like.shape
    strides = length * heads * width, width, heads * width, 1
    return like.new_empty_strided((size, heads, length, width), strides)


def _forward_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _by_token(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)


def _backward_results(
    out: Tensor, log_sum: Tensor, d_out: Tensor, learns_bias: bool, *operands: Any
) -> tuple[Tensor | None, ...]:
    scores = Scores(*operands[5:])
    d_bias = d_sinks = None
    if scores.bias is not None and learns_bias:
        d_bias = log_sum.new_zeros(scores.bias.shape)
    if scores.sinks is not None:
        d_sinks = log_sum.new_empty(scores.sinks.shape)
    return *(_by_token(each, each.shape[3]) for each in operands[:3]), d_bias, d_sinks


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, mask, ctx.slots, *fields = inputs
    scores = Scores(*fields)
    ctx.scores = scores._replace(bias=None, sinks=None)
    ctx.learns_bias = scores.bias is not None and scores.bias.requires_grad
    ctx.set_materialize_grads(False)  # or autograd would fill a gradient for `log_sum`
    ctx.save_for_backward(*output, q, k, v, scores.bias, scores.sinks, *mask)


def _differentiate(ctx: Any, d_out: Tensor | None, _: Tensor | None) -> tuple[Any, ...]:
    out, log_sum, q, k, v, bias, sinks, *mask = ctx.saved_tensors
    if d_out is None:
        d_out = torch.zeros_like(out)
    scores = ctx.scores._replace(bias=bias, sinks=sinks)
    d_q, d_k, d_v, d_bias, d_sinks = backward(
        out, log_sum, d_out, ctx.learns_bias, q, k, v, mask, ctx.slots, *scores
    )
    return d_q, d_k, d_v, [None] * len(mask), None, None, None, d_bias, d_sinks, None, None


forward = torch.library.custom_op(
    "perceive_graph::triton_attention",
    launch_forward,
    mutates_args=(),
    schema=f"({_OPERANDS}) -> (Tensor, Tensor)",
)
backward = torch.library.custom_op(
    "perceive_graph::triton_attention_backward",
    launch_backward,
    mutates_args=(),
    schema=(
        f"(Tensor out, Tensor log_sum, Tensor d_out, bool learns_bias, {_OPERANDS})"
        " -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)"
    ),
)
forward.register_fake(_forward_results)
backward.register_fake(_backward_results)
forward.register_autograd(_differentiate, setup_context=_save)
