"""Follows the chains of a check through one concrete document."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from typing import NamedTuple

from perceive_graph.compiler.checks.indices import check_indices
from perceive_graph.compiler.checks.stack import depth_at, fitted_hops
from perceive_graph.compiler.checks.verdicts import Hop, Witness
from perceive_graph.compiler.ir.definition import Check
from perceive_graph.compiler.ir.expr import Var, substitute, variables
from perceive_graph.compiler.proof.document import Document, contains, members
from perceive_graph.compiler.proof.places import TokenAt
from perceive_graph.compiler.solver.solver import Undecided
from perceive_graph.compiler.solver.threads import end_if_stopped


def searches(document: Document, check: Check) -> Iterator["Search"]:
    """One for each value of the check's index names that matters in a bound document."""
    _require_fields(document, check)
    return (Search(document, check, indices) for indices in check_indices(document, check))


def _require_fields(document: Document, check: Check) -> None:
    """A tag or attr that was not bound is unknown, though a document reads it as 0."""
    segments = document.definition.segments
    present = {span.segment for span in document.spans if span.length}
    carried = {name for segment in present for name in segments[segment].fields}
    for var in variables(*(substitute(test, document.constants) for test in check.tests)):
        if var.scope != "check" and var.name in carried and var.name not in document.fields:
            raise Undecided(f"it reads '{var.name}', which was not given when the batch was bound")


class _Trail(NamedTuple):
    """A chain, as its last token and the chain before it."""

    token: int
    before: "_Trail | None" = None

    def tokens(self) -> list[int]:
        tokens = [self.token]
        trail = self
        while trail.before:
            trail = trail.before
            tokens.append(trail.token)
        return tokens[::-1]


class Search:
    """A check, for one value of each of its index names, on one document."""

    def __init__(self, document: Document, check: Check, indices: Mapping[Var, int]) -> None:
        self.document, self.check, self.indices = document, check, indices
        self._values = values = {**document.constants, **indices}
        in_force = substitute(check.condition, values)
        self.sources = document.select(check.sources, indices) if in_force else 0
        self.cut = document.select(check.via or {}, indices)
        self.depth = depth_at(document.definition, check, values)
        self._targets = document.select(check.targets, indices)
        self._where = substitute(check.where, values)
        self._closures: dict[int, int] = {}
        self._with_closure = 0  # the keys of `_closures`, as a set of tokens

    def targets(self, source: int) -> int:
        others = self._targets & ~(1 << source)
        if not others or self._where is True:
            return others
        return others & self.document.related(self._where, source)

    def first_failure(self) -> Witness | None:
        for source in members(self.sources):
            end_if_stopped()
            if (targets := self.targets(source)) and self._fails(source, targets):
                return self.failure_at(source)
        return None

    def _fails(self, source: int, targets: int) -> bool:
        if self.check.claim != "never sees" and self.depth is None:
            arrived = self._closure(source) & targets
        else:
            arrived = self._arrived(source, targets)
        return self._is_enough(arrived, targets) != (self.check.claim == "reaches")

    def _is_enough(self, arrived: int, targets: int) -> bool:
        """Whether reaching these targets settles the check for one source."""
        return arrived == targets if self.check.every else arrived != 0

    def _arrived(self, source: int, targets: int) -> int:
        """The targets that a source reaches, or some of them where one settles the check."""
        arrived = 0
        for new, _ in self._spread(source):
            arrived |= new & targets
            if self._is_enough(arrived, targets):
                break
        return arrived

    def failure_at(self, source: int) -> Witness | None:
        if not (contains(self.sources, source) and (targets := self.targets(source))):
            return None
        if self.check.claim != "reaches":
            chain = self.chain(source, targets)
            return self.replay(chain) if chain else None
        arrived = self._arrived(source, targets)
        if self._is_enough(arrived, targets):
            return None
        return self._witness(source, next(members(targets & ~arrived)), (), arrived != 0)

    def replay(self, chain: Sequence[int]) -> Witness | None:
        """A witness against a `never` check, if the mask really has this chain."""
        document, definition = self.document, self.document.definition
        source, *inner, target = chain

        def sees(query: TokenAt, key: TokenAt, kind: str | None) -> bool:
            return contains(document.row(query.pos, kind), key.pos)

        tokens = [document.at(pos) for pos in chain]
        hops = fitted_hops(definition, self.check, self._values, tokens, sees)
        is_forbidden = (
            contains(self.sources, source)
            and contains(self.targets(source), target)
            and not any(contains(self.cut, token) for token in inner)
        )
        return self._witness(source, target, hops) if hops and is_forbidden else None

    def chain(self, source: int, targets: int) -> list[int]:
        """A short chain to one of the targets, or an empty list."""
        for new, trail in self._spread(source):
            if new & targets:
                return [*trail.tokens(), next(members(new & targets))]
        return []

    def _spread(self, source: int) -> Iterator[tuple[int, _Trail]]:
        """All that a source reaches, as sets of tokens, each with the chain that hops to it.

        Where the depth is limited, each round of sampling starts a new pass down the stack.
        """
        cut = self.cut & ~(1 << source)
        starts, started = [_Trail(source)], 1 << source
        while starts:
            trails = {trail.token: trail for trail in starts}
            yield from self._pass_down(trails, cut)
            starts = []
            if self.check.sampling and self.depth is not None:
                for token, trail in trails.items():
                    before = self.document.sampled_from(token) & ~started
                    if before and not contains(cut, token):
                        yield before, trail
                        starts.append(_Trail(token - 1, trail))
                        started |= before

    def _pass_down(self, trails: dict[int, _Trail], cut: int) -> Iterator[tuple[int, _Trail]]:
        """Goes on from the tokens in `trails`, layer by layer, and adds those that it reaches."""
        sampling = self.check.sampling and self.depth is None
        reached = sum(1 << token for token in trails)
        expanded = dict.fromkeys([None, *self.document.kinds], cut)
        idle = 0  # layers in a row that reached nothing new
        for kind in self._layers():
            frontier, before = reached & ~expanded[kind], reached
            expanded[kind] |= frontier
            for token in members(frontier):
                if new := self.document.step(token, sampling, kind) & ~reached:
                    trail = trails[token]
                    yield new, trail
                    trails.update((key, _Trail(key, trail)) for key in members(new))
                    reached |= new
            idle = idle + 1 if reached == before else 0
            if idle > len(self.document.definition.layers):
                break

    def _layers(self) -> Iterator[str | None]:
        """The kind of layer behind each hop, from the top of the stack down. None is any."""
        if self.check.claim == "never sees":
            return iter([None])
        if self.depth is None:
            return repeat(None)
        pattern = self.document.definition.layers or (None,)
        return (pattern[layer % len(pattern)] for layer in reversed(range(self.depth)))

    def _closure(self, source: int) -> int:
        """All that a token reaches. Earlier sources' answers spare most of the walk."""
        reached = self.document.step(source, self.check.sampling)
        done = self.cut | 1 << source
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

    def _witness(
        self, source: int, target: int, hops: tuple[Hop, ...], reaches_others: bool = False
    ) -> Witness:
        document = self.document
        return Witness(
            dict(document.instance.params),
            document.spans,
            document.fields,
            document.at(source),
            document.at(target),
            hops,
            {var.name: self.indices[var] for var in self.check.indices},
            reaches_others=reaches_others,
        )
