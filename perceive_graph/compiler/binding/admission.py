"""Refuses a token table that the layout does not admit, since no proof covers it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NoReturn

import numpy as np

from perceive_graph.compiler.binding.runs import hides_a_round, steps_into
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.layout.automaton import UNLIMITED, Steps, automaton_of
from perceive_graph.compiler.lowering.facts import require_facts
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
    tokens = replace(tokens, fields=fields)
    require_facts(instance, tokens)
    return tokens


def require_order(instance: Instance, tokens: Tokens, unfinished: bool, inferred: bool) -> None:
    """For spans that were read from labels: each step from one to the next must be a move."""
    order = _Order(instance, tokens, unfinished)
    order.require_possible()
    if inferred:
        order.require_unambiguous()
    order.require_none_missing()


class _Order:
    """The spans that have valid tokens, with the steps into them."""

    def __init__(self, instance: Instance, tokens: Tokens, unfinished: bool) -> None:
        self.instance, self.tokens, self.unfinished = instance, tokens, unfinished
        self.automaton = automaton_of(instance)
        spans = tokens.spans
        (self.span,) = spans.real.nonzero()
        self.segment, self.indices = spans.segment[self.span], spans.indices.take(self.span, 1)
        self.opens = changes(spans.document[self.span])
        self.steps = steps_into(self.automaton, self.segment, self.indices, self.opens)

    def require_possible(self) -> None:
        automaton, steps, segment, indices = self.automaton, self.steps, self.segment, self.indices
        may_keep = automaton.may_keep[steps.previous, segment]
        if at := first_true(may_keep < 0):
            name, earlier = (automaton.names[each[at]] for each in (segment, steps.previous))
            hint = "mark packing with `document`, and padding with `valid`"
            self._fail(at[0], f"'{name}' cannot follow '{earlier}'; {hint}")
        if at := first_true(((indices < 0) | (indices > limits.INTEGER)).T):
            cause = f"an index must lie between 0 and {limits.INTEGER:,}, not {indices.T[at]}"
            self._fail(at[0], cause)
        changes_round = steps.kept <= np.arange(automaton.depth)[:, None]
        goes_back = (changes_round & (indices < steps.begun)).any(axis=0)
        if at := first_true(goes_back | (steps.kept > may_keep)):
            self._fail(at[0], f"{self._name(at[0])} cannot follow {self._name(self._rival(at[0]))}")
        if at := first_true((indices >= automaton.count.take(segment, 1)).T):
            span, depth = at
            name, count = automaton.names[segment[span]], automaton.count[depth, segment[span]]
            cause = f"there is no {self._name(span)}: the layout has {count} of '{name}'"
            self._fail(span, f"{cause} in each round" if depth else cause)

    def require_unambiguous(self) -> None:
        automaton, segment = self.automaton, self.segment
        may_be_several = automaton.fills_a_round[-1] & (automaton.shortest != automaton.longest)
        if may_be_several.any():
            lengths, shortest = self.tokens.lengths[0, self.span], automaton.shortest.clip(1)
            if at := first_true(may_be_several[segment] & (lengths >= 2 * shortest[segment])):
                name = automaton.names[segment[at]]
                self._fail(at[0], f"nothing shows where one '{name}' ends; {_ASK}")
        if at := first_true(hides_a_round(automaton, self.steps)):
            name = automaton.names[segment[at]]
            self._fail(at[0], f"nothing shows where an outer round of '{name}' ends; {_ASK}")
        if not ((automaton.count > 1) & (automaton.count < UNLIMITED)).any():
            return
        steps = self._steps_and_endings
        if at := first_true(automaton.leaves_early(steps).T):
            step, depth = at
            span = step - 1 if step < len(segment) else self._last[step - len(segment)]
            rounds, count = self.indices[depth, span] + 1, automaton.count[depth, segment[span]]
            shown = f"the labels show {rounds} of the {count} rounds"
            name = automaton.names[segment[span]]
            self._fail(span, f"{shown} of '{name}'; if some spans are empty or touch, {_ASK}")

    def require_none_missing(self) -> None:
        automaton = self.automaton
        if not automaton.shortest.any():
            return
        missing = automaton.first_missing(self._steps_and_endings)
        if not (at := first_true(missing != automaton.end)):
            return
        (step,), cause = at, f"a span of '{automaton.names[missing[at]]}' is missing"
        if step < len(self.span):
            self._fail(step, f"{cause} before {self._name(step)}")
        place = _place(self.tokens, 0, self.span[self._last[step - len(self.span)]], token=-1)
        raise BindError(f"{place}: {cause} after this token, where the document ends")

    @cached_property
    def _last(self) -> Array:
        """The last span of each document that must be whole. An unfinished item's last need not."""
        is_last = _next(self.opens, True)
        if self.unfinished:
            item = (self.tokens.starts == 0).cumsum()[self.span]
            is_last &= item == _next(item, -1)
        return is_last.nonzero()[0]

    @cached_property
    def _steps_and_endings(self) -> Steps:
        """The steps into the spans, and then those from `_last` to the end of their documents."""
        segment, indices = self.segment[self._last], self.indices.take(self._last, 1)
        zeros = np.zeros(indices.shape, np.int64)
        endings = Steps(segment, indices, zeros[0] + self.automaton.end, zeros, zeros[0], zeros)
        return Steps(*(np.concatenate(both, -1) for both in zip(self.steps, endings, strict=True)))

    def _rival(self, span: int) -> int:
        """The earlier span that this one cannot follow: in a mix the latest of its unit."""
        depth = min(self.steps.kept[span], self.automaton.depth - 1)
        unit = self.automaton.unit[depth][self.segment]
        if self.indices[depth, span] < self.steps.begun[depth, span]:
            return int(np.flatnonzero(unit[:span] == unit[span])[-1])
        return span - 1

    def _name(self, span: int) -> str:
        return _name(self.instance, self.segment[span], self.indices[:, span])

    def _fail(self, span: int, cause: str) -> NoReturn:
        raise BindError(f"{_place(self.tokens, 0, self.span[span])}: {cause}")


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
    allowed = _describe_length(shortest[span], longest[span])
    message = (
        f"{_place(tokens, row, span)}: {_name(instance, segment, spans.indices[:, span])} "
        f"must have {allowed} valid tokens, but has {length}"
    )
    if too_long[at] and inferred and automaton.most_spans[segment] > 1:
        message += f"; if it is several spans, {_ASK}"
    if not length and automaton.most_spans[segment] == UNLIMITED:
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
            raise BindError(
                f"missing input '{name}': a rule or a fact reads it for each token of {carrier}"
            )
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


def _name(instance: Instance, segment: int, indices: Array) -> str:
    name = list(instance.segments)[segment]
    depth = len(instance.blocks_around[name])
    if indices[depth:].any():  # an index that the segment does not have
        return f"'{name}{indices.tolist()}'"
    return f"'{instance.definition.span_name(name, indices.tolist())}'"


def _describe_length(shortest: int, longest: int) -> str:
    if longest == UNLIMITED:
        return f"at least {shortest}"
    return f"exactly {shortest}" if shortest == longest else f"{shortest} to {longest}"
