"""Integer expressions and conditions: the form that masks and proofs both read.

Every variable is an integer, with 0 and 1 for flags and tags. A condition is an `Op` in
`CONDITIONS` or a constant; `condition` and `number` convert between the two sorts.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple, TypeAlias


class Var(NamedTuple):
    """A named integer.

    Scopes: `param`; `layer` and `head`, a flag per kind; `query` and `key`, fields of a token;
    `last`, a segment's highest outermost index; `check`, a check's index names, such as `i`; and
    in position formulas, `token` and `span`.
    """

    scope: str
    name: str


@dataclass(frozen=True)
class Op:
    op: str
    args: tuple["Expr", ...]
    size: int = field(compare=False, repr=False)
    depth: int = field(compare=False, repr=False)


Expr: TypeAlias = int | Var | Op

MIRRORED = {"<": ">", "<=": ">=", "==": "==", "!=": "!=", ">=": "<=", ">": "<"}
NEGATED = {"<": ">=", "<=": ">", "==": "!=", "!=": "==", ">=": "<", ">": "<="}
CONDITIONS = {*MIRRORED, "not", "all", "any"}
CHECK_INDEX = Var("check", "i")

# Operators only, so that one table serves Python integers and arrays alike.
_MEANING: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
    "min": lambda a, b: a + (b - a) * (b < a),
    "max": lambda a, b: a + (b - a) * (b > a),
    "if": lambda test, yes, no: no + (yes - no) * test,
    "not": lambda test: test == 0,
    "all": lambda *tests: reduce(operator.and_, tests),
    "any": lambda *tests: reduce(operator.or_, tests),
}


def make(op: str, *args: Expr) -> Expr:
    """An operation, with constants folded and negation pushed down to the comparisons."""
    if op in ("all", "any"):
        decisive = op == "any"
        if any(isinstance(arg, int) and bool(arg) == decisive for arg in args):
            return decisive
        args = tuple(dict.fromkeys(part for arg in args for part in operands(op, arg)))
        if len(args) < 2:
            return args[0] if args else not decisive
    elif all(isinstance(arg, int) for arg in args):
        folded: int = _MEANING[op](*args)
        return folded
    elif op == "if" and isinstance(args[0], int):
        return args[1] if args[0] else args[2]
    elif op in NEGATED and args[0] == args[1]:
        return op in ("<=", "==", ">=")
    elif op == "not" and isinstance(test := args[0], Op):
        if test.op in NEGATED:
            return make(NEGATED[test.op], *test.args)
        return make("any" if test.op == "all" else "all", *(make(op, a) for a in test.args))
    inner = [arg for arg in args if isinstance(arg, Op)]
    depth = 1 + max((arg.depth for arg in inner), default=0)
    return Op(op, args, 1 + sum(arg.size for arg in inner), depth)


def operands(op: str, test: Expr) -> tuple[Expr, ...]:
    """The parts of a condition that `all` or `any` joins, less constants."""
    if isinstance(test, int):
        return ()
    return test.args if isinstance(test, Op) and test.op == op else (test,)


def is_condition(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.op in CONDITIONS


def condition(expr: Expr) -> Expr:
    return expr if is_condition(expr) else make("!=", expr, 0)


def number(expr: Expr) -> Expr:
    if isinstance(expr, int):
        return int(expr)
    return make("if", expr, 1, 0) if is_condition(expr) else expr


def evaluate(expr: Expr, value_of: Callable[[Var], Any]) -> Any:
    """The value of an expression, where variables hold integers or integer arrays."""
    if isinstance(expr, Op):
        return _MEANING[expr.op](*[evaluate(arg, value_of) for arg in expr.args])
    return value_of(expr) if isinstance(expr, Var) else expr


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    if isinstance(expr, Op):
        return make(expr.op, *(substitute(arg, values) for arg in expr.args))
    return values.get(expr, expr) if isinstance(expr, Var) else expr


def variables(*exprs: Expr) -> list[Var]:
    """The distinct variables, in order of appearance."""
    found: dict[Var, None] = {}
    for expr in exprs:
        if isinstance(expr, Op):
            found.update(dict.fromkeys(variables(*expr.args)))
        elif isinstance(expr, Var):
            found[expr] = None
    return list(found)


def scopes(*exprs: Expr) -> set[str]:
    return {var.scope for var in variables(*exprs)}


def atoms(test: Expr) -> list[Op]:
    """The comparisons that a condition is built from."""
    if not isinstance(test, Op):
        return []
    return [test] if test.op in NEGATED else [atom for arg in test.args for atom in atoms(arg)]


def magnitude(expr: Expr, largest: Callable[[Var], int]) -> int:
    """An upper bound on the absolute value of the expression and of each of its parts."""
    if not isinstance(expr, Op):
        return largest(expr) if isinstance(expr, Var) else abs(expr)
    bounds = [max(1, magnitude(arg, largest)) for arg in expr.args]
    if expr.op == "*":
        return bounds[0] * bounds[1]
    return sum(bounds) if expr.op in ("+", "-") else max(bounds)
