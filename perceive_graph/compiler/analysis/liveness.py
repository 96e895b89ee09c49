"""Which keys a later token may still see. A key that none can see is dead.

Later tokens are known only by bounds: on their indices, `pos` and `offset` from the layout, and on
their tags and attrs from the facts. The bounds hold for every continuation that the layout admits,
so doubt keeps a key.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import groupby, zip_longest
from math import inf
from typing import NamedTuple

import numpy as np

from perceive_graph.compiler.analysis.bounds import ANYTHING, Bounds, bounds_of
from perceive_graph.compiler.ir.definition import INDEX_FIELDS, Clause
from perceive_graph.compiler.ir.expr import Var, make
from perceive_graph.compiler.ir.facts import rising_fields
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.layout.automaton import UNLIMITED, State, automaton_of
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
    fields: Mapping[str, int]  # the tags and attrs of its last token
    risen_to: Mapping[str, int]  # the latest value of each rising field that has had one


class _Tokens(NamedTuple):
    """A class of tokens, with bounds on each of their fields."""

    segment: str
    fields: Mapping[str, Bounds]

    def known_as(self, side: str) -> dict[Var, Bounds]:
        return {Var(side, name): bounds for name, bounds in self.fields.items()}


def in_last_document(tokens: Tokens) -> Array:
    """Bool [B, L]: the valid tokens of the last document that has any, in each item."""
    document = np.where(tokens.valid, tokens.document, -1)
    is_last: Array = document == document.max(axis=1, keepdims=True, initial=0)
    return is_last


def frontiers(instance: Instance, tokens: Tokens) -> list[Frontier | None]:
    """Each item's frontier, or None if it is empty."""
    automaton, ids = automaton_of(instance), instance.definition.segment_ids
    segment = np.broadcast_to(tokens.segment, tokens.shape)
    indices = np.broadcast_to(tokens.indices, (automaton.depth, *tokens.shape))
    fields = {name: np.broadcast_to(each, tokens.shape) for name, each in tokens.fields.items()}
    rising = rising_fields(instance.segments.values())

    def frontier(item: int, columns: Array) -> Frontier:
        state = automaton.state_after(segment[item, columns], indices[:, item, columns])
        length = int(tokens.offset[item, columns[-1]]) + 1
        last = {name: int(values[item, columns[-1]]) for name, values in fields.items()}
        risen_to = {}
        for name, among in rising.items():
            carriers = columns[np.isin(segment[item, columns], [ids[each] for each in among])]
            if len(carriers):
                risen_to[name] = int(fields[name][item, carriers[-1]])
        return Frontier(state, length, len(columns), last, risen_to)

    documents = enumerate(map(np.flatnonzero, in_last_document(tokens)))
    return [frontier(item, columns) if len(columns) else None for item, columns in documents]


def live_keys(
    instance: Instance, tokens: Tokens, layer: str | None = None, head: str | None = None
) -> Array:
    """Bool [B, L]: the keys that a later valid token may see, in one kind of head or in any."""
    futures = [list(_after(instance, end)) if end else [] for end in frontiers(instance, tokens)]
    live = np.zeros(tokens.shape, bool)
    for clause, is_key in _clauses(instance, layer, head):
        for bounds in zip_longest(*(_query_bounds(clause, future) for future in futures)):
            live |= (is_key.on_tokens(tokens) != 0) & _may_compare(clause, bounds, tokens)
    kept: Array = live & in_last_document(tokens)
    return kept


def describe(instance: Instance) -> list[str]:
    """What is dead after the prefill and what dies later, for a spec that generates."""
    generated = instance.definition.generated
    if not generated or forward_rule(instance):
        return []
    names, kinds = list(instance.segments), instance.definition.kinds
    automaton, first = automaton_of(instance), names.index(generated[0])
    prefilled = [name for at, name in enumerate(names) if automaton.comes_too_late(first, at)]
    soon = [each for name in names[len(prefilled) :] if (each := _all_of(instance, name))]
    late = list(map(_long_after_every_key, soon))
    lines = []
    for kind in kinds:
        clauses = instance.clauses(*kind)
        at_once = {name: _dead(instance, name, clauses, soon) for name in prefilled}
        in_time = {name: _dead(instance, name, clauses, late) for name in names}
        dead = list(at_once.values())
        dying = [each for name, each in in_time.items() if each != at_once.get(name)]
        where = f" in {kind}" if len(kinds) > 1 else ""
        for when, parts in ("dead after the prefill", dead), ("dies during decoding", dying):
            if any(parts):
                lines.append(f"{when}{where}: {', '.join(filter(None, parts))}")
    return lines or ["no segment is certain to leave the cache"]


@lru_cache(maxsize=256)
def _clauses(
    instance: Instance, layer: str | None, head: str | None
) -> list[tuple[Clause, SelectorBits]]:
    ids, clauses = instance.definition.segment_ids, instance.clauses(layer, head)
    return [(clause, SelectorBits([(clause.keys, 1)], ids)) for clause in clauses]


