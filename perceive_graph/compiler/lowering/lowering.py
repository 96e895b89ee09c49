"""From a plan and tokens to a `Visibility`: first once per span, then once per token."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from perceive_graph.compiler.ir.expr import Expr, Op, Var
from perceive_graph.compiler.lowering.intervals import UNBOUNDED, OrderedKeys, value_range
from perceive_graph.compiler.lowering.marks import on_spans
from perceive_graph.compiler.lowering.plan import LanePlan, Plan
from perceive_graph.compiler.lowering.tokens import Array, Spans, Tokens
from perceive_graph.compiler.lowering.visibility import Band, Lane, Visibility

_INT32 = 2**31 - 1
_LONGEST_KEPT = 2**16
_ZERO = np.zeros(1, np.int64)
_KEY_POS = Var("key", "pos")


class _SpanLanes(NamedTuple):
    """Lanes in units of spans, with one entry per span along the last axis."""

    ends: Array  # starts, then stops, as places in [*span starts, *span stops, 0]
    marks: Array  # wants, then bits
    causal: list[Array | bool]  # by lane: for which spans, or whether for all


class _Spread(NamedTuple):
    """All that follows from the spans and their widths, as columns."""

    widths: bytes
    lanes: list[list[Array]]  # start, stop and wants
    bits: Array
    own: Array
    by_shape: dict[Any, Any]


def lower(plan: Plan, tokens: Tokens) -> Visibility:
    size, length = tokens.shape
    spread = _spread(plan, tokens)
    words = [
        marks.complete(certain, tokens) * tokens.valid
        for marks, certain in zip(plan.key_marks, spread.bits, strict=True)
    ]
    lanes = []
    for lane, marks, columns in zip(plan.lanes, plan.query_marks, spread.lanes, strict=True):
        start, stop, certain = columns
        lowered = Lane(start, stop, marks.complete(certain, tokens), words[lane.word])
        lanes.append(_compare_tokens(lowered, lane, tokens) if lane.on_tokens else lowered)
    by_shape = None if plan.rows_read_tokens else spread.by_shape
    return Visibility(
        (size, length, length), tuple(lanes), spread.own, tokens.valid, tokens.valid, by_shape
    )


def _spread(plan: Plan, tokens: Tokens) -> _Spread:
    """Batches that are padded to fixed widths find the last one's columns ready."""
    plans, length = tokens.spans.plans, tokens.shape[1]
    widths = tokens.stops.tobytes()
    last: _Spread | None = plans.get((plan, "last"))
    if last is not None and last.widths == widths:
        return last
    if plan not in plans:
        plans[plan] = _on_spans(plan, tokens.spans)
    ends, marked, causal = plans[plan]

    borders = np.concatenate((tokens.starts, tokens.stops, _ZERO)).astype(np.int32)
    table = tokens.spread(np.concatenate((borders.take(ends), marked)))
    count = len(plan.lanes)
    lanes = [list(table[number : 3 * count : count]) for number in range(count)]
    columns = np.arange(length + 1, dtype=np.int32)[None]
    for (_, stop, _), where in zip(lanes, causal, strict=True):
        if where is not False:
            where = where if where is True else tokens.spread(where)
            np.minimum(stop, columns[:, 1:], out=stop, where=where)
    own = columns[:, :-1] if plan.self_edges else np.full((1, length), -1, np.int32)
    spread = _Spread(widths, lanes, table[3 * count :], own, {})
    if length <= _LONGEST_KEPT:
        plans[plan, "last"] = spread
    return spread


