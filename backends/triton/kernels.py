# mypy: ignore-errors
# Triton reads annotations as its own types, so kernels carry only `tl.constexpr`.
"""Flash attention (Dao et al.) over block lists. Scores are in base 2 and sums in float32.

Each inner loop is compiled twice: for full blocks, with no mask work, and for partial ones.
`log_sum` is -inf for a row that sees nothing. Such a row may hold NaN, so it is not read again.
"""

import triton
import triton.language as tl

from perceive_graph.backends.triton.arguments import Varying
from perceive_graph.backends.triton.scores import (
    LOG2_E,
    cells,
    dropout_factors,
    scores_of,
    visible,
)
from perceive_graph.backends.triton.tiles import (
    assignment,
    blocks_of,
    load_tile,
    only,
    row_places,
    store_tile,
    tokens_at,
    without_padding,
)

_INF = tl.constexpr(float("inf"))

INTERPRETED = triton.knobs.runtime.interpret
# Triton 3.6's interpreter cannot loop up to a loaded value under newer releases of NumPy.
_range = (lambda count: range(count.handle.data.item())) if INTERPRETED else tl.range

_kernel = triton.jit(do_not_specialize=[*Varying._fields, "splits"])


@triton.jit
def _empty_softmax(TILE: tl.constexpr, WIDTH: tl.constexpr):
    """Each row's running maximum, sum of weights, and sum of weighted values."""
    peak = tl.full([TILE], -_INF, tl.float32)
    return peak, tl.zeros([TILE], tl.float32), tl.zeros([TILE, WIDTH], tl.float32)


@triton.jit
def _raise_peak(peak, candidate):
    """The new running maximum, what to subtract from scores, and the factor for earlier sums."""
    new_peak = tl.maximum(peak, candidate)
    shift = tl.where(new_peak == -_INF, 0.0, new_peak)
    return new_peak, shift, tl.exp2(peak - shift)


@triton.jit
def _normalized(peak, total, mixed, inputs, head):
    """The rows' output and `log_sum`, with the head's sink counted in."""
    blind = total == 0
    if inputs.sinks is not None:
        sink = tl.load(inputs.sinks + head).to(tl.float32) * LOG2_E
        peak, shift, decay = _raise_peak(peak, sink)
        total, mixed = total * decay + tl.exp2(sink - shift), mixed * decay[:, None]
    total = tl.where(blind, 1.0, total)
    out = tl.where(blind[:, None], 0.0, mixed / total[:, None])
    return out, tl.where(blind, -_INF, peak + tl.log2(total))


