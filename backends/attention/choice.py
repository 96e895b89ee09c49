"""Attention under one batch's mask, by the path that the caller names or that `auto` chooses."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from perceive_graph.backends.attention.inputs import read_scores, require_fit, require_tensors
from perceive_graph.backends.autocast import autocast, without_autocast
from perceive_graph.plugins import Batch, Scores, attention_path

_FEW_SCORES = 2**18


class Choice(NamedTuple):
    path: str
    reason: str

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


class Attention:
    """Call it as `pg.attend`, less the batch. Plans and masks stay with the batch."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, backend: str = "auto", **options: Any
    ) -> Tensor:
        q, k, v, batch, scores = self._read(q, k, v, options)
        with without_autocast(q):
            if backend == "auto":
                backend = choose(q, k, v, batch, scores).path
            path = attention_path(backend)
            if not all(batch.visibility.shape):
                return (q @ k[:, :1].mT) @ v[:, :1]  # zeros that autograd can follow
            return path(q, k, v, batch, scores)

    def explain(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Choice:
        """The path that `auto` takes for these tensors, and why."""
        return choose(*self._read(q, k, v, options | {"seed": 0}))

    def _read(
        self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor, Tensor, Batch, Scores]:
        require_tensors(q, k, v)
        q, k, v = autocast(q), autocast(k), autocast(v)
        batch = self.batch
        require_fit(q, k, v, batch.visibility.shape)
        if q.device != batch.device:  # as when a model's layers sit on several devices
            batch = batch.kept(("on", q.device), lambda: self.batch.to(q.device))
        return q, k, v, batch, read_scores(q, k, **options)


def choose(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores) -> Choice:
    if scores.softcap is not None or scores.bias is not None or scores.sinks is not None:
        return Choice("dense", "no other path takes these scores")
    if q.shape[2] <= 16:
        return Choice("dense", "with so few rows, planning would take longer than it can save")
    if math.prod(q.shape[:3]) * k.shape[2] < _FEW_SCORES:
        return Choice("dense", "the whole mask is too little work to be worth planning")
    return Choice("sdpa", "it computes only some of the pairs")
