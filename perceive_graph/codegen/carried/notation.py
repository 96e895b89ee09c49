"""The words in which the spec at the top of this file is written."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias, cast

import torch

from perceive_graph.compiler.ir.definition import (
    CAUSALLY,
    Block,
    Clause,
    Comparison,
    Definition,
    Param,
    Rule,
    Segment,
    Selection,
)
from perceive_graph.compiler.ir.expr import Expr, Op, Var, make
from perceive_graph.compiler.ir.instance import Instance, instantiate
from perceive_graph.compiler.support.errors import BindError, Place, SpecError, unknown

Input: TypeAlias = torch.Tensor | int | Sequence[Any] | Mapping[str, Any] | None
Value: TypeAlias = "Term | int"
_UNPLACED = cast(Place, None)  # errors have no YAML file to point to


def _operator(op: str, reflected: bool = False) -> Any:
    return lambda self, other: apply(op, other, self) if reflected else apply(op, self, other)


class Term:
    """An expression over params and tokens, built with Python's operators."""

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)
    __lt__, __le__, __eq__ = _operator("<"), _operator("<="), _operator("==")
    __gt__, __ge__, __ne__ = _operator(">"), _operator(">="), _operator("!=")


class Names:
    """The variables of one scope: `key.pos`, or `layer["global"]` for a word of Python's."""

    def __init__(self, scope: str) -> None:
        self._scope = scope

    def __getitem__(self, name: str) -> Term:
        return Term(Var(self._scope, name))

    def __getattr__(self, name: str) -> Term:
        return self[name]


def _expr(value: Value) -> Expr:
    return value.expr if isinstance(value, Term) else value


def _optional(value: "Value | None") -> Expr | None:
    return None if value is None else _expr(value)


def _tests(selection: Mapping[str, Value]) -> Selection:
    return {name: _expr(test) for name, test in selection.items()}


def apply(op: str, *operands: Value) -> Term:
    return Term(make(op, *map(_expr, operands)))


def all_of(*tests: Value) -> Term:
    return apply("all", *tests)


def any_of(*tests: Value) -> Term:
    return apply("any", *tests)


def smaller(one: Value, other: Value) -> Term:
    return apply("min", one, other)


def larger(one: Value, other: Value) -> Term:
    return apply("max", one, other)


def if_else(test: Value, yes: Value, no: Value) -> Term:
    return apply("if", test, yes, no)


def integer(name: str, default: int, least: Value = 0, most: "Value | None" = None) -> Param:
    return Param(name, default, _expr(least), _optional(most), _UNPLACED)


def flag(name: str, default: bool) -> Param:
    return Param(name, default, 0, 1, _UNPLACED)


def segment(
    name: str,
    length: "Value | None" = None,
    least: Value = 0,
    most: "Value | None" = None,
    positions: Any = "count",
    **options: Any,
) -> Segment:
    if length is not None:
        least = most = length
    mode = positions if isinstance(positions, str) else tuple(map(_expr, positions))
    return Segment(
        name, _UNPLACED, _expr(least), _optional(most), positions=cast(Any, mode), **options
    )


def repeat(count: "Value | None", *segments: Segment) -> Block:
    """The segments in order, `count` times, or any number of times for None."""
    return Block("repeat", segments, _optional(count), _UNPLACED)


def mix(*segments: Segment) -> Block:
    return Block("mix", segments, None, _UNPLACED)


def sees(
    queries: Mapping[str, Value],
    keys: Mapping[str, Value],
    where: Sequence[Term] = (),
    causal: bool = False,
) -> Clause:
    """Each side maps segments to the condition on their tokens. `where` ties keys to queries."""
    tests = [cast(Op, each.expr) for each in where]
    comparisons = tuple(Comparison(test.args[0], test.op, test.args[1]) for test in tests)
    return Clause(
        Rule("", _UNPLACED), _tests(queries), _tests(keys), comparisons + (CAUSALLY,) * causal
    )


def define(
    name: str,
    layout: Sequence[Segment | Block],
    params: Sequence[Param] = (),
    groups: Mapping[str, Mapping[str, Value]] | None = None,
    layers: Sequence[str] = (),
    rules: Sequence[Clause] = (),
    self_edges: bool = True,
) -> Definition:
    return Definition(
        name=name,
        file="",
        doc="",
        params={param.name: param for param in params},
        layout=tuple(
            item if isinstance(item, Block) else Block("single", (item,), 1, _UNPLACED)
            for item in layout
        ),
        groups={group: _tests(selection) for group, selection in (groups or {}).items()},
        layers=tuple(layers),
        rules=(),
        clauses=tuple(rules),
        self_edges=self_edges,
        checks=(),
    )


def instance_of(
    definition: Definition, pinned: Mapping[str, int], values: Sequence[Any]
) -> Instance:
    """The definition at these values of its params, all in bounds and covered by the checks."""
    is_plain = {*map(type, values)} <= {int, bool}
    make_instance: Callable[..., Instance] = _instance if is_plain else _instance.__wrapped__
    instance = make_instance(definition, *values)
    require_pinned(instance, pinned, "the checks were decided", SpecError)
    return instance


def require_pinned(
    instance: Instance, pinned: Mapping[str, int], what: str, error: type[ValueError]
) -> None:
    for name, value in pinned.items():
        if instance.params[name] != value:
            raise error(
                f"'{name}' is {instance.params[name]}, but {what} only for {value}; "
                "generate this module again with --set"
            )


def require_keywords(inputs: Mapping[str, Any], function: Callable[..., Any]) -> None:
    code = function.__code__
    keywords = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for name in inputs:
        if name not in keywords:
            raise BindError(unknown("input", name, keywords))


@lru_cache(maxsize=256, typed=True)
def _instance(definition: Definition, *values: Any) -> Instance:
    return instantiate(definition, dict(zip(definition.params, values, strict=True)))


def read_selector(definition: Definition, text: str, label: str, fixed: object) -> Selection:
    """With no parser here, a selector is the name of a segment or group, or `all`."""
    known: dict[str, Selection] = {name: {name: True} for name in definition.segments}
    known |= {**definition.groups, "all": dict.fromkeys(definition.segments, True)}
    if text not in known:
        raise SpecError(unknown("segment or group", text, known))
    return known[text]
