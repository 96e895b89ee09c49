# mypy: ignore-errors
# Triton reads annotations as its own types, so kernels carry only `tl.constexpr`.
"""Which tiles a program works on, and how it loads and stores them."""

import triton
import triton.language as tl

from perceive_graph.backends.triton.arguments import Tokens


@triton.jit
def _tokens(item, block, tile, length, SIDE: tl.constexpr):
    first = block * SIDE.block + tile * SIDE.tile
    numbers = first + tl.arange(0, SIDE.tile)
    if SIDE.block % SIDE.tile == 0:
        present = numbers < length
    else:
        present = numbers < tl.minimum(length, (block + 1) * SIDE.block)
    return Tokens(item, first, numbers, present)


@triton.jit
def assignment(lists, length, HEADS: tl.constexpr, SIDE: tl.constexpr):
    """This program's line of blocks, head and tokens. The longest lines start first."""
    program = tl.program_id(0)
    line = tl.load(lists.order + program // (SIDE.tiles * HEADS))
    lines = (length + SIDE.block - 1) // SIDE.block
    tokens = _tokens((line // lines).to(tl.int64), line % lines, program % SIDE.tiles, length, SIDE)
    return line, (program // SIDE.tiles % HEADS).to(tl.int64), tokens


@triton.jit
def blocks_of(lists, line, MASKED: tl.constexpr, SIDE: tl.constexpr):
    """A line's full or masked blocks, and how many tiles they hold.

    Tiles that do not divide a block need a mask in every block.
    """
    offsets = lists.offsets + 2 * line
    begin, end = tl.load(offsets), tl.load(offsets + 2)
    border = tl.load(offsets + 1) if SIDE.block % SIDE.tile == 0 else begin
    if MASKED:
        begin = border
    else:
        end = border
    return lists.indices + begin, (end - begin) * SIDE.tiles


@triton.jit
def tokens_at(item, blocks, step, length, SIDE: tl.constexpr):
    return _tokens(item, tl.load(blocks + step // SIDE.tiles), step % SIDE.tiles, length, SIDE)


@triton.jit
def only(tokens, present):
    return Tokens(tokens.item, tokens.first, tokens.numbers, present)


@triton.jit
def without_padding(cols, inputs, varying):
    """Padding keys may hold NaN, so they are never read."""
    valid = tl.load(inputs.valid_keys + cols.item * varying.keys + cols.numbers, cols.present, 0)
    return only(cols, valid != 0)


@triton.jit
def row_places(rows, head, heads, varying):
    """Where these rows lie in a contiguous [B, heads, queries] tensor."""
    return (rows.item * heads + head) * varying.queries + rows.numbers


@triton.jit
def _addresses(tensor, head, tokens, WIDTH: tl.constexpr):
    down = tl.arange(0, tokens.numbers.shape[0]).to(tl.int64)[:, None] * tensor.token_stride
    across = tl.arange(0, WIDTH).to(tl.int64)[None, :] * tensor.feature_stride
    start = tokens.item * tensor.item_stride + head * tensor.head_stride
    return tensor.data + (start + tokens.first.to(tl.int64) * tensor.token_stride) + (down + across)


@triton.jit
def load_tile(tensor, head, tokens, SIZE: tl.constexpr, WIDTH: tl.constexpr, MASKED: tl.constexpr):
    """[tokens, WIDTH], zero past the head size and, if MASKED, for tokens that are not present."""
    addresses = _addresses(tensor, head, tokens, WIDTH)
    in_head = tl.arange(0, WIDTH)[None, :] < SIZE
    if MASKED:
        tile = tl.load(addresses, tokens.present[:, None] & in_head, 0.0)
    elif SIZE < WIDTH:
        tile = tl.load(addresses, in_head, 0.0)
    else:
        tile = tl.load(addresses)
    return tile


@triton.jit
def store_tile(tensor, head, tokens, tile, SIZE: tl.constexpr):
    addresses = _addresses(tensor, head, tokens, tile.shape[1])
    in_head = tl.arange(0, tile.shape[1])[None, :] < SIZE
    tl.store(addresses, tile.to(tensor.data.dtype.element_ty), tokens.present[:, None] & in_head)
