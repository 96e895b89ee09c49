"""Which token each slot of a key cache holds, and what a step writes, attends to and drops."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from perceive_graph.backends.attention.guard import promise_zero_padding
from perceive_graph.compiler.analysis import liveness
from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.lowering.tokens import Tokens
from perceive_graph.compiler.support.arguments import require_batch
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.runtime.cache.history import History, extended
from perceive_graph.runtime.cache.tree import DraftTree, tree_mask


class Move(NamedTuple):
    """Copies some tokens of a [B, H, n, D] tensor into a [B, H, capacity, D] buffer."""

    source: tuple[Any, ...]  # indices into each
    target: tuple[Any, ...]
    capacity: int
    places: Any = None  # [3, tokens] on the host: each one's item, place in the source and slot


@dataclass(frozen=True, eq=False)
class Slots:
    """Layers of one kind share one of these, and so the work of each step."""

    columns: Array  # [B, capacity], increasing and then -1
    history: History
    last_write: Move | None = None


class View(NamedTuple):
    """The mask of the new rows against the slots in use."""

    batch: Batch
    bias: Tensor | None = None  # hides more than the batch does


class Step(NamedTuple):
    write: Move | None  # None: nothing is stored yet, so the new keys are all that there is
    views: dict[str | None, View]  # by kind of head
    columns: Array  # [B, slots in use]
    keep: Move | None  # None: too few keys are dead to be worth a copy
    slots: Slots

    def columns_on(self, device: torch.device) -> Tensor:
        """`columns` as [B, 1, 1, slots], with 0 for an unused slot."""
        view = next(iter(self.views.values()))
        columns = torch.from_numpy(self.columns.clip(min=0))[:, None, None]
        return view.batch.kept(("slot columns", device), lambda: columns.to(device, copy=True))


@dataclass(frozen=True, eq=False)
class Arrivals:
    """The tokens of one step."""

    columns: Array  # [B, n], increasing and then -1. A tree has one for each depth.
    tree: DraftTree | None


def live_keys(batch: Batch, layer: int | str | None = None) -> Tensor:
    """Bool [B, L]: the keys that a later token may see, however the sequence goes on.

    Args:
        batch: The sequence so far, or `batch.head(...)` for what one kind of head may see.
        layer: A layer's number or kind. By default a key is live if it is in any layer.

    >>> pg.live_keys(pg.load("sliding_window", window=3).bind(text=5))
    tensor([[False, False, False,  True,  True]])
    """
    require_batch(batch)
    live = _live(batch.layer(layer), batch.tokens, [batch.head_kind])
    return torch.from_numpy(live).to(batch.device)


def plan_step(
    batch: Batch,
    before: Slots | None,
    arrivals: Arrivals,
    head_kinds: Collection[str | None],
    drop_dead: bool,
) -> Step:
    """The step of some key heads, which serve query heads of these kinds."""
    new, tree, device = arrivals.columns, arrivals.tree, batch.device
    items = np.arange(len(new))[:, None]
    arriving = batch.tokens.valid[items, new] & (new >= 0)
    history = extended(before.history if before else None, batch, np.where(arriving, new, -1))
    if tree:
        new, arriving = new[items, tree.depth], arriving[items, tree.depth]
        if not arriving.all():
            raise BindError("the batch must have a valid token for each depth of the tree")

    if before is None:
        counts, write, columns, stored = np.zeros(len(new), np.int64), None, new, new
    else:
        counts = (before.columns >= 0).sum(axis=1)
        width, capacity = int((counts + arriving.sum(axis=1)).max()), before.columns.shape[1]
        stored = np.full((len(new), capacity if width <= capacity else width + _slack(width)), -1)
        stored[:, :capacity] = before.columns
        write = _move(arriving, counts, new, stored, device, before.last_write)
        columns = stored[:, :width]

    def view(of_heads: Batch) -> View:
        if tree:
            return View(*tree_mask(of_heads, tree, columns, counts))
        if before is None and new.shape == batch.shape and (new >= 0).all():
            return View(of_heads)
        rectangle = replace(of_heads, query_columns=new, key_columns=columns)
        if before is not None:
            promise_zero_padding(rectangle)
        return View(rectangle)

    views = {kind: view(batch.head(kind)) for kind in head_kinds}
    keep = None
    if not tree and (before is None or (drop_dead and _is_time_to_look(batch, before, history))):
        # Later tokens in the batch may be a guess, so they decide nothing about what is dead.
        wanted = batch.tokens.valid & (np.arange(batch.shape[1]) < history.ends[:, None])
        if drop_dead:
            wanted = _live(batch, replace(batch.tokens, valid=wanted), head_kinds)
        wanted = wanted[items, columns] & (columns >= 0)
        needed = int(wanted.sum(axis=1).max())
        if before is None or columns.shape[1] - needed >= _slack(needed):
            stored = np.full((len(new), needed + _slack(needed)), -1)
            keep = _move(wanted, np.zeros_like(counts), columns, stored, device)
    return Step(write, views, columns, keep, Slots(stored, history, write))


def _is_time_to_look(batch: Batch, before: Slots, history: History) -> bool:
    """Dead keys are looked for when the room runs out, and when a span begins, as many die then."""
    items, counts = np.arange(len(history.ends)), batch.tokens.valid_before
    arrived = counts[items, history.ends] - counts[items, before.history.ends]
    fills_up = arrived >= (before.columns < 0).sum(axis=1)
    begins_span = arrived > batch.tokens.offset[items, history.ends - 1]
    return bool((fills_up | begins_span).any())


def _live(batch: Batch, tokens: Tokens, head_kinds: Collection[str | None]) -> Array:
    layers = {kind.layer for kind in batch.kinds}
    kinds = product(layers, head_kinds)
    live: Array = np.logical_or.reduce(
        [liveness.live_keys(batch.instance, tokens, *kind) for kind in kinds]
    )
    return live


def _slack(slots: int) -> int:
    """Room for further keys, or for dead ones, so that copying costs a few slots per step."""
    return max(16, slots // 8)


def _move(
    chosen: Array,
    starts: Array,
    columns: Array,
    stored: Array,
    device: torch.device,
    previous: Move | None = None,
) -> Move:
    """Puts each item's chosen tokens in a row from its start, and notes them in `stored`."""
    every = slice(None)
    if chosen.all() and (starts == starts[0]).all():  # a block, which is copied without indices
        block = slice(int(starts[0]), int(starts[0]) + chosen.shape[1])
        stored[:, block] = columns
        return Move((every, every, slice(chosen.shape[1])), (every, every, block), stored.shape[1])
    items, origins = chosen.nonzero()
    slots = (starts[:, None] + chosen.cumsum(axis=1) - 1)[items, origins]
    stored[items, slots] = columns[items, origins]
    places = np.stack([items, origins, slots])
    # A step like the one before writes one slot further on, which takes no upload.
    if previous and np.array_equal(previous.places, [items, origins, slots - 1]):
        source, target = previous.source, (*previous.target[:2], previous.target[2] + 1)
    else:
        item, origin, slot = torch.from_numpy(places).to(device)
        source, target = (item, every, origin), (item, every, slot)
    return Move(source, target, stored.shape[1], places)
