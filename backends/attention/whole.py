"""The paths "sdpa", "flex" and "triton", until each has a folder of its own."""

from functools import partial
from importlib import import_module

from torch import Tensor

from perceive_graph.backends.attention import run
from perceive_graph.backends.attention.guard import guarded
from perceive_graph.backends.attention.memo import kept, plan_for
from perceive_graph.plugins import Batch, BindError, Scores, lower


def _require_plain(path: str, scores: Scores) -> None:
    if scores.dropout_p:
        raise BindError(f"the '{path}' path has no dropout; use 'auto' or 'dense'")
    if scores.softcap is not None or scores.bias is not None or scores.sinks is not None:
        raise BindError(f"the '{path}' path takes no softcap, bias or sinks; use 'dense'")


def _sdpa(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores) -> Tensor:
    _require_plain("sdpa", scores._replace(dropout_p=0.0))
    plan, settings = plan_for(batch, q), run.Settings(scores.scale, scores.dropout_p, scores.seed)
    forward = partial(run.forward, plan, settings=settings)
    return run.with_planned_backward(forward, lambda _: plan, settings, q, k, v)


def _triton(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores) -> Tensor:
    _require_plain("triton", scores)
    kernels = import_module("perceive_graph.backends.triton.attention")
    blocks = kernels.block_sizes(q.shape[3], q.dtype)
    make = partial(lower, batch, "triton", block_size=blocks)
    sparsity = kept(batch, ("attention sparsity", blocks), make)
    out: Tensor = kernels.attention(q, k, v, sparsity=sparsity, scale=scores.scale)
    return out


sdpa, triton = (partial(guarded, path) for path in (_sdpa, _triton))
