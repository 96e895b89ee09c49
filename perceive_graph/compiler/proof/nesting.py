"""A layout as a tree of numbered units, which is how the solver's facts and graphs walk it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from perceive_graph.compiler.ir.definition import (
    Block,
    Definition,
    Segment,
    param_values,
    segments_in,
)
from perceive_graph.compiler.ir.expr import Expr, Var, variables


@dataclass(eq=False)
class Unit:
    """What one round of a block holds. Segments go by number, and a block is its units."""

    number: int
    around: tuple["Unit", ...]  # outermost first
    count: Expr | None
    is_lone: bool
    segments: range
    block_segments: range
    items: list["int | Sequence[Unit]"] = field(default_factory=list)

    @property
    def depth(self) -> int:
        return len(self.around)

    @property
    def is_mixed(self) -> bool:
        return self.segments != self.block_segments

    @property
    def is_open_inside(self) -> bool:
        """Whether it lies in another unit, and its count may differ from visit to visit."""
        return bool(self.around) and self.count is None

    @property
    def has_own_segment(self) -> bool:
        return any(isinstance(item, int) for item in self.items)


class Nesting:
    def __init__(self, definition: Definition, fixed: Mapping[str, int]) -> None:
        self.depth = definition.nesting
        self.segments: list[Segment] = []
        self.paths: list[tuple[Unit, ...]] = []  # the units around each segment, outermost first
        self.units: list[Unit] = []  # outer ones first
        layout = definition.layout_given(param_values(fixed))
        self.blocks = [self._add(block, ()) for block in layout]
        self.conditions = [test for block in layout for test in block.conditions]

    @property
    def factors(self) -> list[Var]:
        """The open params in counts and lengths that repeat, by which the solver must multiply."""
        counts = (unit.count for unit in self.units if unit.around)
        lengths = (
            bound
            for segment, path in zip(self.segments, self.paths, strict=True)
            if not path[0].is_lone
            for bound in (segment.min_length, segment.max_length)
        )
        return variables(*(expr or 0 for expr in (*counts, *lengths)))

    def block_at(self, segment: int, depth: int) -> list[Unit]:
        """The units of the block that stands around a segment at some depth."""
        members = self.paths[segment][depth].block_segments
        return list(dict.fromkeys(self.paths[member][depth] for member in members))

    def _add(self, block: Block, around: tuple[Unit, ...]) -> list[Unit]:
        members = range(len(self.segments), len(self.segments) + len(block.segments))
        units = []
        for parts in block.units:
            size = len(segments_in(parts))
            own = range(len(self.segments), len(self.segments) + size)
            unit = Unit(len(self.units), around, block.count, block.is_lone, own, members)
            self.units.append(unit)
            units.append(unit)
            for part in parts:
                if isinstance(part, Segment):
                    unit.items.append(len(self.segments))
                    self.segments.append(part)
                    self.paths.append((*around, unit))
                else:
                    unit.items.append(self._add(part, (*around, unit)))
        return units
