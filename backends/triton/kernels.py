# mypy: ignore-errors
# Triton reads annotations as its own types, so kernels carry only `tl.constexpr`.
"""Flash attention (Dao et al.) over block lists. Scores are in base 2 and sums in float32.

Each inner loop is compiled twice: for full blocks, with no mask work, and for partial ones.
`log_sum` is +inf for a row that sees nothing, which makes all its weights 0.
"""

import triton
import triton.language as tl

from perceive_graph.backends.triton.tiles import (
    assignment,
    head_of,
    load_tile,
    step_tokens,
    steps_of,
    store_tile,
    visible,
)

_LOG2_E = tl.constexpr(1.4426950408889634)
_INF = tl.constexpr(float("inf"))

INTERPRETED = triton.knobs.runtime.interpret
# Triton 3.6's interpreter cannot loop up to a loaded value under newer releases of NumPy.
_range = (lambda count: range(count.handle.data.item())) if INTERPRETED else tl.range

# Triton would otherwise compile again when one of these becomes 1 or a multiple of 16.
_kernel = triton.jit(
    do_not_specialize=[
        *("offsets", "indices", "order", "query_columns", "key_columns", "queries", "keys"),
        *("query_slot_stride", "query_item_stride", "key_slot_stride"),
    ]
)


@_kernel
def forward(
    q,
    k,
    v,
    out,
    log_sum,
    offsets,
    indices,
    order,
    query_columns,
    query_slot_stride,
    query_item_stride,
    key_columns,
    key_slot_stride,
    queries,
    keys,
    heads,
    scale,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    FEATURES: tl.constexpr,
    LANES: tl.constexpr,
    BANDS: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    columns = query_columns, query_slot_stride, query_item_stride, key_columns, key_slot_stride
    line, item, head, top, rows, in_rows = assignment(
        order, heads, queries, QUERY_BLOCK, QUERY_TILE
    )
    k_head, v_head = head_of(k, item, head // GROUP), head_of(v, item, head // GROUP)
    q_tile = load_tile(head_of(q, item, head), top, in_rows, HEAD_SIZE, FEATURES, True)
    peak = tl.full([QUERY_TILE], -_INF, tl.float32)
    total = tl.zeros([QUERY_TILE], tl.float32)
    mixed = tl.zeros([QUERY_TILE, FEATURES], tl.float32)
    for MASKED in tl.static_range(2):
        begin, steps = steps_of(offsets, line, MASKED, KEY_BLOCK, KEY_TILE)
        for step in _range(steps):
            left, at, in_keys = step_tokens(indices + begin, step, keys, KEY_BLOCK, KEY_TILE)
            k_tile = load_tile(k_head, left, in_keys, HEAD_SIZE, FEATURES, MASKED)
            scores = tl.dot(q_tile, tl.trans(k_tile), input_precision="ieee") * (scale * _LOG2_E)
            if MASKED:
                seen = visible(columns, keys, item, rows, in_rows, at, in_keys, LANES, BANDS, 0)
                scores = tl.where(seen, scores, -_INF)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shift = tl.where(new_peak == -_INF, 0.0, new_peak)
            weights, decay = tl.exp2(scores - shift[:, None]), tl.exp2(peak - shift)
            v_tile = load_tile(v_head, left, in_keys, HEAD_SIZE, FEATURES, MASKED)
            mixed = tl.dot(
                weights.to(v_tile.dtype), v_tile, mixed * decay[:, None], input_precision="ieee"
            )
            total = total * decay + tl.sum(weights, 1)
            peak = new_peak
    blind = total == 0
    total = tl.where(blind, 1.0, total)
    mixed = tl.where(blind[:, None], 0.0, mixed / total[:, None])
    store_tile(head_of(out, item, head), top, in_rows, mixed, HEAD_SIZE)
    statistics = (item * heads + head) * queries + rows
    tl.store(log_sum + statistics, tl.where(blind, _INF, peak + tl.log2(total)), in_rows)


@_kernel
def backward_queries(
    q,
    k,
    v,
    out,
    d_out,
    d_q,
    log_sum,
    delta,
    offsets,
    indices,
    order,
    query_columns,
    query_slot_stride,
    query_item_stride,
    key_columns,
    key_slot_stride,
    queries,
    keys,
    heads,
    scale,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    FEATURES: tl.constexpr,
    LANES: tl.constexpr,
    BANDS: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    """Also writes `delta`, each row's product of `out` and `d_out`, for `backward_keys`."""
    columns = query_columns, query_slot_stride, query_item_stride, key_columns, key_slot_stride
    line, item, head, top, rows, in_rows = assignment(
        order, heads, queries, QUERY_BLOCK, QUERY_TILE
    )
    k_head, v_head = head_of(k, item, head // GROUP), head_of(v, item, head // GROUP)
    statistics = (item * heads + head) * queries + rows
    row_log_sum = tl.load(log_sum + statistics, in_rows, _INF)
    live = row_log_sum != _INF
    q_tile = load_tile(head_of(q, item, head), top, live, HEAD_SIZE, FEATURES, True)
    out_tile = load_tile(head_of(out, item, head), top, live, HEAD_SIZE, FEATURES, True)
    d_out_tile = load_tile(head_of(d_out, item, head), top, live, HEAD_SIZE, FEATURES, True)
    row_delta = tl.sum(out_tile.to(tl.float32) * d_out_tile.to(tl.float32), 1)
    tl.store(delta + statistics, row_delta, in_rows)
    d_q_tile = tl.zeros([QUERY_TILE, FEATURES], tl.float32)
    for MASKED in tl.static_range(2):
        begin, steps = steps_of(offsets, line, MASKED, KEY_BLOCK, KEY_TILE)
        for step in _range(steps):
            left, at, in_keys = step_tokens(indices + begin, step, keys, KEY_BLOCK, KEY_TILE)
            k_tile = load_tile(k_head, left, in_keys, HEAD_SIZE, FEATURES, MASKED)
            v_tile = load_tile(v_head, left, in_keys, HEAD_SIZE, FEATURES, MASKED)
            scores = tl.dot(q_tile, tl.trans(k_tile), input_precision="ieee") * (scale * _LOG2_E)
            d_weights = tl.dot(d_out_tile, tl.trans(v_tile), input_precision="ieee")
            d_scores = tl.exp2(scores - row_log_sum[:, None]) * (d_weights - row_delta[:, None])
            if MASKED:
                seen = visible(columns, keys, item, rows, in_rows, at, in_keys, LANES, BANDS, 0)
                d_scores = tl.where(seen, d_scores, 0.0)
            d_q_tile = tl.dot(d_scores.to(k_tile.dtype), k_tile, d_q_tile, input_precision="ieee")
    store_tile(head_of(d_q, item, head), top, in_rows, d_q_tile * scale, HEAD_SIZE)


@_kernel
def backward_keys(
    q,
    k,
    v,
    d_out,
    d_k,
    d_v,
    log_sum,
    delta,
    offsets,
    indices,
    order,
    query_columns,
    query_slot_stride,
    query_item_stride,
    key_columns,
    key_slot_stride,
    queries,
    keys,
    heads,
    scale,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    FEATURES: tl.constexpr,
    LANES: tl.constexpr,
    BANDS: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    """One program sums over all the query heads of a key head, so no atomics are needed."""
    columns = query_columns, query_slot_stride, query_item_stride, key_columns, key_slot_stride
    line, item, key_head, left, at, in_keys = assignment(
        order, heads // GROUP, keys, KEY_BLOCK, KEY_TILE
    )
    k_tile = load_tile(head_of(k, item, key_head), left, in_keys, HEAD_SIZE, FEATURES, True)
    v_tile = load_tile(head_of(v, item, key_head), left, in_keys, HEAD_SIZE, FEATURES, True)
    d_k_tile = tl.zeros([KEY_TILE, FEATURES], tl.float32)
    d_v_tile = tl.zeros([KEY_TILE, FEATURES], tl.float32)
    for MASKED in tl.static_range(2):
        begin, steps = steps_of(offsets, line, MASKED, QUERY_BLOCK, QUERY_TILE)
        for turn in _range(steps * GROUP):
            head = key_head * GROUP + turn % GROUP
            top, rows, in_rows = step_tokens(
                indices + begin, turn // GROUP, queries, QUERY_BLOCK, QUERY_TILE
            )
            statistics = (item * heads + head) * queries + rows
            row_log_sum = tl.load(log_sum + statistics, in_rows, _INF)
            row_delta = tl.load(delta + statistics, in_rows, 0.0)
            live = row_log_sum != _INF
            q_tile = load_tile(head_of(q, item, head), top, live, HEAD_SIZE, FEATURES, MASKED)
            d_tile = load_tile(head_of(d_out, item, head), top, live, HEAD_SIZE, FEATURES, MASKED)
            scores = tl.dot(k_tile, tl.trans(q_tile), input_precision="ieee") * (scale * _LOG2_E)
            weights = tl.exp2(scores - row_log_sum[None, :])
            d_weights = tl.dot(v_tile, tl.trans(d_tile), input_precision="ieee")
            d_scores = weights * (d_weights - row_delta[None, :])
            if MASKED:
                seen = visible(columns, keys, item, rows, in_rows, at, in_keys, LANES, BANDS, 1)
                weights, d_scores = tl.where(seen, weights, 0.0), tl.where(seen, d_scores, 0.0)
            d_v_tile = tl.dot(weights.to(d_tile.dtype), d_tile, d_v_tile, input_precision="ieee")
            d_k_tile = tl.dot(d_scores.to(q_tile.dtype), q_tile, d_k_tile, input_precision="ieee")
    store_tile(head_of(d_k, item, key_head), left, in_keys, d_k_tile * scale, HEAD_SIZE)
    store_tile(head_of(d_v, item, key_head), left, in_keys, d_v_tile, HEAD_SIZE)
