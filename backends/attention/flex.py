"""The path "flex": compiled FlexAttention on the batch's block lists."""

from collections.abc import Callable
from itertools import count
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import FailOnRecompileLimitHit
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from perceive_graph.backends.attention.guard import guarded, with_zero_padding
from perceive_graph.backends.autocast import without_autocast
from perceive_graph.backends.derivatives import first_order
from perceive_graph.plugins import Batch, BindError, Scores, attention_path, lower

_BLOCK = 128
_compiled: dict[object, Callable[..., tuple[Tensor, Tensor]]] = {}
_copies = count()


def attend(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores) -> Tensor:
    if scores.dropout_p > 0:
        raise BindError("the 'flex' path has no dropout; use 'auto' or 'dense'")
    if scores.bias is not None:
        raise BindError("the 'flex' path takes no bias; use 'auto' or 'dense'")
    if q.dtype == torch.float64:
        raise BindError("the 'flex' path takes no float64; use 'auto' or 'dense'")
    if not q.is_cpu:
        return with_zero_padding(_on_accelerator, q, k, v, batch, scores)
    out: Tensor = _BorrowedBackward.apply(q, k, v, scores.sinks, batch, scores)
    return out


def _on_accelerator(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores) -> Tensor:
    if scores.sinks is None:
        return _run(q, k, v, batch, scores)[0]
    out, log_sum = _run(q, k, v, batch, scores, with_log_sum=True)
    # A row that sees nothing has no sum, and a share of its zeros is still zero.
    share = torch.sigmoid(log_sum.nan_to_num(neginf=0) - scores.sinks[:, None])
    return (out * share[..., None]).to(out.dtype)


def _on_cpu(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores) -> Tensor:
    if scores.sinks is None:
        return _run(q, k, v, batch, scores)[0]
    # This kernel returns no sums, so the sink is the first key of one more block, in front.
    k, v = pad(k, (0, 0, _BLOCK, 0)), pad(v, (0, 0, _BLOCK, 0))
    return _run(q, k, v, batch, scores, first_scores=scores.sinks.detach().float())[0]


class _BorrowedBackward(torch.autograd.Function):
    """FlexAttention has no backward pass on the CPU, so it borrows that of the CPU kernel."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Any, batch: Batch, scores: Scores
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, sinks)
        ctx.batch, ctx.scores = batch, scores._replace(sinks=None)
        return guarded(_on_cpu, q.detach(), k.detach(), v.detach(), batch, scores)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        leaves = [each.detach().requires_grad_() for each in ctx.saved_tensors if each is not None]
        q, k, v = leaves[:3]
        sinks = leaves[3] if len(leaves) > 3 else None
        with torch.enable_grad(), without_autocast(grad):
            out = attention_path("fused")(q, k, v, ctx.batch, ctx.scores._replace(sinks=sinks))
            grads = torch.autograd.grad(out, leaves, grad)
        return *grads[:3], None if sinks is None else grads[3], None, None


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    scores: Scores,
    first_scores: Tensor | None = None,
    with_log_sum: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each kind of call has a compiled function of its own, within which only sizes change."""
    mask = batch.kept("block mask", lambda: lower(batch, "flex", block_size=_BLOCK))
    if first_scores is not None:
        mask = batch.kept("block mask with a sink", lambda: _with_first_key(mask))
    kind = (
        tuple(len(lane.bands) for lane in batch.visibility.lanes),
        *((x.shape[1], x.shape[3], x.requires_grad, x.is_contiguous()) for x in (q, k, v)),
        (q.device, q.dtype, torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        (scores.scale, scores.softcap, first_scores is None, with_log_sum),
    )
    arguments = q, k, v, mask, scores.scale, scores.softcap, first_scores, with_log_sum
    if kind not in _compiled:
        _compiled[kind] = _compile_copy()
    try:
        return _compiled[kind](*arguments)
    except FailOnRecompileLimitHit:  # sizes of 1, of one block and so on are compiled apart
        _compiled[kind] = _compile_copy()
        return _compiled[kind](*arguments)


def _compile_copy() -> Callable[..., Any]:
    """Dynamo limits the graphs of each code object. With `fullgraph` it never runs unfused."""
    code = _flex.__code__.replace(co_name=f"flex_{next(_copies)}")
    return torch.compile(FunctionType(code, globals()), fullgraph=True)


def _flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: BlockMask,
    scale: float,
    softcap: float | None,
    first_scores: Tensor | None,
    with_log_sum: bool,
) -> tuple[Tensor, Tensor | None]:
    def score_mod(score: Tensor, item: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        if first_scores is not None:
            score = torch.where(key == 0, first_scores[head], score)
        return score

    grouped, request = q.shape[1] != k.shape[1], AuxRequest(lse=with_log_sum)
    out, extras = flex_attention(q, k, v, score_mod, mask, scale, grouped, return_aux=request)
    return out, extras.lse


def _with_first_key(mask: Any) -> BlockMask:
    """The mask behind one more block of keys, of which every row sees the first."""
    sees = mask.mask_mod

    def mask_mod(item: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen: Tensor = (key == 0) | (key >= _BLOCK) & sees(item, head, query, key - _BLOCK)
        return seen

    return BlockMask.from_kv_blocks(
        mask.kv_num_blocks + 1,
        pad(mask.kv_indices + 1, (1, 0)),
        mask.full_kv_num_blocks,
        pad(mask.full_kv_indices + 1, (0, 1)),
        _BLOCK,
        mask_mod,
        seq_lengths=(mask.seq_lengths[0], mask.seq_lengths[1] + _BLOCK),
        compute_q_blocks=False,
    )
