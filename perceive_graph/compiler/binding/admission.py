"""Refuses labelled spans that the layout does not admit, since no proof covers them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from perceive_graph.compiler.binding.inputs import describe_length
from perceive_graph.compiler.binding.runs import UNLIMITED, Layout, Runs
from perceive_graph.compiler.lowering.tokens import Array
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import BindError

_ASK = "give `index` to say which span each token belongs to"


@dataclass(frozen=True)
class Admission:
    layout: Layout
    runs: Runs  # one for each span that has valid tokens
    index: Array
    inferred: bool  # the caller gave no index
    unfinished: Array  # the spans at which a sequence may stop early
    place: Callable[[int], str]  # the item and token of the nth valid token

    def require(self) -> None:
        block = self.layout.block[self.runs.segment]
        # Entry n of these compares span n + 1 with span n.
        continues = ~self.runs.opens[1:]
        same_block = continues & (block[1:] == block[:-1])
        self._refuse(continues & (block[1:] < block[:-1]), self._starts_again, shift=1)
        if self.inferred:
            self._require_unambiguous(same_block)
        else:
            self._require_increasing(same_block)
        count = self.layout.count[self.runs.segment]
        self._refuse(self.index >= count, lambda span: self._past_the_count(span, count[span]))
        self._require_lengths()
        self._require_none_missing(same_block, count)

    def _require_unambiguous(self, same_block: Array) -> None:
        layout, (_, length, segment, _) = self.layout, self.runs
        if (lone := layout.alone & (layout.split_at == UNLIMITED)).any():
            divisible = lone[segment] & (length >= 2 * np.maximum(layout.shortest, 1)[segment])
            self._refuse(
                divisible & (layout.count[segment] > 1),
                lambda span: f"nothing shows where one '{self._segment(span)}' ends; {_ASK}",
            )
        if (counted := (layout.count > 1) & (layout.count < UNLIMITED)).any():
            count = layout.count[segment]
            leaves = np.append(~same_block, True) & ~self.unfinished
            self._refuse(
                leaves & counted[segment] & (self.index + 1 < count),
                lambda span: (
                    f"the labels show {self.index[span] + 1} of the {count[span]} rounds of "
                    f"'{self._segment(span)}'; if some spans are empty or touch, {_ASK}"
                ),
            )

    def _require_increasing(self, same_block: Array) -> None:
        layout, index, segment = self.layout, self.index, self.runs.segment
        self._refuse(
            (index < 0) | (index > limits.INTEGER),
            lambda span: f"an index must lie between 0 and {limits.INTEGER:,}, not {index[span]}",
        )
        rank = index * len(layout.names) + segment
        in_rounds = same_block & ~layout.mixed[segment[1:]]
        self._refuse(in_rounds & (rank[1:] <= rank[:-1]), self._out_of_order, shift=1)
        for number in layout.mixed.nonzero()[0]:
            self._require_increasing_in_mix(number)

    def _require_increasing_in_mix(self, number: int) -> None:
        (own,) = (self.runs.segment == number).nonzero()
        index, document = self.index[own], self.runs.opens.cumsum()[own]
        expected = np.zeros(len(own), np.int64)
        expected[1:] = (index[:-1] + 1) * (document[1:] == document[:-1])
        for at in (index < expected).nonzero()[0][:1]:
            self._fail(own[at], f"{self._name(own[at])} cannot follow {self._name(own[at - 1])}")
        if self.layout.shortest[number]:
            for at in (index > expected).nonzero()[0][:1]:
                skipped = f"'{self.layout.names[number]}[{expected[at]}]'"
                self._fail(own[at], f"{skipped} cannot be empty, but is skipped")

    def _require_lengths(self) -> None:
        _, length, segment, _ = self.runs
        shortest, longest = self.layout.shortest[segment], self.layout.longest[segment]

        def describe(span: int) -> str:
            most = None if longest[span] == UNLIMITED else longest[span]
            may_touch = self.inferred and self.layout.count[segment[span]] > 1
            hint = f"; if it is several spans, {_ASK}" * bool(
                may_touch and length[span] > longest[span]
            )
            return (
                f"{self._name(span)} must have {describe_length(shortest[span], most)} valid "
                f"tokens, but has {length[span]}{hint}"
            )

        self._refuse((length > longest) | ((length < shortest) & ~self.unfinished), describe)

    def _require_none_missing(self, same_block: Array, count: Array) -> None:
        """No required span may lie between two that follow each other."""
        layout, segment, opens = self.layout, self.runs.segment, self.runs.opens
        if not layout.required.any():
            return
        per_round = layout.required_per_round[segment]
        before = layout.required_before[segment] + self.index * per_round
        self._refuse(opens & (before > 0), lambda span: self._missing(None, span))
        # Blocks after an open-ended one do not count its rounds, so leaving it takes them off.
        leaves = np.append(~same_block, True) & (count == UNLIMITED)
        passed = before + layout.required[segment] - leaves * (self.index + 1) * per_round
        wanted = np.append(
            np.where(opens, layout.required_in_all, before)[1:], layout.required_in_all
        )
        for span in ((passed < wanted) & ~self.unfinished).nonzero()[0][:1]:
            if span + 1 < len(opens) and not opens[span + 1]:
                self._fail(span + 1, self._missing(span, span + 1))
            last_token = self.runs.first[span] + self.runs.length[span] - 1
            raise BindError(f"{self.place(last_token)}: {self._missing(span, None)}")

    def _missing(self, earlier: int | None, later: int | None) -> str:
        layout, segment = self.layout, self.runs.segment
        numbers = np.arange(len(layout.names))
        due = (layout.count > 0) & (layout.count < UNLIMITED)
        if later is not None:
            due |= layout.block == layout.block[segment[later]]
        order = numbers[due]
        if earlier is not None:
            own, after = layout.block == layout.block[segment[earlier]], numbers > segment[earlier]
            again = due & (self.index[earlier] + 1 < layout.count)
            order = np.r_[numbers[own & after], numbers[own & again], numbers[due & after]]
        name = layout.names[order[layout.required[order] > 0][0]]
        if later is not None:
            return f"a span of '{name}' is missing before {self._name(later)}"
        return f"a span of '{name}' is missing after this token, where the document ends"

    def _out_of_order(self, span: int) -> str:
        return f"{self._name(span)} cannot follow {self._name(span - 1)}"

    def _starts_again(self, span: int) -> str:
        return f"{self._out_of_order(span)}; mark packing with `document`, and padding with `valid`"

    def _past_the_count(self, span: int, count: int) -> str:
        name = self._segment(span)
        return f"there is no '{name}[{self.index[span]}]': the layout has {count} of '{name}'"

    def _segment(self, span: int) -> str:
        return self.layout.names[int(self.runs.segment[span])]

    def _name(self, span: int) -> str:
        single = self.layout.count[self.runs.segment[span]] == 1 and not self.index[span]
        return f"'{self._segment(span)}{'' if single else f'[{self.index[span]}]'}'"

    def _refuse(self, wrong: Array, describe: Callable[[int], str], shift: int = 0) -> None:
        if wrong.any():
            span = int(wrong.argmax()) + shift
            self._fail(span, describe(span))

    def _fail(self, span: int, cause: str) -> None:
        raise BindError(f"{self.place(self.runs.first[span])}: {cause}")
