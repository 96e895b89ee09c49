"""From a plan and tokens to a `Visibility`: first once per span, then once per token."""

from typing import Any, NamedTuple

import numpy as np

from perceive_graph.masks.intervals import UNBOUNDED, OrderedKeys, value_range
from perceive_graph.masks.marks import on_spans
from perceive_graph.masks.plan import LanePlan, Plan
from perceive_graph.masks.tokens import Array, Spans, Tokens
from perceive_graph.masks.visibility import Band, Lane, Visibility

_INT32 = 2**31 - 1


class _SpanLanes(NamedTuple):
    """Lanes in units of spans. Each array is [lanes, spans], but `bits` is [words, spans]."""

    first: Array  # the first and last span of keys
    last: Array
    active: Array
    causal: Array
    wants: Array
    bits: Array


def lower(plan: Plan, tokens: Tokens) -> Visibility:
    size, length = tokens.shape
    spans = tokens.spans
    if plan not in spans.plans:
        spans.plans[plan] = _on_spans(plan, spans)
    first, last, active, causal, wants, bits = spans.plans[plan]

    per_span = [tokens.starts[first] * active, tokens.stops[last] * active, wants, bits]
    spread = tokens.spread(np.concatenate(per_span, dtype=np.int32, casting="unsafe"))
    count = len(plan.lanes)
    words = [
        marks.complete(certain, tokens) * tokens.valid
        for marks, certain in zip(plan.key_marks, spread[3 * count :], strict=True)
    ]
    columns = np.arange(length + 1, dtype=np.int32)[None]
    lanes = []
    for number, (lane, marks) in enumerate(zip(plan.lanes, plan.query_marks, strict=True)):
        start, stop, certain = spread[number : 3 * count : count]
        forms = {part.form.causal for part in lane.parts}
        if True in forms:
            where = len(forms) == 1 or tokens.spread(causal[number])
            np.minimum(stop, columns[:, 1:], out=stop, where=where)
        lowered = Lane(start, stop, marks.complete(certain, tokens), words[lane.word])
        lanes.append(_compare_tokens(lowered, lane, tokens) if lane.on_tokens else lowered)
    own = columns[:, :-1] if plan.self_edges else np.full((1, length), -1, np.int32)
    return Visibility((size, length, length), tuple(lanes), own, tokens.valid)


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
    wants, bits = (
        np.array([each.certain(spans) for each in marks], np.int32).reshape(len(marks), count)
        for marks in (plan.query_marks, plan.key_marks)
    )
    return _SpanLanes(first, last, active, causal, wants, bits)


def _at(bound: Any, queries: Array, default: int) -> Any:
    if bound is None:
        return default
    return bound[queries] if np.ndim(bound) else bound


def _compare_tokens(lane: Lane, plan: LanePlan, tokens: Tokens) -> Lane:
    """Narrow the lane's intervals by each comparison whose keys are in order; band the others."""
    size, length = tokens.shape
    row = np.arange(size)[:, None]
    document = tokens.document
    if tokens.spans.rows < size:
        document = document + row * (tokens.spans.document[-1] + 1)
    keys = (lane.bits & sum({part.bit for part in plan.parts})).ravel().nonzero()[0]
    start, stop, bands = lane.start, lane.stop, []
    for key in dict.fromkeys(comparison.key for comparison in plan.on_tokens):
        value = np.broadcast_to(tokens.evaluate(key), tokens.shape).astype(np.int64, copy=False)
        low, high = value_range((c for c in plan.on_tokens if c.key == key), tokens.evaluate)
        ordered = OrderedKeys(document.ravel()[keys], value.ravel()[keys])
        if not ordered.in_order:
            bands.append(_band(value, low, high))
            continue
        # Keys of other documents lie outside the interval already, so they only empty it.
        if low is not None:
            begin = np.append(keys, size * length)[ordered.count_before(document, low)]
            start = np.maximum(start, np.minimum(begin - row * length, length).astype(np.int32))
        if high is not None:
            end = np.append(0, keys + 1)[ordered.count_before(document, high)]
            stop = np.minimum(stop, np.maximum(end - row * length, 0).astype(np.int32))
    return lane._replace(start=start, stop=stop, bands=tuple(bands))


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
