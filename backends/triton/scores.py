# mypy: ignore-errors
# Triton reads annotations as its own types, so kernels carry only `tl.constexpr`.
"""What happens to one tile of pairs: the mask, and the fields of `Scores`.

`rows` are its queries and `cols` its keys. AXIS is the axis along which the queries run.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _slot(column, stride, tokens, SLOT: tl.constexpr, AXIS: tl.constexpr):
    return tl.expand_dims(tl.load(column + SLOT * stride, tokens.present, 0), 1 - AXIS)


@triton.jit
def visible(inputs, varying, rows, cols, FORM: tl.constexpr, AXIS: tl.constexpr):
    """`Lane.allows` and the self edges. Absent tokens read as 0, which hides them."""
    at_row = inputs.query_columns + rows.item % varying.query_items * varying.queries + rows.numbers
    at_key = inputs.key_columns + cols.item * varying.keys + cols.numbers
    row_stride = varying.query_items.to(tl.int64) * varying.queries
    key_stride = varying.items.to(tl.int64) * varying.keys
    key = tl.expand_dims(tl.where(cols.present, cols.numbers, -2), AXIS)
    seen = tl.expand_dims(tl.load(at_row, rows.present, -1), 1 - AXIS) == key
    for n in tl.static_range(len(FORM.lanes)):
        start = _slot(at_row, row_stride, rows, FORM.lanes[n][0], AXIS)
        stop = _slot(at_row, row_stride, rows, FORM.lanes[n][1], AXIS)
        wants = _slot(at_row, row_stride, rows, FORM.lanes[n][2], AXIS)
        bits = _slot(at_key, key_stride, cols, FORM.lanes[n][3], 1 - AXIS)
        allowed = ((wants & bits) != 0) & (start <= key) & (key < stop)
        for m in tl.static_range(len(FORM.bands)):
            if FORM.bands[m][0] == n:
                value = _slot(at_key, key_stride, cols, FORM.bands[m][1], 1 - AXIS)
                low = _slot(at_row, row_stride, rows, FORM.bands[m][2], AXIS)
                high = _slot(at_row, row_stride, rows, FORM.bands[m][3], AXIS)
                allowed = allowed & (low <= value) & (value < high)
        seen = seen | allowed
    return seen


@triton.jit
def cells(tensor, head, rows, cols, AXIS: tl.constexpr):
    """The tile's addresses in a [B, H, queries, keys] tensor, and which of them exist."""
    start = tensor.data + rows.item * tensor.item_stride + head * tensor.head_stride
    by_row = tl.expand_dims(rows.numbers.to(tl.int64) * tensor.token_stride, 1 - AXIS)
    by_key = tl.expand_dims(cols.numbers.to(tl.int64) * tensor.feature_stride, AXIS)
    present = tl.expand_dims(rows.present, 1 - AXIS) & tl.expand_dims(cols.present, AXIS)
    return start + by_row + by_key, present


@triton.jit
def _tanh(x):
    """Near zero the closed form cancels, so a series stands in for it."""
    square = x * x
    series = x * (1 + square * (square * (2 / 15) - 1 / 3))
    return tl.where(square < 1 / 64, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def scores_of(products, inputs, head, rows, cols, AXIS: tl.constexpr):
    """The scores in base 2, and the slope of the soft cap."""
    if inputs.softcap is None:
        scores, slope = products * (inputs.scale * LOG2_E), 1.0
    else:
        capped = _tanh(products * (inputs.scale / inputs.softcap))
        scores, slope = capped * (inputs.softcap * LOG2_E), 1 - capped * capped
    if inputs.bias is not None:
        addresses, present = cells(inputs.bias, head, rows, cols, AXIS)
        scores += tl.load(addresses, present, 0.0).to(tl.float32) * LOG2_E
    return scores, slope


@triton.jit
def dropout_factors(inputs, varying, head, rows, cols, AXIS: tl.constexpr):
    """0 for a dropped weight, else 1 / (1 - p). A draw depends on the seed and the pair."""
    row, key = tl.broadcast(
        tl.expand_dims(rows.numbers, 1 - AXIS), tl.expand_dims(cols.numbers, AXIS)
    )
    bits, _, _, _ = tl.philox(varying.seed, key, row, head.to(tl.int32), rows.item.to(tl.int32))
    is_kept = tl.uint_to_uniform_float(bits) >= inputs.dropout_p
    return tl.where(is_kept, 1 / (1 - inputs.dropout_p), 0.0)
