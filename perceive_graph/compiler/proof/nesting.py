"""A layout as numbered units, which is how the solver's facts speak of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from perceive_graph.compiler.ir.definition import (
    Block,
    Definition,
    Segment,
    param_values,
    segments_in,
)
from perceive_graph.compiler.ir.expr import Expr


@dataclass(eq=False)
class Unit:
    """What one round of a block holds. Segments go by number."""

    number: int
    around: tuple["Unit", ...]  # outermost first
    count: Expr | None
    is_lone: bool
    segments: range
    block_segments: range
    own_segments: list[int] = field(default_factory=list)  # those outside its inner blocks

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


class Nesting:
    def __init__(self, definition: Definition, fixed: Mapping[str, int]) -> None:
        self.depth = definition.nesting
        self.segments: list[Segment] = []
        self.paths: list[tuple[Unit, ...]] = []  # the units around each segment, outermost first
        self.units: list[Unit] = []  # outer ones first
        layout = definition.layout_given(param_values(fixed))
        for block in layout:
            self._add(block, ())
        self.conditions = [test for block in layout for test in block.conditions]

    def block_at(self, segment: int, depth: int) -> list[Unit]:
        """The units of the block that stands around a segment at some depth."""
        members = self.paths[segment][depth].block_segments
        return list(dict.fromkeys(self.paths[member][depth] for member in members))

    def _add(self, block: Block, around: tuple[Unit, ...]) -> None:
        members = range(len(self.segments), len(self.segments) + len(block.segments))
        for parts in block.units:
            size = len(segments_in(parts))
            own = range(len(self.segments), len(self.segments) + size)
            unit = Unit(len(self.units), around, block.count, block.is_lone, own, members)
            self.units.append(unit)
            for part in parts:
                if isinstance(part, Segment):
                    unit.own_segments.append(len(self.segments))
                    self.segments.append(part)
                    self.paths.append((*around, unit))
                else:
                    self._add(part, (*around, unit))
