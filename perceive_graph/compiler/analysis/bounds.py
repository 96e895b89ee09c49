"""Interval arithmetic: bounds on an expression, given bounds on its variables."""

from collections.abc import Mapping
from math import inf
from typing import Any, NamedTuple

from perceive_graph.compiler.ir.expr import MIRRORED, Expr, Op, Var

_HUGE = 2**256  # larger bounds are given up, so that each can still meet `inf` as a float


class Bounds(NamedTuple):
    """Both ends are included. Each is an integer or infinite; conditions lie within 0 and 1."""

    low: Any
    high: Any


ANYTHING = Bounds(-inf, inf)


def bounds_of(expr: Expr, known: Mapping[Var, Bounds]) -> Bounds:
    if isinstance(expr, Var):
        return known.get(expr, ANYTHING)
    if isinstance(expr, Op):
        low, high = _apply(expr.op, [bounds_of(arg, known) for arg in expr.args])
    else:
        low = high = int(expr)
    return Bounds(low if abs(low) < _HUGE else -inf, high if abs(high) < _HUGE else inf)


def hull(parts: list[Bounds]) -> Bounds:
    return Bounds(min(low for low, _ in parts), max(high for _, high in parts))


def _apply(op: str, args: list[Bounds]) -> tuple[Any, Any]:
    lows, highs = zip(*args, strict=True)
    if op in ("min", "all"):
        return min(lows), min(highs)
    if op in ("max", "any"):
        return max(lows), max(highs)
    if op == "not":
        return _apply("==", [args[0], Bounds(0, 0)])
    if op == "if":
        test, yes, no = args
        if test.low:
            return yes
        return hull([yes, no]) if test.high else no
    a, b = args
    if op in (">", ">="):
        op, a, b = MIRRORED[op], b, a
    match op:
        case "+":
            return a.low + b.low, a.high + b.high
        case "-":
            return a.low - b.high, a.high - b.low
        case "*":
            corners = [0 if 0 in (x, y) else x * y for x in a for y in b]  # 0 * inf would be NaN
            return min(corners), max(corners)
        case "//":
            return _quotient(a, b)
        case "%":
            return min(b.low + 1, 0), max(b.high - 1, 0)
        case "<":
            return int(a.high < b.low), int(a.low < b.high)
        case "<=":
            return int(a.high <= b.low), int(a.low <= b.high)
    same, may_be_same = a.low == a.high == b.low == b.high, a.low <= b.high and b.low <= a.high
    if op == "==":
        return int(same), int(may_be_same)
    return int(not may_be_same), int(not same)


def _quotient(a: Bounds, b: Bounds) -> tuple[Any, Any]:
    if b.low <= 0 <= b.high or inf in map(abs, b):
        return ANYTHING
    corners = [x * y if abs(x) == inf else x // y for x in a for y in b]
    return min(corners), max(corners)