def _on_spans(plan: Plan, spans: Spans) -> _SpanLanes:
    count = len(spans.segment)
    shape = len(plan.lanes), count
    first, last = np.full(shape, count - 1), np.zeros(shape, np.int64)
    active, causal = np.zeros(shape, bool), np.zeros(shape, bool)
    possible = [marks.possible(spans) * spans.real for marks in plan.key_marks]
    for number, lane in enumerate(plan.lanes):
        for part in lane.parts:
            queries = part.marks.possible(spans).nonzero()[0]
            keys = (possible[lane.word] & part.bit).nonzero()[0]
            low, high = value_range(part.form.on_index, lambda expr: on_spans(expr, spans))
            document = spans.document[queries]
            if part.form.on_index:
                ordered = OrderedKeys(spans.document[keys], spans.index[keys])
                begin = ordered.count_before(document, _at(low, queries, -UNBOUNDED))
                end = ordered.count_before(document, _at(high, queries, UNBOUNDED))
            else:
                begin, end = spans.document[keys].searchsorted([document, document + 1])
            some = begin < end
            queries, begin, end = queries[some], keys[begin[some]], keys[end[some] - 1]
            first[number, queries] = np.minimum(first[number, queries], begin)
            last[number, queries] = np.maximum(last[number, queries], end)
            active[number, queries], causal[number, queries] = True, part.form.causal
    ends = np.concatenate([np.where(active, end, -1) for end in (first, last + count)])
    marks = [each.certain(spans) for each in (*plan.query_marks, *plan.key_marks)]
    forms = [{part.form.causal for part in lane.parts} for lane in plan.lanes]
    return _SpanLanes(
        ends,
        np.array(marks, np.int32).reshape(len(marks), count),
        [causal[number] if len(own) > 1 else own.pop() for number, own in enumerate(forms)],
    )


def _at(bound: Any, queries: Array, default: int) -> Any:
    if bound is None:
        return default
    return bound[queries] if np.ndim(bound) else bound


def _compare_tokens(lane: Lane, plan: LanePlan, tokens: Tokens) -> Lane:
    """Narrow the lane's intervals by each comparison whose keys are in order; band the others.

    A bound may land in another document. That lies outside the interval, so it only empties it.
    """
    start, stop, bands = lane.start, lane.stop, []
    for key in dict.fromkeys(comparison.key for comparison in plan.on_tokens):
        low, high = value_range((c for c in plan.on_tokens if c.key == key), tokens.evaluate)
        column_of: Callable[[Any], Array] | None
        if step := _step_along_pos(key):
            column_of = partial(tokens.column_at, step=step)
        else:
            value = np.broadcast_to(tokens.evaluate(key), tokens.shape).astype(np.int64, copy=False)
            column_of = _search(value, lane.bits & sum({part.bit for part in plan.parts}), tokens)
        if column_of is None:
            bands.append(_band(value, low, high))
            continue
        start = start if low is None else np.maximum(start, column_of(low))
        stop = stop if high is None else np.minimum(stop, column_of(high))
    return lane._replace(start=start, stop=stop, bands=tuple(bands))


def _step_along_pos(key: Expr) -> int:
    """n for `key.pos // n`, whose order needs no search; otherwise 0."""
    if isinstance(key, Op) and key.op == "//" and key.args[0] == _KEY_POS:
        return max(0, key.args[1]) if isinstance(key.args[1], int) else 0
    return int(key == _KEY_POS)


def _search(value: Array, is_key: Array, tokens: Tokens) -> Callable[[Any], Array] | None:
    """If the keys' values are in order: from a bound to the column of the first that meets it."""
    size, length = tokens.shape
    row = np.arange(size)[:, None]
    document = tokens.document
    if tokens.spans.rows < size:
        document = document + row * (tokens.spans.document[-1] + 1)
    keys = is_key.ravel().nonzero()[0]
    ordered = OrderedKeys(document.ravel()[keys], value.ravel()[keys])
    if not ordered.in_order:
        return None
    flat = np.append(keys, size * length)

    def column_of(bound: Any) -> Array:
        found = flat[ordered.count_before(document, bound)] - row * length
        return np.asarray(np.minimum(found, length), np.int32)

    return column_of


def _band(value: Array, low: Any, high: Any) -> Band:
    low, high = (-UNBOUNDED if low is None else low), (UNBOUNDED if high is None else high)
    least, beyond = int(value.min()), int(value.max()) + 1
    if least < -_INT32 or beyond > _INT32:
        # Only the order matters, and ranks fit the 32 bits that kernels use.
        distinct = np.unique(value)
        value, low, high = (distinct.searchsorted(each) for each in (value, low, high))
        least, beyond = 0, len(distinct)
    low, high = (
        np.broadcast_to(np.clip(each, least, beyond), value.shape).astype(np.int32)
        for each in (low, high)
    )
    return Band(value.astype(np.int32), low, high)
