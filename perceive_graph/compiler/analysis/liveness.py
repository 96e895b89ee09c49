"""Which keys a later token may still see. A key that none can see is dead.

Later tokens are known only by bounds on their index, `pos` and `offset`, and their tags and attrs
are free. The bounds hold for every continuation that the layout admits, so doubt keeps a key.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import groupby
from math import inf
from typing import NamedTuple

import numpy as np

from perceive_graph.compiler.analysis.bounds import Bounds, bounds_of, hull
from perceive_graph.compiler.ir.definition import BUILT_IN_FIELDS, Clause
from perceive_graph.compiler.ir.expr import Var, make
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.layout.automaton import State, automaton_of
from perceive_graph.compiler.lowering.selector_bits import SelectorBits
from perceive_graph.compiler.lowering.tokens import Tokens
from perceive_graph.compiler.proof.decoding import forward_rule
from perceive_graph.compiler.support.arrays import Array

_INT64 = 2**63 - 1
_NEAR, _FAR = 2**64, 2**192  # any key that exists, and a query long after it
_MOST_SPANS_NAMED = 256


class Frontier(NamedTuple):
    """Where an item's last document stops."""

    state: State
    length: int  # the valid tokens in its last span
    pos: int  # and in the document


class _LaterTokens(NamedTuple):
    """A class of tokens that may still come."""

    segment: str
    known: Mapping[Var, Bounds]


def in_last_document(tokens: Tokens) -> Array:
    """Bool [B, L]: the valid tokens of the last document that has any, in each item."""
    document = np.where(tokens.valid, tokens.document, -1)
    is_last: Array = document == document.max(axis=1, keepdims=True, initial=0)
    return is_last


def frontiers(instance: Instance, tokens: Tokens) -> list[Frontier | None]:
    """Each item's frontier, or None if it is empty."""
    size, length = tokens.shape
    if not length:
        return [None] * size
    last = length - 1 - tokens.valid[:, ::-1].argmax(axis=1)

    def at_last(column: Array) -> Array:
        found: Array = np.broadcast_to(column, tokens.shape)[np.arange(size), last]
        return found

    automaton = automaton_of(instance)
    segment = np.broadcast_to(tokens.segment, tokens.shape)
    indices = np.broadcast_to(tokens.indices, (automaton.depth, *tokens.shape))
    states = (
        automaton.state_after(segment[item, own], indices[:, item, own])
        for item, own in enumerate(in_last_document(tokens))
    )
    columns = at_last(tokens.valid), at_last(tokens.offset) + 1, at_last(tokens.pos) + 1
    return [
        Frontier(state, length, pos) if any_valid else None
        for state, any_valid, length, pos in zip(
            states, *(c.tolist() for c in columns), strict=True
        )
    ]


def live_keys(instance: Instance, tokens: Tokens, layer: str | None = None) -> Array:
    """Bool [B, L]: the keys that a later valid token may see in one kind of layer."""
    ends = frontiers(instance, tokens)
    futures = {end: list(_after(instance, end)) if end else [] for end in set(ends)}
    live = np.zeros(tokens.shape, bool)
    for clause, is_key in _clauses(instance, layer):
        asked = {end: _query_bounds(clause, future) for end, future in futures.items()}
        active = np.array([asked[end] is not None for end in ends])
        if not active.any():
            continue
        seen = (is_key.on_tokens(tokens) != 0) & active[:, None]
        for number, (key, op, _) in enumerate(clause.comparisons):
            ranges = [each[number] if (each := asked[end]) else (0, 0) for end in ends]
            clipped = [[max(-_INT64, min(_INT64, bound)) for bound in each] for each in ranges]
            low, high = np.array(clipped, np.int64).T[:, :, None]
            value = tokens.evaluate(key)
            if op in ("<", "<=", "=="):
                seen &= value < high if op == "<" else value <= high
            if op in (">", ">=", "=="):
                seen &= value > low if op == ">" else value >= low
        live |= seen
    kept: Array = live & in_last_document(tokens)
    return kept


