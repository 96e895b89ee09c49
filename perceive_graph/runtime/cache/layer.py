"""One layer of a key cache: a store for each set of key heads whose keys die together."""

from collections import defaultdict
from copy import copy
from functools import lru_cache

import torch
from torch import Tensor

from perceive_graph.compiler.support.errors import BindError
from perceive_graph.plugins import Scores
from perceive_graph.runtime.cache.slots import Step, View
from perceive_graph.runtime.cache.store import Store, Written
from perceive_graph.runtime.dispatch.choice import run_path
from perceive_graph.runtime.dispatch.heads import (
    HeadGroup,
    PathCall,
    call_of_group,
    head_groups,
    joined,
)
from perceive_graph.runtime.weights import attend_with_weights


class Layer:
    def __init__(self, kinds: tuple[str | None, ...], k: Tensor, v: Tensor, in_place: bool) -> None:
        self._kinds, self._key_heads, self._forms = kinds, k.shape[1], (_form(k), _form(v))
        by_store = _groups_by_store(kinds, k.shape[1], k.device)
        self.stores = [Store(groups, k, v, in_place) for groups in by_store]

    def store_of(self, head: int) -> Store:
        if head not in range(self._key_heads):
            raise BindError(f"the cache has {self._key_heads} key head(s), and no head {head!r}")
        return next(each for each in self.stores if each.heads is None or head in each.heads)

    def require_fit(self, kinds: tuple[str | None, ...], k: Tensor, v: Tensor) -> None:
        for name, new, old in zip("kv", (_form(k), _form(v)), self._forms, strict=True):
            if new != old:
                raise BindError(f"'{name}' has {new}, but the cache holds {old}")
        if kinds != self._kinds:
            raise BindError(f"this layer has had heads of the kinds {self._kinds}, not {kinds}")

    def write(self, steps: list[Step], k: Tensor, v: Tensor) -> list[Written]:
        return [store.write(step, k, v) for store, step in zip(self.stores, steps, strict=True)]

    def attend(
        self, q: Tensor, written: list[Written], scores: Scores, backend: str, weights: bool
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The output, or with `weights` a pair of it and the weights over the batch's columns."""
        groups: list[HeadGroup] = []
        outs, all_weights = [], []
        for store, (step, k, v) in zip(self.stores, written, strict=True):
            for group in store.groups:
                view = step.views[group.kind]  # its batch has just that kind's mask
                whole = PathCall(q, k, v, view.batch, _by_slot(scores, view, step))
                call = call_of_group(whole, group._replace(kind=None), len(groups))
                if weights:
                    out, by_slot = _with_weights(call)
                    all_weights.append(_by_column(by_slot, step))
                else:
                    out = run_path(backend, call)
                groups.append(group)
                outs.append(out)
        out = joined(groups, outs)
        return (out, joined(groups, all_weights)) if weights else out

    def commit(self, written: list[Written]) -> None:
        for store, own in zip(self.stores, written, strict=True):
            store.commit(own)

    def copy(self) -> "Layer":
        layer = copy(self)
        layer.stores = [store.copy() for store in self.stores]
        return layer


@lru_cache(maxsize=256)
def _groups_by_store(
    kinds: tuple[str | None, ...], key_heads: int, device: torch.device
) -> list[list[HeadGroup]]:
    """Key heads that serve the same kinds in the same order share a store, with a group a kind."""
    if len(kinds) == 1:
        return [[HeadGroup(kinds[0])]]
    share = len(kinds) // key_heads
    by_pattern = defaultdict(list)
    for head in range(key_heads):
        by_pattern[kinds[head * share : (head + 1) * share]].append(head)
    with torch.inference_mode(False):  # a later step may need gradients
        return [head_groups(kinds, key_heads, among, device) for among in by_pattern.values()]


def _form(tensor: Tensor) -> str:
    _, heads, _, width = tensor.shape
    return f"{heads} head(s) of size {width}, {tensor.dtype} on {tensor.device}"


def _by_slot(scores: Scores, view: View, step: Step) -> Scores:
    """The caller's bias goes by the batch's columns, and the view's by the slots."""
    bias = scores.bias
    if bias is None:
        return scores._replace(bias=view.bias)
    if bias.shape[3] > 1:
        bias = bias.take_along_dim(step.columns_on(bias.device), dim=3)
    return scores._replace(bias=bias if view.bias is None else bias + view.bias)


def _with_weights(call: PathCall) -> tuple[Tensor, Tensor]:
    options = call.scores._asdict()
    del options["seed"]  # `attend` draws its own
    return attend_with_weights(call.q, call.k, call.v, call.batch, **options)


def _by_column(weights: Tensor, step: Step) -> Tensor:
    """Sums, since unused slots and the nodes of a tree share columns. At most one has weight."""
    whole = weights.new_zeros(*weights.shape[:3], step.slots.history.length)
    return whole.scatter_add(3, step.columns_on(weights.device).expand_as(weights), weights)
