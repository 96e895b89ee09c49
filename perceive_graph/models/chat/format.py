"""What opens and closes the messages of each role, as learned from a chat template."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from perceive_graph.models.chat.symbols import CONTROL, last_control, shared_length, words
from perceive_graph.models.chat.template import ASSISTANT, ROLES, SYSTEM, TOOL, USER, Gap, Template

_FIRST_CONTROL = re.compile(rf"\s*{CONTROL.pattern}")
_FIRST_WORD = re.compile(r"\s*\S*\n*")


@dataclass(frozen=True)
class Marker:
    """Text at which a message begins."""

    text: str
    roles: frozenset[str]  # several, where the template writes them alike
    closes: int = 0  # how much of the text still belongs to the message before
    only_repeats: bool = False  # whether it counts only after a message of its own role
    is_plain: bool = False  # whether ordinary text in a content could spell it


class ChatFormat:
    """All text in here is in the spelling of `Symbols`."""

    def __init__(self, processor: Any, own_roles: Iterable[str]) -> None:
        self.template = Template(processor)
        self.symbols = self.template.symbols
        self.bos = self.symbols.of_token(self.symbols.tokenizer.bos_token_id)
        self.eos = self.symbols.of_token(self.symbols.tokenizer.eos_token_id)
        self.fillers = self.eos + self.symbols.of_token(self.symbols.tokenizer.pad_token_id)
        gaps = list(self.template.gaps())
        usual = {gap.text for gap in gaps}
        for role in sorted(set(own_roles) - set(ROLES)):
            own = list(self.template.gaps(role))
            # Many templates write any role that they do not know as one that they do.
            if any(gap.before and gap.after == role and gap.text not in usual for gap in own):
                gaps += own

        self._tails = {self._through_eos(gap.text) for gap in gaps if gap.after is None}
        self.closers: dict[str, set[str]] = defaultdict(set)
        for gap in gaps:
            if gap.before:
                self.closers[gap.before].add(self._closer(gap))
        self.ends = {role: self._ends(role, gaps) for role in self.closers}
        last_words = (gap.text for gap in gaps if gap.before == ASSISTANT and gap.after is None)
        self.reply_ends = self.ends.get(ASSISTANT, set()) & set("".join(last_words))

        self.markers: dict[str, Marker] = {}
        self._learn_markers([gap for gap in gaps if gap.before and gap.after])
        self.first_markers: dict[str, Marker] = {}  # those that only begin a chat, less any BOS
        starts = [gap for gap in gaps if gap.before is None]
        self._learn_starts(starts)
        self.default_start = next(gap.text for gap in starts if gap.after == USER).rstrip(" ")
        self.system_start = next((gap.text for gap in starts if gap.after == SYSTEM), "")
        self.markers = {text: self._judged(marker) for text, marker in self.markers.items()}
        self.pattern = _any_of(self.markers)

    def _through_eos(self, text: str) -> str:
        return "".join(text.partition(self.eos)[:2]) if self.eos else text

    def _closer(self, gap: Gap) -> str:
        """The part of a gap that could end a chat."""
        closer = gap.text[: max(shared_length(gap.text, tail) for tail in self._tails)]
        if self.eos and closer.endswith(self.eos):
            rest = gap.text[len(closer) :]
            return closer + rest[: len(rest) - len(rest.lstrip("\n"))]
        return closer

    def _ends(self, role: str, gaps: list[Gap]) -> set[str]:
        """The control tokens with which its messages end. An empty string: some have none."""
        if role != ASSISTANT:
            return {last_control(self._closer(g)) for g in gaps if g.before == role and g.after}
        # A tool call ends in ways of its own, and what it ends with may also stand in a reply.
        replies = [gap for gap in gaps if gap.before == role and gap.after == USER]
        ends = {last_control(self._closer(gap)) for gap in replies}
        return ends | ({self.eos} & {last_control(closer) for closer in self.closers[role]})

    def _learn_markers(self, gaps: list[Gap]) -> None:
        kinds: dict[tuple[str | None, str, str], list[Gap]] = defaultdict(list)
        for gap in gaps:
            # The first result of a tool may open otherwise than later ones.
            first = _FIRST_CONTROL.match(gap.text, len(self._closer(gap)))
            kinds[
                gap.before, str(gap.after), first[0] if first and gap.after == TOOL else ""
            ].append(gap)
        for (before, role, _), found in kinds.items():
            # What varies, such as a tool's name or the start of some reasoning, is content.
            openers = [gap.text[len(self._closer(gap)) :] for gap in found]
            opener = openers[0][: shared_length(*openers)].rstrip(" ")
            anchor = ""
            if not CONTROL.match(opener.lstrip()):
                closer = self._closer(found[0])
                anchor = closer[closer.rfind(end) :] if (end := last_control(closer)) else closer
            if (text := (anchor + opener).rstrip(" ")).strip():
                closes = min(len(anchor), len(text))
                self._add(Marker(text, frozenset([role]), closes, only_repeats=before == role))
        # Otherwise a content that begins like the longer one's end would join the opener.
        for marker in list(self.markers.values()):
            shorter = self.prefixes(marker)
            if any(each.roles == marker.roles and not each.only_repeats for each in shorter):
                del self.markers[marker.text]

    def _learn_starts(self, starts: list[Gap]) -> None:
        pattern = _any_of(text for text, each in self.markers.items() if not each.only_repeats)
        for _, text, role in starts:
            roles, text = frozenset([str(role)]), text.rstrip(" ")
            found = list(pattern.finditer(text))
            if not found or (role == SYSTEM and words(text[: found[0].start()])):
                first_word = _FIRST_WORD.match(text.lstrip(self.bos))
                assert first_word
                known = self.first_markers.get(first_word[0])
                roles |= known.roles if known else set()
                self.first_markers[first_word[0]] = Marker(first_word[0], roles)
            elif not any(role in self.markers[each[0]].roles for each in found):
                # The template writes this role within the message of another.
                self._add(Marker(text[found[-1].start() :], roles))

    def _add(self, marker: Marker) -> None:
        known = self.markers.get(marker.text, marker)
        only_repeats = known.only_repeats and marker.only_repeats
        self.markers[marker.text] = replace(
            known, roles=known.roles | marker.roles, only_repeats=only_repeats
        )

    def prefixes(self, marker: Marker) -> list[Marker]:
        others = (each for each in self.markers.values() if each.text != marker.text)
        return [each for each in others if marker.text.startswith(each.text)]

    def _judged(self, marker: Marker) -> Marker:
        shared = max((len(each.text) for each in self.prefixes(marker)), default=0)
        return replace(marker, is_plain=not CONTROL.search(marker.text, shared))


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Where several begin at one place, it finds the longest."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