def describe(instance: Instance) -> list[str]:
    """What is dead after the prefill and what dies later, for a spec that generates."""
    generated = [name for name, segment in instance.segments.items() if segment.generated]
    if not generated or forward_rule(instance):
        return []
    names, kinds = list(instance.segments), instance.definition.mask_kinds
    automaton, first = automaton_of(instance), names.index(generated[0])
    prefilled = [name for at, name in enumerate(names) if automaton.comes_too_late(first, at)]
    soon: list[_LaterTokens] = []
    late: list[_LaterTokens] = []  # those that come long after every key
    for name in names[len(prefilled) :]:
        soon += _spans(instance, name, 0, 0)
        late += _spans(instance, name, 0 if _count(instance, name) < inf else _FAR, _FAR)
    lines = []
    for kind in kinds:
        clauses = instance.clauses(kind)
        at_once = {name: _dead(instance, name, clauses, soon) for name in prefilled}
        in_time = {name: _dead(instance, name, clauses, late) for name in names}
        dead = list(at_once.values())
        dying = [each for name, each in in_time.items() if each != at_once.get(name)]
        where = f" in {kind} layers" if len(kinds) > 1 else ""
        for when, parts in ("dead after the prefill", dead), ("dies during decoding", dying):
            if any(parts):
                lines.append(f"{when}{where}: {', '.join(filter(None, parts))}")
    return lines or ["no segment is certain to leave the cache"]


@lru_cache(maxsize=256)
def _clauses(instance: Instance, layer: str | None) -> list[tuple[Clause, SelectorBits]]:
    ids = instance.definition.segment_ids
    return [(clause, SelectorBits([(clause.keys, 1)], ids)) for clause in instance.clauses(layer)]


def _after(instance: Instance, end: Frontier) -> Iterator[_LaterTokens]:
    automaton = automaton_of(instance)
    name, index = automaton.names[end.state.segment], automaton.indices_of(end.state)[0]
    longest = instance.lengths[name][1]
    if longest is None or end.length < longest:
        offset = Bounds(end.length, inf if longest is None else longest - 1)
        yield _LaterTokens(
            name, _known("query", Bounds(index, index), Bounds(end.pos, inf), offset)
        )
    for segment, name in enumerate(automaton.names):
        if entered := automaton.enter(end.state, segment):
            yield from _spans(instance, name, automaton.indices_of(entered)[0], end.pos)


def _spans(instance: Instance, name: str, first: int, pos: int) -> Iterator[_LaterTokens]:
    """The tokens of a segment's spans from index `first` on, if there can be any."""
    count, longest = _count(instance, name), instance.lengths[name][1]
    if first < count and longest != 0:
        offset = Bounds(0, inf if longest is None else longest - 1)
        yield _LaterTokens(
            name, _known("query", Bounds(first, count - 1), Bounds(pos, inf), offset)
        )


def _known(side: str, *bounds: Bounds) -> dict[Var, Bounds]:
    return {Var(side, name): each for name, each in zip(BUILT_IN_FIELDS, bounds, strict=True)}


def _count(instance: Instance, name: str) -> float:
    count = instance.definition.block_of[name].count
    return inf if count is None else instance.value(count)


def _query_bounds(clause: Clause, future: list[_LaterTokens]) -> list[Bounds] | None:
    """Bounds on the query side of each comparison, or None if no later token is a query."""
    queries = [
        known
        for segment, known in future
        if segment in clause.queries and bounds_of(clause.queries[segment], known).high
    ]
    if not queries:
        return None
    return [hull([bounds_of(c.query, known) for known in queries]) for c in clause.comparisons]


def _dead(instance: Instance, name: str, clauses: list[Clause], future: list[_LaterTokens]) -> str:
    """Names what of a segment these later tokens cannot see. It is empty if nothing is certain."""
    count, longest = _count(instance, name), instance.lengths[name][1]
    tags = {Var("key", tag): Bounds(0, 1) for tag in instance.segments[name].tags}
    offset = Bounds(0, _NEAR if longest is None else longest - 1)
    tests = [
        (make("all", clause.queries[segment], clause.keys[name], clause.relation), known)
        for clause in clauses
        for segment, known in future
        if name in clause.keys and segment in clause.queries
    ]

    def unseen(narrower: Mapping[Var, Bounds]) -> bool:
        key = _known("key", Bounds(0, min(count - 1, _NEAR)), Bounds(0, _NEAR), offset)
        key |= {**tags, **narrower}
        return not any(bounds_of(test, {**known, **key}).high for test, known in tests)

    if count == 0:
        return ""
    if unseen({}):
        return name
    parts = [
        f"{name}.{'' if value else '!'}{tag.name}"
        for tag in tags
        for value in (0, 1)
        if unseen({tag: Bounds(value, value)})
    ]
    if 1 < count <= _MOST_SPANS_NAMED:
        index = Var("key", "index")
        for is_dead, run in groupby(range(int(count)), lambda i: unseen({index: Bounds(i, i)})):
            first, *others = run
            if is_dead:
                parts.append(f"{name}[{first}..{others[-1]}]" if others else f"{name}[{first}]")
    if not parts and longest is None and unseen({Var("key", "pos"): Bounds(_NEAR, _NEAR)}):
        return f"{name} (but for the first tokens)"
    return ", ".join(parts)
