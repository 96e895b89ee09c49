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
        is_member = tokens.spread(is_among[tokens.spans.segment]) & tokens.valid
        self._at = np.flatnonzero(is_member)  # counted through all items

    def has(self, field: str) -> bool:
        return field in self._tokens.fields

    def values(self, field: str) -> Array:
        return self._own(self._tokens.column(field)).astype(np.int64, copy=False)

    def opens_span(self) -> Array:
        return self._opens(np.ones(len(self._tokens.spans.segment), bool))

    def opens_document(self) -> Array:
        heads = self._tokens.spans.document_head
        return self._opens(heads == np.arange(len(heads)))

    def name(self, member: int) -> str:
        return f"token {self._at[member] % self._tokens.shape[1]}"

    def fail(self, member: int, cause: str, fact: str) -> NoReturn:
        place = f"item {self._at[member] // self._tokens.shape[1]}, {self.name(member)}"
        segment = self._names[self._own(self._tokens.segment)[member]]
        raise BindError(f"{place}: {cause}, which breaks `{fact}` of '{segment}'")

    def _own(self, column: Array) -> Array:
        if column.shape != self._tokens.shape:
            column = np.broadcast_to(column, self._tokens.shape)
        own: Array = column.take(self._at)
        return own

    def _opens(self, is_chosen: Array) -> Array:
        """Which members are the first since the start of one of the chosen spans."""
        tokens = self._tokens
        starts = (tokens.widths.cumsum() - tokens.widths)[is_chosen]
        if tokens.spans.rows == 1:  # then each item has these spans
            starts = starts + np.arange(tokens.shape[0])[:, None] * tokens.shape[1]
        opens = np.zeros(len(self._at) + 1, bool)
        opens[self._at.searchsorted(starts)] = True
        return opens[:-1]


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
    """A token is above another if it is entered no later and left no sooner."""
    opens, leave = members.opens_document(), members.values(tree.exit)
    if tree.enter == "pos":
        entered = np.arange(len(leave))
    else:
        entered = np.lexsort((-leave, members.values(tree.enter), opens.cumsum()))
    # Tokens that are entered in a row and left together are a path, which can stand as one node.
    (heads,) = changes(leave[entered], heads=opens).nonzero()
    forest = _Forest(opens[heads].cumsum(), leave[entered[heads]])
    if crossing := forest.crossing():
        one, other, below_both = entered[heads[crossing]]
        both = f"{members.name(one)} and {members.name(other)}"
        members.fail(below_both, f"{both} are above it, but not in one path", "tree")

    # Each token's parent is the one before it on its path, or the end of the path above.
    parents, children = forest.edges()
    above = np.arange(-1, len(entered) - 1)
    above[heads[children]] = heads[parents + 1] - 1
    parent, has_parent = entered[above], np.ones(len(entered), bool)
    has_parent[heads] = forest.level > 0
    if at := first_true(has_parent & (entered < parent)):
        cause = f"it stands before its parent, {members.name(parent[at])}"
        members.fail(entered[at], cause, "tree")
    if tree.depth and members.has(tree.depth):
        depth = members.values(tree.depth)
        if at := first_true(has_parent & (depth[entered] <= depth[parent])):
            of_parent = f"that of its parent, {members.name(parent[at])}, is {depth[parent[at]]}"
            cause = f"'{tree.depth}' is {depth[entered[at]]} and {of_parent}"
            members.fail(entered[at], cause, "tree")


class _Forest:
    """Nodes in the order in which they are entered. One is above a later one that is left first."""

    def __init__(self, document: Array, leave: Array) -> None:
        nodes = np.arange(len(leave))
        self._left = np.empty_like(nodes)  # for each node, how many are left before it
        self._left[np.lexsort((-nodes, leave, document))] = nodes
        # The same when it is entered, which is the least of that over it and all later nodes.
        self._left_at_entry = np.minimum.accumulate(np.append(self._left, len(nodes))[::-1])[::-1]
        self.level = nodes - self._left_at_entry[:-1]  # the number of its ancestors

    def crossing(self) -> list[int]:
        """Two nodes that are not in one path and a third below both, if there are such."""
        # The nodes that are left from a node's entry to its exit are its subtree. They must
        # follow it without a gap, so that all nodes past them are left after it.
        left = self._left
        past_subtree = np.minimum(self.level + left + 1, len(left))
        if not (at := first_true(self._left_at_entry[past_subtree] < left)):
            return []
        (one,) = at
        other = one + int((left[one:] > left[one]).argmax())
        return [one, other, other + int((left[other:] < left[one]).argmax())]

    def edges(self) -> tuple[Array, Array]:
        """Parents, and their children."""
        level = self.level
        children = level.argsort(kind="stable")[np.count_nonzero(level == 0) :]
        # On one level, a first child follows its parent, and the others follow their siblings.
        is_first = level[children - 1] < level[children]
        first_sibling = children[np.maximum.accumulate(np.arange(len(children)) * is_first)]
        return first_sibling - 1, children