@_kernel
def forward(
    inputs,
    lists,
    out,
    log_sum,
    items,
    query_items,
    queries,
    keys,
    seed,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    """The grid's second axis splits each line's keys. A split's results count as one more head."""
    varying = Varying(items, query_items, queries, keys, seed)
    line, head, rows = assignment(lists, queries, FORM.heads, ROWS)
    key_head, split, splits = head // FORM.group, tl.program_id(1), tl.num_programs(1)
    q = load_tile(inputs.q, head, rows, FORM.head_size, FORM.head_width, True)
    peak, total, mixed = _empty_softmax(ROWS.tile, FORM.value_width)
    for MASKED in tl.static_range(2):
        blocks, steps = blocks_of(lists, line, MASKED, COLS)
        for turn in _range((steps - split + splits - 1) // splits):
            cols = tokens_at(rows.item, blocks, turn * splits + split, keys, COLS)
            k = load_tile(inputs.k, key_head, cols, FORM.head_size, FORM.head_width, MASKED)
            products = tl.dot(q, tl.trans(k), input_precision="ieee")
            scores = scores_of(products, inputs, head, rows, cols, 0)[0]
            if MASKED:
                scores = tl.where(visible(inputs, varying, rows, cols, FORM, 0), scores, -_INF)
                cols = without_padding(cols, inputs, varying)
            peak, shift, decay = _raise_peak(peak, tl.max(scores, 1))
            weights = tl.exp2(scores - shift[:, None])
            total = total * decay + tl.sum(weights, 1)
            if inputs.dropout_p is not None:
                weights *= dropout_factors(inputs, varying, head, rows, cols, 0)
            v = load_tile(inputs.v, key_head, cols, FORM.value_size, FORM.value_width, MASKED)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
    mixed, row_log_sum = _normalized(peak, total, mixed, inputs, head)
    part = head * splits + split
    store_tile(out, part, rows, mixed, FORM.value_size)
    places = row_places(rows, part, FORM.heads * splits, varying)
    tl.store(log_sum + places, row_log_sum, rows.present)


@_kernel
def merge_splits(
    inputs,
    lists,
    split_out,
    split_log_sum,
    splits,
    out,
    log_sum,
    items,
    query_items,
    queries,
    keys,
    seed,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    """Gives what `forward` gives without splits, so the backward pass need not know of them."""
    varying = Varying(items, query_items, queries, keys, seed)
    _, head, rows = assignment(lists, queries, FORM.heads, ROWS)
    peak, total, mixed = _empty_softmax(ROWS.tile, FORM.value_width)
    for split in _range(splits):
        part = head * splits + split
        part_places = row_places(rows, part, FORM.heads * splits, varying)
        part_log_sum = tl.load(split_log_sum + part_places, rows.present, -_INF)
        part_out = load_tile(split_out, part, rows, FORM.value_size, FORM.value_width, True)
        peak, shift, decay = _raise_peak(peak, part_log_sum)
        weight = tl.exp2(part_log_sum - shift)
        total = total * decay + weight
        mixed = mixed * decay[:, None] + part_out * weight[:, None]
    mixed, row_log_sum = _normalized(peak, total, mixed, inputs, head)
    store_tile(out, head, rows, mixed, FORM.value_size)
    tl.store(log_sum + row_places(rows, head, FORM.heads, varying), row_log_sum, rows.present)


@triton.jit
def _tile_gradients(
    products,
    d_weights,
    log_sum,
    delta,
    inputs,
    varying,
    head,
    rows,
    cols,
    FORM: tl.constexpr,
    MASKED: tl.constexpr,
    AXIS: tl.constexpr,
):
    """The weights after dropout, and the gradients of the scores and of the scaled products."""
    scores, slope = scores_of(products, inputs, head, rows, cols, AXIS)
    # A bias of -inf can leave a row without weights, even in a full block.
    log_sum = tl.where(log_sum == -_INF, _INF, log_sum)
    weights = tl.exp2(scores - tl.expand_dims(log_sum, 1 - AXIS))
    kept = weights
    if inputs.dropout_p is not None:
        factors = dropout_factors(inputs, varying, head, rows, cols, AXIS)
        kept, d_weights = weights * factors, d_weights * factors
    d_scores = weights * (d_weights - tl.expand_dims(delta, 1 - AXIS))
    d_products = d_scores * slope
    if MASKED:
        seen = visible(inputs, varying, rows, cols, FORM, AXIS)
        kept, d_scores = tl.where(seen, kept, 0.0), tl.where(seen, d_scores, 0.0)
        d_products = tl.where(seen, d_products, 0.0)
    return kept, d_scores, d_products


@_kernel
def backward_queries(
    inputs,
    lists,
    out,
    d_out,
    log_sum,
    delta,
    d_q,
    d_bias,
    d_sinks,
    items,
    query_items,
    queries,
    keys,
    seed,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    """Also writes `delta`, each row's product of `out` and `d_out`, and its share of `d_sinks`."""
    varying = Varying(items, query_items, queries, keys, seed)
    line, head, rows = assignment(lists, queries, FORM.heads, ROWS)
    key_head, places = head // FORM.group, row_places(rows, head, FORM.heads, varying)
    row_log_sum = tl.load(log_sum + places, rows.present, -_INF)
    live = only(rows, row_log_sum != -_INF)
    q = load_tile(inputs.q, head, live, FORM.head_size, FORM.head_width, True)
    mixed = load_tile(out, head, live, FORM.value_size, FORM.value_width, True)
    d_mixed = load_tile(d_out, head, live, FORM.value_size, FORM.value_width, True)
    row_delta = tl.sum(mixed.to(tl.float32) * d_mixed.to(tl.float32), 1)
    tl.store(delta + places, row_delta, rows.present)
    if d_sinks is not None:
        sink_weight = tl.exp2(tl.load(inputs.sinks + head).to(tl.float32) * LOG2_E - row_log_sum)
        shares = tl.where(live.present, -sink_weight * row_delta, 0.0)
        tl.store(d_sinks + places, shares, rows.present)
    q_sum = tl.zeros(q.shape, tl.float32)
    for MASKED in tl.static_range(2):
        blocks, steps = blocks_of(lists, line, MASKED, COLS)
        for step in _range(steps):
            cols = tokens_at(rows.item, blocks, step, keys, COLS)
            real = without_padding(cols, inputs, varying) if MASKED else cols
            k = load_tile(inputs.k, key_head, real, FORM.head_size, FORM.head_width, MASKED)
            v = load_tile(inputs.v, key_head, cols, FORM.value_size, FORM.value_width, MASKED)
            products = tl.dot(q, tl.trans(k), input_precision="ieee")
            d_weights = tl.dot(d_mixed, tl.trans(v), input_precision="ieee")
            _kept, d_scores, d_products = _tile_gradients(
                products, d_weights, row_log_sum, row_delta,
                inputs, varying, head, rows, cols, FORM, MASKED, 0,
            )  # fmt: skip
            q_sum = tl.dot(d_products.to(k.dtype), k, q_sum, input_precision="ieee")
            if d_bias is not None:
                addresses, present = cells(d_bias, head, rows, cols, 0)
                tl.atomic_add(addresses, d_scores, present, sem="relaxed")
    store_tile(d_q, head, rows, q_sum * inputs.scale, FORM.head_size)


@_kernel
def backward_keys(
    inputs,
    lists,
    d_out,
    log_sum,
    delta,
    d_k,
    d_v,
    items,
    query_items,
    queries,
    keys,
    seed,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    """One program sums over all the query heads of a key head, so no atomics are needed."""
    varying = Varying(items, query_items, queries, keys, seed)
    line, key_head, cols = assignment(lists, keys, FORM.heads // FORM.group, COLS)
    k = load_tile(inputs.k, key_head, cols, FORM.head_size, FORM.head_width, True)
    v = load_tile(inputs.v, key_head, cols, FORM.value_size, FORM.value_width, True)
    k_sum, v_sum = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    for MASKED in tl.static_range(2):
        blocks, steps = blocks_of(lists, line, MASKED, ROWS)
        for turn in _range(steps * FORM.group):
            head = key_head * FORM.group + turn % FORM.group
            rows = tokens_at(cols.item, blocks, turn // FORM.group, queries, ROWS)
            places = row_places(rows, head, FORM.heads, varying)
            row_log_sum = tl.load(log_sum + places, rows.present, -_INF)
            row_delta = tl.load(delta + places, rows.present, 0.0)
            live = only(rows, row_log_sum != -_INF)
            q = load_tile(inputs.q, head, live, FORM.head_size, FORM.head_width, MASKED)
            d_mixed = load_tile(d_out, head, live, FORM.value_size, FORM.value_width, MASKED)
            products = tl.dot(k, tl.trans(q), input_precision="ieee")
            d_weights = tl.dot(v, tl.trans(d_mixed), input_precision="ieee")
            weights, _d_scores, d_products = _tile_gradients(
                products, d_weights, row_log_sum, row_delta,
                inputs, varying, head, rows, cols, FORM, MASKED, 1,
            )  # fmt: skip
            v_sum = tl.dot(weights.to(d_mixed.dtype), d_mixed, v_sum, input_precision="ieee")
            k_sum = tl.dot(d_products.to(q.dtype), q, k_sum, input_precision="ieee")
    store_tile(d_k, key_head, cols, k_sum * inputs.scale, FORM.head_size)
    store_tile(d_v, key_head, cols, v_sum, FORM.value_size)
