"""From a plan and tokens to a `Visibility`: first once per span, then once per token."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from perceive_graph.compiler.ir.expr import Expr, Op, Var
from perceive_graph.compiler.lowering.intervals import OrderedKeys, value_range
from perceive_graph.compiler.lowering.plan import IntervalForm, LanePlan, MaskPlan
from perceive_graph.compiler.lowering.selector_bits import on_spans
from perceive_graph.compiler.lowering.tokens import UNBOUNDED, Spans, Tokens
from perceive_graph.compiler.lowering.visibility import Band, Lane, Visibility
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.arrays import Array

_INT32 = 2**31 - 1
_INDICES = limits.INTEGER + 1  # how many values an index can have
_KEY_POS = Var("key", "pos")


class _SpanLanes(NamedTuple):
    """The lanes in units of spans. The last axis of each array runs over the spans."""

    first: Array  # [lanes, spans]: the first span of keys that the span's rows may see
    last: Array
    causal: Array
    wants: Array  # int32 [lanes, spans]: the bits that all its rows want
    bits: Array  # int32 [words, spans]: those that all its keys have
    active: Array  # [lanes, spans]: whether the span's rows have any keys in the lane


def lower(plan: MaskPlan, tokens: Tokens) -> Visibility:
    size, length = tokens.shape
    if plan not in tokens.spans.lowered:
        tokens.spans.lowered[plan] = _on_spans(plan, tokens.spans)
    by_span: _SpanLanes = tokens.spans.lowered[plan]

    hulls = np.array([tokens.starts[by_span.first], tokens.stops[by_span.last]], np.int32)
    starts, stops = tokens.spread(hulls * by_span.active)
    columns = np.arange(length + 1, dtype=np.int32)[None]
    np.minimum(stops, columns[:, 1:], out=stops, where=tokens.spread(by_span.causal))
    words = [
        selector.complete(certain, tokens) * tokens.valid
        for selector, certain in zip(plan.bits, tokens.spread(by_span.bits), strict=True)
    ]
    lanes = []
    per_lane = zip(plan.lanes, plan.wants, starts, stops, tokens.spread(by_span.wants), strict=True)
    for planned, selector, start, stop, certain in per_lane:
        lane = Lane(start, stop, selector.complete(certain, tokens), words[planned.word])
        lanes.append(_compare_tokens(lane, planned, tokens) if planned.on_tokens else lane)
    own = columns[:, :-1] if plan.self_edges else np.full((1, length), -1, np.int32)
    return Visibility((size, length, length), tuple(lanes), own, tokens.valid, tokens.valid)


def _on_spans(plan: MaskPlan, spans: Spans) -> _SpanLanes:
    count = len(spans.segment)
    shape = len(plan.lanes), count
    first, last = np.full(shape, count - 1), np.zeros(shape, np.int64)
    active, causal = np.zeros(shape, bool), np.zeros(shape, bool)
    wants, bits = (
        np.array([each.certain(spans) for each in side], np.int32).reshape(len(side), count)
        for side in (plan.wants, plan.bits)
    )
    lanes = _SpanLanes(first, last, causal, wants, bits, active)
    for number in range(len(plan.lanes)):
        _fill_lane(lanes, plan, number, spans)
    return lanes


def _fill_lane(lanes: _SpanLanes, plan: MaskPlan, number: int, spans: Spans) -> None:
    lane, first, last = plan.lanes[number], lanes.first[number], lanes.last[number]
    active, causal = lanes.active[number], lanes.causal[number]
    may_want = plan.wants[number].possible(lanes.wants[number], spans)
    may_have = plan.bits[lane.word].possible(lanes.bits[lane.word], spans) * spans.real
    for clause in lane.clauses:
        (queries,) = np.logical_and(may_want & clause.bit, clause.is_query[spans.segment]).nonzero()
        (keys,) = (may_have & clause.bit).nonzero()
        queries, begin, end = _key_spans(clause.form, queries, keys, spans)
        first[queries] = np.minimum(first[queries], begin)
        last[queries] = np.maximum(last[queries], end)
        active[queries], causal[queries] = True, clause.form.causal


def _key_spans(
    form: IntervalForm, queries: Array, keys: Array, spans: Spans
) -> tuple[Array, Array, Array]:
    """Those of the spans `queries` that may see some of `keys`, and the first and last of these."""
    # Each query looks in one group of keys: its document, and then ever smaller rounds in that.
    query_group, key_group = spans.document[queries], spans.document[keys]
    if not form.on_indices:
        begin, end = key_group.searchsorted([query_group, query_group + 1])
    for depth, comparisons in enumerate(form.on_indices):
        low, high = value_range(comparisons, partial(on_spans, spans=spans, chosen=queries))
        bounds = np.empty((2, len(queries)), np.int64)
        bounds[0], bounds[1] = 0 if low is None else low, _INDICES if high is None else high
        bounds = np.minimum(np.maximum(bounds, 0), _INDICES)
        rank = key_group * _INDICES + spans.indices[depth][keys]
        begin, end = rank.searchsorted(query_group * _INDICES + bounds)
        if depth + 1 < len(form.on_indices):  # a round goes by the number of its first key
            query_group, key_group = np.where(begin < end, begin, -1), rank.searchsorted(rank)
    some = begin < end
    return queries[some], keys[begin[some]], keys[end[some] - 1]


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
            column_of = _search(value, lane.bits & sum({each.bit for each in plan.clauses}), tokens)
        if column_of is None:
            bands.append(_band(value, low, high))
            continue
        start = start if low is None else np.maximum(start, column_of(low))
        stop = stop if high is None else np.minimum(stop, column_of(high))
    return lane._replace(start=start, stop=stop, bands=tuple(bands))


def _step_along_pos(key: Expr) -> int | None:
    """n for `key.pos // n`, which is in order whatever the data."""
    if key == _KEY_POS:
        return 1
    if isinstance(key, Op) and key.op == "//" and key.args[0] == _KEY_POS:
        step = key.args[1]
        if isinstance(step, int) and step > 0:
            return step
    return None


def _search(value: Array, is_key: Array, tokens: Tokens) -> Callable[[Any], Array] | None:
    """If the keys' values are in order: from a bound to the column of the first that meets it."""
    size, length = tokens.shape
    row = np.arange(size)[:, None]
    document = tokens.document
    if tokens.spans.rows < size:  # then the items' documents have the same numbers
        document = document + row * (document.max(initial=0) + 1)
    (keys,) = (is_key != 0).ravel().nonzero()
    ordered = OrderedKeys(document.ravel()[keys], value.ravel()[keys])
    if not ordered.in_order:
        return None
    flat = np.append(keys, size * length)

    def column_of(bound: Any) -> Array:
        found = flat[ordered.count_before(document, bound)] - row * length
        return np.asarray(np.minimum(found, length), np.int32)

    return column_of


def _band(value: Array, low: Any, high: Any) -> Band:
    """Kernels compare in 32 bits. Only the order matters, so all is moved to lie from 0 on."""
    low, high = (-UNBOUNDED if low is None else low), (UNBOUNDED if high is None else high)
    least, beyond = int(value.min()), int(value.max()) + 1
    if beyond - least > _INT32:
        distinct = np.unique(value)
        value, low, high = (distinct.searchsorted(each) for each in (value, low, high))
        least, beyond = 0, len(distinct)
    low, high = (np.minimum(np.maximum(each, least), beyond) for each in (low, high))
    columns = np.empty((3, *value.shape), np.int32)
    for column, each in zip(columns, (value, low, high), strict=True):
        column[:] = each - least
    return Band(*columns)
