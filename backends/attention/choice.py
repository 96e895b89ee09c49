"""Attention under one batch's mask, by the path that the caller names or the cheapest one."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from perceive_graph.backends.attention import guard, run, whole
from perceive_graph.backends.attention.costs import costs_for, cpu_support
from perceive_graph.backends.attention.inputs import (
    needs_gradients,
    read_settings,
    require_fit,
    require_one_dtype,
    signature,
)
from perceive_graph.backends.attention.memo import kept, plan_for
from perceive_graph.backends.attention.plan import Plan
from perceive_graph.backends.attention.run import Settings
from perceive_graph.compiler.support.errors import BindError, unknown
from perceive_graph.plugins import Batch
from perceive_graph.runtime.attention import autocast_dtype, cast, without_autocast

# `auto` takes our Triton kernel only once benchmarks/gpu.sh has passed on a real GPU.
TRITON_HAS_PASSED_ON_A_GPU = False

PATHS = "auto", "dense", "sdpa", "flex", "triton"
_FEW_ROWS = 16
_PLANNING = 24  # in calls: below this, what a plan can save in a dozen layers does not repay it
_MARGIN = 1.4  # one large call runs nearer its estimate than several small ones
_DENSE_KEYS = 2048  # past this, a dense mask would outgrow q, k and v


class Choice(NamedTuple):
    path: str
    reason: str

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


def attention(batch: Batch) -> "Attention":
    return Attention(batch)


class Attention:
    """Call it as `pg.attend`, less the batch. Plans and masks stay with the batch."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        backend: str = "auto",
        *,
        scale: float | None = None,
        dropout_p: float = 0.0,
        seed: int | None = None,
    ) -> Tensor:
        """`seed` fixes which weights dropout takes; by default it is drawn from torch."""
        # On small inputs, checking and choosing anew in every layer would cost more than SDPA.
        name = None if dropout_p else signature(q, k, v, backend, scale)
        if ready := self.batch.memo.get(name):
            return _guarded(ready, self._on(q.device), q, k, v, needs_gradients(q, k, v))
        require_fit(q, k, v, self.batch.visibility.shape)
        if (dtype := autocast_dtype(q)) is not None:
            q, k, v = cast(q, dtype), cast(k, dtype), cast(v, dtype)
            with without_autocast(q):
                return self(q, k, v, backend, scale=scale, dropout_p=dropout_p, seed=seed)
        require_one_dtype(q, k, v)
        settings = read_settings(q, scale, dropout_p, seed)
        training = needs_gradients(q, k, v)
        path = self._path(backend, q, k, v, training, settings)
        if name and path == "dense":
            self.batch.memo[name] = whole.dense(self._on(q.device), settings, q, k)
        return self._run(path, q, k, v, training, settings)

    def explain(self, q: Tensor, k: Tensor, v: Tensor, *, dropout_p: float = 0.0) -> Choice:
        """The path that `auto` takes for these tensors, and why."""
        require_fit(q, k, v, self.batch.visibility.shape)
        return self._choose(q, k, v, needs_gradients(q, k, v), dropout_p)

    def plan(self, q: Tensor) -> Plan:
        """The calls that the `sdpa` path makes for queries of this shape."""
        return plan_for(self._on(q.device), q)

    def gradients(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        grad: Tensor,
        backend: str,
        *,
        scale: float | None,
        dropout_p: float,
        seed: int,
    ) -> tuple[Tensor, ...]:
        """The backward pass from the inputs alone, for a compiled graph that keeps no more."""
        settings = read_settings(q, scale, dropout_p, seed)
        path = self._path(backend, q, k, v, True, settings)
        q, k, v, grad = (each.detach() for each in (q, k, v, grad))
        if path == "sdpa" and (not q.is_cpu or guard.tame(q, k, v)):
            return run.backward(self.plan(q), q, k, v, grad, settings)
        q, k, v = (each.requires_grad_() for each in (q, k, v))
        return torch.autograd.grad(self._run(path, q, k, v, True, settings), (q, k, v), grad)

    def _path(
        self, backend: str, q: Tensor, k: Tensor, v: Tensor, training: bool, settings: Settings
    ) -> str:
        if backend not in PATHS:
            raise BindError(unknown("attention path", str(backend), PATHS))
        if settings.dropout_p and backend in ("flex", "triton"):
            raise BindError(f"the '{backend}' path has no dropout; use 'auto', 'sdpa' or 'dense'")
        if not all(self.batch.visibility.shape):
            return "sdpa"  # whose plan is then empty
        if backend == "auto":
            return self._choose(q, k, v, training, settings.dropout_p).path
        return backend

    def _choose(self, q: Tensor, k: Tensor, v: Tensor, training: bool, dropout_p: float) -> Choice:
        size, queries, keys = shape = self.batch.visibility.shape
        training |= dropout_p > 0  # so that a repeated forward pass drops the same weights
        if queries <= _FEW_ROWS and not training:
            return Choice("dense", "with so few rows, planning would take longer than it can save")
        costs = costs_for(q.device.type, q.shape[1] * q.shape[3])
        dense_cost = size * costs.of_group(queries, keys)
        if training and q.is_cpu and cpu_support(autocast_dtype(q) or q.dtype) == "emulated":
            dense_cost *= 4  # the planner's backward pass works in float32 instead
        if dense_cost < _PLANNING * costs.per_call:
            return Choice("dense", "the whole mask is too little work to be worth planning")
        plan = self.plan(q)
        share = plan.pairs / max(1, math.prod(shape))
        facts = f"{len(plan.calls)} SDPA call(s) compute {share:.0%} of the pairs"
        masked = sum(call.pairs for call in plan.calls if call.masked)
        fits_kernel = q.is_cuda and not dropout_p and q.dtype != torch.float64
        fits_kernel &= q.shape[3] == v.shape[3] <= 256
        if TRITON_HAS_PASSED_ON_A_GPU and fits_kernel and 4 * masked > plan.pairs:
            return Choice("triton", f"{facts}, but over a quarter of those need a mask")
        if dense_cost < _MARGIN * plan.cost and keys <= _DENSE_KEYS:
            return Choice("dense", f"{facts}, which saves too little to pay for them")
        return Choice("sdpa", facts)

    def _run(
        self, path: str, q: Tensor, k: Tensor, v: Tensor, training: bool, settings: Settings
    ) -> Tensor:
        batch = self._on(q.device)
        attend: guard.Attend
        if path == "sdpa":
            plan = self.plan(q)
            attend = partial(run.forward, plan, settings=settings)
            if training:
                attend = partial(run.with_planned_backward, attend, lambda _: plan, settings)
            if not q.is_cpu:
                return attend(q, k, v)  # which reads no padding
        else:
            attend = whole.KERNELS[path](batch, settings, q, k)
            if q.is_cpu and path != "dense":
                attend = partial(guard.with_zero_padding, attend, batch)
        return _guarded(attend, batch, q, k, v, training)

    def _on(self, device: torch.device) -> Batch:
        """The mask follows the tensors, as it must when layers sit on several devices."""
        if device == self.batch.device:
            return self.batch
        return kept(self.batch, ("attention on", device), partial(self.batch.to, device))


def _guarded(
    attend: guard.Attend, batch: Batch, q: Tensor, k: Tensor, v: Tensor, training: bool
) -> Tensor:
    if q.is_cpu:
        return guard.on_cpu(attend, batch, q, k, v, training)
    return guard.with_zero_padding(attend, batch, q, k, v)
