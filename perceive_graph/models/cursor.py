"""Follows one item through the layout while it is decoded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.layout.automaton import Automaton, State, automaton_of


class Row(NamedTuple):
    """A token that is to be appended."""

    segment: str
    index: int  # type: ignore[assignment]
    token: int = 0
    place: int = -1  # its number among the item's tokens in `feed`; -1 for a latent


@dataclass(frozen=True)
class Cursor:
    """The span that takes the next token. Each move also returns the latent rows on its way."""

    instance: Instance
    latents: Mapping[str, int]
    state: State
    length: int  # of the span so far

    @property
    def segment(self) -> str:
        return self._automaton.names[self.state.segment]

    @property
    def index(self) -> int:
        return self._automaton.indices_of(self.state)[0]

    @property
    def room(self) -> int:
        """How many more tokens the span may take. A latent span takes none."""
        if self.segment in self.latents:
            return 0
        return int(self._automaton.longest[self.state.segment]) - self.length

    @property
    def generates(self) -> bool:
        return self.room > 0 and self.segment in self._generated

    def enter(self, target: str) -> tuple["Cursor", list[Row]] | None:
        """Into the next span of `target`, and past it if it is latent. None if not admitted."""
        automaton = self._automaton
        entered = automaton.enter(self.state, self.instance.definition.segment_ids[target])
        if entered is None or self.length < automaton.shortest[self.state.segment]:
            return None
        rows: list[Row] = []
        for segment, (index, *_) in automaton.between(self.state, entered):
            length = self.latents.get(automaton.names[segment], 0)
            if length < automaton.shortest[segment]:
                return None
            rows += [Row(automaton.names[segment], index)] * length
        cursor = replace(self, state=entered, length=self.latents.get(target, 0))
        if target not in self.latents:
            return (cursor, rows) if cursor.room else None
        rows += [Row(target, cursor.index)] * cursor.length
        cursor, further = cursor.onward(resume=self.segment)
        return cursor, rows + further

    def onward(self, resume: str | None = None) -> tuple["Cursor", list[Row]]:
        """Into the nearest generated span, in a `mix` that of `resume`, if there is one."""
        automaton, here = self._automaton, self.state.segment

        def distance(name: str) -> tuple[bool, bool, bool]:
            """This block comes first; in it, the segment to resume, and then those ahead."""
            segment = self.instance.definition.segment_ids[name]
            resumes = automaton.is_mixed[0, here] and name == resume
            return (
                automaton.block[0, segment] != automaton.block[0, here],
                not resumes,
                segment <= here,
            )

        moves = (self.enter(name) for name in sorted(self._generated, key=distance))
        return next(filter(None, moves), (self, []))

    @property
    def _automaton(self) -> Automaton:
        return automaton_of(self.instance)

    @property
    def _generated(self) -> list[str]:
        """Where a spec marks no segment as generated, any that holds tokens may be."""
        segments = self.instance.segments
        marked = [name for name, segment in segments.items() if segment.generated]
        return marked or [name for name in segments if name not in self.latents]
