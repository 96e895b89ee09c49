"""A key and value cache for any model, which drops the keys that no later token can see."""

from collections.abc import Callable
from copy import copy
from functools import wraps
from numbers import Integral
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from perceive_graph.backends.attention.fit import require_fit
from perceive_graph.backends.autocast import autocast, without_autocast
from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.support.arguments import require_batch
from perceive_graph.compiler.support.arrays import numbered
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.runtime.cache.layer import Layer
from perceive_graph.runtime.cache.slots import Arrivals, Slots, Step, plan_step
from perceive_graph.runtime.cache.store import Written
from perceive_graph.runtime.cache.tree import kept_tokens, read_numbers, read_tree
from perceive_graph.runtime.dispatch.choice import on_device
from perceive_graph.runtime.dispatch.heads import head_kinds
from perceive_graph.runtime.dispatch.inputs import (
    read_bias,
    read_scores,
    require_tensors,
)
from perceive_graph.runtime.dispatch.rectangles import name_of
from perceive_graph.runtime.dispatch.tracing import (
    outside_graphs,
    require_no_transform,
    require_untraced,
)

_Method = TypeVar("_Method", bound=Callable[..., Any])


class Draft(NamedTuple):
    """One layer's step that is not committed."""

    layer: Layer
    batch: Batch
    arrivals: Arrivals
    given_k: Tensor  # tells a second visit in one pass from the next pass
    k: Tensor  # a copy, since the caller may write to its own
    v: Tensor
    written: list[Written]


def _eagerly(method: _Method) -> _Method:
    """Runs outside compiled graphs, and with gradients only if the cache keeps them."""

    @wraps(method)
    def run(cache: "KeyCache", *arguments: Any, **options: Any) -> Any:
        with torch.set_grad_enabled(cache.gradients and torch.is_grad_enabled()):
            return outside_graphs(method)(cache, *arguments, **options)

    return cast(_Method, run)


