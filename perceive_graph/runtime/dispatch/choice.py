"""Attention under one batch's mask, by the path that the caller names or that `auto` chooses."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perceive_graph.backends.attention.fit import require_fit
from perceive_graph.backends.autocast import autocast, without_autocast
from perceive_graph.backends.cpu.attention import worthwhile
from perceive_graph.backends.planner.calls import SdpaPlan, plan_of
from perceive_graph.plugins import Batch, BindError, attention_path
from perceive_graph.runtime.dispatch.heads import PathCall, attend_by_kind, calls_by_kind
from perceive_graph.runtime.dispatch.inputs import read_scores, require_result, require_tensors
from perceive_graph.runtime.dispatch.self_check import case_of, known_objection
from perceive_graph.runtime.dispatch.tracing import (
    outside_graphs,
    require_no_transform,
    require_untraced,
)

_FEW_ROWS = 16  # up to here a call is a decode step, which no plan repays
_DENSE_KEYS = 512  # in float64, which the CPU kernel does not take


class Choice(NamedTuple):
    path: str
    reason: str

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


class Attention:
    """What `pg.lower(batch, "attention")` gives. Call it as `pg.attend`, less the batch.

    It reads the number of heads from `q`. If `heads` is given, `q` must have so many.

    >>> q, k, v = torch.randn(3, 1, 2, 6, 8)
    >>> pg.lower(pg.load("causal").bind(text=6), "attention")(q, k, v).shape
    torch.Size([1, 2, 6, 8])
    """

    def __init__(self, batch: Batch, *, heads: int | None = None) -> None:
        self.batch, self.heads = batch, heads

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, backend: str = "auto", **options: Any
    ) -> Tensor:
        return outside_graphs(self._attend)(q, k, v, backend, options)

    def explain(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Choice:
        """The path that `auto` takes for `q`, `k`, `v` and these `options` of `attend`, and why.

        Where kinds of head take different paths, it names them all.

        >>> x = torch.randn(1, 2, 6, 8)
        >>> pg.lower(pg.load("causal").bind(text=6), "attention").explain(x, x, x).path
        'dense'
        """
        calls = calls_by_kind(self._read(q, k, v, options | {"seed": 0}))
        with without_autocast(q):
            paths, reasons = zip(*dict.fromkeys(map(_choose, calls)), strict=True)
        return Choice(" and ".join(paths), "; ".join(reasons))

    def plan(self, q: Tensor) -> SdpaPlan:
        """The calls that the path "sdpa" makes on the device of `q`, for one kind of head.

        >>> attention = pg.lower(pg.load("causal").bind(text=6), "attention")
        >>> len(attention.plan(torch.randn(1, 2, 6, 8)).calls)
        1
        """
        return plan_of(on_device(self.batch, q.device))

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, backend: str, options: dict[str, Any]
    ) -> Tensor:
        call = self._read(q, k, v, options)
        with without_autocast(q):
            return attend_by_kind(partial(run_path, backend), call)

    def _read(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> PathCall:
        require_tensors(q, k, v)
        require_untraced(q)
        q, k, v = autocast(q), autocast(k), autocast(v)
        require_fit(q, k, v, _mask_shape(self.batch))
        if self.heads not in (None, q.shape[1]):
            raise BindError(f"this is attention for {self.heads} head(s), but 'q' has {q.shape[1]}")
        scores = read_scores(q, k, **options)
        require_no_transform(q, k, v, scores.bias, scores.sinks)
        return PathCall(q, k, v, on_device(self.batch, q.device), scores)


def on_device(batch: Batch, device: torch.device) -> Batch:
    """The mask follows the tensors, as it must when layers sit on several devices."""
    return batch if device == batch.device else batch.kept(("on", device), lambda: batch.to(device))


def _mask_shape(batch: Batch) -> tuple[int, int, int]:
    """It is the same for all kinds of head."""
    return batch.visibility.shape if batch.head_kind else batch.head(0).visibility.shape


def run_path(backend: str, call: PathCall) -> Tensor:
    """For a call that has been checked, and has one mask for all its heads. Autocast is off."""
    name = _usable(backend, call)
    path = attention_path(name)
    if not all(call.batch.visibility.shape):
        return _without_pairs(call)
    out = path(*call)
    require_result(name, out, call.q, call.v)
    return out


def _usable(backend: str, call: PathCall) -> str:
    """The path to take. One that is named gives way only if it fails on an accelerator."""
    if backend == "auto":
        return _choose(call).path
    q, k, v, _, scores = call
    if backend != "dense" and not q.is_cpu:
        objection = known_objection(str(backend), case_of(q, k, v, scores))
        if objection and objection.is_fault:
            return _choose(call).path
    return backend


def _choose(call: PathCall) -> Choice:
    """It reads neither values nor clocks, so a repeated call takes the same path."""
    q, k, v, _, scores = call
    queries, keys = q.shape[2], k.shape[2]
    is_step = queries <= _FEW_ROWS and queries < keys
    if q.is_cpu and not worthwhile(q, k):
        if q.dtype == torch.float64 and keys > _DENSE_KEYS and not is_step:
            return Choice("sdpa", "the CPU kernel takes no float64")
        return Choice("dense", "so few rows or pairs do not repay the CPU kernel")
    paths = ["fused" if q.is_cpu else "hybrid"]
    if not is_step:
        paths.append("sdpa")
    case = case_of(q, k, v, scores)
    reasons: list[str] = []
    for path in paths:
        objection = known_objection(path, case)
        if objection is None:
            return Choice(path, "; ".join(reasons) or f"it is the default on {q.device.type}")
        reasons.append(f"not '{path}', since {objection.reason}")
    return Choice("dense", "; ".join(reasons))


def _without_pairs(call: PathCall) -> Tensor:
    """Zeros that autograd can follow to every input: sums over a dimension of size 0."""
    q, k, v, _, scores = call
    inputs = [each for each in (q, k, v, scores.bias, scores.sinks) if each is not None]
    zero = sum(each[..., :0].sum().to(q.dtype) for each in inputs)
    return q.new_zeros(*q.shape[:3], v.shape[3]) + zero
