"""From a solution of the solver's to a concrete document that the layout admits."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from perceive_graph.compiler.ir.instance import Instance, instantiate
from perceive_graph.compiler.proof.geometry import TOTAL, mixed_before
from perceive_graph.compiler.proof.places import Span
from perceive_graph.compiler.proof.solver import Term, Undecided, all_of, integer, sum_of
from perceive_graph.compiler.proof.world import Token, World
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import SpecError

if TYPE_CHECKING:
    from perceive_graph.compiler.proof.document import Document


class Sample(NamedTuple):
    document: "Document"
    i: int
    positions: Mapping[Token, int]  # of the tokens mentioned that exist


class _Pin(NamedTuple):
    """A span that the solution speaks of."""

    start: int
    length: int
    mixed: Mapping[str, int]  # how many spans of each segment of its mix stand before it


def smallest(world: World, facts: Sequence[Term] = ()) -> list[Term]:
    """Facts that are possible, tightened to the fewest tokens and spans and the plainest params."""
    solver, definition = world.solver, world.definition
    tightened = list(facts)
    plain = [
        f"(= {term} {integer(definition.params[name].default)})"
        for name, term in world.params.items()
        if name not in world.fixed
    ]
    names = *definition.tags, *definition.attrs
    plain += [f"(= {world.field(name, token)} 0)" for token in world.tokens for name in names]
    with suppress(Undecided):
        for size in TOTAL, sum_of(world.counts.values()), world.check_index:
            tightened.append(f"(<= {size} {solver.least(size, tightened) or 0})")
        if solver.possible(*tightened, *plain):
            return tightened + plain
        for wish in plain:
            tightened += [wish] * solver.possible(*tightened, wish)
    return tightened


def sample(world: World, facts: Sequence[Term] = ()) -> Sample | None:
    """A document of which the facts hold. `Undecided` if the one found is too large to build."""
    # Deferred, so that a spec whose checks need no example never pays for importing NumPy.
    from perceive_graph.compiler.proof.document import Document

    definition = world.definition
    ids = definition.segment_ids
    mixes = [s.name for block in definition.layout if block.kind == "mix" for s in block.segments]
    names = *definition.tags, *definition.attrs
    wanted = [TOTAL, world.check_index, *world.params.values(), *world.counts.values()]
    for token in world.tokens:
        wanted += [
            f"(is-span {token.span})",
            *token,
            f"(start {token.span})",
            f"(len {token.span})",
        ]
        wanted += [mixed_before(ids[name], token.segment, token.index) for name in mixes]
        wanted += [world.field(name, token) for name in names]
    solution = world.solver.example(facts, wanted)
    if solution is None:
        return None

    values = iter(solution)

    def take(keys: Iterable[str]) -> dict[str, int]:
        return {key: next(values) for key in keys}

    total, i, params, counts = next(values), next(values), take(world.params), take(world.counts)
    pins: dict[tuple[str, int], _Pin] = {}
    positions: dict[Token, int] = {}
    fields: dict[str, dict[int, int]] = {}
    for token in world.tokens:
        is_span, number, index, offset, start, length = (next(values) for _ in range(6))
        mixed, own = take(mixes), take(names)
        if is_span:
            segment = list(definition.segments.values())[number]
            pins[segment.name, index] = _Pin(start, length, mixed)
            if 0 <= offset < length:
                positions[token] = start + offset
                for name in filter(own.get, segment.fields):
                    fields.setdefault(name, {})[start + offset] = own[name]

    largest = max((abs(v) for column in fields.values() for v in column.values()), default=0)
    if max(total, sum(counts.values())) > limits.WITNESS_TOKENS or largest > limits.INTEGER:
        raise Undecided
    flags = {name: bool(params[name]) for name in params if definition.params[name].is_flag}
    try:
        instance = instantiate(definition, params | flags)
    except SpecError:
        raise Undecided from None
    spans = _fill(instance, _order(instance, counts, pins), pins, total)
    return Sample(Document(instance, spans, fields), i, positions)


def small_sample(world: World, facts: Sequence[Term] = ()) -> Sample | None:
    """Like `sample`, and not needlessly large, for far less work than `smallest` takes."""
    size = f"(+ {TOTAL} {sum_of(world.counts.values())})"
    if not world.solver.possible(*facts):
        return None
    for most in 16, 64, 512, 2**14:
        if found := sample(world, [*facts, f"(<= {size} {most})"]):
            return found
    return sample(world, smallest(world, [all_of(facts)]))


def padded_out(document: "Document", tag_value: bool) -> "Document":
    """The document with a token in each empty span that may have one, for chains to run through."""
    from perceive_graph.compiler.proof.document import Document

    instance = document.instance
    spans: list[Span] = []
    fields: dict[str, dict[int, int]] = {}
    old = new = 0
    for span in document.spans:
        length = span.length or int(instance.lengths[span.segment][1] != 0)
        segment = instance.segments[span.segment]
        for name in segment.fields:
            for offset in range(length):
                value = document.fields.get(name, {}).get(old + offset, 0) if span.length else 0
                if value := value or int(tag_value and name in segment.tags):
                    fields.setdefault(name, {})[new + offset] = value
        spans.append(span._replace(length=length))
        old, new = old + span.length, new + length
    return Document(instance, spans, fields)


def _order(
    instance: Instance, counts: Mapping[str, int], pins: Mapping[tuple[str, int], _Pin]
) -> list[tuple[str, int]]:
    order: list[tuple[str, int]] = []
    for block in instance.layout:
        names = [segment.name for segment in block.segments]
        if block.kind != "mix":
            order += [(name, index) for index in range(counts[names[0]]) for name in names]
            continue
        pinned = [(span, pin.mixed) for span, pin in pins.items() if span[0] in names]
        pinned.sort(key=lambda entry: sum(entry[1][name] for name in names))
        placed = dict.fromkeys(names, 0)
        for span, before in [*pinned, (None, counts)]:
            for name in names:
                order += [(name, index) for index in range(placed[name], before[name])]
                placed[name] = before[name]
            if span:
                order.append(span)
                placed[span[0]] += 1
    return order


def _fill(
    instance: Instance,
    order: Sequence[tuple[str, int]],
    pins: Mapping[tuple[str, int], _Pin],
    total: int,
) -> list[Span]:
    """Give the spans between two pins the tokens that must stand there."""
    lengths = [
        pins[span].length if span in pins else instance.lengths[span[0]][0] for span in order
    ]
    stops = [(at, pins[span].start) for at, span in enumerate(order) if span in pins]
    begin = reached = 0
    for end, start in [*stops, (len(order), total)]:
        missing = start - reached - sum(lengths[begin:end])
        for at in range(begin, end):
            longest = instance.lengths[order[at][0]][1]
            added = max(0, missing if longest is None else min(missing, longest - lengths[at]))
            lengths[at], missing = lengths[at] + added, missing - added
        if missing:
            raise Undecided
        begin, reached = end + 1, start + sum(lengths[end : end + 1])
    spans = []
    for (name, index), length in zip(order, lengths, strict=True):
        shortest, longest = instance.lengths[name]
        if length < shortest or (longest is not None and length > longest):
            raise Undecided
        spans.append(Span(instance.definition.span_name(name, index), name, index, length))
    return spans
