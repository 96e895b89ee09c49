"""Which token each slot of a key cache holds, and what a step writes, attends to and drops."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from perceive_graph.analysis import liveness
from perceive_graph.arguments import require_batch
from perceive_graph.binding.batch import Batch
from perceive_graph.errors import BindError
from perceive_graph.masks.tokens import Array
from perceive_graph.proof.decoding import require_decodable


@dataclass(frozen=True, eq=False)
class Slots:
    """Layers of one kind share one of these, and so the work of each step."""

    columns: Array  # [B, capacity], increasing and then -1
    taken: Array  # [B]: the valid tokens so far, those dropped included


class Move(NamedTuple):
    """Copies slots into a [B, H, capacity, D] buffer: `buffer[target] = source[origin]`."""

    target: tuple[Any, ...]
    origin: tuple[Any, ...]
    capacity: int


class Step(NamedTuple):
    write: Move | None  # None: nothing is stored yet, so the new keys are all that there is
    view: Batch  # the new rows against the first `width` slots
    width: int
    keep: Move | None  # None: too few keys are dead to be worth a copy
    slots: Slots


def live_keys(batch: Batch, layer: int | str | None = None) -> torch.Tensor:
    """Bool [B, L]: the keys that a later token may see. With no `layer`, in any layer."""
    require_batch(batch)
    return torch.from_numpy(_live(batch.layer(layer))).to(batch.device)


def plan_step(batch: Batch, before: Slots | None, new: Array, drop_dead: bool) -> Step:
    """`new` is [B, n]: the columns of the step's tokens, increasing and then -1."""
    require_decodable(batch.instance)
    valid = batch.tokens.valid
    arriving = np.take_along_axis(valid, new, axis=1) & (new >= 0)
    _require_next(batch, before, new, arriving)
    write, columns = None, new
    if before is not None:
        counts = (before.columns >= 0).sum(axis=1)
        width, capacity = int((counts + arriving.sum(axis=1)).max()), before.columns.shape[1]
        capacity = capacity if width <= capacity else width + _slack(width)
        stored = np.pad(
            before.columns, [(0, 0), (0, capacity - before.columns.shape[1])], constant_values=-1
        )
        write = _move(arriving, counts, new, stored)
        columns = stored[:, :width]
    view = batch
    if before is not None or new.shape != valid.shape or (new < 0).any():
        view = batch.select(torch.from_numpy(new), torch.from_numpy(columns))

    wanted = np.take_along_axis(_live(batch) if drop_dead else valid, columns, axis=1)
    wanted &= columns >= 0
    width, needed = columns.shape[1], int(wanted.sum(axis=1).max(initial=0))
    keep = None
    if before is None or width - needed >= _slack(needed):
        stored = np.full((len(new), needed + _slack(needed)), -1)
        keep = _move(wanted, np.zeros(len(new), np.int64), columns, stored)
    return Step(write, view, width, keep, Slots(stored, valid.sum(axis=1)))


def _live(batch: Batch) -> Array:
    layers = (batch.layer_kind,) if batch.layer_kind else batch.instance.definition.mask_kinds
    masks = [liveness.live_keys(batch.instance, batch.tokens, layer) for layer in layers]
    live: Array = np.logical_or.reduce(masks)
    return live


def _slack(slots: int) -> int:
    """Room for further keys, or for dead ones, so that copying costs a few slots per step."""
    return max(16, slots // 8)


def _move(chosen: Array, starts: Array, columns: Array, stored: Array) -> Move:
    """Puts each item's chosen slots in a row from its start, and notes them in `stored`."""
    items, origin = chosen.nonzero()
    target = (starts[:, None] + chosen.cumsum(axis=1) - 1)[items, origin]
    stored[items, target] = columns[items, origin]
    every, capacity = slice(None), stored.shape[1]
    if chosen.all() and (starts == starts[0]).all():
        run = slice(int(starts[0]), int(starts[0]) + chosen.shape[1])
        return Move((every, every, run), (every,), capacity)
    rows, to, source = (torch.from_numpy(each) for each in (items, target, origin))
    return Move((rows, every, to), (rows, every, source), capacity)


def _require_next(batch: Batch, before: Slots | None, new: Array, arriving: Array) -> None:
    """The step must hold all the valid tokens that the cache has not had, and no others."""
    tokens = batch.tokens
    taken = np.zeros(len(new), np.int64) if before is None else before.taken
    if len(taken) != len(new):
        raise BindError(f"the cache has {len(taken)} item(s), but the batch has {len(new)}")
    ranks = np.take_along_axis(tokens.valid_before, new, axis=1)
    skips = (arriving & (ranks != taken[:, None] + arriving.cumsum(axis=1) - 1)).any(axis=1)
    totals = tokens.valid_before[:, -1]
    for item in (skips | (taken + arriving.sum(axis=1) != totals)).nonzero()[0][:1]:
        raise BindError(
            f"item {item}: the cache has had {taken[item]} of the batch's {totals[item]} valid "
            "tokens, and a step must hold just the others"
        )
    if before is None:
        return
    # `require_decodable` speaks only of steps that begin with a generated token.
    generated = np.array([each.generated for each in batch.instance.segments.values()] + [False])
    segments = np.take_along_axis(np.broadcast_to(tokens.segment, tokens.shape), new, axis=1)
    if generated[segments[arriving & (arriving.cumsum(axis=1) == 1)]].all():
        return
    earlier = tokens.valid & (tokens.valid_before[:, :-1] < taken[:, None])
    onto_new = batch.visibility.of_keys(new)
    ahead = [earlier & (lane.stop > lane.start) & (lane.wants != 0) for lane in onto_new.lanes]
    (rows,) = np.any([earlier & False, *ahead], axis=(0, 1)).nonzero()
    seen = onto_new.tile(slice(None), rows).any(axis=2) & earlier[:, rows]
    for item, row in np.argwhere(seen)[:1]:
        raise BindError(
            f"item {item}: token {rows[row]} sees a token of this later step, so the two must "
            "come in one step"
        )
