"""The forward passes that it takes to test every forbidden pair of tokens in a batch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

import numpy as np

from perceive_graph.compiler.analysis.documents import document_at, documents_with
from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.checks.search import searches
from perceive_graph.compiler.ir.definition import Check
from perceive_graph.compiler.ir.expr import substitute
from perceive_graph.compiler.proof.document import Document, members
from perceive_graph.compiler.solver.solver import Undecided
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError

MOST_PASSES = 2_000
_NO_CUT = np.zeros(0, int)


class Trial(NamedTuple):
    """Disturb the targets, hold the cut still, and no source may move. All are columns."""

    item: int
    targets: Array
    sources: Array
    cut: Array
    within: float = inf  # sources may move after more layers than this


@dataclass(frozen=True)
class Claim:
    name: str
    text: str
    trials: list[Trial]
    skipped: str | None = None  # why it is not in force
    gap: str | None = None  # why the trials may miss pairs that the claim speaks of


class TrialPlanner:
    """Works out the trials for a batch, from each document's item, columns and mask."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.valid = batch, batch.tokens.valid
        self.documents: list[tuple[int, Array, Document]] = []
        for item, stretch in documents_with(batch, self.valid):
            columns = stretch.start + self.valid[item, stretch].nonzero()[0]
            self.documents.append((item, columns, document_at(batch, item, stretch)))

    def claims(self) -> list[Claim]:
        """The spec's `never` checks, and what the language promises of padding and packing."""
        claims = []
        passes = 0
        for claim, trials in self._planned():
            try:
                for trial in trials:
                    claim.trials.append(trial)
                    if (passes := passes + 1) > MOST_PASSES:
                        raise _too_many(claim.name)
            except Undecided as reason:
                claim = replace(claim, gap=str(reason))
            claims.append(claim)
        return claims

    def control(self) -> Trial | None:
        """A trial in which a source should move, since the spec lets it see the targets."""
        for item, columns, document in self.documents:
            for query in reversed(range(document.length)):
                if keys := document.row(query) & ~(1 << query):
                    return Trial(item, _at(columns, keys), columns[[query]], _NO_CUT)
        return None

    def name(self, item: int, column: int) -> str:
        place = f"item {item}, column {column}" if len(self.valid) > 1 else f"column {column}"
        for own, columns, document in self.documents:
            if own == item and column in columns:
                return f"{document.at(int(columns.searchsorted(column))).span} ({place})"
        return f"padding ({place})"

    def _planned(self) -> Iterator[tuple[Claim, Iterable[Trial]]]:
        instance = self.batch.instance
        for check in instance.definition.checks:
            if check.claim != "reaches":
                claim = Claim(check.name, check.text, [])
                if check.broken_on_purpose:
                    yield replace(claim, skipped="the spec breaks it on purpose"), []
                elif substitute(check.condition, instance.values) is False:
                    yield replace(claim, skipped="its condition is false at these params"), []
                else:
                    yield claim, self._of_check(check)
        if any(self._of_padding()):
            yield Claim("(padding)", "no token depends on padding", []), self._of_padding()
        if any(self._of_packing()):
            yield Claim("(packing)", "no document depends on another", []), self._of_packing()

    def _of_check(self, check: Check) -> Iterator[Trial]:
        for item, columns, document in self.documents:
            groups: dict[tuple[int, int, float], int] = defaultdict(int)
            for search in searches(document, check):
                # With every row held still between layers, what is left is a single edge.
                cut = (1 << document.length) - 1 if check.claim == "never sees" else search.cut
                within = inf if check.within is None or search.depth is None else search.depth
                for source in members(search.sources):
                    if targets := search.targets(source):
                        groups[targets, cut, within] |= 1 << source
                        if len(groups) > MOST_PASSES:
                            raise _too_many(check.name)
            for (targets, cut, within), sources in groups.items():
                picked = _at(columns, targets), _at(columns, sources), _at(columns, cut)
                yield Trial(item, *picked, within)

    def _of_padding(self) -> Iterator[Trial]:
        for item, valid in enumerate(self.valid):
            if valid.any() and not valid.all():
                yield Trial(item, (~valid).nonzero()[0], valid.nonzero()[0], _NO_CUT)

    def _of_packing(self) -> Iterator[Trial]:
        for item, columns, _ in self.documents:
            if len(others := np.setdiff1d(self.valid[item].nonzero()[0], columns)):
                yield Trial(item, columns, others, _NO_CUT)


def _at(columns: Array, tokens: int) -> Array:
    return columns[list(members(tokens))]


def _too_many(name: str) -> BindError:
    return BindError(
        f"with '{name}', this batch takes more than {MOST_PASSES:,} forward passes to probe; "
        "use fewer items or tokens, since a leak shows on a few dozen"
    )
