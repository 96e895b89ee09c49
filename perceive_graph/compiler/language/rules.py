"""From the text of a rule to its clauses."""

from collections.abc import Iterator, Mapping
from itertools import islice

from perceive_graph.compiler.ir.definition import (
    CAUSALLY,
    LAST_FIELDS,
    Clause,
    Comparison,
    Rule,
    Selection,
    as_side,
    index_field,
    narrowed,
    select_given,
)
from perceive_graph.compiler.ir.expr import (
    CHECK_INDEX,
    MIRRORED,
    Expr,
    Op,
    Var,
    condition,
    make,
    scopes,
    variables,
)
from perceive_graph.compiler.language.index_names import IndexNames
from perceive_graph.compiler.language.parser import parse
from perceive_graph.compiler.language.rearranging import reads_both
from perceive_graph.compiler.language.selectors import Selectors
from perceive_graph.compiler.language.where import read_where
from perceive_graph.compiler.language.yaml_text import Text
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import SpecError


def read_rule(
    selectors: Selectors, kinds: Mapping[str, Expr], text: Text
) -> tuple[Rule, list[Clause]]:
    """`kinds` holds the flag of each kind of layer and of head."""
    tree = parse(text, "rule")
    left, right, causally, where, guard = tree.children
    names = IndexNames(text, tree, selectors.scope.names, kinds)
    depths = {"i": 0, **names.depths}
    for name in depths:
        names.require_one_meaning(name, name in names.used, selectors.is_nested)
    indices = {name: Var("query", index_field(depth)) for name, depth in depths.items()}
    selectors = selectors.with_names(indices)
    queries = as_side(selectors.resolve(text, left), "query")
    keys = selectors.resolve(text, right)
    relation = read_where(selectors, text, where, queries, keys)
    enabled = condition(selectors.scope.with_names(kinds).resolve(text, guard)) if guard else True

    used = variables(*queries.values(), *keys.values())
    for var in used:
        if var.scope == "last" or var.name in LAST_FIELDS:
            subject = f"'{var.name}'" if var.scope == "last" else "this inner round"
            message = (
                f"a rule may use 'last' only where params fix the count, and {subject} "
                "comes any number of times: a later span would change earlier rows"
            )
            raise SpecError(message, text.place)
    if CHECK_INDEX in used:  # a group has brought it
        names.require_one_meaning("i", is_used=True, is_nested=selectors.is_nested)

    own_index = {CHECK_INDEX: indices["i"]}
    queries = select_given(narrowed(queries, enabled), own_index)
    keys = select_given(narrowed(keys, relation), own_index)
    rule = Rule(" ".join(text.split()), text.place)
    return rule, _clauses(rule, queries, keys, causal=bool(causally))


def _clauses(rule: Rule, queries: Selection, keys: Selection, causal: bool) -> list[Clause]:
    """Split the key conditions until only plain comparisons tie a key to a query."""
    grouped: dict[tuple[Expr, tuple[Comparison, ...]], dict[str, Expr]] = {}
    for segment, test in keys.items():
        cases = list(islice(_cases(test), limits.CLAUSES_PER_RULE + 1))
        for case in cases:
            on_query = make("all", *(part for part in case if "key" not in scopes(part)))
            on_key = [part for part in case if "key" in scopes(part) and not reads_both(part)]
            comparisons = tuple(
                dict.fromkeys(_comparison(part) for part in case if reads_both(part))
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


def _cases(test: Expr) -> Iterator[tuple[Expr, ...]]:
    """Conjunctions whose union is `test`. Parts that read one token stay whole."""
    if not isinstance(test, Op) or (test.op != "all" and not reads_both(test)):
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
