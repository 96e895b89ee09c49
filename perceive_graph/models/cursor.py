"""Follows one item through the layout while it is decoded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.layout.automaton import Automaton, Indices, State, automaton_of


class Row(NamedTuple):
    """A token that is to be appended."""

    segment: str
    indices: Indices
    token: int = 0
    place: int = -1  # its column in what the caller feeds; -1 for a learned latent


Move: TypeAlias = tuple["Cursor", list[Row]]
"""A cursor further on, and the rows on the way to it."""


@dataclass(frozen=True)
class Cursor:
    """The span that takes the next token."""

    instance: Instance
    latents: Mapping[str, int]
    state: State
    length: int  # of the span so far

    @property
    def segment(self) -> str:
        return self._automaton.names[self.state.segment]

    @property
    def room(self) -> int:
        """How many more tokens the span may take."""
        longest = self.latents.get(self.segment, self._automaton.longest[self.state.segment])
        return max(0, int(longest) - self.length)

    @property
    def generates(self) -> bool:
        return self.room > 0 and self.segment in self._generated

    def row(self, token: int = 0, place: int = -1) -> Row:
        return Row(self.segment, self._automaton.indices_of(self.state), token, place)

    def take(self, token: int, place: int, then: str | None = None) -> Move:
        """Past a token, and into the segment `then` if the layout admits that."""
        cursor = replace(self, length=self.length + 1)
        move = None if then is None else cursor.enter(then)
        cursor, latents = move or cursor.past_full_span()
        return cursor, [self.row(token, place), *latents]

    def past_full_span(self) -> Move:
        """A full span leads on, but for a latent one: who feeds that also says what follows."""
        return (self, []) if self.room or self.segment in self.latents else self.onward()

    def enter(self, target: str, depth: int | None = None, learned: bool = True) -> Move | None:
        """Into the nearest span of `target`, and past it if it is latent and `learned`.

        With `depth`, the span is in a new round of the block at that depth. None if not admitted.
        """
        automaton = self._automaton
        if self.length < automaton.shortest[self.state.segment]:
            return None
        for entered in automaton.moves(self.state, self.instance.definition.segment_ids[target]):
            if depth is not None and automaton.rounds_kept(self.state, entered) > depth:
                continue
            rows = self._latents_before(entered)
            if rows is None:
                continue
            cursor = replace(self, state=entered, length=0)
            if target not in self.latents or not learned:
                return (cursor, rows) if cursor.room else None
            rows += [cursor.row()] * cursor.room
            cursor, further = replace(cursor, length=cursor.room).onward(resume=self.segment)
            return cursor, rows + further
        return None

    def onward(self, resume: str | None = None) -> Move:
        """Into the nearest generated span, in a `mix` that of `resume`, if there is one."""
        automaton, here = self._automaton, self.state.segment

        def distance(name: str) -> tuple[int, bool, bool, bool]:
            """Inner blocks come first; in one, this round, the segment to resume, those ahead."""
            segment = self.instance.definition.segment_ids[name]
            around = zip(*map(automaton.blocks_around, (here, segment)), strict=False)
            shared = sum(own is other for own, other in around)
            depth, is_ahead = max(shared - 1, 0), segment > here
            in_round = is_ahead and automaton.unit[depth, segment] == automaton.unit[depth, here]
            resumes = automaton.is_mixed[depth, here] and name == resume
            return -shared, not in_round, not resumes, not is_ahead

        moves = (self.enter(name) for name in sorted(self._generated, key=distance))
        return next(filter(None, moves), (self, []))

    def missing_before(self, target: str) -> str:
        """For an error: the span that needs tokens on the way to `target`, if there is one."""
        automaton = self._automaton
        for entered in automaton.moves(self.state, self.instance.definition.segment_ids[target]):
            for segment, _ in automaton.between(self.state, entered):
                name = automaton.names[segment]
                if automaton.shortest[segment] and name not in self.latents:
                    return f"; '{name}' comes first, so give its tokens or list it in latents="
        return ""

    def _latents_before(self, entered: State) -> list[Row] | None:
        """The rows of the spans that a move passes over, or None if one of them needs tokens."""
        automaton, rows = self._automaton, []
        for segment, indices in automaton.between(self.state, entered):
            length = self.latents.get(automaton.names[segment], 0)
            if length < automaton.shortest[segment]:
                return None
            rows += [Row(automaton.names[segment], indices)] * length
        return rows

    @property
    def _automaton(self) -> Automaton:
        return automaton_of(self.instance)

    @property
    def _generated(self) -> Sequence[str]:
        """Where a spec marks no segment as generated, any that holds tokens may be."""
        marked = self.instance.definition.generated
        return marked or [name for name in self.instance.segments if name not in self.latents]
