"""From the text of a rule to its clauses."""

from collections.abc import Iterable, Iterator
from itertools import islice

from perceive_graph.compiler.ir.definition import (
    CAUSALLY,
    Clause,
    Comparison,
    Rule,
    Selection,
    as_side,
    narrowed,
    select_given,
)
from perceive_graph.compiler.ir.expr import (
    CHECK_INDEX,
    MIRRORED,
    Expr,
    Op,
    Var,
    make,
    scopes,
    variables,
)
from perceive_graph.compiler.language.conditions import read_guard, read_where
from perceive_graph.compiler.language.expressions import named_variables
from perceive_graph.compiler.language.parser import Syntax, parse, place_of
from perceive_graph.compiler.language.selectors import Selectors
from perceive_graph.compiler.language.yaml_text import Text
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import SpecError

_QUERY_INDEX = Var("query", "index")


def read_rule(
    selectors: Selectors, layer_kinds: Iterable[str], text: Text
) -> tuple[Rule, list[Clause]]:
    left, right, causally, where, guard = parse(text, "rule").children
    queries = as_side(selectors.resolve(text, left), "query")
    keys = selectors.resolve(text, right)
    relation = read_where(selectors, text, where, queries, keys, _QUERY_INDEX)
    layers = named_variables(dict.fromkeys(layer_kinds, True), "layer")
    enabled = read_guard(selectors, text, guard, layers)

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


def _names_i(tree: Syntax) -> bool:
    return any(node.children == ["i"] for node in tree.find_data("name"))


def _is_plain_i(comparison: Syntax | None, bound: Syntax) -> bool:
    return comparison is None and bound.data == "name" and _names_i(bound)


def _require_bare_index(text: Text, selector: Syntax) -> None:
    for term in selector.children[0].children:
        name, index, *_ = term.children
        if not (index and _is_plain_i(*index.children)):
            message = f"this rule uses 'i', the query's index, so write '{name}[i]' here"
            raise SpecError(message, place_of(text, term))


def _clauses(rule: Rule, queries: Selection, keys: Selection, causal: bool) -> list[Clause]:
    """Split the key conditions until only plain comparisons tie a key to a query."""
    grouped: dict[tuple[Expr, tuple[Comparison, ...]], dict[str, Expr]] = {}
    for segment, test in keys.items():
        cases = list(islice(_cases(test), limits.CLAUSES_PER_RULE + 1))
        for case in cases:
            on_query = make("all", *(part for part in case if "key" not in scopes(part)))
            on_key = [part for part in case if "key" in scopes(part) and not _reads_both(part)]
            comparisons = tuple(
                dict.fromkeys(_comparison(part) for part in case if _reads_both(part))
            )
            seen = grouped.setdefault((on_query, comparisons), {})
            seen[segment] = make("any", seen.get(segment, False), make("all", *on_key))
        if max(len(cases), len(grouped)) > limits.CLAUSES_PER_RULE:
            message = f"a rule may split into at most {limits.CLAUSES_PER_RULE} cases"
            raise SpecError(message, rule.place)
    order = (CAUSALLY,) if causal else ()
    return [
        Clause(rule, narrowed(queries, on_query), seen, comparisons + order)
        for (on_query, comparisons), seen in grouped.items()
    ]


def _reads_both(test: Expr) -> bool:
    return {"query", "key"} <= scopes(test)


def _cases(test: Expr) -> Iterator[tuple[Expr, ...]]:
    """Conjunctions whose union is `test`. Parts that read one token stay whole."""
    if not isinstance(test, Op) or (test.op != "all" and not _reads_both(test)):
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
