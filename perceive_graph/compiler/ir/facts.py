"""What a spec's facts say about the valid tokens of one document.

Binding refuses data that breaks a fact, and proofs assume them.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from perceive_graph.compiler.ir.definition import INDEX_FIELDS, Segment, Tree
from perceive_graph.compiler.ir.expr import Expr, Var, make


class PairFact(NamedTuple):
    """Holds for any two tokens of these segments, where `key` stands before `query`."""

    segments: tuple[str, ...]
    test: Expr


def token_facts(segment: Segment) -> Expr:
    """What holds for each token of the segment, read as `key`."""
    tests = []
    for fact in segment.facts:
        if fact.minimum is not None:
            tests.append(make(">=", Var("key", fact.field), fact.minimum))
        if fact.maximum is not None:
            tests.append(make("<=", Var("key", fact.field), fact.maximum))
    return make("all", *tests)


def pair_facts(segments: Collection[Segment]) -> list[PairFact]:
    in_other_span = make("any", *(_compare(index, "!=") for index in INDEX_FIELDS))
    found = [
        PairFact((segment.name,), make("any", in_other_span, _compare(name, "==")))
        for segment in segments
        for name in (fact.field for fact in segment.facts if fact.per_span)
    ]
    for name, among in rising_fields(segments).items():
        found.append(PairFact(among, _compare(name, "<=")))
    for tree, among in forests(segments).items():
        found.append(PairFact(among, _ancestors_come_first(tree)))
    return found


def rising_fields(segments: Iterable[Segment]) -> dict[str, tuple[str, ...]]:
    """For each field, the segments over whose tokens it never falls."""
    found: dict[str, tuple[str, ...]] = {}
    for segment in segments:
        for fact in segment.facts:
            if fact.rising:
                found[fact.field] = (*found.get(fact.field, ()), segment.name)
    return found


def forests(segments: Iterable[Segment]) -> dict[Tree, tuple[str, ...]]:
    """For each tree fact, the segments whose tokens are its nodes."""
    found: dict[Tree, tuple[str, ...]] = {}
    for segment in segments:
        if segment.tree:
            found[segment.tree] = (*found.get(segment.tree, ()), segment.name)
    return found


def _ancestors_come_first(tree: Tree) -> Expr:
    """Binding also tests that a token's ancestors form one path. No proof needs that."""
    key_is_above = make("all", _compare(tree.enter, "<="), _compare(tree.exit, ">="))
    query_is_above = make("all", _compare(tree.enter, ">="), _compare(tree.exit, "<="))
    tests = [make("any", key_is_above, make("not", query_is_above))]
    if tree.depth:
        tests.append(make("any", make("not", key_is_above), _compare(tree.depth, "<")))
    return make("all", *tests)


def _compare(field: str, op: str) -> Expr:
    return make(op, Var("key", field), Var("query", field))
