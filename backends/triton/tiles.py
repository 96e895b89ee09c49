# mypy: ignore-errors
# Triton reads annotations as its own types, so kernels carry only `tl.constexpr`.
"""What the forward and backward kernels share: tiles of tensors, of block lists and of the mask.

A tensor is passed as (pointer, four strides). `columns` is (query columns, their slot and item
strides, key columns, their slot stride).
"""

import triton
import triton.language as tl


@triton.jit
def head_of(tensor, item, head):
    """One head of a tensor, as (pointer, token stride, feature stride)."""
    return tensor[0] + item * tensor[1] + head.to(tl.int64) * tensor[2], tensor[3], tensor[4]


@triton.jit
def _addresses(head, first, TILE: tl.constexpr, FEATURES: tl.constexpr):
    tokens, features = tl.arange(0, TILE).to(tl.int64), tl.arange(0, FEATURES).to(tl.int64)
    within = tokens[:, None] * head[1] + features[None, :] * head[2]
    return head[0] + first.to(tl.int64) * head[1] + within


@triton.jit
def load_tile(
    head, first, present, HEAD_SIZE: tl.constexpr, FEATURES: tl.constexpr, MASKED: tl.constexpr
):
    """[tokens, FEATURES], zero past the head size and, if MASKED, for tokens not `present`."""
    addresses = _addresses(head, first, present.shape[0], FEATURES)
    in_head = tl.arange(0, FEATURES)[None, :] < HEAD_SIZE
    if MASKED:
        tile = tl.load(addresses, present[:, None] & in_head, 0.0)
    elif HEAD_SIZE < FEATURES:
        tile = tl.load(addresses, in_head, 0.0)
    else:
        tile = tl.load(addresses)
    return tile


@triton.jit
def store_tile(head, first, present, tile, HEAD_SIZE: tl.constexpr):
    addresses = _addresses(head, first, tile.shape[0], tile.shape[1])
    in_head = tl.arange(0, tile.shape[1])[None, :] < HEAD_SIZE
    tl.store(addresses, tile.to(head[0].dtype.element_ty), present[:, None] & in_head)


@triton.jit
def tokens_of(block, part, length, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """A tile of a block: its first token, all its tokens, and which of them exist."""
    first = block * BLOCK + part * TILE
    tokens = first + tl.arange(0, TILE)
    if BLOCK % TILE == 0:
        present = tokens < length
    else:
        present = tokens < tl.minimum(length, (block + 1) * BLOCK)
    return first, tokens, present


@triton.jit
def assignment(order, heads, length, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """This program's line of blocks, item, head and tile. The longest lines start first."""
    PARTS: tl.constexpr = (BLOCK + TILE - 1) // TILE
    program = tl.program_id(0)
    line = tl.load(order + program // (PARTS * heads))
    lines = (length + BLOCK - 1) // BLOCK
    first, tokens, present = tokens_of(line % lines, program % PARTS, length, BLOCK, TILE)
    return line, (line // lines).to(tl.int64), program // PARTS % heads, first, tokens, present


@triton.jit
def steps_of(offsets, line, MASKED: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """Where a line's full or masked blocks start in the list, and how many tiles they hold.

    Tiles that do not divide a block need a mask in every block.
    """
    begin, end = tl.load(offsets + 2 * line), tl.load(offsets + 2 * line + 2)
    border = tl.load(offsets + 2 * line + 1) if BLOCK % TILE == 0 else begin
    if MASKED:
        begin = border
    else:
        end = border
    return begin, (end - begin) * ((BLOCK + TILE - 1) // TILE)


@triton.jit
def step_tokens(indices, step, length, BLOCK: tl.constexpr, TILE: tl.constexpr):
    PARTS: tl.constexpr = (BLOCK + TILE - 1) // TILE
    return tokens_of(tl.load(indices + step // PARTS), step % PARTS, length, BLOCK, TILE)


@triton.jit
def _column(addresses, per_slot, present, SLOT: tl.constexpr, AXIS: tl.constexpr):
    return tl.expand_dims(tl.load(addresses + SLOT * per_slot, present, 0), 1 - AXIS)


@triton.jit
def visible(
    columns,
    key_count,
    item,
    rows,
    row_present,
    keys,
    key_present,
    LANES: tl.constexpr,
    BANDS: tl.constexpr,
    QUERY_AXIS: tl.constexpr,
):
    """`Lane.allows` and the self edges for one tile. Absent tokens read as 0, which hides them."""
    KEY_AXIS: tl.constexpr = 1 - QUERY_AXIS
    at_row, row_slot = columns[0] + item * columns[2] + rows, columns[1]
    at_key, key_slot = columns[3] + item * key_count + keys, columns[4]
    key = tl.expand_dims(tl.where(key_present, keys, -2), QUERY_AXIS)
    seen = tl.expand_dims(tl.load(at_row, row_present, -1), KEY_AXIS) == key
    for n in tl.static_range(len(LANES)):
        start = _column(at_row, row_slot, row_present, LANES[n][0], QUERY_AXIS)
        stop = _column(at_row, row_slot, row_present, LANES[n][1], QUERY_AXIS)
        wants = _column(at_row, row_slot, row_present, LANES[n][2], QUERY_AXIS)
        bits = _column(at_key, key_slot, key_present, LANES[n][3], KEY_AXIS)
        allowed = ((wants & bits) != 0) & (start <= key) & (key < stop)
        for m in tl.static_range(len(BANDS)):
            if BANDS[m][0] == n:
                value = _column(at_key, key_slot, key_present, BANDS[m][1], KEY_AXIS)
                low = _column(at_row, row_slot, row_present, BANDS[m][2], QUERY_AXIS)
                high = _column(at_row, row_slot, row_present, BANDS[m][3], QUERY_AXIS)
                allowed = allowed & (low <= value) & (value < high)
        seen = seen | allowed
    return seen
