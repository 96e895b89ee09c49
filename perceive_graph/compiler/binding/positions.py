"""Position ids.

Each span counts from its `start`, which is one more than the largest valid id before it in its
document. A span moves that on to `max(start + step, floor)`, and such moves compose, so two scans
give the start of every span at once.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.binding.given_ids import read_given, restarted
from perceive_graph.compiler.binding.inputs import as_tensor
from perceive_graph.compiler.ir.definition import START, Segment
from perceive_graph.compiler.ir.expr import Expr, Op, Var, make, variables
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.lowering.tokens import UNBOUNDED, Tokens, evaluate_exactly
from perceive_graph.compiler.support.arguments import require_batch
from perceive_graph.compiler.support.arrays import Array, ranges
from perceive_graph.compiler.support.errors import BindError, unknown
from perceive_graph.compiler.support.untraced import untraced

_OVERFLOW = "position ids may overflow 64 bits on this data"


class _Ids(NamedTuple):
    """The ids of a segment's tokens on some axes."""

    columns: Array
    axes: slice
    values: Array  # [axes, columns]
    from_start: bool  # whether the span's start is still to be added


@untraced
def positions(batch: Batch, /, **given: Any) -> torch.Tensor:
    """Position ids as [B, L], or as [axes, B, L] if any segment has several axes.

    Args:
        batch: What `bind` or `bind_tokens` gave.
        **given: For each segment with `positions: given`, its ids as [B, n] or [B, L], with or
            without axes in front.

    >>> batch = pg.load("causal").bind(text=pg.from_lengths([3, 2], padding="left"))
    >>> pg.positions(batch).tolist()
    [[0, 1, 2], [0, 0, 1]]
    """
    require_batch(batch)
    return as_tensor(position_ids(batch.instance, batch.tokens, given), batch.device)


def position_ids(instance: Instance, tokens: Tokens, given: Mapping[str, Any]) -> Array:
    segments = list(instance.segments.values())
    given_ids = _given_ids(instance, tokens, given)
    row = tokens.end_to_end
    counts = np.array([each.positions == "count" and each.advances for each in segments] + [False])
    step = row.lengths[0] * counts[row.spans.segment]
    floor = np.zeros_like(step)
    axes = {each.name: len(_formulas(each)) for each in segments if len(_formulas(each)) > 1}
    written: list[_Ids] = []
    span_by_span: dict[int, Segment] = {}
    for number, segment in enumerate(segments):
        if segment.positions == "count":
            continue
        spans, columns = _spans_and_columns(row, number)
        if segment.positions == "given":
            values = given_ids[number]
            if values.ndim == 2:
                axes[segment.name] = len(values)
            found = [_Ids(columns, slice(None), np.atleast_2d(values), False)]
        elif segment.positions == "slots":
            found = [_Ids(columns, slice(None), ranges(0, row.widths[spans])[None], True)]
        elif START in variables(*map(_less_start, _formulas(segment))):
            span_by_span[number] = segment
            continue
        else:
            found = _evaluated(segment, row, columns)
        written += found
        if segment.advances:
            for ids in found:
                moves = step if ids.from_start else floor
                moves[spans] = np.maximum(moves[spans], _beyond(ids, row, row.widths[spans]))
    if len(set(axes.values())) > 1:
        described = ", ".join(f"'{name}' has {count}" for name, count in axes.items())
        raise BindError(f"position ids differ in their number of axes: {described}")

    if span_by_span or any(each.together for each in segments):
        start = _starts_span_by_span(instance, row, step, floor, span_by_span).repeat(row.widths)
    else:
        start = _starts(row, step, floor).repeat(row.widths)
    for number, segment in span_by_span.items():
        _, columns = _spans_and_columns(row, number)
        written += _evaluated(segment, row, columns, start[columns])
    result = np.empty((max(axes.values(), default=1), len(start)), np.int64)
    result[:] = start + row.offset * row.valid
    for columns, on_axes, values, from_start in written:
        result[on_axes, columns] = values + start[columns] if from_start else values
    return result.reshape((len(result), *tokens.shape) if axes else tokens.shape)


def _given_ids(instance: Instance, tokens: Tokens, given: Mapping[str, Any]) -> Mapping[int, Array]:
    for name in given:
        if name not in instance.segments:
            raise BindError(unknown("segment", name, instance.segments))
        if instance.segments[name].positions != "given":
            raise BindError(f"'{name}' does not have `positions: given`, so it takes no ids")
    ids = {}
    for number, (name, segment) in enumerate(instance.segments.items()):
        if segment.positions == "given":
            _, columns = _spans_and_columns(tokens.end_to_end, number)
            ids[number] = read_given(name, given.get(name), tokens, number, columns)
    passed = [name for name in instance.segments if given.get(name) is not None]
    is_packed = tokens.spans.document.max(initial=-1) >= tokens.spans.rows
    if not passed or not is_packed:
        return ids
    name, everywhere = passed[0], np.arange(tokens.valid.size)
    whole = read_given(name, given[name], tokens, instance.definition.segment_ids[name], everywhere)
    return restarted(ids, whole, tokens)


