"""Follows the chains of a check through one concrete document."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, repeat

from perceive_graph.compiler.checks.indices import check_indices
from perceive_graph.compiler.checks.verdicts import Hop, Witness
from perceive_graph.compiler.ir.definition import Check
from perceive_graph.compiler.ir.expr import substitute, variables
from perceive_graph.compiler.proof.document import Document, contains, members
from perceive_graph.compiler.solver.solver import Undecided
from perceive_graph.compiler.solver.threads import end_if_stopped


def searches(document: Document, check: Check) -> Iterator["Search"]:
    """One for each value of the check's `i` that matters in a bound document."""
    _require_fields(document, check)
    return (Search(document, check, i) for i in check_indices(document, check))


def _require_fields(document: Document, check: Check) -> None:
    """A tag or attr that was not bound is unknown, though a document reads it as 0."""
    segments = document.definition.segments
    present = {span.segment for span in document.spans if span.length}
    carried = {name for segment in present for name in segments[segment].fields}
    for var in variables(*(substitute(test, document.constants) for test in check.tests)):
        if var.scope != "check" and var.name in carried and var.name not in document.fields:
            raise Undecided(f"it reads '{var.name}', which was not given when the batch was bound")


class Search:
    """A check, for one value of its `i`, on one document."""

    def __init__(self, document: Document, check: Check, i: int) -> None:
        self.document, self.check, self.i = document, check, i
        values = document.values(i)
        in_force = substitute(check.condition, values)
        self.sources = document.select(check.sources, i) if in_force else 0
        self._targets = document.select(check.targets, i)
        self._cut = document.select(check.via or {}, i)
        self._where = substitute(check.where, values)
        self._closures: dict[int, int] = {}
        self._with_closure = 0  # the keys of `_closures`, as a set of tokens

    def targets(self, source: int) -> int:
        others = self._targets & ~(1 << source)
        if not others or self._where is True:
            return others
        return others & self.document.related(self._where, source)

    def first_failure(self) -> Witness | None:
        at_any_depth = self.check.claim != "never sees" and self.check.within is None
        must_arrive = self.check.claim == "reaches"
        for source in members(self.sources):
            end_if_stopped()
            if targets := self.targets(source):
                arrives = self._closure(source) & targets if at_any_depth else self.chain(source)
                if bool(arrives) != must_arrive:
                    return self.failure_at(source)
        return None

    def failure_at(self, source: int) -> Witness | None:
        if not (contains(self.sources, source) and (targets := self.targets(source))):
            return None
        chain = self.chain(source)
        if self.check.claim == "reaches":
            return None if chain else self._witness([source], next(members(targets)))
        return self._witness(chain, chain[-1]) if chain else None

    def replay(self, chain: Sequence[int]) -> Witness | None:
        """A witness against a `never` check, if the mask really has this chain."""
        source, *inner, target = chain
        step, sampling = self.document.step, self.check.sampling
        is_real = (
            contains(self.sources, source)
            and contains(self.targets(source), target)
            and not any(contains(self._cut, token) for token in inner)
            and all(contains(step(query, sampling), key) for query, key in pairwise(chain))
        )
        return self._witness(chain, target) if is_real else None

    def chain(self, source: int) -> list[int]:
        """A shortest chain to one of the source's targets, or an empty list."""
        targets = self.targets(source)
        reached = 1 << source
        parents: dict[int, int] = {}
        expanded = dict.fromkeys([None, *self.document.kinds], self._cut & ~reached)
        idle = 0  # layers in a row that reached nothing new
        for kind in self._layers():
            frontier, before = reached & ~expanded[kind], reached
            expanded[kind] |= frontier
            for token in members(frontier):
                new = self.document.step(token, self.check.sampling, kind) & ~reached
                if new & targets:
                    chain = [next(members(new & targets)), token]
                    while chain[-1] != source:
                        chain.append(parents[chain[-1]])
                    return chain[::-1]
                parents.update(dict.fromkeys(members(new), token))
                reached |= new
            idle = idle + 1 if reached == before else 0
            if idle > len(self.document.definition.layers):
                break
        return []

    def _layers(self) -> Iterator[str | None]:
        """The kind of layer behind each hop, from the top of the stack down. None is any."""
        if self.check.claim == "never sees":
            return iter([None])
        if self.check.within is None:
            return repeat(None)
        pattern = self.document.definition.layers or (None,)
        depth = self.document.value(self.check.within, i=self.i)
        return (pattern[layer % len(pattern)] for layer in reversed(range(depth)))

    def _closure(self, source: int) -> int:
        """All that a token reaches. Earlier sources' answers spare most of the walk."""
        reached = self.document.step(source, self.check.sampling)
        done = self._cut | 1 << source
        while pending := reached & ~done:
            if known := pending & self._with_closure:
                token = known.bit_length() - 1
                reached |= self._closures[token]
                done |= self._closures[token]
            else:
                token = pending.bit_length() - 1
                reached |= self.document.step(token, self.check.sampling)
            done |= 1 << token
        self._closures[source] = reached
        self._with_closure |= 1 << source
        return reached

    def _witness(self, chain: Sequence[int], target: int) -> Witness:
        document = self.document
        hops = []
        for query, key in pairwise(chain):
            ends = document.at(query), document.at(key)
            if contains(document.row(query), key):
                clause = document.clause_between(query, key)
                hops.append(Hop(*ends, "attention", clause.rule if clause else None))
            else:
                hops.append(Hop(*ends, "sampling", None))
        return Witness(
            dict(document.instance.params),
            document.spans,
            document.fields,
            document.at(chain[0]),
            document.at(target),
            tuple(hops),
            self.i if self.check.uses_index else None,
        )
