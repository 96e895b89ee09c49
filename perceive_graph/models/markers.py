"""Labels plain token ids by the markers in them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from perceive_graph.compiler.label_tokens import label_tokens, markers
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arrays import Array, changes
from perceive_graph.compiler.support.errors import BindError, unknown
from perceive_graph.models.placing import Placing

_KINDS = "starts_at", "starts_after", "placeholders"
_NO_TOKEN = -1


class Step(NamedTuple):
    """What a sampled token does to its item."""

    opens: str | None = None  # the segment that the token itself begins
    then: str | None = None  # the one that the next token begins
    ends: bool = False  # whether sampling must stop, as scoring would label what follows otherwise


def ending(listed: Mapping[tuple[int, ...], str], tokens: Sequence[int]) -> tuple[str | None, int]:
    """The segment and length of the longest marker with which the tokens end."""
    found = (marker for marker in listed if tuple(tokens[-len(marker) :]) == marker)
    marker = max(found, key=len, default=())
    return listed.get(marker), len(marker)


class Markers:
    """The options of `label_tokens`."""

    def __init__(self, spec: Spec, latents: Mapping[str, int], options: Mapping[str, Any]) -> None:
        if not isinstance(options, Mapping):
            raise BindError("markers= takes the options of label_tokens, as a dict")
        for name, value in options.items():
            if name not in (*_KINDS, "first"):
                raise BindError(unknown("option in markers=", name, (*_KINDS, "first")))
            if name in _KINDS and not isinstance(value, Mapping | None):
                raise BindError(f"'{name}' in markers= maps segments to their token ids")
        self._spec = spec
        self._listed = {kind: markers(spec, options.get(kind)) for kind in _KINDS}
        held = {*self._listed["starts_at"].values(), *self._listed["placeholders"].values()}
        self.latents = {name: latents[name] for name in latents if name not in held}
        """Those that are put in. The ids hold the rows of the others."""
        first = options.get("first") or next(n for n in spec.segments if n not in latents)
        self.options: dict[str, Any] = {"first": first}
        for kind, listed in self._listed.items():
            for marker, name in sorted(listed.items()):
                self.options.setdefault(kind, {}).setdefault(name, []).append(list(marker))
        self.longest = max((len(each) for own in self._listed.values() for each in own), default=1)
        self._runs(np.zeros(0, np.int64))  # so that a mistake in the options shows now
        self._sampled = {*(spec.definition.generated or spec.segments), *self.latents}

    def place(self, ids: Array, placing: Placing) -> None:
        """In a generated span, a marker that the layout does not admit is like any other token."""
        for segment, length in self._runs(ids):
            is_ordinary = placing.is_generated or placing.segment == segment or not length
            if not placing.enter(segment) and not is_ordinary:
                placing.require(segment)
            placing.add(length)

    def after_sampling(self, tokens: Sequence[int]) -> Step:
        opens, length = self._ending("starts_at", tokens)
        then, _ = self._ending("starts_after", tokens)
        held, _ = self._ending("placeholders", tokens)
        if held or length > 1 or not {opens, then} - {None} <= self._sampled:
            return Step(ends=True)
        return Step(opens, then)

    def after_feeding(self, tokens: Sequence[int], segment: str, place: int) -> Step:
        """What the last of the tokens does, if it is fed at this place in a span of `segment`."""
        opens, length = self._ending("starts_at", tokens)
        held, _ = self._ending("placeholders", tokens)
        if opens == segment and place == length - 1:  # the caller has entered the span
            opens = None
        if late := (opens if length > 1 else None) or (held if held != segment else None):
            raise BindError(f"these tokens mark '{late}', so `enter` it before you feed them")
        return Step(opens, self._ending("starts_after", tokens)[0])

    def _ending(self, kind: str, tokens: Sequence[int]) -> tuple[str | None, int]:
        return ending(self._listed[kind], tokens)

    def _runs(self, ids: Array) -> list[tuple[str, int]]:
        """Each stretch's segment and length. One after a marker at the very end is empty."""
        extended: Any = np.append(ids, _NO_TOKEN)[None]
        labels = label_tokens(self._spec, extended, **self.options)
        segment = labels.segment[0].numpy()
        index = () if labels.index is None else labels.index.numpy().reshape(len(segment), -1).T
        (starts,) = changes(segment, *index).nonzero()
        lengths = np.diff(starts, append=len(ids)).tolist()
        runs = list(zip([self._spec.segments[n] for n in segment[starts]], lengths, strict=True))
        if not lengths[-1] and not self._ending("starts_after", ids.tolist())[0]:
            runs.pop()
        return runs
