"""One layer of a key cache: a store for each group of heads."""

from collections.abc import Callable, Collection
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.runtime.cache.heads import head_groups, joined, of_heads
from perceive_graph.runtime.cache.slots import Arrivals, Slots, Step, View
from perceive_graph.runtime.cache.store import Store, Written
from perceive_graph.runtime.dispatch.choice import Attention
from perceive_graph.runtime.weights import attend_with_weights

Planner = Callable[[Batch, Slots | None, Arrivals, Collection[str | None]], Step]


class Layer:
    def __init__(self, kinds: tuple[str | None, ...], k: Tensor, v: Tensor, in_place: bool) -> None:
        self.kinds = kinds
        self.groups = head_groups(kinds, k.shape[1], k.device)
        self.stores = [
            Store(of_heads(k, each.keys), of_heads(v, each.keys), in_place) for each in self.groups
        ]
        self._forms = _form(k), _form(v)

    @property
    def is_empty(self) -> bool:
        return self.stores[0].slots is None

    def store_of(self, head: int) -> Store:
        if head not in range(count := self._forms[0].heads):
            raise BindError(f"the cache has {count} key head(s), and no head {head!r}")
        pairs = zip(self.stores, self.groups, strict=True)
        return next(store for store, (keys, _) in pairs if keys is None or head in keys)

    def require_fit(self, kinds: tuple[str | None, ...], k: Tensor, v: Tensor) -> None:
        for name, new, old in zip("kv", (_form(k), _form(v)), self._forms, strict=True):
            if new != old:
                raise BindError(f"'{name}' has {new}, but the cache holds {old}")
        if kinds != self.kinds:
            raise BindError(f"this layer has had heads of the kinds {self.kinds}, not {kinds}")

    def plan(self, planner: Planner, batch: Batch, arrivals: Arrivals) -> list[Step]:
        pairs = zip(self.stores, self.groups, strict=True)
        return [planner(batch, store.slots, arrivals, group.queries) for store, group in pairs]

    def write(self, steps: list[Step], k: Tensor, v: Tensor) -> list[Written]:
        return [
            store.write(step, of_heads(k, group.keys), of_heads(v, group.keys))
            for store, step, group in zip(self.stores, steps, self.groups, strict=True)
        ]

    def attend(
        self, q: Tensor, written: list[Written], weights: bool, options: dict[str, Any]
    ) -> Any:
        """The output, or with `weights` a pair of it and the weights over the batch's columns."""
        outs, all_weights = [], []
        for group, (step, k, v) in zip(self.groups, written, strict=True):
            for kind, heads in group.queries.items():
                view = step.views[kind]
                own = _options_of(heads, options, view, step)
                if weights:
                    del own["backend"]
                    out, by_slot = attend_with_weights(of_heads(q, heads), k, v, view.batch, **own)
                    all_weights.append((heads, _by_column(by_slot, step)))
                else:
                    out = Attention(view.batch)(of_heads(q, heads), k, v, **own)
                outs.append((heads, out))
        return (joined(outs), joined(all_weights)) if weights else joined(outs)

    def commit(self, written: list[Written]) -> None:
        for store, own in zip(self.stores, written, strict=True):
            store.commit(own)

    def copy(self) -> "Layer":
        layer = copy(self)
        layer.stores = [store.copy() for store in self.stores]
        return layer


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
