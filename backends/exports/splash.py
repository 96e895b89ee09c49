"""The mask for JAX's splash attention, which asks for it a block at a time."""

import numpy as np

from perceive_graph.backends.exports.intervals import key_intervals
from perceive_graph.plugins import Array, Batch, BindError, Visibility, ranges

try:
    from jax.experimental.pallas.ops.tpu.splash_attention import Mask, MultiHeadMask
except ModuleNotFoundError as error:
    raise ImportError(f"{error}; install perceive-graph[splash]") from error


def splash_mask(batch: Batch, *, heads: int | None = None) -> MultiHeadMask:
    """Of shape [heads or 1, items * queries, items * keys]. Heads of one kind share an object."""
    by_head = batch.heads(heads)
    masks = {kind: IntervalMask(kind.visibility) for kind in dict.fromkeys(by_head)}
    return MultiHeadMask([masks[by_head[head % len(by_head)]] for head in range(heads or 1)])


class IntervalMask(Mask):
    """One head's mask, with items end to end."""

    def __init__(self, visibility: Visibility) -> None:
        size, queries, keys = visibility.shape
        self._shape = size * queries, size * keys
        self._intervals = key_intervals(visibility)

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    def __getitem__(self, index: tuple[slice, slice]) -> Array:
        if any(not isinstance(part, slice) or part.step not in (None, 1) for part in index):
            raise BindError(f"a splash mask takes two slices with no step, not {index!r}")
        queries, keys = (
            range(length)[part] for length, part in zip(self.shape, index, strict=True)
        )
        rows, run, start, stop, start_step, stop_step = self._intervals

        # The intervals of these rows that may reach these keys.
        runs = rows.searchsorted([queries.start, queries.stop - 1], side="right")
        near = slice(*run.searchsorted([runs[0] - 1, runs[1]]))
        furthest = stop[near] + stop_step[near] * (queries.stop - rows[run[near]])
        at = near.start + np.flatnonzero((start[near] < keys.stop) & (furthest > keys.start))
        if not (len(at) and queries and keys):
            return np.zeros((len(queries), len(keys)), bool)

        top = np.maximum(rows[run[at]], queries.start)
        heights = np.minimum(rows[run[at] + 1], queries.stop) - top
        row, at = ranges(top, heights), at.repeat(heights)
        below_top = row - rows[run[at]]
        ends = [start[at] + start_step[at] * below_top, stop[at] + stop_step[at] * below_top]
        # In the flattened block, hidden and visible cells take turns between these places.
        places = (
            np.clip(ends, keys.start, keys.stop) - keys.start + (row - queries.start) * len(keys)
        )
        widths = np.diff(np.sort(places, axis=None), prepend=0, append=len(queries) * len(keys))
        seen: Array = (np.arange(len(widths)) % 2 == 1).repeat(widths)
        return seen.reshape(len(queries), len(keys))
