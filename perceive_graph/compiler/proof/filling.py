"""Gives the tokens of a sample the tags and attrs that the spec's facts ask for."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from perceive_graph.compiler.ir.definition import Definition, Fact, Tree
from perceive_graph.compiler.ir.facts import forests
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.lowering.facts import require_facts
from perceive_graph.compiler.lowering.tokens import UNBOUNDED, Tokens
from perceive_graph.compiler.proof.document import Document, by_position
from perceive_graph.compiler.proof.places import Span
from perceive_graph.compiler.solver.solver import Undecided
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError

Fields = Mapping[str, Mapping[int, int]]  # values of tags and attrs, by position


def has_facts(definition: Definition) -> bool:
    return any(segment.facts or segment.tree for segment in definition.segments.values())


def sample(instance: Instance, spans: Sequence[Span], given: Fields) -> Document:
    """A document with the given values, and elsewhere the plainest that meet the facts.

    `Undecided` if those that it tries do not: it goes through the test that binding makes.
    """
    if not has_facts(instance.definition):
        return Document(instance, spans, without_zeros(given))
    columns = _plainest(instance, Document(instance, spans, {}).tokens, given)
    fields = {name: by_position(column) for name, column in columns.items()}
    document = Document(instance, spans, without_zeros(fields))
    try:
        require_facts(instance, document.tokens)
    except BindError:
        raise Undecided("no values were found for its tags and attrs that meet the facts") from None
    return document


def without_zeros(fields: Fields) -> dict[str, dict[int, int]]:
    kept = {name: {pos: v for pos, v in values.items() if v} for name, values in fields.items()}
    return {name: values for name, values in kept.items() if values}


def is_among(instance: Instance, tokens: Tokens, segments: Iterable[str]) -> Array:
    ids = instance.definition.segment_ids
    return np.isin(tokens.segment[0], [ids[name] for name in segments])


def within_facts(
    instance: Instance, tokens: Tokens, name: str, wish: Array, given: Fields
) -> Array:
    """A field's values, each as near to the wish as the facts and the given values leave it."""
    low, high = np.zeros((2, tokens.shape[1]), np.int64)
    is_rising, is_per_span = np.zeros((2, len(low)), bool)
    for segment in instance.segments.values():
        own = is_among(instance, tokens, [segment.name])
        if name in segment.fields:
            low[own], high[own] = (0, 1) if name in segment.tags else (-UNBOUNDED, UNBOUNDED)
        for fact in (fact for fact in segment.facts if fact.field == name):
            for column, bound in (low, fact.minimum), (high, fact.maximum):
                if bound is not None:
                    column[own] = min(max(instance.value(bound), -UNBOUNDED), UNBOUNDED)
            is_rising[own], is_per_span[own] = fact.rising, fact.per_span
    for pos, value in given.get(name, {}).items():
        low[pos] = high[pos] = value
    widths = tokens.widths[tokens.widths > 0]
    for column, tightest in (low, np.maximum), (high, np.minimum):
        of_span = tightest.reduceat(column, widths.cumsum() - widths).repeat(widths)
        column[is_per_span] = of_span[is_per_span]
    low[is_rising] = np.maximum.accumulate(low[is_rising])
    high[is_rising] = np.minimum.accumulate(high[is_rising][::-1])[::-1]
    values: Array = np.clip(wish, low, high).astype(wish.dtype)
    return values


def _plainest(instance: Instance, tokens: Tokens, given: Fields) -> dict[str, Array]:
    definition = instance.definition
    wishes = {
        name: np.zeros(tokens.shape[1], np.int64) for name in (*definition.tags, *definition.attrs)
    }
    for tree, names in forests(instance.segments.values()).items():
        nodes = is_among(instance, tokens, names)
        facts = [fact for name in names for fact in instance.segments[name].facts]
        for name, column in _leaves(tree, facts, tokens, given).items():
            wishes[name][nodes] = column[nodes]
    return {name: within_facts(instance, tokens, name, wishes[name], given) for name in wishes}


def _leaves(tree: Tree, facts: list[Fact], tokens: Tokens, given: Fields) -> dict[str, Array]:
    """Values that make each token a leaf, or each span a branch, apart from the given nodes."""

    def beyond(name: str) -> int:
        return 1 + max(given.get(name, {}).values(), default=-1)

    pos, offset = tokens.pos[0], tokens.offset[0]
    if any(fact.per_span and fact.field in (tree.enter, tree.exit) for fact in facts):
        first, last = pos - offset, tokens.spread(tokens.stops)[0] - 1
    else:
        first = last = pos
    if tree.enter == "pos":
        values = {tree.exit: last}
    elif tree.enter == "index":
        values = {tree.exit: tokens.index[0]}
    else:
        numbers = max(beyond(tree.enter), beyond(tree.exit)) + first
        values = {tree.enter: numbers, tree.exit: numbers}
    if tree.depth:
        values[tree.depth] = beyond(tree.depth) + (offset if tree.enter == "index" else pos - first)
    return values
