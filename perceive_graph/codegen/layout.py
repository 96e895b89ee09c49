"""The lines of a module's `_layout`, and which parts of binding the layout calls for."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from perceive_graph.codegen.spelling import Speller, string, strings, tuple_of
from perceive_graph.compiler.ir.definition import Block, Segment, segments_in
from perceive_graph.compiler.ir.expr import Expr, scopes

_LOOP_NAMES = "ijkn"  # one for each depth


@dataclass(frozen=True)
class Layout:
    """A table of blocks serves flat data side by side. Otherwise loops list the spans."""

    spell: Speller
    labelled: bool

    @property
    def depth(self) -> int:
        return self.spell.definition.nesting

    @property
    def is_table(self) -> bool:
        return not self.labelled and self.depth == 1

    @cached_property
    def blocks(self) -> list[Block]:
        """The repeats and mixes at all depths."""
        layout = self.spell.definition.layout
        return [block for top in layout if not top.is_lone for block in top.blocks]

    @property
    def has_single(self) -> bool:
        return any(block.is_lone for block in self.spell.definition.layout)

    @property
    def has_open(self) -> bool:
        return any(block.count is None for block in self.blocks)

    @property
    def counts_read_params(self) -> bool:
        return any(scopes(block.count or 0) for block in self.blocks)

    @property
    def has_bounds(self) -> bool:
        segments = self.spell.definition.segments.values()
        return any(each.min_length != 0 or each.max_length is not None for each in segments)

    @property
    def has_optional_rounds(self) -> bool:
        return any(map(_has_optional_rounds, self.blocks))

    @property
    def may_lack_rounds(self) -> bool:
        """Whether an open block holds one whose count may be 0, so that some spans fit nowhere."""
        open_blocks = (block for block in self.blocks if block.count is None)
        counts = (inner.count for block in open_blocks for inner in block.blocks)
        return any(count is not None and not _is_positive(count) for count in counts)

    @property
    def needs_rounds(self) -> bool:
        """Whether flat labels without `index` take more than a count of each segment's spans."""
        only_mixes = all(len(block.units) == len(block.segments) > 1 for block in self.blocks)
        return self.labelled and self.depth == 1 and not only_mixes

    @property
    def cuts(self) -> list[str]:
        """For each segment, the length that cuts its runs into spans. Empty if none has one."""
        definition, cuts = self.spell.definition, []
        for name, each in definition.segments.items():
            if not (definition.blocks_around[name] and is_fixed(each)) or each.min_length == 0:
                cuts.append("ANY")
            elif isinstance(each.min_length, int):
                cuts.append(self._limit(each.min_length))
            else:
                cuts.append(f"{self._limit(each.min_length)} or ANY")
        return [] if set(cuts) == {"ANY"} else cuts

    @property
    def seamless(self) -> list[str]:
        """The first segment of each block whose rounds nothing in the labels shows."""
        return [block.segments[0].name for block in self.blocks if _is_seamless(block)]

    @property
    def units(self) -> list[str]:
        """For each unit of a flat layout: its segments, its count, and whether it is in a mix."""
        return [
            tuple_of(
                [strings(segments_in(unit)), self._limit(block.count), str(len(block.units) > 1)]
            )
            for block in self.blocks
            for unit in block.units
        ]

    def lines(self) -> Iterator[str]:
        for is_lone, blocks in groupby(self.spell.definition.layout, lambda block: block.is_lone):
            if not is_lone:
                for block in blocks:
                    yield from self._part(block, ())
                continue
            segments = [block.segments[0] for block in blocks]
            if self.labelled:
                yield from self._parts(segments, ())
            else:
                yield from self._part(Block((tuple(segments),), 1, segments[0].place), ())

    def _parts(self, parts: Iterable[Segment | Block], outer: tuple[str, ...]) -> list[str]:
        return [line for part in parts for line in self._part(part, outer)]

    def _part(self, part: Segment | Block, outer: tuple[str, ...]) -> list[str]:
        if isinstance(part, Segment):
            return [self._span(string(part.name), part, outer)]
        if self.is_table:
            lengths = (f"{string(each.name)}: ({self._lengths(each)})" for each in part.segments)
            return [f"yield {self._limit(part.count)}, {{{', '.join(lengths)}}}"]
        if len(part.units) > 1:
            return self._mix(part, outer)
        index, count = _LOOP_NAMES[len(outer)], self._limit(part.count)
        names = strings(segments_in(part.parts))
        if not self.labelled:
            loop = f"for {index} in rounds({tuple_of(outer)}, {count}, {names}):"
        elif part.count is None:
            loop = f"for {index}, _ in rounds({_list_of(outer)}, {names}):"
        else:
            function = "counted" if _has_optional_rounds(part) else "range"
            loop = f"for {index} in {function}({count}):"
        return [loop, *_indented(self._parts(part.parts, (*outer, index)))]

    def _mix(self, mix: Block, outer: tuple[str, ...]) -> list[str]:
        inner = *outer, _LOOP_NAMES[len(outer)]
        units = ", ".join(strings(segments_in(unit)) for unit in mix.units)
        name = "name" if len(mix.blocks) == 1 else f"name_{inner[-1]}"
        loop = f"for {inner[-1]}, {name} in rounds({_list_of(outer)}, {units}):"
        holds_only_segments = len(mix.blocks) == 1 and len(mix.units) == len(mix.segments)
        if holds_only_segments and len(set(map(self._lengths, mix.segments))) == 1:
            return [loop, *_indented([self._span(name, mix.segments[0], inner)])]
        body = []
        for unit in mix.units:
            body.append(f"if {name} == {string(next(iter(segments_in(unit))))}:")
            body += _indented(self._parts(unit, inner))
        return [loop, *_indented(body)]

    def _span(self, name: str, segment: Segment, indices: Sequence[str]) -> str:
        if not self.labelled:
            return f"yield {name}, {tuple_of(indices)}, {self._lengths(segment)}"
        zeros = ["0"] * (self.depth - len(indices))
        return f"yield {name}, {_list_of([*indices, *zeros])}, {self._lengths(segment)}"

    def _lengths(self, segment: Segment) -> str:
        return f"{self._limit(segment.min_length)}, {self._limit(segment.max_length)}"

    def _limit(self, expr: Expr | None) -> str:
        return "ANY" if expr is None else self.spell.expression(expr)


def is_fixed(segment: Segment) -> bool:
    return segment.min_length == segment.max_length


def _is_positive(expr: Expr) -> bool:
    return isinstance(expr, int) and expr > 0


def _has_optional_rounds(block: Block) -> bool:
    """Whether it has a fixed count, and one of its rounds may hold no token."""
    segments = (part for part in block.parts if isinstance(part, Segment))
    return block.count is not None and not any(_is_positive(each.min_length) for each in segments)


def _is_seamless(block: Block) -> bool:
    if block.count == 1:
        return False
    if len(block.segments) == 1 and not is_fixed(block.segments[0]):
        return True
    return any(each.count is None and each.segments == block.segments for each in block.blocks[1:])


def _list_of(items: Iterable[str]) -> str:
    return f"[{', '.join(items)}]"


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