class KeyCache:
    """Keys and values for decoding. Use one for each batch of sequences, in one thread at a time.

    Args:
        drop_dead: Whether to drop the keys that no later token can see.
        gradients: Whether gradients flow through it. Then each step copies what is held.

    >>> spec, cache = pg.load("sliding_window", window=3), pg.KeyCache()
    >>> q, k, v = torch.randn(3, 1, 2, 8, 16)
    >>> out = cache.attend(q, k, v, spec.bind(text=8), layer=0)
    >>> cache.columns(layer=0)
    [[6, 7]]
    """

    def __init__(self, drop_dead: bool = True, gradients: bool = False) -> None:
        self.drop_dead, self.gradients = drop_dead, gradients
        self._layers: dict[int, Layer] = {}
        self._drafts: dict[int, Draft] = {}
        # The latest step, what it was read from, and its plans, which layers of a kind share.
        self._latest: tuple[object, Arrivals] | None = None
        self._plans: dict[object, Step] = {}

    @property
    def nbytes(self) -> int:
        """All the memory that it holds, spare room included.

        >>> pg.KeyCache().nbytes
        0
        """
        stores = (store for layer in self._layers.values() for store in layer.stores)
        return sum(store.keys.nbytes + store.values.nbytes for store in stores)

    def columns(self, layer: int, head: int = 0) -> list[list[int]]:
        """For each item, the columns whose keys one key `head` of the `layer` holds.

        >>> cache, x = pg.KeyCache(), torch.randn(1, 1, 3, 8)
        >>> out = cache.attend(x, x, x, pg.load("causal").bind(text=3), layer=0)
        >>> cache.columns(0)
        [[0, 1, 2]]
        """
        slots = self._layers[layer].store_of(head).slots if layer in self._layers else None
        if slots is None:
            raise BindError(f"the cache has had no step in layer {layer!r}")
        return [row[row >= 0].tolist() for row in slots.columns]

    @_eagerly
    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        batch: Batch,
        backend: str = "auto",
        *,
        layer: int,
        queries: Tensor | slice | None = None,
        commit: bool = True,
        parents: Any = None,
        weights: bool = False,
        scale: float | None = None,
        softcap: float | None = None,
        bias: Tensor | None = None,
        sinks: Tensor | None = None,
        dropout_p: float = 0.0,
    ) -> Any:
        """One layer's attention in one step. A refused step changes nothing.

        Args:
            q, k, v: [B, H, n, D], of the tokens that this layer of the cache has not had yet.
            batch: The sequence at least that far. It must agree with the batches before it.
            layer: The layer's number.
            queries: The step's columns: a slice, or [B, n] with -1 for a filler. By default they
                are the batch's last.
            commit: With False the step is a draft, which changes nothing until `commit()`.
            parents: Makes a draft a tree: [n] or [B, n], each token's parent or -1. Then `queries`
                has one column for each depth.
            weights: Whether to return a pair, of the output and the [B, H, n, L] weights.
            bias: It broadcasts to [B, H, n, L], over all the batch's columns, held or not.
            backend, scale, softcap, sinks, dropout_p: As in `pg.attend`.

        >>> spec, cache = pg.load("causal"), pg.KeyCache()
        >>> prompt, token = torch.randn(1, 2, 5, 8), torch.randn(1, 2, 1, 8)
        >>> out = cache.attend(prompt, prompt, prompt, spec.bind(text=5), layer=0)
        >>> cache.attend(token, token, token, spec.bind(text=6), layer=0).shape
        torch.Size([1, 2, 1, 8])
        """
        _require_step(q, k, v, batch, layer)
        if commit and parents is not None:
            raise BindError("a tree is a draft, so 'parents' needs commit=False")
        arrivals, given_k = self._arrivals(batch, queries, parents, q), k
        q, k, v = autocast(q), autocast(k), autocast(v)  # or a step would cast all that is held
        kinds = batch.kept(("head kinds", q.shape[1]), lambda: head_kinds(batch, q.shape[1]))
        held = self._layers.get(layer)
        if held:
            held.require_fit(kinds, k, v)
        require_fit(q, k, v, (len(q), q.shape[2], q.shape[2]))
        scores = read_scores(q, k, scale=scale, softcap=softcap, sinks=sinks, dropout_p=dropout_p)
        if bias is not None:
            scores = scores._replace(bias=read_bias(bias, q, batch.shape[1]))
        require_no_transform(q, k, v, scores.bias, scores.sinks)
        held = held or Layer(kinds, k, v, in_place=not self.gradients)
        batch = on_device(batch, k.device).layer(layer)
        steps = self._steps(held, batch, arrivals)

        self._end_earlier_draft(layer, given_k, arrivals)
        if not commit:
            k, v = k.clone(), v.clone()
        written = held.write(steps, k, v)
        with without_autocast(q):
            result = held.attend(q, written, scores, backend, weights)
        if commit:
            held.commit(written)
            self._layers[layer] = held
        else:
            self._drafts[layer] = Draft(held, batch, arrivals, given_k, k, v, written)
        return result

    @_eagerly
    def commit(self, last: Any = None) -> None:
        """Keeps the draft that every layer has had last, or a part of it.

        Args:
            last: For each item or for all, the number of the last token to keep, or -1 for none.
                The tokens before it are kept too, or in a tree its ancestors.

        >>> cache, x = pg.KeyCache(), torch.randn(1, 1, 3, 8)
        >>> out = cache.attend(x, x, x, pg.load("causal").bind(text=3), layer=0, commit=False)
        >>> cache.commit(last=1)
        >>> cache.columns(0)
        [[0, 1]]
        """
        if not self._drafts:
            raise BindError("there is no draft to commit; make one with attend(commit=False)")
        if missing := self._layers.keys() - self._drafts.keys():
            raise BindError(f"layer {min(missing)} has not had the draft that the others have")
        arrivals = next(iter(self._drafts.values())).arrivals
        if last is None and arrivals.tree:
            raise BindError("of a tree, only one path can be kept; name its end with last=")
        if last is not None:
            self._cut_drafts(arrivals, last)
        while self._drafts:  # one at a time, so that a layer's dead keys are freed at once
            number, draft = self._drafts.popitem()
            draft.layer.commit(draft.written)
            self._layers[number] = draft.layer

    def reorder(self, items: Tensor) -> None:
        """Go on with the [n] numbered `items`, in this order. One may be named several times.

        Later batches must hold the items in that order.

        >>> cache, x = pg.KeyCache(), torch.randn(2, 1, 2, 8)
        >>> batch = pg.load("causal").bind(text=pg.from_lengths([2, 1]))
        >>> out = cache.attend(x, x, x, batch, layer=0)
        >>> cache.reorder(torch.tensor([1, 1, 0]))
        >>> cache.columns(0)
        [[0], [0], [0, 1]]
        """
        is_numbers = isinstance(items, Tensor) and items.dtype in (torch.int32, torch.int64)
        if not is_numbers or items.ndim != 1 or not len(items):
            raise BindError("'items' must be a tensor of one or more item numbers")
        rows = items.numpy(force=True)
        stores = [store for layer in self._layers.values() for store in layer.stores]
        picked = {}
        for slots in {store.slots for store in stores if store.slots}:
            size = len(slots.columns)
            if rows.min() < -size or rows.max() >= size:
                raise BindError(f"the cache has {size} item(s), but 'items' is {rows.tolist()}")
            picked[slots] = Slots(slots.columns[rows], slots.history.reordered(rows))
        self._drafts = {}
        devices = {store.keys.device for store in stores}
        with torch.inference_mode(False):  # autograd may keep them
            index = {device: torch.tensor(rows, device=device) for device in devices}
        for store in stores:
            if store.slots:
                store.reorder(index[store.keys.device], picked[store.slots])

    def fork(self) -> "KeyCache":
        """A cache that holds the same keys, without any draft, and goes its own way.

        >>> cache, x = pg.KeyCache(), torch.randn(1, 1, 2, 8)
        >>> out = cache.attend(x, x, x, pg.load("causal").bind(text=2), layer=0)
        >>> out = cache.fork().attend(x, x, x, pg.load("causal").bind(text=4), layer=0)
        >>> cache.columns(0)
        [[0, 1]]
        """
        fork = copy(self)
        fork._layers = {number: layer.copy() for number, layer in self._layers.items()}
        fork._drafts, fork._plans = {}, {}
        return fork

    def _end_earlier_draft(self, number: int, k: Tensor, arrivals: Arrivals) -> None:
        """Unless this step is part of it. Layers that share keys may visit one layer again."""
        own = self._drafts.pop(number, None)
        earlier = own or next(iter(self._drafts.values()), None)
        if (earlier and earlier.arrivals is not arrivals) or (own and own.given_k is not k):
            self._drafts = {}

    def _cut_drafts(self, arrivals: Arrivals, last: Any) -> None:
        """Puts in the place of each draft the step that holds just its tokens up to `last`."""
        kept = kept_tokens(last, arrivals.columns, arrivals.tree)
        counts = kept.sum(axis=1, keepdims=True)
        if not counts.any():
            self._drafts = {}
            return
        width = counts.max()
        columns = np.where(np.arange(width) < counts, arrivals.columns[:, :width], -1)
        shorter = Arrivals(columns, None)
        # All are planned first, since a refusal must change nothing.
        steps = {
            n: self._steps(each.layer, each.batch, shorter) for n, each in self._drafts.items()
        }
        places = torch.from_numpy(numbered(kept).clip(min=0))[:, None, :, None]
        for number, draft in self._drafts.items():
            k, v = (each.take_along_dim(places.to(each.device), 2) for each in (draft.k, draft.v))
            self._drafts[number] = draft._replace(written=draft.layer.write(steps[number], k, v))

    def _arrivals(
        self, batch: Batch, queries: Tensor | slice | None, parents: Any, q: Tensor
    ) -> Arrivals:
        numbers = None if parents is None else read_numbers("parents", parents).tolist()
        name = batch.tokens, name_of(queries), numbers, q.shape[::2], self.drop_dead
        if self._latest is None or self._latest[0] != name:
            self._latest, self._plans = (name, _read_arrivals(batch, queries, numbers, q)), {}
        return self._latest[1]

    def _steps(self, layer: Layer, batch: Batch, arrivals: Arrivals) -> list[Step]:
        """The plan for each store of the layer."""
        steps = []
        for store in layer.stores:
            kinds = frozenset(group.kind for group in store.groups)
            name = batch, store.slots, arrivals, kinds
            if name not in self._plans:
                self._plans[name] = plan_step(*name, self.drop_dead)
            steps.append(self._plans[name])
        return steps


