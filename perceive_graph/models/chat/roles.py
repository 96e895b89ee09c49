"""Gives the messages of a chat their segments."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.errors import BindError, unknown
from perceive_graph.models.chat.format import ChatFormat, Marker
from perceive_graph.models.chat.reading import Message, find_markers, finds_tools, read_ids
from perceive_graph.models.chat.symbols import CONTROL, words
from perceive_graph.models.chat.template import ASSISTANT, tokenizer_of
from perceive_graph.models.placing import Placing

HEADER, IMAGE = "header", "image"  # `roles=` maps these two as it does roles
LONGEST_MARKER = 64  # in tokens


class Roles:
    def __init__(
        self, spec: Spec, latents: Mapping[str, int], processor: Any, roles: Mapping[str, str]
    ) -> None:
        self.processor = processor
        written = [name for name in spec.segments if name not in latents]
        for role, name in roles.items():
            if name in latents:
                raise BindError(f"'{name}' is latent, so the role '{role}' cannot go there")
            if name not in written:
                raise BindError(f"in roles=, {unknown('segment', name, written)}")
        self.segments = {name: name for name in written} | dict(roles)
        self._header = self.segments.pop(HEADER, None)
        self._image = self.segments.pop(IMAGE, None)
        self._form: ChatFormat | None = None
        self._template, self._finds_tools = None, False

    @property
    def form(self) -> ChatFormat:
        """It is learned again if the processor gets another template, as TRL may give it."""
        template = getattr(self.processor, "chat_template", None)
        if self._form is None or template != self._template:
            self._form, self._template = ChatFormat(self.processor, self.segments), template
            self._finds_tools = finds_tools(self._form)
        return self._form

    def read(self, ids: Sequence[int]) -> list[Message]:
        """The messages, if ids alone can show their segments."""
        form = self.form
        if not self._finds_tools:
            raise BindError(
                "ids alone do not show where this chat template puts the result of a tool; "
                "collate the messages instead"
            )
        messages = read_ids(form, ids)
        for message in messages:
            if message.marker and message.marker.is_plain:
                self._require_harmless(message.marker)
        return messages

    def place(self, ids: Sequence[int], messages: list[Message], placing: Placing) -> None:
        """The template's text goes to a header where the layout has one, or else to its message."""
        placed, own = 0, ""
        for message in messages:
            has_no_segment = message.roles.isdisjoint(self.segments)
            if message.is_default and has_no_segment and message is not messages[-1]:
                continue  # it becomes part of the next message's opener
            previous, own = own, self.segment_of(message.roles)
            for segment, start, stop in self._parts(ids, message, own):
                if self._fits_header(placing, start - placed, segment):
                    _begin(placing, str(self._header), start - placed)
                    placed = start
                elif previous and placed < message.start:
                    _close(placing, previous, message.start - placed)
                    placed = message.start
                if placed < start and segment != own and placing.fits_before(own, 1, segment):
                    _begin(placing, own, start - placed)  # the opener, before a picture
                    placed = start
                _begin(placing, segment, stop - placed)
                placed = stop
        # A header at the very end must not promise a message.
        if self._fits_header(placing, len(ids) - placed, own) and placing.repeats():
            _begin(placing, str(self._header), len(ids) - placed)
        else:
            _close(placing, own, len(ids) - placed)

    def ends_reply(self, tokens: Sequence[int]) -> bool:
        """Whether sampled tokens have ended their message, or have begun another."""
        form, reply = self.form, frozenset([ASSISTANT])
        if form.symbols[tokens[-1]] in form.reply_ends:
            return True
        found = find_markers(form, form.symbols.of_ids(tokens[-LONGEST_MARKER:]), reply)
        return any(marker.roles != reply for _, marker in found)

    def require_own_role(self, tokens: Sequence[int], segment: str) -> None:
        """Refuses a token for `segment` that ends the opener of a message of another segment."""
        form = self.form
        text = form.symbols.of_ids(tokens[-LONGEST_MARKER:])
        newest = len(text) - len(form.symbols[tokens[-1]])
        for at, marker in find_markers(form, text, frozenset()):
            only_closes = marker.closes == len(marker.text)
            if marker.is_plain or only_closes or at + len(marker.text) <= newest:
                continue
            # The opener of a tool's result may begin as a user's does.
            alike = (each for each in form.markers.values() if each.text.startswith(marker.text))
            own = {self.segments.get(role) for each in alike for role in each.roles} - {None}
            if own and segment not in {*own, self._header, self._image}:
                raise BindError(
                    f"these tokens begin a message of '{min(marker.roles)}' within '{segment}'; "
                    "`enter` each message's segment before you feed it"
                )

    def segment_of(self, roles: frozenset[str]) -> str:
        segments = {self.segments[role] for role in roles if role in self.segments}
        names = sorted(roles)
        if not segments:
            raise BindError(
                f"the layout has no segment for the role '{names[-1]}'; name one, as in "
                f"roles={{'{names[-1]}': '{next(iter(self.segments.values()))}'}}"
            )
        if len(segments) > 1:
            raise BindError(
                f"the chat template writes {' and '.join(map(repr, names))} alike, so ids alone "
                "cannot tell them apart; collate the messages, or give them one segment in roles="
            )
        return segments.pop()

    def _require_harmless(self, marker: Marker) -> None:
        """A marker that a content could spell may only lead where that content goes anyway."""
        others = {role for each in self.form.prefixes(marker) for role in each.roles}
        if not others or len({self.segments.get(role) for role in others | marker.roles}) > 1:
            raise BindError(
                f"the chat template marks a message of '{min(marker.roles)}' with plain text "
                f"({self.form.symbols.readable(marker.text)!r}), which a content could spell, so "
                "ids alone cannot show it; collate the messages"
                + (f", or give it the segment of '{min(others)}' in roles=" if others else "")
            )

    def _fits_header(self, placing: Placing, length: int, following: str) -> bool:
        return bool(
            self._header and length and placing.fits_before(self._header, length, following)
        )

    def _parts(
        self, ids: Sequence[int], message: Message, own: str
    ) -> Iterator[tuple[str, int, int]]:
        """The segment, start and stop of each stretch of a content: its text and its pictures."""
        start, stop = message.content, message.closer
        is_reply = ASSISTANT in message.roles
        pictures = [] if is_reply or not self._image else self._pictures(ids, start, stop)
        for first, last in pictures:
            if start < first:
                yield own, start, first
            yield str(self._image), first, last
            start = last
        if start < stop or not pictures:
            yield own, start, stop

    def _pictures(self, ids: Sequence[int], start: int, stop: int) -> list[tuple[int, int]]:
        """A picture is its placeholders, with the control tokens and whitespace around them."""
        token = self._image_token
        if token is None or token not in ids[start:stop]:
            return []
        pieces = [self.form.symbols[each] for each in ids[start:stop]]
        kinds = "".join("w" if words(each) else "-" for each in pieces)
        pictures: list[tuple[int, int]] = []
        for run in re.finditer("-+", kinds):
            first, last = run.span()
            if token in ids[start + first : start + last]:
                controls = [at for at in range(first, last) if CONTROL.match(pieces[at])]
                # Another picture begins where the token that closes one meets the one that opens.
                seam = pieces[controls[-1]], pieces[controls[0]]
                cuts = [b for a, b in pairwise(controls) if (pieces[a], pieces[b]) == seam]
                if set(seam) == {self.form.symbols[token]}:
                    cuts = []  # bare placeholders show no edges
                edges = [start + each for each in (first, *cuts, last)]
                pictures += pairwise(edges)
        return pictures

    @cached_property
    def _image_token(self) -> int | None:
        owners = self.processor, tokenizer_of(self.processor)
        tokens = (getattr(each, "image_token_id", None) for each in owners)
        return next((token for token in tokens if token is not None), None)


def _begin(placing: Placing, segment: str, length: int) -> None:
    """Two messages share a span where the layout has no second one for them."""
    if placing.segment != segment or placing.repeats():
        placing.require(segment)
    placing.add(length)


def _close(placing: Placing, segment: str, length: int) -> None:
    """After a picture, a closer goes back to its message's segment if the layout lets it."""
    if length and placing.segment != segment and not placing.is_generated:
        placing.enter(segment)
    placing.add(length)
