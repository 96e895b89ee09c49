"""One concrete document under a real mask, and the chains in it.

Sets of tokens are Python integers, with one bit per position.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import count, pairwise
from typing import Any

import numpy as np

from perceive_graph.expr import CHECK_INDEX, Expr, Var, evaluate, make, substitute
from perceive_graph.instance import Instance
from perceive_graph.masks.lowering import lower
from perceive_graph.masks.marks import selected
from perceive_graph.masks.plan import plan_for
from perceive_graph.masks.tokens import Array, Spans, Tokens
from perceive_graph.model import Check, Clause, Selection, select_given
from perceive_graph.proof.verdicts import Hop, Span, TokenAt, Witness

_CELLS_AT_ONCE = 2**18


class Document:
    """Valid tokens only. The mask is the compiler's own, unless `mask` gives another."""

    def __init__(
        self,
        instance: Instance,
        spans: Sequence[Span],
        fields: Mapping[str, Mapping[int, int]],
        mask: Mapping[str | None, Array] | None = None,
    ) -> None:
        self.instance, self.spans, self.fields = instance, tuple(spans), fields
        self.definition = definition = instance.definition
        self.kinds: tuple[str | None, ...] = definition.layer_kinds or (None,)
        self.tokens = _tokens(instance, self.spans, fields)
        self.length = self.tokens.shape[1]
        self._given = mask
        self.visibility = cache(lambda kind: lower(plan_for(instance, kind), self.tokens))
        self._rows: dict[tuple[str | None, int], int] = {}
        self._generated = [segment.generated for segment in definition.segments.values()]
        self._lasts = {Var("last", name): -1 for name in definition.segments}
        self._lasts |= {Var("last", span.segment): span.number for span in self.spans}

    def row(self, query: int, kind: str | None = None) -> int:
        """The keys that a token sees in one kind of layer, or with None in any."""
        keys = 0
        for each in self.kinds if kind is None else [kind]:
            if (each, query) not in self._rows:
                step = max(1, _CELLS_AT_ONCE // self.length)
                rows = slice(query - query % step, query - query % step + step)
                if self._given is None:
                    tile = self.visibility(each).tile(slice(None), rows)[0]
                else:
                    tile = self._given[each][rows]
                self._rows.update(zip(((each, r) for r in count(rows.start)), map(_bits, tile)))  # noqa: B905
            keys |= self._rows[each, query]
        return keys

    def step(self, query: int, sampling: bool, kind: str | None = None) -> int:
        sampled = sampling and query > 0 and self._generated[self.tokens.segment[0, query]]
        return self.row(query, kind) | (1 << query - 1 if sampled else 0)

    def values(self, i: int) -> dict[Var, Expr]:
        return {**self.instance.values, **self._lasts, CHECK_INDEX: i}

    def select(self, selection: Selection, i: int) -> int:
        chosen = selected(
            select_given(selection, self.values(i)), self.definition.segment_ids, self.tokens
        )
        return _bits(chosen[0])

    def value(self, expr: Expr, query: int, key: int | None = None, i: int = 0) -> Any:
        """An expression between two tokens, or with no `key` between one token and each."""

        def value_of(var: Var) -> Any:
            column, at = self.tokens.column(var.name)[0], query if var.scope == "query" else key
            return column if at is None else int(column[at])

        return evaluate(substitute(expr, self.values(i)), value_of)

    def clause_between(self, query: int, key: int) -> Clause | None:
        segments = self.at(query).segment, self.at(key).segment
        for clause in self.definition.open_clauses:
            ends = clause.queries.get(segments[0], False), clause.keys.get(segments[1], False)
            test = make("all", *ends, clause.relation, not clause.causal or key <= query)
            if self.value(test, query, key):
                return clause
        return None

    def at(self, pos: int) -> TokenAt:
        span = self.spans[int(self.tokens.stops.searchsorted(pos, side="right"))]
        segment = self.definition.segments[span.segment]
        fields = {
            name: (bool if name in segment.tags else int)(self.fields.get(name, {}).get(pos, 0))
            for name in segment.fields
        }
        offset = int(self.tokens.offset[0, pos])
        return TokenAt(span.name, span.segment, span.number, offset, pos, fields)


class Search:
    """A check, for one value of its `i`, on one document."""

    def __init__(self, document: Document, check: Check, i: int) -> None:
        self.document, self.check, self.i = document, check, i
        in_force = document.value(check.condition, 0, i=i)
        self.sources = document.select(check.sources, i) if in_force else 0
        self._targets = document.select(check.targets, i)
        self._cut = document.select(check.via or {}, i)
        self._closures: dict[int, int] = {}

    def targets(self, source: int) -> int:
        related = self.document.value(self.check.where, source, i=self.i)
        allowed = _bits(related) if np.ndim(related) else -int(related)
        return self._targets & allowed & ~(1 << source)

    def first_failure(self) -> Witness | None:
        is_deep = self.check.claim != "never sees" and self.check.within is None
        for source in members(self.sources):
            if targets := self.targets(source):
                found = self._closure(source) & targets if is_deep else self.chain(source)
                if bool(found) != (self.check.claim == "reaches"):
                    return self.failure_at(source)
        return None

    def failure_at(self, source: int) -> Witness | None:
        if not (self.sources >> source & 1 and (targets := self.targets(source))):
            return None
        chain = self.chain(source)
        if self.check.claim == "reaches":
            return None if chain else self._witness([source], next(members(targets)))
        return self._witness(chain, chain[-1]) if chain else None

    def replay(self, chain: Sequence[int]) -> Witness | None:
        """A witness against a `never` check, if the mask really has this chain."""
        source, *inner, target = chain
        is_real = (
            self.sources >> source & self.targets(source) >> target & 1
            and not any(self._cut >> token & 1 for token in inner)
            and all(self.document.step(q, self.check.sampling) >> k & 1 for q, k in pairwise(chain))
        )
        return self._witness(chain, target) if is_real else None

    def chain(self, source: int) -> list[int]:
        """A shortest chain to one of the source's targets, or an empty list."""
        targets = self.targets(source)
        reached = 1 << source
        parents: dict[int, int] = {}
        expanded = dict.fromkeys([None, *self.document.kinds], self._cut & ~reached)
        idle = 0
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
        pattern = self.document.definition.layers or (None,)
        if self.check.within is None:
            hops = range(1) if self.check.claim == "never sees" else count()
            return (None for _ in hops)
        depth = self.document.value(self.check.within, 0, i=self.i)
        return (pattern[layer % len(pattern)] for layer in reversed(range(depth)))

    def _closure(self, source: int) -> int:
        """All that a token reaches. Earlier sources' answers spare most of the walk."""
        reached = self.document.step(source, self.check.sampling)
        done = self._cut | 1 << source
        while pending := reached & ~done:
            token = pending.bit_length() - 1
            known = self._closures.get(token)
            reached |= self.document.step(token, self.check.sampling) if known is None else known
            done |= 1 << token | (known or 0)
        self._closures[source] = reached
        return reached

    def _witness(self, chain: Sequence[int], target: int) -> Witness:
        document = self.document
        hops = []
        for query, key in pairwise(chain):
            ends = document.at(query), document.at(key)
            if document.row(query) >> key & 1:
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


def members(tokens: int) -> Iterator[int]:
    while tokens:
        lowest = tokens & -tokens
        yield lowest.bit_length() - 1
        tokens ^= lowest


def _bits(flags: Array) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def _tokens(
    instance: Instance, spans: Sequence[Span], fields: Mapping[str, Mapping[int, int]]
) -> Tokens:
    definition = instance.definition
    table = [(definition.segment_ids[span.segment], span.number, span.length) for span in spans]
    segment, index, widths = np.array(table, np.int64).reshape(-1, 3).T
    stops = widths.cumsum()
    shape = 1, int(widths.sum())
    columns = {name: np.zeros(shape, np.int64) for name in (*definition.tags, *definition.attrs)}
    for name, values in fields.items():
        columns[name][0, list(values)] = list(values.values())
    layout = Spans(segment, index, np.zeros_like(index), np.ones(len(index), bool))
    return Tokens(layout, stops - widths, stops, np.ones(shape, bool), columns)
