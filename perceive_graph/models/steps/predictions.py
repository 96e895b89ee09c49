"""The logits, and perhaps the last hidden state, of the rows that predict a next token."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.layout.automaton import automaton_of
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.cursor import Cursor
from perceive_graph.models.growing import GrowingBatch
from perceive_graph.models.labels import predictors
from perceive_graph.models.sampling import checks_on_sampling
from perceive_graph.models.windows import forks

Prediction: TypeAlias = dict[str, Tensor]
"""`logits`, and `hidden_state` if the model returns those."""


class Pass(NamedTuple):
    """One run of the model."""

    outputs: Any
    with_logits: Array | None  # the rows that have logits, in order, if not all

    def at(self, items: Any, rows: Any) -> Prediction:
        places = rows if self.with_logits is None else self.with_logits.searchsorted(rows)
        found = {"logits": _rows_of(self.outputs.logits, items, places)}
        if self.outputs.get("hidden_states"):
            found["hidden_state"] = _rows_of(self.outputs.hidden_states[-1], items, rows)
        return found


def _rows_of(values: Tensor, items: Any, rows: Any) -> Tensor:
    if values.shape[:2] == (len(items), 1):  # the usual step, which then uploads no indices
        return values[:, 0]
    return values[items, rows]


def may_fork(cursor: Cursor) -> bool:
    """Whether a later token may be predicted by another row than the one before it."""
    automaton, here = automaton_of(cursor.instance), cursor.state.segment
    return any(
        forks(segment) and (number == here or not automaton.comes_too_late(here, number))
        for number, segment in enumerate(cursor.instance.segments.values())
    )


def span_ends(batch: Batch) -> Array:
    """Bool [B, L]: the last valid token of each span, at which a branch may fork."""
    items, columns = batch.tokens.valid.nonzero()
    is_last = np.append(batch.tokens.offset[items, columns][1:] == 0, True)
    ends = np.zeros(batch.shape, bool)
    ends[items[is_last], columns[is_last]] = True
    return ends


class SpanEnds(NamedTuple):
    """For each item, the prediction of the last row of each span, by its column."""

    by_item: list[dict[int, Prediction]]

    def with_pass(self, ran: Pass, batch: Batch, firsts: Array, rows: Array) -> "SpanEnds":
        """`rows` is [B, n]: the row of the pass for each column from the item's first on."""
        by_item = []
        for item, ends in enumerate(span_ends(batch)):
            earlier, first = self.by_item[item], firsts[item]
            by_item.append(
                {
                    at: earlier[at] if at < first else ran.at([item], rows[item, [at - first]])
                    for at in np.flatnonzero(ends).tolist()
                }
            )
        return SpanEnds(by_item)

    def next_prediction(self, sequence: GrowingBatch, cursors: list[Cursor]) -> Prediction:
        """That of the row which would predict each item's next token in training."""
        columns, definition = sequence.ends - 1, sequence.labels.spec.definition
        opens = [
            not each.length and each.room and not each.instance.segments[each.segment].attrs
            for each in cursors
        ]
        if any(opens):
            rows = [[each.row()] if does else [] for each, does in zip(cursors, opens, strict=True)]
            new = sequence.columns_for(rows)
            found = np.take_along_axis(
                predictors(sequence.extended(rows, {}).labels.batch), new, axis=1
            )
            columns = np.where(new[:, 0] >= 0, found[:, 0], columns)
        is_unproved = definition.depth is not None and checks_on_sampling(definition)
        if is_unproved and (columns != sequence.ends - 1).any():
            raise BindError("under `layers: {once: ...}`, no proof covers sampling from a fork")
        parts = [self._of(item, column) for item, column in enumerate(columns.tolist())]
        return {name: torch.cat([each[name] for each in parts]) for name in parts[0]}

    def _of(self, item: int, column: int) -> Prediction:
        known = self.by_item[item]
        if column < 0:  # the token sees no earlier row, so it must depend on none
            return {name: torch.zeros_like(each) for name, each in known[max(known)].items()}
        if column not in known:
            raise BindError(f"item {item}: a branch forks at token {column}, which ends no span")
        return known[column]
