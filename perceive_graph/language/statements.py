"""From rules to clauses, and from the text of a check to a `Check`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

from perceive_graph import limits
from perceive_graph.errors import SpecError
from perceive_graph.expr import (
    CHECK_INDEX,
    MIRRORED,
    Expr,
    Op,
    Var,
    condition,
    make,
    number,
    scopes,
    variables,
)
from perceive_graph.language.document import Text
from perceive_graph.language.expressions import param_names
from perceive_graph.language.parser import Syntax, parse, place_of
from perceive_graph.language.selectors import Selectors
from perceive_graph.model import (
    BUILT_IN_FIELDS,
    Check,
    Clause,
    Comparison,
    Rule,
    Segment,
    Selection,
    as_side,
    narrowed,
    select_given,
)

_QUERY_INDEX = Var("query", "index")
_CLAIMS: dict[str, Literal["never sees", "never reaches", "reaches"]] = {
    "never_sees": "never sees",
    "never_reaches": "never reaches",
    "reaches": "reaches",
}


@dataclass(frozen=True)
class Statements:
    selectors: Selectors
    segments: Mapping[str, Segment]
    layer_kinds: tuple[str, ...] = ()

    def rule(self, text: Text) -> tuple[Rule, list[Clause]]:
        left, right, causally, where, guard = parse(text, "rule").children
        queries = as_side(self.selectors.resolve(text, left), "query")
        keys = self.selectors.resolve(text, right)
        relation = self._where(text, where, queries, keys, _QUERY_INDEX)
        layers = param_names(dict.fromkeys(self.layer_kinds, True), "layer")
        enabled = self._guard(text, guard, layers)

        used = variables(*queries.values(), *keys.values(), enabled)
        for var in used:
            if var.scope == "last":
                message = (
                    f"a rule may use 'last' only where params fix the count, and '{var.name}' "
                    "comes any number of times: a later span would change earlier rows"
                )
                raise SpecError(message, text.place)
        if CHECK_INDEX in used or (where and _names_i(where)):
            _require_bare_index(text, left)

        own_index = {CHECK_INDEX: _QUERY_INDEX}
        queries = select_given(narrowed(queries, enabled), own_index)
        keys = select_given(narrowed(keys, relation), own_index)
        rule = Rule(" ".join(text.split()), text.place)
        return rule, _clauses(rule, queries, keys, causal=bool(causally))

    def check(self, name: str, text: Text) -> Check:
        tree = parse(text, "check")
        *parts, where, guard = tree.children
        later = via = within = None
        match tree.data, parts:
            case "never_sees", [left, later, right]:
                pass
            case "never_reaches", [left, later, right, via]:
                pass
            case _:
                left, right, within = parts
        sources = as_side(self.selectors.resolve(text, left), "query")
        targets = self.selectors.resolve(text, right)
        order = make(">", Var("key", "pos"), Var("query", "pos")) if later else True
        return Check(
            name,
            " ".join(text.split()),
            text.place,
            _CLAIMS[tree.data],
            sources,
            targets,
            via=self.selectors.resolve(text, via) if via else None,
            where=make("all", order, self._where(text, where, sources, targets, CHECK_INDEX)),
            condition=self._guard(text, guard, {}),
            sampling=tree.data == "never_reaches",
            within=number(self._value(text, within, {})) if within else None,
        )

    def _value(self, text: Text, tree: Syntax, names: Mapping[str, Expr]) -> Expr:
        return self.selectors.scope.with_names({"i": CHECK_INDEX, **names}).resolve(text, tree)

    def _guard(self, text: Text, tree: Syntax | None, names: Mapping[str, Expr]) -> Expr:
        return condition(self._value(text, tree, names)) if tree else True

    def _where(
        self, text: Text, where: Syntax | None, queries: Selection, keys: Selection, i: Var
    ) -> Expr:
        fields = {"query": self._fields("query", queries), "key": self._fields("key", keys)}
        scope = replace(self.selectors.scope.with_names({"i": i}), fields=fields)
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

    def _fields(self, side: str, selection: Selection) -> dict[str, Expr]:
        declared = [self.segments[name] for name in selection] or list(self.segments.values())
        shared = all if selection else any
        flags = dict.fromkeys(BUILT_IN_FIELDS, False)
        for segment in declared:
            for name in segment.fields:
                if shared(name in other.fields for other in declared):
                    flags[name] = name in segment.tags
        return param_names(flags, side)


def _names_i(tree: Syntax) -> bool:
    return any(node.children == ["i"] for node in tree.find_data("name"))


def _require_bare_index(text: Text, selector: Syntax) -> None:
    for term in selector.children[0].children:
        name, index, *_ = term.children
        op, bound = index.children if index else (None, None)
        if op or bound is None or bound.data != "name" or not _names_i(bound):
            message = f"this rule uses 'i', the query's index, so write '{name}[i]' here"
            raise SpecError(message, place_of(text, term))


def _clauses(rule: Rule, queries: Selection, keys: Selection, causal: bool) -> list[Clause]:
    """Split the key conditions until only plain comparisons tie a key to a query."""
    grouped: dict[tuple[Expr, tuple[Comparison, ...]], dict[str, Expr]] = {}
    for segment, test in keys.items():
        cases = list(islice(_cases(test), limits.CLAUSES_PER_RULE + 1))
        for case in cases:
            on_query = make("all", *(part for part in case if "key" not in scopes(part)))
            on_key = [part for part in case if "key" in scopes(part) and not _ties(part)]
            comparisons = tuple(dict.fromkeys(_comparison(part) for part in case if _ties(part)))
            seen = grouped.setdefault((on_query, comparisons), {})
            seen[segment] = make("any", seen.get(segment, False), make("all", *on_key))
        if max(len(cases), len(grouped)) > limits.CLAUSES_PER_RULE:
            message = f"a rule may split into at most {limits.CLAUSES_PER_RULE} cases"
            raise SpecError(message, rule.place)
    return [
        Clause(rule, narrowed(queries, on_query), seen, comparisons, causal)
        for (on_query, comparisons), seen in grouped.items()
    ]


def _ties(test: Expr) -> bool:
    return {"query", "key"} <= scopes(test)


def _cases(test: Expr) -> Iterator[tuple[Expr, ...]]:
    """Conjunctions whose union is `test`. Parts that read one token stay whole."""
    if not isinstance(test, Op) or (test.op != "all" and not _ties(test)):
        yield (test,)
    elif test.op == "any":
        for part in test.args:
            yield from _cases(part)
    elif test.op == "all":
        joined: list[tuple[Expr, ...]] = [()]
        for part in test.args:
            pairs = (before + case for case in _cases(part) for before in joined)
            joined = list(islice(pairs, limits.CLAUSES_PER_RULE + 1))
        yield from joined
    elif test.op == "!=":
        yield (make("<", *test.args),)
        yield (make(">", *test.args),)
    else:
        yield (test,)


def _comparison(test: Expr) -> Comparison:
    assert isinstance(test, Op)
    left, right = test.args
    if "key" in scopes(left):
        return Comparison(left, test.op, right)
    return Comparison(right, MIRRORED[test.op], left)
