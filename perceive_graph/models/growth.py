"""A sequence, and a guess at how it goes on: each running item stays in its span.

Binding and lowering once for all the tokens of a guess costs little more than for one.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from perceive_graph.compiler.support.arrays import Array
from perceive_graph.models.cursor import Row
from perceive_graph.models.sequence import Sequence

_MOST_GUESSED = 64


class Growth(NamedTuple):
    known: Sequence
    guessed: Sequence  # which holds the rows of the latest step
    new: Array  # [B, n]: the columns that it adds
    places: tuple[list[Row], ...] = ()  # each item's row in every step, less its token
    used: int = 0  # the steps of the guess that have come true

    @classmethod
    def of(cls, sequence: Sequence) -> "Growth":
        return cls(sequence, sequence, np.zeros((len(sequence.ends), 0), np.int64))

    def so_far(self) -> Sequence:
        if self.used == self.new.shape[1]:
            return self.guessed
        return self.known.extended([rows * self.used for rows in self.places], {})[0]

    def step(
        self, rows: list[list[Row]], fields: Mapping[str, Array], room: int
    ) -> tuple["Growth", Array]:
        """With the rows added, and their columns. Their spans can take `room` further tokens."""
        places = tuple([Row(row.segment, row.index) for row in own] for own in rows)
        if fields or any(len(own) > 1 for own in rows):
            known, new = self.so_far().extended(rows, fields)
            return Growth.of(known), new
        if places == self.places and self.used < self.new.shape[1]:
            return self._replace(used=self.used + 1), self.new[:, self.used, None]
        known, steps = self.so_far(), min(1 + room, _MOST_GUESSED)
        guessed, new = known.extended([own * steps for own in places], {})
        return Growth(known, guessed, new, places, 1), new[:, :1]
