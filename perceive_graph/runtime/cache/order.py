"""Refuses a step that skips tokens, or that parts a token from a later one which it sees."""

import numpy as np

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.support.arrays import Array, chunks, numbered
from perceive_graph.compiler.support.errors import BindError

_CELLS_AT_ONCE = 2**22


def require_next(batch: Batch, had: Array | None, new: Array, arriving: Array) -> None:
    """The step must hold the valid tokens that follow those which the cache has had."""
    tokens = batch.tokens
    taken = np.zeros(len(new), np.int64) if had is None else had
    if len(taken) != len(new):
        raise BindError(f"the cache has {len(taken)} item(s), but the batch has {len(new)}")
    ranks = np.take_along_axis(tokens.valid_before, new, axis=1)
    skips = (new >= 0) & (ranks != taken[:, None] + arriving.cumsum(axis=1) - arriving)
    totals = tokens.valid_before[:, -1]
    for item in (skips.any(axis=1) | (taken > totals)).nonzero()[0][:1]:
        raise BindError(
            f"item {item}: the cache has had {taken[item]} of the batch's {totals[item]} valid "
            "tokens, and a step must hold those that come next"
        )
    rank = tokens.valid_before[:, :-1]
    if had is not None and not begin_steps(batch, new)[arriving & (ranks == taken[:, None])].all():
        _require_apart(batch, tokens.valid & (rank < taken[:, None]), new)
    later = tokens.valid & (rank >= (taken + arriving.sum(axis=1))[:, None])
    if not begin_steps(batch, later.argmax(axis=1)[:, None])[later.any(axis=1)].all():
        _require_apart(batch, tokens.valid & ~later, numbered(later))


def _require_apart(batch: Batch, earlier: Array, later: Array) -> None:
    """No `earlier` token may see one in the [B, n] columns `later`."""
    onto = batch.visibility.of_keys(later)
    ahead = [earlier & (lane.stop > lane.start) & (lane.wants != 0) for lane in onto.lanes]
    (rows,) = np.any([earlier & False, *ahead], axis=(0, 1)).nonzero()
    for some in chunks(0, len(rows), _CELLS_AT_ONCE // later.size):
        seen = onto.tile(slice(None), rows[some]).any(axis=2) & earlier[:, rows[some]]
        for item, row in np.argwhere(seen)[:1]:
            raise BindError(
                f"item {item}: token {rows[some][row]} sees a token of a later step, so the two "
                "must come in one step"
            )


def begin_steps(batch: Batch, columns: Array) -> Array:
    """Which tokens `require_decodable` lets begin a step: the generated ones, if any are marked."""
    marked = [each.generated for each in batch.instance.segments.values()]
    generated = np.array([*(each or not any(marked) for each in marked), False])
    segment = np.broadcast_to(batch.tokens.segment, batch.shape)
    begins: Array = generated[np.take_along_axis(segment, columns, axis=1)]
    return begins
