"""The small matrix product that does all the kernel's heavy work, written as LLVM code.

A block of the result stays in registers. Its rows of `a` are read one number at a time, so keys
and values are used where they lie, in any order, and need no packing.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numba
from numba.core import cgutils, types

from perceive_graph.backends.cpu.kernel.call import VECTOR, Floats, Longs, Strided
from perceive_graph.backends.cpu.kernel.vectors import (
    FLOATS,
    I64,
    Builder,
    Value,
    compiled,
    load,
    long,
    multiply_add,
    multiply_add_pairs,
    numba_type,
    primitive,
    splat,
    store,
    void,
)

_FEATURES = (numba.config.CPU_FEATURES or "").split(",")
# The register tile is 6 rows by the first width, in vectors: 24 of the 32 registers of AVX-512,
# 12 of the 16 of AVX2, and 24 of the 32 of NEON. The smaller blocks take the edges.
_HEIGHTS = 6, 4, 1
_WIDTHS = (4, 3, 2, 1) if "+avx512f" in _FEATURES else (1,)
# AMD's processors multiply pairs of bfloat16 at the rate of floats. Intel's gain nothing by it.
_HAS_PAIRS = "+avx512bf16" in _FEATURES and (numba.config.CPU_NAME or "").startswith("znver")

Shape: TypeAlias = tuple[int, int, int]  # the height, depth and width of a product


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


def _spaced(builder: Builder, first: Value, count: int, step: int) -> list[Value]:
    return [builder.gep(first, [I64(number * step)]) for number in range(count)]


def _cover(
    builder: Builder, length: Value, counts: tuple[int, ...], unit: int
) -> Iterator[tuple[Value, int]]:
    """Emits loops over a length in blocks of `count * unit`, and yields inside each loop."""
    start = I64(0)
    for count in counts:
        step = I64(count * unit)
        stop = builder.sub(length, builder.urem(builder.sub(length, start), step))
        with cgutils.for_range_slice(builder, start, stop, step) as (first, _):
            yield first, count
        start = stop


class _Product(NamedTuple):
    """One variant of the product, which takes c, a, b, the shape and a factor."""

    adds: bool = False  # `c += a @ b`; otherwise `c = a @ b * factor`
    transposed: bool = False  # `a.T` stands for `a`
    careful: bool = False  # a weight of zero leaves the sum as it is
    pairs: bool = False

    def primitive(self) -> Any:
        def emit(
            builder: Builder, c: Value, a: Value, b: Value, shape: Value, factor: Value
        ) -> None:
            height, depth, width = cgutils.unpack_tuple(builder, shape)
            heights, widths = ((4, 1), (1,)) if self.careful else (_HEIGHTS, _WIDTHS)
            for column, vectors in _cover(builder, width, widths, VECTOR):
                for row, count in _cover(builder, height, heights, 1):
                    rows = [builder.add(row, I64(number)) for number in range(count)]
                    sums = self._sums(builder, a, b, depth, rows, column, vectors)
                    starts = [builder.gep(_row(builder, c, each), [column]) for each in rows]
                    for start, row_sums in zip(starts, sums, strict=True):
                        self._store(builder, start, row_sums, factor)

        matrix, picked = numba_type(Matrix), numba_type(Picked)
        rest = matrix, types.UniTuple(long, 3), types.float32
        return primitive(void(matrix, picked, *rest), void(picked, matrix, *rest))(emit)

    def _sums(
        self,
        builder: Builder,
        a: Value,
        b: Value,
        depth: Value,
        rows: list[Value],
        column: Value,
        vectors: int,
    ) -> list[list[Value]]:
        zero = FLOATS(None)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(vectors)] for _ in rows]
        starts = [] if self.transposed else [_row(builder, a, row) for row in rows]
        with cgutils.for_range(builder, depth) as loop:
            first = builder.gep(_row(builder, b, loop.index), [column])
            rights = [load(builder, place) for place in _spaced(builder, first, vectors, VECTOR)]
            if self.transposed:
                first = builder.gep(_row(builder, a, loop.index), [rows[0]])
                places = _spaced(builder, first, len(rows), 1)
            else:
                places = [builder.gep(start, [loop.index]) for start in starts]
            for place, row_sums in zip(places, sums, strict=True):
                left = splat(builder, builder.load(place))
                for right, total in zip(rights, row_sums, strict=True):
                    builder.store(self._step(builder, left, right, builder.load(total)), total)
        return sums

    def _step(self, builder: Builder, left: Value, right: Value, before: Value) -> Value:
        if self.pairs:
            return multiply_add_pairs(builder, left, right, before)
        after = multiply_add(builder, left, right, before)
        if self.careful:
            weight = right if self.transposed else left
            return builder.select(builder.fcmp_ordered("==", weight, FLOATS(None)), before, after)
        return after

    def _store(self, builder: Builder, start: Value, sums: list[Value], factor: Value) -> None:
        for place, total in zip(_spaced(builder, start, len(sums), VECTOR), sums, strict=True):
            if self.adds:
                store(builder, place, builder.fadd(builder.load(total), load(builder, place)))
            else:
                store(builder, place, builder.fmul(builder.load(total), splat(builder, factor)))


_multiply = _Product().primitive()
_multiply_pairs = _Product(pairs=_HAS_PAIRS).primitive()
_add = _Product(adds=True).primitive()
_add_carefully = _Product(adds=True, careful=True).primitive()
_add_transposed = _Product(adds=True, transposed=True).primitive()
_add_transposed_carefully = _Product(adds=True, transposed=True, careful=True).primitive()


@compiled
def in_pairs(tensor: Strided, size: int) -> bool:
    """Whether products along a head of this tensor take its bfloat16 as they are."""
    return _HAS_PAIRS and tensor.bfloat16 != 0 and size % (2 * VECTOR) == 0


@compiled
def multiply(c: Matrix, a: Picked, b: Matrix, shape: Shape, factor: float, pairs: bool) -> None:
    """`c = a @ b * factor`. With `pairs`, each float of `a` and `b` is two steps of the depth."""
    if _HAS_PAIRS and pairs:
        _multiply_pairs(c, a, b, (shape[0], shape[1] // 2, shape[2]), factor)
    else:
        _multiply(c, a, b, shape, factor)


@compiled
def add_product(c: Picked, weights: Matrix, b: Matrix, shape: Shape, careful: int) -> None:
    """`c += weights @ b`. If `careful`, zero times NaN is zero; no finite result changes."""
    if careful:
        _add_carefully(c, weights, b, shape, 1.0)
    else:
        _add(c, weights, b, shape, 1.0)


@compiled
def add_transposed(c: Matrix, a: Picked, weights: Matrix, shape: Shape, careful: int) -> None:
    """`c += a.T @ weights`."""
    if careful:
        _add_transposed_carefully(c, a, weights, shape, 1.0)
    else:
        _add_transposed(c, a, weights, shape, 1.0)
