"""A definition with a value for every param."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral

from perceive_graph.compiler.ir.definition import (
    Block,
    Clause,
    Definition,
    Param,
    Segment,
    blocks_around,
    param_values,
    segments_in,
)
from perceive_graph.compiler.ir.expr import Expr, Var, substitute, variables
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import Place, SpecError, unknown


@dataclass(frozen=True, eq=False)
class Instance:
    definition: Definition
    params: Mapping[str, int]

    @cached_property
    def values(self) -> dict[Var, Expr]:
        return param_values(self.params)

    @cached_property
    def layout(self) -> tuple[Block, ...]:
        """The layout, in which every count and length is an integer or None."""
        return self.definition.layout_given(self.values)

    @cached_property
    def segments(self) -> dict[str, Segment]:
        return segments_in(self.layout)

    @cached_property
    def blocks_around(self) -> dict[str, tuple[Block, ...]]:
        return blocks_around(self.layout)

    @cached_property
    def lengths(self) -> dict[str, tuple[int, int | None]]:
        """The fewest and most valid tokens in a span of each segment."""
        return {
            name: (self.value(s.min_length), self.optional(s.max_length))
            for name, s in self.segments.items()
        }

    @cached_property
    def fixed_rounds(self) -> dict[str, int]:
        """For each segment, the product of the fixed counts around it."""
        return {
            name: math.prod(self.value(block.count) for block in blocks if block.count is not None)
            for name, blocks in self.blocks_around.items()
        }

    @cached_property
    def fields_read(self) -> frozenset[str]:
        """The tags and attrs that must be bound: those that the mask or a proof depends on."""
        clauses = self.definition.clauses_in_any_layer(self.params)
        read = {var.name for clause in clauses for var in variables(*clause.exprs)}
        for segment in self.segments.values():
            read.update(fact.field for fact in segment.facts)
            if segment.tree:  # a depth can be left out, since every forest has one that fits
                read.update((segment.tree.enter, segment.tree.exit))
        return frozenset(read & {*self.definition.tags, *self.definition.attrs})

    @cached_property
    def meaning(self) -> tuple[object, ...]:
        """Equal for two instances of one layout and the same clauses, wherever they were read."""
        definition = self.definition
        clauses = [
            (kind, clause.queries, clause.keys, clause.comparisons)
            for kind in definition.kinds
            for clause in self.clauses(*kind)
        ]
        patterns = definition.layers, definition.depth, definition.heads
        return list(map(_without_places, self.layout)), clauses, patterns, definition.self_edges

    def clauses(self, layer: str | None = None, head: str | None = None) -> list[Clause]:
        """The clauses in force in one kind of mask. With no `head`, those of any head."""
        return self.definition.clauses_given(self.params, layer, head)

    def with_segments(self, changed: Mapping[str, Segment]) -> "Instance":
        """The instance with some of its definition's segments replaced."""
        layout = tuple(
            block.with_segments(lambda each: changed.get(each.name, each))
            for block in self.definition.layout
        )
        return Instance(replace(self.definition, layout=layout), self.params)

    def value(self, expr: Expr) -> int:
        value = substitute(expr, self.values)
        assert isinstance(value, int)
        return value

    def optional(self, expr: Expr | None) -> int | None:
        return None if expr is None else self.value(expr)


def instantiate(definition: Definition, fixed: Mapping[str, object]) -> Instance:
    """The definition at the given params and the defaults of the others, all within bounds."""
    try:
        return _within_bounds(definition, fixed)
    except ZeroDivisionError:  # a divisor is proved not to be 0 only at params that fit the layout
        raise SpecError(f"{definition.name}: these params make a divisor 0") from None


def _within_bounds(definition: Definition, fixed: Mapping[str, object]) -> Instance:
    for name in fixed:
        if name not in definition.params:
            raise SpecError(f"{definition.name}: {unknown('param', name, definition.params)}")
    params: dict[str, int] = {}
    for name, param in definition.params.items():
        value = _typed(param, fixed.get(name, param.default))
        earlier = Instance(definition, params)
        low, high = earlier.value(param.minimum), earlier.optional(param.maximum)
        high = limits.INTEGER if high is None else min(high, limits.INTEGER)
        if not low <= value <= high:
            bound = f"at least {low}" if value < low else f"at most {high}"
            origin = "" if name in fixed else " by default"
            raise SpecError(f"'{name}' is {value}{origin}, but must be {bound}", param.place)
        params[name] = value
    instance = Instance(definition, params)
    for block in (inner for outer in instance.layout for inner in outer.blocks):
        count = instance.value(block.count or 0)
        _require_between("a repeat count", count, limits.REPEAT_COUNT, block.place)
    for segment in instance.segments.values():
        rounds = instance.fixed_rounds[segment.name]
        what = f"the product of the counts around '{segment.name}'"
        _require_between(what, rounds, limits.REPEAT_COUNT, segment.place)
        _require_possible_facts(segment)
    for name, (shortest, longest) in instance.lengths.items():
        most = limits.INTEGER if longest is None or longest == shortest else longest
        _require_between(
            f"the least length of '{name}'", shortest, most, instance.segments[name].place
        )
    return instance


def _without_places(part: Segment | Block) -> object:
    if isinstance(part, Segment):
        return vars(part) | {"place": None}
    return part.count, [list(map(_without_places, unit)) for unit in part.units]


def _require_possible_facts(segment: Segment) -> None:
    for name, low, high, *_ in segment.facts:
        if isinstance(low, int) and isinstance(high, int) and low > high:
            message = f"the min of '{name}' is {low:,}, which is above its max of {high:,}"
            raise SpecError(message, segment.place)


def _typed(param: Param, value: object) -> int:
    if param.is_flag and isinstance(value, bool):
        return value
    if not param.is_flag and isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    expected = "true or false" if param.is_flag else "an integer"
    raise SpecError(f"'{param.name}' must be {expected}, not {value!r}", param.place)


def _require_between(what: str, value: int, most: int, place: Place) -> None:
    if not 0 <= value <= most:
        raise SpecError(f"{what} must lie between 0 and {most:,}, but is {value:,}", place)
