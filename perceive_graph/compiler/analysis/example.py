"""An example sequence from a few `NAME=VALUE` words, for drawing and for building masks."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from perceive_graph.compiler.analysis.made_up import made_up_fields
from perceive_graph.compiler.ir.definition import Block
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.layout.automaton import UNLIMITED, Indices, automaton_of
from perceive_graph.compiler.proof.document import Document, by_position
from perceive_graph.compiler.proof.filling import Fields
from perceive_graph.compiler.proof.places import Span
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.arrays import Array, ranges
from perceive_graph.compiler.support.errors import BindError, unknown

_Word = tuple[str, list[int]]
_NUMBERS = re.compile(r"-?[0-9]{1,10}(,-?[0-9]{1,10})*")
_RANGE = re.compile(r"([0-9]{1,10}):([0-9]{1,10})")
_OPEN_REPEATS = 2


@dataclass(frozen=True)
class Example:
    """Spans side by side, each padded on the right to its longest item."""

    instance: Instance
    spans: list[tuple[str, Indices]]
    lengths: Array  # [items, spans]
    fields: Mapping[str, Array]  # [items, L]

    def labels(self) -> dict[str, Array]:
        """The keywords of `bind_tokens`."""
        ids = self.instance.definition.segment_ids
        span, offset = _addresses(self.lengths)
        valid = offset < self.lengths[:, span]
        depth = self.instance.definition.nesting
        segment = np.array([ids[name] for name, _ in self.spans], int)[span]
        index = np.array([indices for _, indices in self.spans], int).reshape(-1, depth)[span]
        index = np.broadcast_to(index, (*valid.shape, depth))
        return {
            "segment": np.broadcast_to(segment, valid.shape),
            "index": index[..., 0] if depth == 1 else index,
            "valid": valid,
            **self.fields,
        }

    def document(self) -> Document:
        """The first item, without its padding."""
        valid = self.labels()["valid"][0]
        fields = {name: by_position(column[0, valid]) for name, column in self.fields.items()}
        return _document(self.instance, self.spans, self.lengths[0], fields)


def example(instance: Instance, words: Sequence[str], usual_length: int | None = None) -> Example:
    """With a `usual_length`, whatever the words leave out is made up; without, it is an error.

    `prompt=900,700` gives a span's length in each item; naming it again gives its next span.
    `visual=4:800` sets a tag on those offsets, and `anchor=3,3,9` gives a field token by token.
    """
    definition = instance.definition
    lengths: list[_Word] = []
    values: dict[str, str] = {}
    for word in words:
        name, _, value = word.replace(" ", "").partition("=")
        known = [*definition.segments, *definition.tags, *definition.attrs]
        if name not in known and name in definition.params:
            raise BindError(
                f"'{name}' is a param; in Python write spec.with_params({word}), "
                f"and on the command line write --set {word}"
            )
        if name not in known:
            raise BindError(unknown("input", name, known))
        if name in definition.segments:
            lengths.append((name, _numbers(name, value)))
        elif name in values:
            raise BindError(f"'{name}' is given twice; list all its values in one word")
        else:
            values[name] = value
    may_make_up = usual_length is not None
    spans = _spans(instance, [name for name, _ in lengths], may_make_up)
    planned = _lengths(instance, spans, lengths, usual_length)
    sizes = {len(each) for each in planned} - {1}
    if len(sizes) > 1:
        raise BindError("give each span one length, or one for each item; these lists differ")
    size = max(sizes, default=1)
    for_each_item = [each if len(each) == size else each * size for each in planned]
    table = np.array(for_each_item, int).reshape(-1, size).T
    if size * table.max(axis=0, initial=0).sum() > limits.BATCH_TOKENS:
        raise BindError(f"a batch may hold at most {limits.BATCH_TOKENS:,} tokens")
    return Example(instance, spans, table, _fields(instance, spans, table, values, may_make_up))


def _document(
    instance: Instance, spans: list[tuple[str, Indices]], lengths: Array, fields: Fields
) -> Document:
    pairs = zip(spans, lengths.tolist(), strict=True)
    return Document(instance, [Span.of(instance.definition, *span, n) for span, n in pairs], fields)


def _spans(instance: Instance, named: list[str], may_make_up: bool) -> list[tuple[str, Indices]]:
    """Where the layout leaves rounds open, the segments that are named show them."""
    shown: dict[tuple[int, Indices], list[int]] = {}
    for block in instance.layout:
        inside = {segment.name for segment in block.segments}
        own = [name for name in named if name in inside]
        if len(block.units) > 1 or any(inner.count is None for inner in block.blocks[1:]):
            shown |= _rounds_in_order(instance, own)
        elif own:
            shown[id(block), ()] = [0] * _rounds_by_count(instance, own)

    def rounds(block: Block, outer: Indices) -> list[int]:
        if may_make_up and not any(segment.name in named for segment in block.segments):
            return list(range(len(block.units))) * _OPEN_REPEATS
        return shown.get((id(block), outer), [])

    return automaton_of(instance).spans(rounds)


def _rounds_by_count(instance: Instance, named: list[str]) -> int:
    """All rounds of the block are alike, so the order of the words does not matter."""

    def spans_in_a_round(name: str) -> int:
        return math.prod(instance.value(b.count or 1) for b in instance.blocks_around[name][1:])

    return max(math.ceil(n / spans_in_a_round(name)) for name, n in Counter(named).items())


def _rounds_in_order(instance: Instance, named: list[str]) -> dict[tuple[int, Indices], list[int]]:
    """The unit of each round, by block and outer round. A word is the nearest span that fits."""
    automaton = automaton_of(instance)
    rounds: dict[tuple[int, Indices], dict[tuple[int, int], None]] = defaultdict(dict)
    state = automaton.initial
    for name in named:
        entered = automaton.enter(state, instance.definition.segment_ids[name])
        if entered is None:
            raise BindError(f"the layout has no room for '{name}' after the spans named before it")
        state, indices = entered, automaton.indices_of(entered)
        for depth, block in enumerate(instance.blocks_around[name]):
            rounds[id(block), indices[:depth]][block.unit_of(name), indices[depth]] = None
    return {where: [unit for unit, _ in own] for where, own in rounds.items()}


def _fields(
    instance: Instance,
    spans: list[tuple[str, Indices]],
    lengths: Array,
    values: Mapping[str, str],
    may_make_up: bool,
) -> dict[str, Array]:
    span, offset = _addresses(lengths)
    definition = instance.definition
    segment = np.array([definition.segment_ids[name] for name, _ in spans], int)[span]
    columns = {}
    if may_make_up:
        padded = _document(instance, spans, lengths.max(axis=0, initial=0), {})
        columns = made_up_fields(instance, padded.tokens, lengths[0], values)
    fields = {}
    for name in (*definition.tags, *definition.attrs):
        carriers = np.array([name in each.fields for each in instance.segments.values()])[segment]
        if name in values:
            columns[name] = _given(name, values[name], name in definition.tags, offset, carriers)
        if name in columns:
            is_real = carriers & (offset < lengths[:, span])
            fields[name] = np.where(is_real, columns[name], np.zeros_like(columns[name]))
    return fields


def _lengths(
    instance: Instance, spans: list[tuple[str, Indices]], words: list[_Word], usual: int | None
) -> list[list[int]]:
    """For each span, its length in all items or in each."""
    given = {name: [each for other, each in words if other == name] for name in instance.segments}
    totals = Counter(name for name, _ in spans)
    for name, own in given.items():
        if len(own) not in (0, 1, totals[name]):
            raise BindError(f"'{name}' has {totals[name]} span(s), but is given {len(own)} times")
    found = []
    earlier: Counter[str] = Counter()
    for name, _ in spans:
        shortest, longest = instance.lengths[name]
        longest = UNLIMITED if longest is None else longest
        if own := given[name]:
            lengths = own[0] if len(own) == 1 else own[earlier[name]]
            earlier[name] += 1
        elif shortest == longest or usual is not None:
            lengths = [max(shortest, min(usual or 0, longest))]
        else:
            raise BindError(f"missing input '{name}': give its length, as in {name}=128")
        for length in lengths:
            if not shortest <= length <= longest:
                bound = f"at least {shortest}" if length < shortest else f"at most {longest}"
                raise BindError(f"'{name}' must have {bound} tokens, not {length}")
        found.append(lengths)
    return found


def _given(name: str, value: str, is_tag: bool, offset: Array, carriers: Array) -> Array:
    if is_tag and (bounds := _RANGE.fullmatch(value)):
        return np.asarray((int(bounds[1]) <= offset) & (offset < int(bounds[2])))
    if len(numbers := _numbers(name, value)) not in (1, carriers.sum()):
        raise BindError(f"'{name}' takes one value, or one for each of its {carriers.sum()} tokens")
    column = np.zeros(len(offset), int)
    column[carriers] = numbers
    return column


def _addresses(lengths: Array) -> tuple[Array, Array]:
    """The span and the offset of each column."""
    widths = lengths.max(axis=0, initial=0)
    span = np.arange(len(widths)).repeat(widths)
    return span, ranges(0, widths)


def _numbers(name: str, value: str) -> list[int]:
    if not _NUMBERS.fullmatch(value):
        raise BindError(
            f"'{name}' takes integers, as in {name}=128 or {name}=128,96, not '{value}'"
        )
    return [int(number) for number in value.split(",")]
