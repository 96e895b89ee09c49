"""Moves the key to one side of a comparison and the query to the other, as masks need them."""

from collections.abc import Iterable
from typing import NamedTuple

from perceive_graph.compiler.ir.expr import MIRRORED, Expr, Op, make, scopes
from perceive_graph.compiler.support import limits


class Inseparable(Exception):
    """The comparison has no such form."""


class _Term(NamedTuple):
    factor: int
    value: Expr


def reads_both(expr: Expr) -> bool:
    return {"query", "key"} <= scopes(expr)


def separated(op: str, left: Expr, right: Expr) -> Expr:
    """A condition equal to `left op right`, in which no side of a comparison reads both tokens."""
    if not (reads_both(left) or reads_both(right)):
        return make(op, left, right)
    if op in ("==", "!="):
        match (left, right) if right == 0 else (right, left):
            case Op("%", (dividend, divisor)), 0 if not scopes(divisor) & {"query", "key"}:
                # A difference is a multiple exactly if its two parts leave the same remainder.
                key, query = _sides(_terms(dividend, 1))
                return make(op, make("%", key, divisor), make("%", query, divisor))
    return _against_zero(op, _terms(left, 1) + _terms(right, -1), limits.CLAUSES_PER_RULE)


def _against_zero(op: str, terms: list[_Term], most_cases: int) -> Expr:
    """The sum of the terms compared with 0. Each `min` or `max` of both tokens gives two cases."""
    mixed = next((term for term in terms if reads_both(term.value)), None)
    if mixed is None:
        if all(term.factor < 0 for term in terms if "key" in scopes(term.value)):
            return make(MIRRORED[op], *_sides(_negated(terms)))
        return make(op, *_sides(terms))
    factor, value = mixed
    if not isinstance(value, Op) or value.op not in ("min", "max") or most_cases < 2:
        raise Inseparable
    if op in ("==", "!="):
        join, ops = ("all", ("<=", ">=")) if op == "==" else ("any", ("<", ">"))
        return make(join, *(_against_zero(each, terms, most_cases // 2) for each in ops))
    others = list(terms)
    others.remove(mixed)
    cases = (_against_zero(op, others + _terms(arg, factor), most_cases // 2) for arg in value.args)
    is_largest_case = (value.op == "max") == (factor > 0)
    return make("all" if is_largest_case == (op in ("<", "<=")) else "any", *cases)


def _terms(expr: Expr, factor: int) -> list[_Term]:
    """`factor * expr` as a sum, split only as far as it takes to part the two tokens."""
    if factor == 0 or expr == 0:
        return []
    if abs(factor) > limits.INTEGER:
        raise Inseparable
    if isinstance(expr, Op) and reads_both(expr):
        match expr.op, expr.args:
            case "+", (left, right):
                return _terms(left, factor) + _terms(right, factor)
            case "-", (left, right):
                return _terms(left, factor) + _terms(right, -factor)
            case ("*", (int(scale), rest)) | ("*", (rest, int(scale))):
                return _terms(rest, factor * scale)
            case "*", (left, right):
                scale_by, rest = (left, right) if reads_both(right) else (right, left)
                if not scopes(scale_by) & {"query", "key"}:
                    return [_Term(n, make("*", scale_by, part)) for n, part in _terms(rest, factor)]
    return [_Term(factor, expr)]


def _sides(terms: list[_Term]) -> tuple[Expr, Expr]:
    """The key's terms, and the others as they stand on the far side of a comparison."""
    if any(reads_both(term.value) for term in terms):
        raise Inseparable
    of_key = [term for term in terms if "key" in scopes(term.value)]
    others = [term for term in terms if "key" not in scopes(term.value)]
    return _sum(of_key), _sum(_negated(others))


def _negated(terms: list[_Term]) -> list[_Term]:
    return [_Term(-factor, value) for factor, value in terms]


def _sum(terms: Iterable[_Term]) -> Expr:
    total: Expr = 0
    for factor, value in sorted(terms, key=lambda term: term.factor < 0):
        size = value if abs(factor) == 1 else make("*", abs(factor), value)
        total = size if total == 0 and factor > 0 else make("+" if factor > 0 else "-", total, size)
    return total