def _require_step(q: Tensor, k: Tensor, v: Tensor, batch: Batch, layer: int) -> None:
    require_batch(batch)
    batch.require_whole("the cache")
    if not isinstance(layer, int | Integral):
        raise BindError(f"'layer' must be the layer's number, not {layer!r}")
    require_tensors(q, k, v)
    require_untraced(q)
    if not q.ndim == k.ndim == v.ndim == 4 or not q.shape[::2] == k.shape[::2] == v.shape[::2]:
        raise BindError("q, k and v must be [B, heads, n, head size], for the same n tokens")


def _read_arrivals(
    batch: Batch, queries: Tensor | slice | None, parents: Any, q: Tensor
) -> Arrivals:
    size, length = batch.shape
    tree = None if parents is None else read_tree(parents, size, q.shape[2])
    count = q.shape[2] if tree is None else int(tree.depth.max(initial=-1)) + 1
    if len(q) != size or not size or not 0 < count <= length:
        raise BindError(f"'q' of shape {list(q.shape)} is no step of a [{size}, {length}] batch")
    new = batch.column_numbers(slice(-count, None) if queries is None else queries, ordered=True)
    if new.shape[1] != count:
        named = "tokens that 'q' holds" if tree is None else "depths of the tree"
        raise BindError(f"'queries' must name the {count} {named}")
    return Arrivals(new.repeat(size // len(new), axis=0), tree)
