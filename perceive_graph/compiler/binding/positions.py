"""Position ids.

Each span counts from its `start`, which is one more than the largest valid id before it in its
document. A span moves that on to `max(start + step, floor)`, and such moves compose, so two scans
give the start of every span at once.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.binding.given_ids import read_given
from perceive_graph.compiler.binding.inputs import as_tensor
from perceive_graph.compiler.binding.strip import Part, Strip
from perceive_graph.compiler.ir.definition import Segment
from perceive_graph.compiler.ir.expr import Expr, Op, Var, make, variables
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.lowering.tokens import Array, Tokens, evaluate_exactly
from perceive_graph.compiler.support.arguments import require_batch
from perceive_graph.compiler.support.errors import BindError, unknown

_START = Var("span", "start")


class _Ids(NamedTuple):
    """The ids of a segment's tokens on some axes, as [axes, items, n]."""

    part: Part
    axes: slice
    values: Array
    from_start: bool  # whether the span's start is still to be added


def positions(batch: Batch, /, **given: Any) -> torch.Tensor:
    """Position ids as [B, L] or [axes, B, L]. Keywords hold the ids of `given` segments."""
    require_batch(batch)
    return as_tensor(position_ids(batch.instance, batch.tokens, given), batch.device)


def position_ids(instance: Instance, tokens: Tokens, given: Mapping[str, Any]) -> Array:
    plan = _plan(instance)
    for name in given:
        if name not in instance.segments:
            raise BindError(unknown("segment", name, instance.segments))
        if instance.segments[name].positions != "given":
            raise BindError(f"'{name}' does not have `positions: given`, so it takes no ids")
    strip = Strip(tokens)
    offsets, lengths = strip.count_valid()
    step = lengths * plan.counts[strip.spans.segment]
    floor = np.zeros(step.shape, np.int64)
    axes = dict(plan.axes)
    written: list[_Ids] = []
    in_turn: dict[int, Segment] = {}
    for number, segment in plan.others:
        part = strip.part(number)
        if segment.positions == "given":
            values = read_given(segment.name, given.get(segment.name), strip, part)
            if values.ndim == 3:
                axes[segment.name] = len(values)
            found = [_Ids(part, slice(None), values if values.ndim == 3 else values[None], False)]
        elif not part.width:
            continue
        elif segment.positions == "slots":
            found = [_Ids(part, slice(None), strip.slots(part)[None, None], True)]
        elif plan.additive[number]:
            found = _formulas(segment, strip, part)
        else:
            in_turn[number] = segment
            continue
        written += found
        if segment.advances and part.width and part.spans[0] < step.shape[1] - 1:
            for ids in found:
                moves = step if ids.from_start else floor
                beyond = strip.largest_valid(part, ids.values) + 1
                moves[:, part.spans] = np.maximum(moves[:, part.spans], beyond)
    if len(set(axes.values())) > 1:
        counts = ", ".join(f"'{name}' has {count}" for name, count in axes.items())
        raise BindError(f"position ids differ in their number of axes: {counts}")

    starts = (
        _starts_in_turn(strip, step, floor, in_turn) if in_turn else _starts(strip, step, floor)
    )
    start = strip.spread(starts)
    result = np.empty((max(axes.values(), default=1), *start.shape), np.int64)
    np.add(start, offsets, out=result)
    for number, segment in in_turn.items():
        part = strip.part(number)
        written += _formulas(segment, strip, part, start[:, part.columns])
    for part, on_axes, values, from_start in written:
        result[on_axes, :, part.columns] = values + start[:, part.columns] if from_start else values
    return result.reshape((len(result), *tokens.shape) if axes else tokens.shape)


class _Plan(NamedTuple):
    counts: Array  # by segment: whether each of its valid tokens moves the count on by one
    others: list[tuple[int, Segment]]  # the segments whose mode is not `count`
    additive: list[bool]  # by segment: whether its formulas at most add `span.start`
    axes: dict[str, int]  # of the segments that have several formulas


@lru_cache(maxsize=256)
def _plan(instance: Instance) -> _Plan:
    segments = list(instance.segments.values())
    formulas = {s.name: () if isinstance(s.positions, str) else s.positions for s in segments}
    return _Plan(
        np.array([s.positions == "count" and s.advances for s in segments] + [False]),
        [(number, s) for number, s in enumerate(segments) if s.positions != "count"],
        [all(_START not in variables(_less_start(f)) for f in own) for own in formulas.values()],
        {name: len(own) for name, own in formulas.items() if len(own) > 1},
    )


@lru_cache(maxsize=1024)
def _less_start(formula: Expr) -> Expr:
    """The formula less one `span.start` that it adds, if it adds one."""
    if formula == _START:
        return 0
    if isinstance(formula, Op) and formula.op in ("+", "-"):
        left, right = formula.args
        if _less_start(left) != left:
            return make(formula.op, _less_start(left), right)
        if formula.op == "+":
            return make("+", left, _less_start(right))
    return formula


def _formulas(segment: Segment, strip: Strip, part: Part, start: Array | None = None) -> list[_Ids]:
    """The ids on each axis. Without `start`, a formula that adds it leaves that for later."""
    assert not isinstance(segment.positions, str)

    def column(var: Var) -> Array | None:
        return start if var == _START else strip.column(var.name)[:, part.columns]

    found = []
    for axis, formula in enumerate(segment.positions):
        rest = _less_start(formula) if start is None else formula
        values = np.broadcast_to(evaluate_exactly(rest, column), (1, len(strip.valid), part.width))
        on_axes = slice(axis, axis + 1) if len(segment.positions) > 1 else slice(None)
        found.append(_Ids(part, on_axes, values.astype(np.int64), rest != formula))
    return found


def _starts(strip: Strip, step: Array, floor: Array) -> Array:
    """The start of each span, as [items, spans]."""
    spans = strip.spans
    documents = int(spans.document[-1]) + 1 if len(spans.document) else 0
    reach = int(step.max(initial=0)) * step.shape[1] + int(floor.max(initial=0)) + 1
    if reach * documents >= 2**62:
        raise BindError("position ids may overflow 64 bits on this data")
    moved = step.cumsum(axis=1)
    before = moved - step
    # The count is the steps taken so far, plus the greatest lead that a floor has had over them.
    lead = np.zeros(step.shape, np.int64)
    np.subtract(floor[:, :-1], moved[:, :-1], out=lead[:, 1:])
    if documents > 1:
        heads = spans.document_head
        lead[:, heads] = -before[:, heads]
        apart = spans.document * reach  # lifts each document above all that came before it
        lead += apart
        before -= apart
    starts: Array = before + np.maximum.accumulate(lead, axis=1)
    return starts


def _starts_in_turn(
    strip: Strip, step: Array, floor: Array, formulas: Mapping[int, Segment]
) -> Array:
    """The same, span by span, for formulas that do more with `span.start` than add it."""
    starts = np.zeros(step.shape, np.int64)
    document = strip.spans.document
    for span in np.flatnonzero(document[:-1] == document[1:]).tolist():
        beyond = np.maximum(starts[:, span] + step[:, span], floor[:, span])
        segment = formulas.get(int(strip.spans.segment[span]))
        if segment and segment.advances and (part := strip.span(span)).width:
            for ids in _formulas(segment, strip, part, starts[:, span, None]):
                beyond = np.maximum(beyond, strip.largest_valid(part, ids.values)[:, 0] + 1)
        starts[:, span + 1] = beyond
    return starts
