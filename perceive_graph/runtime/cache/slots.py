"""Which token each slot of a key cache holds, and what a step writes, attends to and drops."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from perceive_graph.compiler.analysis import liveness
from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.lowering.tokens import Tokens
from perceive_graph.compiler.proof.decoding import require_decodable
from perceive_graph.compiler.support.arguments import require_batch
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.runtime.cache.order import begin_steps, require_next

_MOST_AHEAD = 64


class _Ahead(NamedTuple):
    """Steps of one token that were planned together, of which some are still to come."""

    batch: Batch
    new: Array  # [B, steps]: the columns, or -1 for an item that rests
    view: Batch  # those rows against the slots as they will be at the end
    counts: Array  # [B]: the slots that were in use at the start
    done: int = 0


@dataclass(frozen=True, eq=False)
class Slots:
    """Layers of one kind share one of these, and so the work of each step."""

    columns: Array  # [B, capacity], increasing and then -1
    taken: Array  # [B]: the valid tokens so far, those dropped included
    ahead: _Ahead | None = None
    is_pruned: bool = False  # whether the last step was of one token, and looked for dead keys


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
    return torch.from_numpy(_live(batch.layer(layer), batch.tokens)).to(batch.device)


def plan_step(batch: Batch, before: Slots | None, new: Array, drop_dead: bool) -> Step:
    """`new` is [B, n]: the columns of the step's tokens, increasing and then -1."""
    valid = batch.tokens.valid
    arriving = valid[np.arange(len(new))[:, None], new] & (new >= 0)
    own = np.where(arriving, new, -1)
    if before and (ahead := before.ahead) and ahead.batch is batch:
        expected = ahead.new[:, ahead.done, None]
        if own.tolist() == expected.tolist():
            return _next_of(ahead, before)
    require_decodable(batch.instance)
    require_next(batch, before.taken if before else None, new, arriving)
    is_single = new.shape[1] == 1
    if before and before.is_pruned and is_single and (ahead := _look_ahead(batch, before, own)):
        return _next_of(ahead, before)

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

    # Later tokens in the batch may be a guess, so they decide nothing about what is dead.
    taken = arriving.sum(axis=1) + (before.taken if before else 0)
    so_far = replace(
        batch.tokens, valid=valid & (batch.tokens.valid_before[:, :-1] < taken[:, None])
    )
    wanted = np.take_along_axis(_live(batch, so_far) if drop_dead else valid, columns, axis=1)
    wanted &= columns >= 0
    width, needed = columns.shape[1], int(wanted.sum(axis=1).max(initial=0))
    keep = None
    if before is None or width - needed >= _slack(needed):
        stored = np.full((len(new), needed + _slack(needed)), -1)
        keep = _move(wanted, np.zeros(len(new), np.int64), columns, stored)
    return Step(write, view, width, keep, Slots(stored, taken, is_pruned=is_single))


def _look_ahead(batch: Batch, before: Slots, first: Array) -> _Ahead | None:
    """The steps that the batch has tokens for and the cache has room for, if they are several."""
    counts = (before.columns >= 0).sum(axis=1)
    room = min(before.columns.shape[1] - counts.max(), batch.shape[1] - first.max(), _MOST_AHEAD)
    (items,) = (first[:, 0] >= 0).nonzero()
    if room < 2 or not len(items):
        return None
    new = np.where(first >= 0, first + np.arange(room), -1)
    usable = batch.tokens.valid[items[:, None], new[items]] & begin_steps(batch, new)[items]
    new = new[:, : np.append(usable.all(axis=0), False).argmin()]
    if new.shape[1] < 2:
        return None
    stored = before.columns[:, : counts.max() + new.shape[1]].copy()
    _move(new >= 0, counts, new, stored)
    return _Ahead(batch, new, batch.select(torch.from_numpy(new), torch.from_numpy(stored)), counts)


def _next_of(ahead: _Ahead, before: Slots) -> Step:
    """The slots of later steps hold zeros, and no row sees a token that is generated after it."""
    new, stored = ahead.new[:, ahead.done, None], before.columns.copy()
    write = _move(new >= 0, ahead.counts + ahead.done, new, stored)
    rest = ahead._replace(done=ahead.done + 1) if ahead.done + 1 < ahead.new.shape[1] else None
    view = ahead.view.row(ahead.done)
    slots = Slots(stored, before.taken + (new[:, 0] >= 0), rest)
    return Step(write, view, view.visibility.shape[2], None, slots)


def _live(batch: Batch, tokens: Tokens) -> Array:
    layers = (batch.layer_kind,) if batch.layer_kind else batch.instance.definition.mask_kinds
    masks = [liveness.live_keys(batch.instance, tokens, layer) for layer in layers]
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
