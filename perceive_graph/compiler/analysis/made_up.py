"""Tags and attrs for an example whose words leave them out. They keep to the spec's facts."""

from collections.abc import Container, Iterable
from typing import NamedTuple

import numpy as np

from perceive_graph.compiler.ir.definition import Fact, Tree
from perceive_graph.compiler.ir.facts import forests
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.support.arrays import Array, widths_from


class Columns(NamedTuple):
    """What stands in each column of an example."""

    segment: Array
    outer_index: Array
    offset: Array
    span_length: Array


def made_up_fields(instance: Instance, columns: Columns, given: Container[str]) -> dict[str, Array]:
    """Each field at each column. It means nothing where a segment does not declare the field."""
    definition = instance.definition
    fields = {
        name: _field(instance, name, columns) for name in (*definition.tags, *definition.attrs)
    }
    for tree, segments in forests(instance.segments.values()).items():
        inside = _is_among(instance, columns, segments).nonzero()[0]
        numbers = _tree(instance, tree, columns, inside)
        if tree.depth and (tree.enter in given or tree.exit in given):
            numbers[tree.depth] = np.arange(len(inside))  # this fits any tree
        for name in numbers.keys() & fields.keys():
            fields[name][inside] = numbers[name]
    return fields


def _is_among(instance: Instance, columns: Columns, segments: Iterable[str]) -> Array:
    return np.isin(columns.segment, [instance.definition.segment_ids[name] for name in segments])


def _facts(instance: Instance, field: str) -> dict[str, Fact]:
    segments = instance.segments.values()
    return {each.name: fact for each in segments for fact in each.facts if fact.field == field}


def _field(instance: Instance, name: str, columns: Columns) -> Array:
    facts = _facts(instance, name)
    per_span = any(fact.per_span for fact in facts.values())
    rising = any(fact.rising for fact in facts.values())
    counter = columns.offset
    if per_span or rising:
        steps = _is_among(instance, columns, facts)
        counter = (steps & (columns.offset == 0) if per_span else steps).cumsum() - 1
    if name in instance.definition.tags:
        if rising:
            return np.asarray(counter > counter.max(initial=0) // 2)
        return np.asarray(counter % 2 == 1 if per_span else counter >= columns.span_length // 2)
    lows = [instance.value(fact.minimum) for fact in facts.values() if fact.minimum is not None]
    highs = [instance.value(fact.maximum) for fact in facts.values() if fact.maximum is not None]
    low = max(lows, default=0)
    if highs:
        room = max(0, min(highs) - low)
        counter = np.minimum(counter, room) if rising else counter % (room + 1)
    values: Array = low + counter
    for segment, fact in facts.items():  # the segments' ranges may have no value in common
        if fact.maximum is not None:
            own = _is_among(instance, columns, [segment])
            values[own] = np.minimum(values[own], instance.value(fact.maximum))
    return values


def _tree(instance: Instance, tree: Tree, columns: Columns, inside: Array) -> dict[str, Array]:
    """A binary tree in depth-first order. A node is a token, or the tokens that must be alike."""
    facts = [*_facts(instance, tree.enter).values(), *_facts(instance, tree.exit).values()]
    if tree.enter == "index":
        opens = np.diff(columns.outer_index[inside], prepend=-1) != 0
    elif any(fact.per_span for fact in facts):
        opens = columns.offset[inside] == 0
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
    enter = {"pos": inside, "index": columns.outer_index[inside]}.get(tree.enter, node)
    numbers = {tree.enter: enter, tree.exit: enter[(starts + widths - 1)[last_below[node]]]}
    if tree.depth:
        numbers[tree.depth] = tokens_above[node] + np.arange(len(inside)) - starts[node]
    return numbers
