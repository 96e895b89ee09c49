"""The small matrix product that does all the kernel's heavy work, written as LLVM code.

A block of the result stays in registers. Its rows of `a` are read one number at a time, so keys
and values are used where they lie, in any order, and need no packing.
"""

from functools import partial
from typing import Any, NamedTuple

import numba
from numba.core import cgutils, types

from perceive_graph.backends.cpu.kernel.call import VECTOR, Floats, Longs
from perceive_graph.backends.cpu.kernel.vectors import (
    FLOATS,
    I64,
    Builder,
    Value,
    compiled,
    load,
    long,
    multiply_add,
    numba_type,
    primitive,
    splat,
    store,
    void,
)

# The register tile is 6 rows by the first width, in vectors: 24 of the 32 registers of AVX-512,
# 12 of the 16 of AVX2, and 24 of the 32 of NEON. The smaller blocks take the edges.
_HEIGHTS = 6, 4, 1
_WIDTHS = (4, 3, 2, 1) if "+avx512f" in (numba.config.CPU_FEATURES or "") else (1,)


class Matrix(NamedTuple):
    """Row i begins at `data + i * stride`."""

    data: Floats
    stride: int


class Picked(NamedTuple):
    """Some rows of a matrix, such as the keys that a tile sees."""

    data: Floats
    rows: Longs
    stride: int


def _row(builder: Builder, matrix: Value, number: Value) -> Value:
    data, *rows, stride = cgutils.unpack_tuple(builder, matrix)
    if rows:
        number = builder.load(builder.gep(rows[0], [number]))
    return builder.gep(data, [builder.mul(number, stride)])


def _vectors(builder: Builder, row: Value, columns: list[Value]) -> list[Value]:
    first = builder.gep(row, [columns[0]])
    return [builder.gep(first, [I64(number * VECTOR)]) for number in range(len(columns))]


def _emit_block(
    builder: Builder,
    operands: tuple[Value, ...],
    rows: list[Value],
    columns: list[Value],
    transposed: bool,
    careful: bool,
) -> None:
    c, a, b, depth, add = operands
    zero = FLOATS(None)
    sums = [[cgutils.alloca_once_value(builder, zero) for _ in columns] for _ in rows]
    starts = [] if transposed else [_row(builder, a, row) for row in rows]
    with cgutils.for_range(builder, depth) as loop:
        b_row = _row(builder, b, loop.index)
        rights = [load(builder, place) for place in _vectors(builder, b_row, columns)]
        if transposed:
            first = builder.gep(_row(builder, a, loop.index), [rows[0]])
            places = [builder.gep(first, [I64(number)]) for number in range(len(rows))]
        else:
            places = [builder.gep(start, [loop.index]) for start in starts]
        for place, row_sums in zip(places, sums, strict=True):
            left = splat(builder, builder.load(place))
            for right, total in zip(rights, row_sums, strict=True):
                before = builder.load(total)
                after = multiply_add(builder, left, right, before)
                if careful:
                    weight = right if transposed else left
                    after = builder.select(builder.fcmp_ordered("==", weight, zero), before, after)
                builder.store(after, total)
    c_rows = [_row(builder, c, row) for row in rows]
    results = [
        (place, total)
        for c_row, row_sums in zip(c_rows, sums, strict=True)
        for place, total in zip(_vectors(builder, c_row, columns), row_sums, strict=True)
    ]
    with builder.if_else(add) as (adding, replacing):
        with adding:
            for place, total in results:
                store(builder, place, builder.fadd(load(builder, place), builder.load(total)))
        with replacing:
            for place, total in results:
                store(builder, place, builder.load(total))


def _emit_cover(builder: Builder, length: Value, counts: Any, unit: int, emit: Any) -> None:
    """Covers a length with blocks of `count * unit`, the largest first."""
    start = I64(0)
    for count in counts:
        step = I64(count * unit)
        stop = builder.sub(length, builder.urem(builder.sub(length, start), step))
        with cgutils.for_range_slice(builder, start, stop, step) as (first, _):
            emit([builder.add(first, I64(number * unit)) for number in range(count)])
        start = stop


def _product(transposed: bool, careful: bool) -> Any:
    heights, widths = ((4, 1), (1,)) if careful else (_HEIGHTS, _WIDTHS)

    def emit(builder: Builder, *arguments: Value) -> None:
        c, a, b, height, depth, width, add = arguments
        block = partial(_emit_block, builder, (c, a, b, depth, add))

        def stripe(columns: list[Value]) -> None:
            emit_rows = partial(block, columns=columns, transposed=transposed, careful=careful)
            _emit_cover(builder, height, heights, 1, emit_rows)

        _emit_cover(builder, width, widths, VECTOR, stripe)

    matrix, picked = numba_type(Matrix), numba_type(Picked)
    rest = matrix, long, long, long, types.boolean
    return primitive(void(matrix, picked, *rest), void(picked, matrix, *rest))(emit)


_plain, _careful = _product(False, careful=False), _product(False, careful=True)
_transposed, _transposed_careful = _product(True, careful=False), _product(True, careful=True)


@compiled
def multiply(
    c: Matrix, a: Matrix, b: Matrix, shape: tuple[int, int, int], add: bool, careful: int
) -> None:
    """`c = a @ b`, or `c += a @ b`. The shape is the height, depth and width.

    If `careful`, a zero in `a` times anything is zero. Finite results are the same to the bit.
    """
    height, depth, width = shape
    if careful:
        _careful(c, a, b, height, depth, width, add)
    else:
        _plain(c, a, b, height, depth, width, add)


@compiled
def add_transposed(
    c: Matrix, a: Matrix, b: Matrix, shape: tuple[int, int, int], careful: int
) -> None:
    """`c += a.T @ b`. If `careful`, anything times a zero in `b` is zero."""
    height, depth, width = shape
    if careful:
        _transposed_careful(c, a, b, height, depth, width, True)
    else:
        _transposed(c, a, b, height, depth, width, True)
