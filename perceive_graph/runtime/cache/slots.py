"""Which token each slot of a key cache holds, and what a step writes, attends to and drops."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from perceive_graph.backends.attention.guard import promise_zero_padding
from perceive_graph.compiler.analysis import liveness
from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.lowering.tokens import Tokens
from perceive_graph.compiler.support.arguments import require_batch
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.runtime.cache.history import History, extended


class Move(NamedTuple):
    """Copies some tokens of a [B, H, n, D] tensor into a [B, H, capacity, D] buffer."""

    places: Array  # [3, tokens]: the item, the place in the source and the slot of each
    on_device: tuple[Tensor, ...]  # the same
    capacity: int


@dataclass(frozen=True, eq=False)
class Slots:
    """Layers of one kind share one of these, and so the work of each step."""

    columns: Array  # [B, capacity], increasing and then -1
    history: History
    last_write: Move | None = None


class Step(NamedTuple):
    write: Move | None  # None: nothing is stored yet, so the new keys are all that there is
    view: Batch  # the new rows against the slots in use
    columns: Array  # [B, slots in use]
    keep: Move | None  # None: too few keys are dead to be worth a copy
    slots: Slots


def live_keys(batch: Batch, layer: int | str | None = None) -> Tensor:
    """Bool [B, L]: the keys that a later token may see, however the sequence goes on.

    Args:
        batch: The sequence so far.
        layer: A layer's number or kind. By default a key is live if it is in any layer.

    >>> pg.live_keys(pg.load("sliding_window", window=3).bind(text=5))
    tensor([[False, False, False,  True,  True]])
    """
    require_batch(batch)
    return torch.from_numpy(_live(batch.layer(layer), batch.tokens)).to(batch.device)


def plan_step(
    batch: Batch, before: Slots | None, new: Array, device: torch.device, drop_dead: bool
) -> Step:
    """`new` is [B, n]: the columns of the step's tokens, increasing and then -1."""
    valid = batch.tokens.valid
    arriving = np.take_along_axis(valid, new, axis=1) & (new >= 0)
    history = extended(before.history if before else None, batch, np.where(arriving, new, -1))

    if before is None:
        write, columns, view = None, new, batch
        if new.shape != valid.shape or (new < 0).any():
            view = _rectangle(batch, new, new, device)
    else:
        counts = (before.columns >= 0).sum(axis=1)
        width, capacity = int((counts + arriving.sum(axis=1)).max()), before.columns.shape[1]
        stored = np.full((len(new), capacity if width <= capacity else width + _slack(width)), -1)
        stored[:, :capacity] = before.columns
        write = _move(arriving, counts, new, stored, device, before.last_write)
        columns = stored[:, :width]
        view = _rectangle(batch, new, columns, device)
        promise_zero_padding(view)

    # Later tokens in the batch may be a guess, so they decide nothing about what is dead.
    wanted = valid & (np.arange(valid.shape[1]) < history.ends[:, None])
    if drop_dead:
        wanted = _live(batch, replace(batch.tokens, valid=wanted))
    wanted = np.take_along_axis(wanted, columns, axis=1) & (columns >= 0)
    needed = int(wanted.sum(axis=1).max())
    keep = None
    if before is None or columns.shape[1] - needed >= _slack(needed):
        stored = np.full((len(new), needed + _slack(needed)), -1)
        keep = _move(wanted, np.zeros(len(new), np.int64), columns, stored, device)
    return Step(write, view, columns, keep, Slots(stored, history, write))


def _rectangle(batch: Batch, rows: Array, keys: Array, device: torch.device) -> Batch:
    return batch.select(torch.from_numpy(rows), torch.from_numpy(keys)).to(device)


def _live(batch: Batch, tokens: Tokens) -> Array:
    layers = (batch.layer_kind,) if batch.layer_kind else batch.instance.definition.mask_kinds
    masks = [liveness.live_keys(batch.instance, tokens, layer) for layer in layers]
    live: Array = np.logical_or.reduce(masks)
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
    items, origins = chosen.nonzero()
    slots = (starts[:, None] + chosen.cumsum(axis=1) - 1)[items, origins]
    stored[items, slots] = columns[items, origins]
    places = np.stack([items, origins, slots])
    # A step like the one before writes one slot further on, which takes no upload.
    if previous and np.array_equal(previous.places, [items, origins, slots - 1]):
        on_device = (*previous.on_device[:2], previous.on_device[2] + 1)
    else:
        on_device = torch.from_numpy(places).to(device).unbind()
    return Move(places, on_device, stored.shape[1])
