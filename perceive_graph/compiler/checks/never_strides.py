"""Guesses at invariants for a stack of limited depth. The solver keeps only those that hold."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial, reduce

from perceive_graph.compiler.checks.stack import LEVEL, runs_of
from perceive_graph.compiler.ir.definition import CAUSALLY, Comparison, Definition
from perceive_graph.compiler.ir.expr import Expr, Var, make, substitute, variables
from perceive_graph.compiler.proof.flow import Flow


def on_levels(definition: Definition, depth: Expr) -> list[Expr]:
    """Whether a token has come below each change of kind, and below the top few layers."""
    changes = [run.start for kind in definition.layer_kinds for run in runs_of(definition, kind)]
    limits = [*changes, *(make("-", depth, taken) for taken in (1, 2, 3))]
    return [make("<=", LEVEL, limit) for limit in dict.fromkeys(limits)]


def on_strides(flow: Flow, depth: Expr) -> list[Expr]:
    """That a token is no further from the source than the layers above it can step.

    Under `key.pos > query.pos - window`, say, each layer lowers `pos` by at most `window - 1`.
    """
    # By what is measured and by direction, the strides that each kind of layer allows.
    strides: dict[tuple[Expr, str], dict[str | None, list[Expr]]] = defaultdict(dict)
    for kind, clauses in flow.clauses_by_layer(True).items():
        for comparison in (each for clause in clauses for each in clause.comparisons):
            for op, stride in _strides(comparison):
                strides[comparison.key, op].setdefault(kind, []).append(stride)
    tests = []
    for (measure, op), by_kind in strides.items():
        furthest = _on_query(measure)
        for kind, own in by_kind.items():
            longest = reduce(
                partial(make, "min" if op == ">=" else "max"), dict.fromkeys([0, *own])
            )
            below = (_layers_below(flow.definition, kind, level) for level in (depth, LEVEL))
            furthest = make("+", furthest, make("*", longest, make("-", *below)))
        tests.append(make(op, measure, furthest))
    return tests


def _strides(comparison: Comparison) -> Iterator[tuple[str, Expr]]:
    """How far the key's side may lie from the same expression on the query, in each direction."""
    key, op, query = comparison
    if comparison == CAUSALLY or not _fields(key) or not _fields(query):
        return
    difference = make("-", query, _on_query(key))
    stride = substitute(difference, dict.fromkeys(_fields(difference), 0))
    if op in (">", ">=", "=="):
        yield ">=", make("+", stride, 1) if op == ">" else stride
    if op in ("<", "<=", "=="):
        yield "<=", make("-", stride, 1) if op == "<" else stride


def _layers_below(definition: Definition, kind: str | None, level: Expr) -> Expr:
    """How many of the first `level` layers are of a kind."""
    if len(definition.layer_kinds) < 2:
        return level
    period, runs = len(definition.layers), runs_of(definition, kind)
    total = make("*", make("//", level, period), sum(map(len, runs)))
    for run in runs:
        into_run = make("-", make("%", level, period), run.start)
        total = make("+", total, make("max", 0, make("min", into_run, len(run))))
    return total


def _fields(expr: Expr) -> list[Var]:
    return [var for var in variables(expr) if var.scope in ("query", "key")]


def _on_query(expr: Expr) -> Expr:
    return substitute(expr, {var: Var("query", var.name) for var in _fields(expr)})