def _spans_and_columns(row: Tokens, segment: int) -> tuple[Array, Array]:
    is_own = (row.spans.segment == segment) & (row.widths > 0)
    return np.flatnonzero(is_own), np.flatnonzero(is_own.repeat(row.widths))


def _formulas(segment: Segment) -> tuple[Expr, ...]:
    return () if isinstance(segment.positions, str) else segment.positions


def _less_start(formula: Expr) -> Expr:
    """The formula less one `span.start` that it adds, if it adds one."""
    if formula == START:
        return 0
    if not isinstance(formula, Op) or formula.op not in ("+", "-"):
        return formula
    left, right = formula.args
    if formula.op == "+" and START in (left, right):
        return right if left == START else left
    if formula.op == "+" and START not in variables(left):
        return make("+", left, _less_start(right))
    return make(formula.op, _less_start(left), right)


def _evaluated(segment: Segment, row: Tokens, columns: Array, start: Any = None) -> list[_Ids]:
    """The ids on each axis. Without `start`, a formula that adds it leaves that for later."""

    def column(var: Var) -> Any:
        return start if var == START else row.column(var.name)[0, columns]

    found = []
    formulas = _formulas(segment)
    for axis, formula in enumerate(formulas):
        rest = _less_start(formula) if start is None else formula
        values = np.broadcast_to(evaluate_exactly(rest, column), (1, len(columns)))
        on_axes = slice(axis, axis + 1) if len(formulas) > 1 else slice(None)
        found.append(_Ids(columns, on_axes, values.astype(np.int64), rest != formula))
    return found


def _beyond(ids: _Ids, row: Tokens, widths: Array) -> Array:
    """For each of the spans, which have these widths: one more than its largest valid id."""
    largest = np.where(row.valid[0, ids.columns], ids.values.max(axis=0), -1)
    return np.maximum.reduceat(largest, widths.cumsum() - widths) + 1


def _starts(row: Tokens, step: Array, floor: Array) -> Array:
    spans = row.spans
    above_any_id = int(step.max(initial=0)) * len(step) + int(floor.max(initial=0)) + 1
    if above_any_id * (int(spans.document.max(initial=0)) + 1) >= UNBOUNDED:
        raise BindError(_OVERFLOW)
    steps_before = step.cumsum() - step
    # A start is the steps taken so far, plus the greatest lead that a floor has had over them.
    lead = np.append(0, floor)[:-1] - steps_before
    lead[spans.document_head] = -steps_before[spans.document_head]
    # Lifted above all that came before it, each document starts the running maximum anew.
    lift = spans.document * above_any_id
    starts: Array = steps_before + np.maximum.accumulate(lead + lift) - lift
    return starts


def _starts_span_by_span(
    instance: Instance, row: Tokens, step: Array, floor: Array, formulas: Mapping[int, Segment]
) -> Array:
    """The same, for spans that share a start, and formulas that do more with it than add it."""
    spans, past = row.spans, 0
    starts: list[int] = []
    columns = spans.segment, spans.document_head, _beside(instance, row), step, floor
    for span, (number, head, beside, own_step, own_floor) in enumerate(
        np.transpose(columns).tolist()
    ):
        if span == head:
            past = 0
        if past >= UNBOUNDED:
            raise BindError(_OVERFLOW)
        start = past if beside < 0 else starts[beside]
        starts.append(start)
        past = max(past, start + own_step, own_floor)
        segment = formulas.get(number)
        if segment and segment.advances and row.widths[span]:
            own = np.arange(row.starts[span], row.stops[span])
            for ids in _evaluated(segment, row, own, np.int64(start)):
                past = max(past, int(_beyond(ids, row, row.widths[span : span + 1])[0]))
    return np.array(starts, np.int64)


def _beside(instance: Instance, row: Tokens) -> Array:
    """For each span the earlier one whose start it shares by `advances: together`, or -1."""
    spans = row.spans
    filled = np.where(row.lengths[0] > 0, np.arange(len(spans.segment)), -1)
    earlier = np.maximum.accumulate(np.append(-1, filled)[:-1])
    is_alike = (earlier >= spans.document_head) & (spans.segment[earlier] == spans.segment)
    beside = np.full(len(earlier), -1)
    for number, (name, segment) in enumerate(instance.segments.items()):
        if segment.together:
            outer = spans.indices[: len(instance.blocks_around[name]) - 1]
            shares = is_alike & (spans.segment == number) & (outer[:, earlier] == outer).all(axis=0)
            beside[shares] = earlier[shares]
    return beside
