"""What Numba lacks: vectors of 16 floats, pointer arithmetic, and tests of a whole tile at once.

LLVM holds a vector in one AVX-512 register, two of AVX2, or four of NEON.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast, get_type_hints

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import infer_global, make_concrete_template
from numba.extending import lower_builtin, models, register_model

from perceive_graph.backends.cpu.kernel.call import TILE, VECTOR

Vector: TypeAlias = Any
Value: TypeAlias = Any  # of LLVM
Builder: TypeAlias = Any
_Function = TypeVar("_Function", bound=Callable[..., Any])

I32, I64 = ir.IntType(32), ir.IntType(64)
FLOATS = ir.VectorType(ir.FloatType(), VECTOR)
_BITS, _HALVES = ir.VectorType(I32, VECTOR), ir.VectorType(ir.IntType(16), VECTOR)

vector = types.Type("vector")
register_model(types.Type)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))
floats, ints, longs = map(types.CPointer, (types.float32, types.int32, types.int64))
long, void = types.int64, types.void


def compiled(function: _Function) -> _Function:
    """Compiles a function that only the kernel calls. It can neither allocate nor raise."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(_Function, numba.njit(error_model="numpy", **options)(function))


def primitive(*signatures: Any, name: Any = None) -> Callable[[Any], Any]:
    """Turns `emit(builder, *arguments)` into a function, or an operator, of compiled code."""

    def register(emit: Any) -> Any:
        def lower(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if signature.return_type == void else result

        key = name or emit
        infer_global(key, types.Function(make_concrete_template(emit.__name__, key, signatures)))
        for signature in signatures:
            lower_builtin(key, *signature.args)(lower)
        return emit

    return register


def numba_type(hint: Any) -> Any:
    """The type that an annotation of `call` has in compiled code."""
    if hint in (int, float):
        return long if hint is int else types.float64
    if hasattr(hint, "__metadata__"):
        return types.CPointer(getattr(types, hint.__metadata__[0]))
    fields = get_type_hints(hint, include_extras=True).values()
    return types.BaseTuple.from_types([numba_type(field) for field in fields], hint)


def reader(record: type) -> Any:
    """A function that reads a named tuple of 8-byte fields from an address."""
    kind = numba_type(record)

    def read(builder: Builder, address: Value) -> Value:
        layout = numba.core.datamodel.default_manager[kind].get_value_type()
        return builder.load(builder.bitcast(address, layout.as_pointer()))

    return primitive(kind(longs))(read)


# Pointers


@primitive(floats(floats, long), ints(ints, long), longs(longs, long), name=operator.add)
def _advance(builder: Builder, pointer: Value, elements: Value) -> Value:
    return builder.gep(pointer, [elements])


@primitive(types.boolean(floats))
def present(builder: Builder, pointer: Value) -> Value:
    return cgutils.is_not_null(builder, pointer)


@primitive(longs(floats))
def as_longs(builder: Builder, pointer: Value) -> Value:
    return builder.bitcast(pointer, I64.as_pointer())


@primitive(long(longs))
def increment(builder: Builder, counter: Value) -> Value:
    """Atomically adds one, and gives the number before."""
    return builder.atomic_rmw("add", counter, I64(1), "monotonic")


# Vectors


def _each(number: int) -> Value:
    return _BITS([number] * VECTOR)


@primitive(vector(floats))
def load(builder: Builder, pointer: Value, kind: Any = FLOATS) -> Value:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=2)


@primitive(void(floats, vector))
def store(builder: Builder, pointer: Value, value: Value) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=2)


@primitive(vector(floats))
def load_bfloat16(builder: Builder, pointer: Value) -> Value:
    bits = builder.zext(load(builder, pointer, _HALVES), _BITS)
    return builder.bitcast(builder.shl(bits, _each(16)), FLOATS)


@primitive(void(floats, vector))
def store_bfloat16(builder: Builder, pointer: Value, value: Value) -> None:
    """Rounds to the nearest, and ties to even."""
    bits = builder.bitcast(value, _BITS)
    odd = builder.and_(builder.lshr(bits, _each(16)), _each(1))
    rounded = builder.lshr(builder.add(builder.add(bits, _each(0x7FFF)), odd), _each(16))
    rounded = builder.select(builder.fcmp_unordered("uno", value, value), _each(0x7FC0), rounded)
    store(builder, pointer, builder.trunc(rounded, _HALVES))