@lru_cache(maxsize=4096)
def _all_of(instance: Instance, name: str) -> _Tokens | None:
    """What the layout and the facts say of a segment's tokens, or None if it can have none."""
    automaton, number = automaton_of(instance), instance.definition.segment_ids[name]
    sizes = dict(zip(INDEX_FIELDS, automaton.count[:, number].tolist(), strict=False))
    sizes |= {"pos": UNLIMITED, "offset": int(automaton.longest[number])}
    if 0 in sizes.values():
        return None
    fields = {each: Bounds(0, inf if n == UNLIMITED else n - 1) for each, n in sizes.items()}
    fields |= dict.fromkeys(instance.segments[name].tags, Bounds(0, 1))
    for fact in instance.segments[name].facts:
        low, high = fields.get(fact.field, ANYTHING)
        fields[fact.field] = Bounds(
            low if fact.minimum is None else fact.minimum,
            high if fact.maximum is None else fact.maximum,
        )
    return _Tokens(name, fields)


def _narrowed(tokens: _Tokens, least: Mapping[str, int], exactly: Mapping[str, int]) -> _Tokens:
    fields = dict(tokens.fields)
    for name, value in least.items():
        fields[name] = Bounds(max(fields[name].low, value), fields[name].high)
    for name, value in exactly.items():
        fields[name] = Bounds(value, value)
    return tokens._replace(fields=fields)


def _after(instance: Instance, end: Frontier) -> Iterator[_Tokens]:
    """Classes that hold every token to come: the rest of the span, and each way on from it."""
    automaton = automaton_of(instance)
    for number, (name, segment) in enumerate(instance.segments.items()):
        tokens = _all_of(instance, name)
        if tokens is None:
            continue
        rising = [fact.field for fact in segment.facts if fact.rising]
        least = {"pos": end.pos} | {
            each: end.risen_to[each] for each in end.risen_to.keys() & rising
        }
        if number == end.state.segment and end.length < automaton.longest[number]:
            same = dict(zip(INDEX_FIELDS, automaton.indices_of(end.state), strict=False))
            same |= {fact.field: end.fields[fact.field] for fact in segment.facts if fact.per_span}
            yield _narrowed(tokens, least | {"offset": end.length}, same)
        for entered in automaton.moves(end.state, number):
            kept = automaton.rounds_kept(end.state, entered)
            indices = list(zip(INDEX_FIELDS, automaton.indices_of(entered), strict=False))
            yield _narrowed(tokens, least | dict(indices[kept:]), dict(indices[:kept]))


def _long_after_every_key(tokens: _Tokens) -> _Tokens:
    unbounded = [name for name in ("index", "pos") if tokens.fields[name].high == inf]
    return _narrowed(tokens, dict.fromkeys(unbounded, _FAR), {})


def _query_bounds(clause: Clause, future: list[_Tokens]) -> set[tuple[Bounds, ...]]:
    """For each class that may hold a query of the clause, bounds on its side of each comparison."""
    found = set()
    for tokens in future:
        if tokens.segment in clause.queries:
            known = tokens.known_as("query")
            if bounds_of(clause.queries[tokens.segment], known).high:
                found.add(tuple(bounds_of(each.query, known) for each in clause.comparisons))
    return found


def _may_compare(
    clause: Clause, bounds: tuple[tuple[Bounds, ...] | None, ...], tokens: Tokens
) -> Array:
    """Which keys may meet the comparisons, given each item's bounds on a query, if it has one."""
    meets = np.array([each is not None for each in bounds])[:, None]
    for number, (key, op, _) in enumerate(clause.comparisons):
        ranges = [(0, 0) if each is None else each[number] for each in bounds]
        clipped = [[max(-_INT64, min(_INT64, end)) for end in each] for each in ranges]
        low, high = np.array(clipped, np.int64).T[:, :, None]
        value = tokens.evaluate(key)
        if op in ("<", "<=", "=="):
            meets = meets & (value < high if op == "<" else value <= high)
        if op in (">", ">=", "=="):
            meets = meets & (value > low if op == ">" else value >= low)
    return meets


def _dead(instance: Instance, name: str, clauses: list[Clause], future: list[_Tokens]) -> str:
    """Names what of a segment these later tokens cannot see. It is empty if nothing is certain."""
    keys = _all_of(instance, name)
    if keys is None:
        return ""
    near = {var: Bounds(low, min(high, _NEAR)) for var, (low, high) in keys.known_as("key").items()}
    tests = [
        (make("all", clause.queries[each.segment], clause.keys[name], clause.relation), each)
        for clause in clauses
        for each in future
        if name in clause.keys and each.segment in clause.queries
    ]

    def unseen(**exactly: int) -> bool:
        key = near | {Var("key", field): Bounds(value, value) for field, value in exactly.items()}
        return not any(bounds_of(test, each.known_as("query") | key).high for test, each in tests)

    if unseen():
        return name
    parts = [
        f"{name}.{'' if value else '!'}{tag}"
        for tag in instance.segments[name].tags
        for value in (0, 1)
        if unseen(**{tag: value})
    ]
    count = keys.fields["index"].high + 1
    if 1 < count <= _MOST_SPANS_NAMED:
        for is_dead, run in groupby(range(count), lambda index: unseen(index=index)):
            first, *others = run
            if is_dead:
                parts.append(f"{name}[{first}..{others[-1]}]" if others else f"{name}[{first}]")
    if not parts and keys.fields["offset"].high == inf and unseen(pos=_NEAR):
        return f"{name} (but for the first tokens)"
    return ", ".join(parts)
