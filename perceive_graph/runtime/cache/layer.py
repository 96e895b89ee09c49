"""One layer of a key cache: a store for each set of key heads whose keys die together."""

from collections import defaultdict
from collections.abc import Callable, Collection
from copy import copy
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.runtime.cache.slots import Arrivals, Slots, Step, View
from perceive_graph.runtime.cache.store import Store, Written
from perceive_graph.runtime.dispatch.choice import Attention
from perceive_graph.runtime.dispatch.heads import HeadGroup, head_groups, joined, of_heads
from perceive_graph.runtime.weights import attend_with_weights

Planner = Callable[[Batch, Slots | None, Arrivals, Collection[str | None]], Step]


class Layer:
    def __init__(self, kinds: tuple[str | None, ...], k: Tensor, v: Tensor, in_place: bool) -> None:
        self.kinds = kinds
        self._groups = _groups_by_store(kinds, k.shape[1], k.device)
        self._key_heads = [groups[0].key_heads for groups in self._groups]
        self.stores = [
            Store(of_heads(k, heads), of_heads(v, heads), in_place) for heads in self._key_heads
        ]
        self._forms = _form(k), _form(v)

    @property
    def is_empty(self) -> bool:
        return self.stores[0].slots is None

    def store_of(self, head: int) -> Store:
        if head not in range(count := self._forms[0].heads):
            raise BindError(f"the cache has {count} key head(s), and no head {head!r}")
        pairs = zip(self.stores, self._key_heads, strict=True)
        return next(store for store, heads in pairs if heads is None or head in heads)

    def require_fit(self, kinds: tuple[str | None, ...], k: Tensor, v: Tensor) -> None:
        for name, new, old in zip("kv", (_form(k), _form(v)), self._forms, strict=True):
            if new != old:
                raise BindError(f"'{name}' has {new}, but the cache holds {old}")
        if kinds != self.kinds:
            raise BindError(f"this layer has had heads of the kinds {self.kinds}, not {kinds}")

    def plan(self, planner: Planner, batch: Batch, arrivals: Arrivals) -> list[Step]:
        return [
            planner(batch, store.slots, arrivals, [group.kind for group in groups])
            for store, groups in zip(self.stores, self._groups, strict=True)
        ]

    def write(self, steps: list[Step], k: Tensor, v: Tensor) -> list[Written]:
        return [
            store.write(step, of_heads(k, heads), of_heads(v, heads))
            for store, step, heads in zip(self.stores, steps, self._key_heads, strict=True)
        ]

    def attend(
        self, q: Tensor, written: list[Written], weights: bool, options: dict[str, Any]
    ) -> Any:
        """The output, or with `weights` a pair of it and the weights over the batch's columns."""
        outs, all_weights = [], []
        for groups, (step, k, v) in zip(self._groups, written, strict=True):
            for kind, heads, _ in groups:
                view = step.views[kind]
                own = _options_of(heads, options, view, step)
                if weights:
                    del own["backend"]
                    out, by_slot = attend_with_weights(of_heads(q, heads), k, v, view.batch, **own)
                    all_weights.append(_by_column(by_slot, step))
                else:
                    out = Attention(view.batch)(of_heads(q, heads), k, v, **own)
                outs.append(out)
        in_order = [group for groups in self._groups for group in groups]
        out = joined(in_order, outs)
        return (out, joined(in_order, all_weights)) if weights else out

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


class _Form(NamedTuple):
    heads: int
    width: int
    dtype: torch.dtype
    device: torch.device

    def __str__(self) -> str:
        return f"{self.heads} head(s) of size {self.width}, {self.dtype} on {self.device}"


def _form(tensor: Tensor) -> _Form:
    return _Form(tensor.shape[1], tensor.shape[3], tensor.dtype, tensor.device)


def _options_of(
    heads: Tensor | None, options: dict[str, Any], view: View, step: Step
) -> dict[str, Any]:
    """The options of some query heads, with a bias over the slots in place of the columns."""
    own = dict(options)
    if options["sinks"] is not None:
        own["sinks"] = of_heads(options["sinks"], heads, dim=0)
    if options["bias"] is None:
        return own | {"bias": view.bias}
    bias = of_heads(options["bias"], heads)
    if bias.shape[3] > 1:
        bias = bias.take_along_dim(step.columns_on(bias.device), dim=3)
    return own | {"bias": bias if view.bias is None else bias + view.bias}


def _by_column(weights: Tensor, step: Step) -> Tensor:
    """Sums, since unused slots and the nodes of a tree share columns. At most one has weight."""
    whole = weights.new_zeros(*weights.shape[:3], step.slots.history.length)
    return whole.scatter_add(3, step.columns_on(weights.device).expand_as(weights), weights)