@primitive(vector(types.float32))
def splat(builder: Builder, scalar: Value, count: int = VECTOR) -> Value:
    blank = ir.VectorType(scalar.type, count)(None)
    first = builder.insert_element(blank, scalar, I32(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(I32, count)(None))


_binary = vector(vector, vector)
primitive(_binary, name=operator.add)(lambda builder, x, y: builder.fadd(x, y))
primitive(_binary, name=operator.sub)(lambda builder, x, y: builder.fsub(x, y))
primitive(_binary, name=operator.mul)(lambda builder, x, y: builder.fmul(x, y))
primitive(_binary, name=operator.truediv)(lambda builder, x, y: builder.fdiv(x, y))


@primitive(vector(vector, vector, vector))
def multiply_add(builder: Builder, x: Value, y: Value, z: Value) -> Value:
    return _intrinsic(builder, f"llvm.fmuladd.v{VECTOR}f32", x, y, z)


def multiply_add_pairs(builder: Builder, x: Value, y: Value, z: Value) -> Value:
    """Each float of x and y holds two bfloat16, and both products are added to z."""
    x, y = builder.bitcast(x, _BITS), builder.bitcast(y, _BITS)
    return _intrinsic(builder, "llvm.x86.avx512bf16.dpbf16ps.512", z, x, y)


def _intrinsic(builder: Builder, name: str, *arguments: Value) -> Value:
    kind = ir.FunctionType(FLOATS, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@primitive(vector(vector, vector, vector, vector))
def if_less(builder: Builder, x: Value, y: Value, then: Value, otherwise: Value) -> Value:
    """`then` where x < y, which is false for NaN."""
    return builder.select(builder.fcmp_ordered("<", x, y), then, otherwise)


@primitive(vector(long, vector, vector))
def if_bit(builder: Builder, word: Value, then: Value, otherwise: Value) -> Value:
    """Chooses by the word's lowest 16 bits."""
    bits = builder.trunc(word, ir.IntType(VECTOR))
    flags = builder.bitcast(bits, ir.VectorType(ir.IntType(1), VECTOR))
    return builder.select(flags, then, otherwise)


@primitive(types.boolean(vector, vector))
def differ(builder: Builder, x: Value, y: Value) -> Value:
    """Whether any elements are unequal, or NaN."""
    bits = builder.bitcast(builder.fcmp_unordered("!=", x, y), ir.IntType(VECTOR))
    return cgutils.is_not_null(builder, bits)


@primitive(vector(vector))
def low_bits_as_exponent(builder: Builder, x: Value) -> Value:
    return builder.bitcast(builder.shl(builder.bitcast(x, _BITS), _each(23)), FLOATS)


@primitive(void(floats, long, floats, long))
def transpose_square(
    builder: Builder, target: Value, target_stride: Value, source: Value, source_stride: Value
) -> None:
    """Transposes 16 x 16 floats, by interleaving the upper rows with the lower ones four times."""

    def row(start: Value, stride: Value, number: int) -> Value:
        return builder.gep(start, [builder.mul(stride, I64(number))])

    half = VECTOR // 2
    zipped = [side + element for element in range(VECTOR) for side in (0, VECTOR)]
    picks = [_BITS(part) for part in (zipped[:VECTOR], zipped[VECTOR:])]
    rows = [load(builder, row(source, source_stride, number)) for number in range(VECTOR)]
    for _ in range(4):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [builder.shuffle_vector(x, y, pick) for x, y in pairs for pick in picks]
    for number, value in enumerate(rows):
        store(builder, row(target, target_stride, number), value)


# Words: one bit for each query of a tile, or for each key of a block

_FIELD = ir.VectorType(I32, TILE)


@primitive(long(ints, types.int32))
def sharing_bits(builder: Builder, field: Value, bits: Value) -> Value:
    shared = builder.and_(load(builder, field, _FIELD), splat(builder, bits, TILE))
    return builder.bitcast(builder.icmp_signed("!=", shared, _FIELD(None)), I64)


@primitive(long(ints, types.int32))
def containing(builder: Builder, bounds: Value, value: Value) -> Value:
    """Where `low <= value < high`. The field of highs follows that of lows."""
    low = load(builder, bounds, _FIELD)
    high = load(builder, builder.gep(bounds, [I64(TILE)]), _FIELD)
    return _in_order(builder, low, splat(builder, value, TILE), high)


@primitive(long(ints, types.int32, types.int32))
def between(builder: Builder, values: Value, low: Value, high: Value) -> Value:
    """Where `low <= value < high`."""
    lows, highs = splat(builder, low, TILE), splat(builder, high, TILE)
    return _in_order(builder, lows, load(builder, values, _FIELD), highs)


def _in_order(builder: Builder, low: Value, value: Value, high: Value) -> Value:
    above, below = builder.icmp_signed("<=", low, value), builder.icmp_signed("<", value, high)
    return builder.bitcast(builder.and_(above, below), I64)


@primitive(long(long))
def lowest_bit(builder: Builder, word: Value) -> Value:
    """The number of the lowest bit that is set. One must be."""
    return builder.cttz(word, cgutils.true_bit)
