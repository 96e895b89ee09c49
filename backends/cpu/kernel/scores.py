"""A chunk's scores, with the soft cap and the bias; dropout; and the exponential."""

import math

import numpy as np

from perceive_graph.backends.cpu.kernel.call import TILE, VECTOR, Floats, KernelCall, Strided, Task
from perceive_graph.backends.cpu.kernel.products import Matrix, Picked, in_pairs, multiply
from perceive_graph.backends.cpu.kernel.tiles import (
    Scratch,
    Tile,
    head_and_row,
    head_of,
    read_row,
    row_of,
)
from perceive_graph.backends.cpu.kernel.vectors import (
    Vector,
    compiled,
    if_less,
    load,
    low_bits_as_exponent,
    multiply_add,
    present,
    splat,
    store,
)
from perceive_graph.backends.cpu.kernel.visible import Chunk

_LN2 = math.log(2)
_UNDERFLOW = -87.0  # exp of less is no normal float32
_ROUNDING = 1.5 * 2**23 + 127  # added to a float32, leaves its integer + 127 in the lowest bits
# expm1(x) / x for |x| <= ln(2) / 2, highest power first. It gives exp to 2 parts in 10 million.
_NODES = np.polynomial.chebyshev.chebpts1(64) * _LN2 / 2
_C4, _C3, _C2, _C1, _C0 = np.polyfit(_NODES, np.expm1(_NODES) / _NODES, 4, w=abs(_NODES)).round(9)


@compiled
def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """A power of two and a rest, such that `exp(x) = power * (1 + rest)`, for x <= 0."""
    rounded = multiply_add(x, splat(1 / _LN2), splat(_ROUNDING))
    small = multiply_add(rounded - splat(_ROUNDING), splat(-_LN2), x)
    series = multiply_add(splat(_C4), small, splat(_C3))
    series = multiply_add(series, small, splat(_C2))
    series = multiply_add(series, small, splat(_C1))
    series = multiply_add(series, small, splat(_C0))
    return low_bits_as_exponent(rounded), series * small


@compiled
def exp(x: Vector) -> Vector:
    """For x <= 0. It keeps NaN."""
    power, rest = _split_exp(x)
    return if_less(x, splat(_UNDERFLOW), splat(0.0), multiply_add(power, rest, power))


@compiled
def _tanh(x: Vector) -> Vector:
    zero, one = splat(0.0), splat(1.0)
    exponent = if_less(x, zero, x, zero - x) * splat(2.0)
    power, rest = _split_exp(if_less(exponent, splat(_UNDERFLOW), splat(_UNDERFLOW), exponent))
    expm1 = multiply_add(power, rest, power - one)
    negative = expm1 / (expm1 + splat(2.0))
    return if_less(x, zero, negative, zero - negative)


@compiled
def columns_of(matrix: Floats, chunk: Chunk) -> Matrix:
    """The part of one of the tile's matrices that belongs to the chunk's queries."""
    return Matrix(matrix + chunk.first_query, TILE)


@compiled
def keys_of(tensor: Strided, size: int, task: Task, chunk: Chunk, scratch: Scratch) -> Picked:
    """The chunk's rows of k or v, in float32. They last until the next call."""
    head = head_of(tensor, task)
    if not tensor.bfloat16:
        return Picked(head, chunk.keys, tensor.row)
    for key in range(chunk.size):
        read_row(scratch.widened + key * size, head + chunk.keys[key] * tensor.row, size, 1)
    return Picked(scratch.widened, scratch.counting, size)


@compiled
def along_head(
    target: Floats,
    tensor: Strided,
    columns: Floats,
    size: int,
    factor: float,
    task: Task,
    chunk: Chunk,
    scratch: Scratch,
) -> None:
    """Multiplies the chunk's rows of k or v with what `read_columns` gave."""
    pairs = in_pairs(tensor, size)
    if pairs:
        keys = Picked(head_of(tensor, task), chunk.keys, tensor.row)
    else:
        keys = keys_of(tensor, size, task, chunk, scratch)
    shape = chunk.size, size, chunk.stop_query - chunk.first_query
    multiply(columns_of(target, chunk), keys, columns_of(columns, chunk), shape, factor, pairs)


@compiled
def score(call: KernelCall, task: Task, tile: Tile, chunk: Chunk, scratch: Scratch) -> None:
    """Fills `scores`, those of hidden pairs too, and under a soft cap `slopes`."""
    along_head(scratch.scores, call.k, scratch.q, call.key_width, call.scale, task, chunk, scratch)
    if call.softcap:
        cap, inverse = splat(call.softcap), splat(1 / call.softcap)
        for key in range(chunk.size):
            for query in range(chunk.first_query, chunk.stop_query, VECTOR):
                at = key * TILE + query
                squashed = _tanh(load(scratch.scores + at) * inverse)
                store(scratch.scores + at, squashed * cap)
                store(scratch.slopes + at, splat(1.0) - squashed * squashed)
    if present(call.bias.data):
        for query in range(chunk.first_query, min(chunk.stop_query, tile.queries)):
            bias = row_of(call.bias, tile, query)
            for key in range(chunk.size):
                scratch.scores[key * TILE + query] += bias[chunk.keys[key] * call.bias.column]


@compiled
def _mix(number: int) -> int:
    """Scrambles the lowest 32 bits, by MurmurHash3's finalizer."""
    bits = np.uint32(number)
    bits = np.uint32(np.uint32(bits ^ bits >> np.uint32(16)) * np.uint32(0x85EBCA6B))
    bits = np.uint32(np.uint32(bits ^ bits >> np.uint32(13)) * np.uint32(0xC2B2AE35))
    return np.int64(np.uint32(bits ^ bits >> np.uint32(16)))  # type: ignore[return-value]


@compiled
def draw_dropout(call: KernelCall, tile: Tile, chunk: Chunk, scratch: Scratch) -> None:
    """Fills `kept` by a hash of the seed, item, head, row and key, so both passes agree."""
    threshold = np.uint32(min(call.dropout_p * 2**32, 2**32 - 1))
    factor = np.float32(1 / (1 - call.dropout_p) if call.dropout_p < 1 else 0.0)
    of_item = _mix(_mix(_mix(call.seed) + (call.seed >> 32)) + tile.item)
    of_queries = scratch.query_hashes
    for query in range(chunk.first_query, chunk.stop_query):
        head, row = head_and_row(tile, query)
        of_queries[query] = _mix(_mix(of_item + head) + row)
    for key in range(chunk.size):
        of_key, kept = _mix(of_item ^ _mix(chunk.keys[key])), scratch.kept + key * TILE
        for query in range(TILE):
            draw = np.uint32(_mix(of_queries[query] + of_key))
            kept[query] = factor if draw >= threshold else np.float32(0)


@compiled
def multiply_each(matrix: Floats, factors: Floats, chunk: Chunk) -> None:
    for key in range(chunk.size):
        for query in range(chunk.first_query, chunk.stop_query, VECTOR):
            at = key * TILE + query
            store(matrix + at, load(matrix + at) * load(factors + at))
