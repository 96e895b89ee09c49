"""What the cells of a drawn mask hold. All of it is read from the compiler's own masks."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from perceive_graph.compiler.binding.lower import lower as lower_by
from perceive_graph.compiler.ir.definition import MaskKind
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.lowering.lowering import lower
from perceive_graph.compiler.lowering.plan import MaskPlan, plan_for
from perceive_graph.compiler.lowering.tokens import Tokens
from perceive_graph.compiler.support.arrays import Array, chunks
from perceive_graph.pictures.axis import Axis

ITSELF, SAME, GAINED, LOST = "a token sees itself", "in both", "gained", "lost"
FULL, PARTIAL = "full block", "partial block"
_CELLS_AT_ONCE = 2**21
_BLOCK_CELLS = 400

Cells = dict[str, Array]
"""For each entry of the legend, its cells as bool [rows, keys]. No two entries share a cell."""


@dataclass(frozen=True)
class Scene:
    """One sequence, or a rectangle of it."""

    instance: Instance
    tokens: Tokens
    item: int = 0
    queries: Array | None = None  # increasing columns; None for all
    keys: Array | None = None

    @cached_property
    def axes(self) -> tuple[Axis, Axis]:
        return self.axes_at(to_scale=False)

    def axes_at(self, to_scale: bool) -> tuple[Axis, Axis]:
        rows, keys = (
            Axis(self.instance, self.tokens, self.item, columns, to_scale)
            for columns in (self.queries, self.keys)
        )
        return rows, keys

    def by_rule(self, kind: MaskKind) -> Cells:
        """A cell goes to the first rule that allows it."""
        clauses = defaultdict(list)
        for clause in self.instance.clauses(*kind):
            clauses[clause.rule.text].append(clause)
        plans = {text: MaskPlan(own, self.instance, False) for text, own in clauses.items()}
        plans[ITSELF] = MaskPlan([], self.instance, self.instance.definition.self_edges)
        return _exclusive({text: self._pooled(self._rows(plan)) for text, plan in plans.items()})

    def visible(self, kind: MaskKind) -> Array:
        return self._pooled(self._rows(plan_for(self.instance, *kind)))

    def against(self, old: "Scene", kind: MaskKind, old_kind: MaskKind) -> Cells:
        """The two scenes have the same tokens."""
        now = self._rows(plan_for(self.instance, *kind))
        before = old._rows(plan_for(old.instance, *old_kind), self.axes)
        gained = self._pooled(lambda rows: now(rows) & ~before(rows))
        lost = self._pooled(lambda rows: before(rows) & ~now(rows))
        return _exclusive({GAINED: gained, LOST: lost, SAME: self._pooled(now)})

    def blocks(self, mask: MaskKind, size: int) -> tuple[Cells, list[Array], dict[str, int]]:
        """The block lists that kernels get, with the cells' edges and the number of each kind."""
        import torch

        from perceive_graph.compiler.binding.batch import Batch

        queries, keys = (None if each is None else each[None] for each in (self.queries, self.keys))
        batch = Batch(self.instance, self.tokens, torch.device("cpu"), mask.layer, queries, keys)
        lists = lower_by(batch, "triton", head=mask.head, block_size=size).forward
        lengths = [axis.length for axis in self.axes]
        height, width = (math.ceil(length / size) for length in lengths)
        step = max(1, math.ceil(max(height, width) / _BLOCK_CELLS))  # blocks to a cell's side
        shape = math.ceil(height / step), math.ceil(width / step)
        cells = {kind: np.zeros(shape, bool) for kind in (PARTIAL, FULL)}
        counts = {FULL: 0, PARTIAL: 0}
        offsets = lists.offsets.numpy()[2 * self.item * height :]
        indices = lists.indices.numpy()
        for number in range(2 * height):  # each row of blocks lists its full ones, then its partial
            kind = PARTIAL if number % 2 else FULL
            listed = indices[offsets[number] : offsets[number + 1]]
            cells[kind][number // 2 // step, listed // step] = True
            counts[kind] += len(listed)
        edges = [
            np.minimum(np.arange(count + 1) * step * size / max(1, length), 1)
            for count, length in zip(shape, lengths, strict=True)
        ]
        return _exclusive(cells), edges, counts | {"skipped": height * width - sum(counts.values())}

    def _rows(
        self, plan: MaskPlan, axes: tuple[Axis, Axis] | None = None
    ) -> Callable[[slice], Array]:
        """Reads some of the sampled rows, against every key."""
        rows = (axes or self.axes)[0]
        # Spans keep what each plan finds out, and these plans are used once.
        tokens = replace(self.tokens, spans=replace(self.tokens.spans, lowered={}))
        visibility = lower(plan, tokens).of_queries(rows.columns[rows.samples][None])
        if self.keys is not None:
            visibility = visibility.of_keys(self.keys[None])
        return lambda cells: visibility.tile(slice(self.item, self.item + 1), cells)[0]

    def _pooled(self, read: Callable[[slice], Array]) -> Array:
        """A cell counts if a sampled row in it sees any key in it, so that thin stripes survive."""
        rows, keys = self.axes
        if rows.length == 0 or keys.length == 0:
            return np.zeros((len(rows.cells), len(keys.cells)), bool)
        strips = [
            np.logical_or.reduceat(read(some), keys.cells, axis=1)
            for some in chunks(0, len(rows.samples), _CELLS_AT_ONCE // keys.length)
        ]
        return np.logical_or.reduceat(np.concatenate(strips), rows.samples.searchsorted(rows.cells))


def boxes(cells: Array, row_edges: Array, key_edges: Array) -> Iterator[tuple[float, ...]]:
    """Rectangles that cover the cells, as left, top, right, bottom."""
    if not cells.any():
        return
    tops: dict[tuple[int, int], int] = {}  # each open run of columns, with the row where it began
    borders = np.diff(cells, axis=1, prepend=False, append=False)
    for number, row in enumerate([*borders, np.zeros(0, bool)]):
        ends = row.nonzero()[0].tolist()
        runs = dict.fromkeys(zip(ends[::2], ends[1::2], strict=True), number)
        for left, right in [run for run in tops if run not in runs]:
            top = tops.pop((left, right))
            yield key_edges[left], row_edges[top], key_edges[right], row_edges[number]
        tops = runs | tops


def _exclusive(cells: Cells) -> Cells:
    """Each cell stays only with the first entry that has it."""
    taken = np.zeros_like(next(iter(cells.values())))
    for own in cells.values():
        own &= ~taken
        taken |= own
    return cells
