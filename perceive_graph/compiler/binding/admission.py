"""Refuses a token table that the layout does not admit, since no proof covers it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

import numpy as np

from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.layout.automaton import UNLIMITED, automaton_of
from perceive_graph.compiler.lowering.tokens import Tokens
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.arrays import Array, changes, first_true
from perceive_graph.compiler.support.errors import BindError

_ASK = "give `index` to say which span each token belongs to"


def admitted(
    instance: Instance, tokens: Tokens, unfinished: bool, inferred: bool = False
) -> Tokens:
    """The table, if its lengths, tags and attrs fit; the latter are cut to their segments.

    With `unfinished`, each item may stop early. `inferred` says that the caller gave no index.
    """
    _require_lengths(instance, tokens, unfinished, inferred)
    names = instance.fields_read | tokens.fields.keys()
    if not names:
        return tokens
    fields = {name: _field(instance, tokens, name, tokens.fields) for name in sorted(names)}
    return replace(tokens, fields=fields)


def require_order(instance: Instance, tokens: Tokens, unfinished: bool, inferred: bool) -> None:
    """For spans that were read from labels: each step from one to the next must be a move."""
    steps = _Steps(instance, tokens)
    steps.require_possible()
    may_stop = steps.ends_item if unfinished else np.zeros(len(steps.span), bool)
    if inferred:
        steps.require_unambiguous(may_stop)
    steps.require_none_missing(may_stop)


class _Steps:
    """The spans that have valid tokens, each with the one before it in its document."""

    def __init__(self, instance: Instance, tokens: Tokens) -> None:
        self.instance, self.tokens = instance, tokens
        self.automaton = automaton = automaton_of(instance)
        spans = tokens.spans
        (self.span,) = spans.real.nonzero()
        self.segment, self.index = spans.segment[self.span], spans.index[self.span]
        document = spans.document[self.span]
        opens = changes(document, heads=np.arange(len(document)) == 0)
        self.ends_document = _next(opens, True)
        item = (tokens.starts == 0).cumsum()[self.span]
        self.ends_item = item != _next(item, -1)
        self.previous = np.where(opens, automaton.start, _previous(self.segment))
        self.previous_index = np.where(opens, 0, _previous(self.index))

        # A unit has begun one round more than the index of its latest span in the document.
        unit = automaton.unit[self.segment]
        order = unit.argsort(kind="stable")
        is_first = changes(unit[order], document[order], heads=np.arange(len(order)) == 0)
        self.rounds = np.empty_like(self.index)
        self.rounds[order] = np.where(is_first, 0, _previous(self.index[order]) + 1)

    def require_possible(self) -> None:
        automaton, segment, index = self.automaton, self.segment, self.index
        if at := first_true(automaton.comes_too_late(self.previous, segment)):
            name, earlier = (automaton.names[each[at]] for each in (segment, self.previous))
            hint = "mark packing with `document`, and padding with `valid`"
            self._fail(at, f"'{name}' cannot follow '{earlier}'; {hint}")
        if at := first_true((index < 0) | (index > limits.INTEGER)):
            self._fail(at, f"an index must lie between 0 and {limits.INTEGER:,}, not {index[at]}")
        if at := first_true(index < automaton.next_index(self.previous, segment, self.rounds)):
            earlier = _name(self.instance, segment[at], self.rounds[at] - 1)
            if not automaton.is_mixed[segment[at]]:
                earlier = _name(self.instance, self.previous[at], self.previous_index[at])
            self._fail(at, f"{self._name(at)} cannot follow {earlier}")
        if at := first_true(index >= automaton.count[segment]):
            name, count = automaton.names[segment[at]], automaton.count[segment[at]]
            self._fail(at, f"there is no '{name}[{index[at]}]': the layout has {count} of '{name}'")

    def require_unambiguous(self, may_stop: Array) -> None:
        automaton, segment = self.automaton, self.segment
        count, block = automaton.count[segment], automaton.block[segment]
        stands_alone = np.bincount(automaton.block[: automaton.end])[block] == 1
        is_open = (automaton.shortest != automaton.longest)[segment]
        could_be_two = (
            self.tokens.lengths[0, self.span] >= 2 * np.maximum(automaton.shortest, 1)[segment]
        )
        if at := first_true(stands_alone & is_open & could_be_two & (count > 1)):
            self._fail(at, f"nothing shows where one '{automaton.names[segment[at]]}' ends; {_ASK}")
        leaves_block = self.ends_document | (block != _next(block, -1))
        has_more_rounds = (self.index + 1 < count) & (count < UNLIMITED)
        if at := first_true(leaves_block & has_more_rounds & ~may_stop):
            shown = f"the labels show {self.index[at] + 1} of the {count[at]} rounds"
            name = automaton.names[segment[at]]
            self._fail(at, f"{shown} of '{name}'; if some spans are empty or touch, {_ASK}")

    def require_none_missing(self, may_stop: Array) -> None:
        automaton, segment, index = self.automaton, self.segment, self.index
        if not automaton.shortest.any():
            return
        missing = automaton.first_missing(
            self.previous, self.previous_index, segment, index, self.rounds
        )
        if at := first_true(missing != automaton.end):
            name = automaton.names[missing[at]]
            self._fail(at, f"a span of '{name}' is missing before {self._name(at)}")
        (last,) = (self.ends_document & ~may_stop).nonzero()
        end, zero = np.full(len(last), automaton.end), np.zeros(len(last), np.int64)
        missing = automaton.first_missing(segment[last], index[last], end, zero, zero)
        if at := first_true(missing != automaton.end):
            place = _place(self.tokens, 0, self.span[last[at]], token=-1)
            cause = f"a span of '{automaton.names[missing[at]]}' is missing after this token"
            raise BindError(f"{place}: {cause}, where the document ends")

    def _name(self, at: tuple[int, ...]) -> str:
        return _name(self.instance, self.segment[at], self.index[at])

    def _fail(self, at: tuple[int, ...], cause: str) -> NoReturn:
        raise BindError(f"{_place(self.tokens, 0, self.span[at])}: {cause}")


def _previous(values: Array) -> Array:
    return np.concatenate((values[-1:], values[:-1]))


def _next(values: Array, after_last: int) -> Array:
    return np.concatenate((values, [after_last]))[1:]


def _require_lengths(instance: Instance, tokens: Tokens, unfinished: bool, inferred: bool) -> None:
    automaton, spans = automaton_of(instance), tokens.spans
    if not automaton.bounds_lengths:
        return
    shortest, longest = automaton.shortest[spans.segment], automaton.longest[spans.segment]
    too_short, too_long = (tokens.lengths < shortest) & spans.real, tokens.lengths > longest
    if unfinished and too_short.any():
        too_short &= _has_tokens_after(tokens)
    if not (at := first_true(too_short | too_long)):
        return
    row, span = at
    segment, length = spans.segment[span], tokens.lengths[at]
    message = (
        f"{_place(tokens, row, span)}: {_name(instance, segment, spans.index[span])} must have "
        f"{_describe_length(shortest[span], longest[span])} valid tokens, but has {length}"
    )
    if too_long[at] and inferred and automaton.count[segment] > 1:
        message += f"; if it is several spans, {_ASK}"
    if not length and automaton.count[segment] == UNLIMITED:
        message += "; where items differ in their number of rounds, use bind_tokens"
    raise BindError(message)


def _has_tokens_after(tokens: Tokens) -> Array:
    """Like `tokens.lengths`: whether the span's item has a valid token after it."""
    before = tokens.valid_before
    item = slice(None) if tokens.spans.rows == 1 else (tokens.starts == 0).cumsum() - 1
    return np.asarray(before[item, tokens.stops] < before[item, np.full_like(tokens.stops, -1)])


