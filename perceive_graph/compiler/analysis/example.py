"""An example sequence from a few `NAME=VALUE` words, for drawing and for building masks."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from perceive_graph.compiler.ir.definition import Block
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.layout.automaton import UNLIMITED, automaton_of
from perceive_graph.compiler.proof.document import Document, by_position
from perceive_graph.compiler.proof.places import Span
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.arrays import Array, offsets_within
from perceive_graph.compiler.support.errors import BindError, unknown

_Word = tuple[str, list[int]]
_NUMBERS = re.compile(r"-?[0-9]{1,10}(,-?[0-9]{1,10})*")
_RANGE = re.compile(r"([0-9]{1,10}):([0-9]{1,10})")
_OPEN_REPEATS = 2


@dataclass(frozen=True)
class Example:
    """Spans side by side, each padded on the right to its longest item."""

    instance: Instance
    spans: list[tuple[str, int]]  # segment and index
    lengths: Array  # [items, spans]
    fields: Mapping[str, Array]  # [items, L]

    def labels(self) -> dict[str, Array]:
        """The keywords of `bind_tokens`."""
        ids = self.instance.definition.segment_ids
        span, offset = _addresses(self.lengths)
        valid = offset < self.lengths[:, span]
        table = np.array([(ids[name], index) for name, index in self.spans], int).reshape(-1, 2)
        segment, index = (np.broadcast_to(column[span], valid.shape) for column in table.T)
        return {"segment": segment, "index": index, "valid": valid, **self.fields}

    def document(self) -> Document:
        """The first item, without its padding."""
        pairs = zip(self.spans, self.lengths[0].tolist(), strict=True)
        spans = [Span.of(self.instance.definition, name, [index], n) for (name, index), n in pairs]
        valid = self.labels()["valid"][0]
        fields = {name: by_position(column[0, valid]) for name, column in self.fields.items()}
        return Document(self.instance, spans, fields)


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
            raise BindError(f"'{name}' is a param; write --set {word}")
        if name not in known:
            raise BindError(unknown("input", name, known))
        if name in definition.segments:
            lengths.append((name, _numbers(name, value)))
        elif name in values:
            raise BindError(f"'{name}' is given twice; list all its values in one word")
        else:
            values[name] = value
    every = automaton_of(instance).spans(
        lambda block, _: _rounds(block, lengths, usual_length is not None)
    )
    spans = [(name, indices[0]) for name, indices in every]
    planned = _lengths(instance, spans, lengths, usual_length)
    sizes = {len(each) for each in planned} - {1}
    if len(sizes) > 1:
        raise BindError("give each span one length, or one for each item; these lists differ")
    size = max(sizes, default=1)
    for_each_item = [each if len(each) == size else each * size for each in planned]
    table = np.array(for_each_item, int).reshape(-1, size).T
    if size * table.max(axis=0, initial=0).sum() > limits.BATCH_TOKENS:
        raise BindError(f"a batch may hold at most {limits.BATCH_TOKENS:,} tokens")
    fields = {}
    for name in (*definition.tags, *definition.attrs):
        if name in values or usual_length is not None:
            carried = [name in definition.segments[segment].fields for segment, _ in spans]
            fields[name] = _field(name, values.get(name), name in definition.tags, table, carried)
    return Example(instance, spans, table, fields)


def _rounds(block: Block, words: list[_Word], may_make_up: bool) -> list[int]:
    """The unit of each round. Where the layout leaves the rounds open, the words show them."""
    units = {s.name: at for at, unit in enumerate(block.units) for s in unit}  # type: ignore[union-attr]
    named = [name for name, _ in words if name in units]
    if not named:
        return list(range(len(block.units))) * _OPEN_REPEATS if may_make_up else []
    if len(block.units) > 1:
        return [units[name] for name in named]
    return [0] * max(Counter(named).values())


def _lengths(
    instance: Instance, spans: list[tuple[str, int]], words: list[_Word], usual: int | None
) -> list[list[int]]:
    """For each span, its length in all items or in each."""
    given = {name: [each for other, each in words if other == name] for name in instance.segments}
    totals = Counter(name for name, _ in spans)
    for name, own in given.items():
        if len(own) not in (0, 1, totals[name]):
            raise BindError(f"'{name}' has {totals[name]} span(s), but is given {len(own)} times")
    found = []
    for name, index in spans:
        shortest, longest = instance.lengths[name]
        longest = UNLIMITED if longest is None else longest
        if own := given[name]:
            lengths = own[0] if len(own) == 1 else own[index]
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


def _field(
    name: str, value: str | None, is_tag: bool, lengths: Array, carried: list[bool]
) -> Array:
    span, offset = _addresses(lengths)
    carriers = np.array(carried, bool)[span]
    column = np.zeros(len(span), int)
    if value is None:
        column = (offset >= lengths[0, span] // 2) if is_tag else offset
    elif is_tag and (bounds := _RANGE.fullmatch(value)):
        column = (int(bounds[1]) <= offset) & (offset < int(bounds[2]))
    elif len(numbers := _numbers(name, value)) in (1, carriers.sum()):
        column[carriers] = numbers
    else:
        raise BindError(f"'{name}' takes one value, or one for each of its {carriers.sum()} tokens")
    return np.where(carriers & (offset < lengths[:, span]), column, np.zeros_like(column))


def _addresses(lengths: Array) -> tuple[Array, Array]:
    """The span and the offset of each column."""
    widths = lengths.max(axis=0, initial=0)
    span = np.arange(len(widths)).repeat(widths)
    return span, offsets_within(widths)


def _numbers(name: str, value: str) -> list[int]:
    if not _NUMBERS.fullmatch(value):
        raise BindError(
            f"'{name}' takes integers, as in {name}=128 or {name}=128,96, not '{value}'"
        )
    return [int(number) for number in value.split(",")]
