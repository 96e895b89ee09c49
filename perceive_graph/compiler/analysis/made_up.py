"""Tags and attrs for an example whose words leave them out.

A proof's samples have the plainest values. These vary, so that a picture shows what the rules do.
"""

from collections.abc import Container

import numpy as np

from perceive_graph.compiler.ir.definition import Fact, Tree
from perceive_graph.compiler.ir.facts import forests
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.lowering.tokens import Tokens
from perceive_graph.compiler.proof.filling import is_among, within_facts
from perceive_graph.compiler.support.arrays import Array, widths_from


def made_up_fields(
    instance: Instance, tokens: Tokens, lengths: Array, given: Container[str]
) -> dict[str, Array]:
    """Each field at each column of one row, whose spans have these `lengths` without padding."""
    definition = instance.definition
    fields = {
        name: _field(instance, name, tokens, lengths)
        for name in (*definition.tags, *definition.attrs)
    }
    for tree, segments in forests(instance.segments.values()).items():
        inside = is_among(instance, tokens, segments).nonzero()[0]
        numbers = _tree(instance, tree, tokens, inside)
        if tree.depth and (tree.enter in given or tree.exit in given):
            numbers[tree.depth] = np.arange(len(inside))  # this fits any tree
        for name in numbers.keys() & fields.keys():
            fields[name][inside] = numbers[name]
    return {name: within_facts(instance, tokens, name, fields[name], {}) for name in fields}


def _facts(instance: Instance, field: str) -> dict[str, Fact]:
    segments = instance.segments.values()
    return {each.name: fact for each in segments for fact in each.facts if fact.field == field}


def _field(instance: Instance, name: str, tokens: Tokens, lengths: Array) -> Array:
    facts = _facts(instance, name)
    per_span = any(fact.per_span for fact in facts.values())
    rising = any(fact.rising for fact in facts.values())
    counter = tokens.offset[0]
    if per_span or rising:
        steps = is_among(instance, tokens, facts)
        counter = (steps & (tokens.offset[0] == 0) if per_span else steps).cumsum() - 1
    if name in instance.definition.tags:
        if rising:
            return np.asarray(counter > counter.max(initial=0) // 2)
        if per_span:
            return np.asarray(counter % 2 == 1)
        return np.asarray(counter >= tokens.spread(lengths)[0] // 2)
    lows = [instance.value(fact.minimum) for fact in facts.values() if fact.minimum is not None]
    highs = [instance.value(fact.maximum) for fact in facts.values() if fact.maximum is not None]
    low = max(lows, default=0)
    if highs:
        room = max(0, min(highs) - low)
        counter = np.minimum(counter, room) if rising else counter % (room + 1)
    return np.asarray(low + counter)


def _tree(instance: Instance, tree: Tree, tokens: Tokens, inside: Array) -> dict[str, Array]:
    """A binary tree in depth-first order. A node is a token, or the tokens that must be alike."""
    facts = [*_facts(instance, tree.enter).values(), *_facts(instance, tree.exit).values()]
    if tree.enter == "index":
        opens = np.diff(tokens.index[0, inside], prepend=-1) != 0
    elif any(fact.per_span for fact in facts):
        opens = tokens.offset[0, inside] == 0
    else:
        opens = np.ones(len(inside), bool)
    starts, node = opens.nonzero()[0], opens.cumsum() - 1
    widths = widths_from(starts, len(inside))
    last_below, tokens_above = np.zeros((2, len(starts)), int)
    subtrees = [(0, len(starts) - 1, 0)]
    while subtrees:
        root, last, above = subtrees.pop()
        if root <= last:
            last_below[root], tokens_above[root] = last, above
            middle, above = (root + last + 1) // 2, above + widths[root]
            subtrees += [(root + 1, middle, above), (middle + 1, last, above)]
    enter = {"pos": inside, "index": tokens.index[0, inside]}.get(tree.enter, node)
    numbers = {tree.enter: enter, tree.exit: enter[(starts + widths - 1)[last_below[node]]]}
    if tree.depth:
        numbers[tree.depth] = tokens_above[node] + np.arange(len(inside)) - starts[node]
    return numbers
