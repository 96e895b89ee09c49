"""Follows one item through the layout while it is decoded."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.support import limits


class Row(NamedTuple):
    """A token that is to be appended."""

    segment: str
    index: int  # type: ignore[assignment]
    token: int = 0
    place: int = -1  # among the tokens that the caller gave; -1 for a latent


@dataclass(frozen=True)
class Cursor:
    """The span that takes the next token. Each move also returns the latent rows on its way."""

    instance: Instance
    latents: Mapping[str, int]
    segment: str
    index: int
    length: int
    begun: Mapping[str, int]  # how many spans each segment of a `mix` has had

    @property
    def has_room(self) -> bool:
        longest = self.instance.lengths[self.segment][1]
        return self.segment not in self.latents and (longest is None or self.length < longest)

    @property
    def room(self) -> int:
        """How many more tokens the span is sure to take as they come."""
        longest = self.instance.lengths[self.segment][1]
        return self.generates * (limits.INTEGER if longest is None else longest - self.length)

    @property
    def generates(self) -> bool:
        return self.has_room and self.segment in self._generated

    def enter(self, target: str) -> tuple["Cursor", list[Row]] | None:
        """Into the next span of `target`, and past it if it is latent. None if not admitted."""
        if self.length < self.instance.lengths[self.segment][0]:
            return None
        rows: list[Row] = []
        for name, index in self._spans_towards(target):
            length = self.latents.get(name, 0)
            rows += [Row(name, index)] * length
            if name == target:
                begun = {**self.begun, name: index + 1} if name in self.begun else self.begun
                cursor = replace(self, segment=name, index=index, length=length, begun=begun)
                if name not in self.latents:
                    return (cursor, rows) if cursor.has_room else None
                cursor, further = cursor.onward(resume=self.segment)
                return cursor, rows + further
            if length < self.instance.lengths[name][0]:
                break
        return None

    def onward(self, resume: str | None = None) -> tuple["Cursor", list[Row]]:
        """Into the next generated span. It stays where it is if there is none."""
        definition = self.instance.definition
        block, own = definition.block_of[self.segment], definition.segment_ids[self.segment]

        def distance(name: str) -> tuple[bool, bool, bool]:
            same = definition.block_of[name] is block
            resumes = block.kind == "mix" and name == resume
            return not same, not resumes, definition.segment_ids[name] <= own

        moves = (self.enter(name) for name in sorted(self._generated, key=distance))
        return next(filter(None, moves), (self, []))

    @property
    def _generated(self) -> list[str]:
        """Where a spec marks no segment as generated, any that holds tokens may be."""
        segments = self.instance.segments
        marked = [name for name, segment in segments.items() if segment.generated]
        return marked or [name for name in segments if name not in self.latents]

    def _spans_towards(self, target: str) -> Iterator[tuple[str, int]]:
        """The spans after this one, with no more rounds of an open repeat than `target` needs."""
        reached = False
        for block, count in zip(self.instance.layout, self.instance.counts, strict=True):
            names = [segment.name for segment in block.segments]
            here = self.segment in names
            reached |= here
            if reached and block.kind == "mix":
                yield from [(target, self.begun[target])] if target in names else []
            elif reached:
                if here:
                    later = names[names.index(self.segment) + 1 :]
                    yield from ((name, self.index) for name in later)
                first = self.index + 1 if here else 0
                for index in range(first, first + (target in names) if count is None else count):
                    yield from ((name, index) for name in names)
