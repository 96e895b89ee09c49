"""Refuses tags and attrs that break a fact of the spec, since its proofs assume the facts."""

from collections.abc import Collection
from typing import NoReturn

import numpy as np

from perceive_graph.compiler.ir.definition import Fact, Tree
from perceive_graph.compiler.ir.facts import forests, rising_fields
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.lowering.tokens import Tokens
from perceive_graph.compiler.support.arrays import Array, changes, first_true
from perceive_graph.compiler.support.errors import BindError


def require_facts(instance: Instance, tokens: Tokens) -> None:
    segments = instance.segments.values()
    for segment in segments:
        if segment.facts:
            members = _Members(instance, tokens, [segment.name])
            for fact in segment.facts:
                _require_of_segment(fact, members)
    for field, among in rising_fields(segments).items():
        _require_rising(field, _Members(instance, tokens, among))
    for tree, among in forests(segments).items():
        _require_forest(tree, _Members(instance, tokens, among))


class _Members:
    """The valid tokens of some segments, through all items."""

    def __init__(self, instance: Instance, tokens: Tokens, among: Collection[str]) -> None:
        self._tokens, self._names = tokens, list(instance.segments)
        is_among = np.array([name in among for name in self._names] + [False])
        self._is_member = tokens.spread(is_among[tokens.spans.segment]) & tokens.valid

    def has(self, field: str) -> bool:
        return field in self._tokens.fields

    def values(self, field: str) -> Array:
        return self._own(self._tokens.column(field)).astype(np.int64, copy=False)

    def opens_span(self) -> Array:
        return self._opens(np.arange(len(self._tokens.spans.segment)))

    def opens_document(self) -> Array:
        return self._opens(self._tokens.spans.document)

    def name(self, member: int) -> str:
        return f"token {np.argwhere(self._is_member)[member, 1]}"

    def fail(self, member: int, cause: str, fact: str) -> NoReturn:
        item, token = np.argwhere(self._is_member)[member]
        segment = self._names[self._own(self._tokens.segment)[member]]
        raise BindError(
            f"item {item}, token {token}: {cause}, which breaks `{fact}` of '{segment}'"
        )

    def _own(self, column: Array) -> Array:
        own: Array = np.broadcast_to(column, self._is_member.shape)[self._is_member]
        return own

    def _opens(self, by_span: Array) -> Array:
        """Which members differ from the one before in their item, or in their span's label."""
        counts = self._is_member.sum(axis=1)
        opens_item = np.zeros(counts.sum(), bool)
        opens_item[(counts.cumsum() - counts)[counts > 0]] = True
        return changes(self._own(self._tokens.spread(by_span)), heads=opens_item)


def _require_of_segment(fact: Fact, members: _Members) -> None:
    field, values = fact.field, members.values(fact.field)
    if isinstance(fact.minimum, int) and (at := first_true(values < fact.minimum)):
        members.fail(at[0], f"'{field}' is {values[at]}", f"min: {fact.minimum}")
    if isinstance(fact.maximum, int) and (at := first_true(values > fact.maximum)):
        members.fail(at[0], f"'{field}' is {values[at]}", f"max: {fact.maximum}")
    if fact.per_span and (at := first_true((np.diff(values) != 0) & ~members.opens_span()[1:])):
        (before,) = at
        cause = f"'{field}' changes from {values[before]} to {values[before + 1]} within a span"
        members.fail(before + 1, cause, "per: span")


def _require_rising(field: str, members: _Members) -> None:
    values = members.values(field)
    if at := first_true((np.diff(values) < 0) & ~members.opens_document()[1:]):
        (before,) = at
        cause = f"'{field}' falls from {values[before]} to {values[before + 1]}"
        members.fail(before + 1, cause, "rising: true")


def _require_forest(tree: Tree, members: _Members) -> None:
    """A token is above another if it is entered no later and left no sooner.

    Nodes are numbered in the order in which they are entered. Then one is above a later one just
    if it is left after it.
    """
    document = members.opens_document().cumsum()
    enter, leave = members.values(tree.enter), members.values(tree.exit)
    member_of = np.lexsort((-leave, enter, document))
    count = len(member_of)
    nodes = np.arange(count)
    left = np.empty(count, np.int64)  # the order in which they are left
    left[nodes[::-1][np.lexsort((leave[member_of][::-1], document[::-1]))]] = nodes

    # In a forest, the nodes that are left from a node's entry to its exit are its subtree. They
    # follow it without a gap, and all later nodes are left after it.
    left_before_entry = np.minimum.accumulate(np.append(left, count)[::-1])[::-1]
    past_subtree = (nodes + left - left_before_entry[:-1] + 1).clip(max=count)
    if at := first_true(left_before_entry[past_subtree] < left):
        (one,) = at
        other = one + (left[one:] > left[one]).argmax()
        below_both = other + (left[other:] < left[one]).argmax()
        both = f"{members.name(member_of[one])} and {members.name(member_of[other])}"
        members.fail(member_of[below_both], f"{both} are above it, but not in one path", "tree")

    parent, child = (member_of[each] for each in _edges(nodes - left_before_entry[:-1]))
    if at := first_true(child < parent):
        members.fail(child[at], f"it stands before its parent, {members.name(parent[at])}", "tree")
    if tree.depth and members.has(tree.depth):
        depth = members.values(tree.depth)
        if at := first_true(depth[child] <= depth[parent]):
            of_parent = f"that of its parent, {members.name(parent[at])}, is {depth[parent[at]]}"
            members.fail(child[at], f"'{tree.depth}' is {depth[child[at]]} and {of_parent}", "tree")


def _edges(level: Array) -> tuple[Array, Array]:
    """Each parent and child, from the number of ancestors of each node in depth-first order."""
    by_level = level.argsort(kind="stable")
    children = by_level[np.count_nonzero(level == 0) :]
    # On one level, a first child follows its parent, and the others follow their siblings.
    is_first = level[children - 1] < level[children]
    first_sibling = children[np.maximum.accumulate(np.arange(len(children)) * is_first)]
    return first_sibling - 1, children
