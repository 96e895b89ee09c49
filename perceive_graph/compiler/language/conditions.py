"""The `where` and the `if` that rules and checks end in."""

from collections.abc import Mapping
from dataclasses import replace

from perceive_graph.compiler.ir.definition import BUILT_IN_FIELDS, Selection
from perceive_graph.compiler.ir.expr import CHECK_INDEX, Expr, Var, condition, make, scopes
from perceive_graph.compiler.language.expressions import named_variables
from perceive_graph.compiler.language.parser import Syntax, place_of
from perceive_graph.compiler.language.selectors import Selectors
from perceive_graph.compiler.language.yaml_text import Text
from perceive_graph.compiler.support.errors import SpecError


def read_value(selectors: Selectors, text: Text, tree: Syntax, names: Mapping[str, Expr]) -> Expr:
    return selectors.scope.with_names({"i": CHECK_INDEX, **names}).resolve(text, tree)


def read_guard(
    selectors: Selectors, text: Text, tree: Syntax | None, names: Mapping[str, Expr]
) -> Expr:
    return condition(read_value(selectors, text, tree, names)) if tree else True


def read_where(
    selectors: Selectors,
    text: Text,
    where: Syntax | None,
    queries: Selection,
    keys: Selection,
    i: Var,
) -> Expr:
    fields = {"query": _fields(selectors, "query", queries), "key": _fields(selectors, "key", keys)}
    scope = replace(selectors.scope.with_names({"i": i}), fields=fields)
    tests = []
    for relation in where.children if where else []:
        for side in relation.children[::2]:
            if {"query", "key"} <= scopes(scope.resolve(text, side)):
                message = (
                    "keep the query on one side of a comparison and the key on the other, "
                    "as in key.pos > query.pos - window"
                )
                raise SpecError(message, place_of(text, side))
        tests.append(scope.resolve(text, relation))
    return make("all", *tests)


def _fields(selectors: Selectors, side: str, selection: Selection) -> dict[str, Expr]:
    """The fields that all selected segments have. A selection of nothing may name any."""
    is_flag = dict.fromkeys(BUILT_IN_FIELDS, False)
    for segment in (selectors.segments[name] for name in selection or selectors.segments):
        for name in segment.fields:
            if all(name in selectors.segments[other].fields for other in selection):
                is_flag[name] = name in segment.tags
    return named_variables(is_flag, side)