def _field(instance: Instance, tokens: Tokens, name: str, given: Mapping[str, Array]) -> Array:
    names, spans = list(instance.segments), tokens.spans
    carriers = [name in segment.fields for segment in instance.segments.values()]
    carries = np.array([*carriers, False])[spans.segment]
    if name not in given:
        if at := first_true(carries & spans.real & (tokens.widths > 0)):
            carrier = names[spans.segment[at]]
            raise BindError(f"missing input '{name}': a rule reads it for each token of {carrier}")
        return np.zeros(tokens.shape, np.int64)
    kept: Array = given[name] * tokens.spread(carries)
    if name in instance.definition.tags:
        if at := first_true(given[name] & ~tokens.valid):
            raise BindError(f"the tag '{name}' is set on padding: item {at[0]}, token {at[1]}")
        if at := first_true(given[name] != kept):
            segment = names[tokens.segment[at]]
            raise BindError(f"item {at[0]}, token {at[1]}: '{segment}' has no tag '{name}'")
    return kept


def _place(tokens: Tokens, row: int, span: int, token: int = 0) -> str:
    """The item and column of a span's first valid token, or with -1 of its last."""
    item = row if tokens.spans.rows == 1 else int((tokens.starts[: span + 1] == 0).sum()) - 1
    start = tokens.starts[span]
    (offsets,) = tokens.valid[item, start : tokens.stops[span]].nonzero()
    return f"item {item}, token {start + offsets[token] if len(offsets) else start}"


def _name(instance: Instance, segment: int, index: int) -> str:
    name = list(instance.segments)[segment]
    return f"'{name}[{index}]'" if index else f"'{instance.definition.span_name(name, 0)}'"


def _describe_length(shortest: int, longest: int) -> str:
    if longest == UNLIMITED:
        return f"at least {shortest}"
    return f"exactly {shortest}" if shortest == longest else f"{shortest} to {longest}"
