"""An example sequence from a few `NAME=VALUE` words, for drawing and for building masks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from perceive_graph.compiler.ir.definition import Block
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.lowering.tokens import Array
from perceive_graph.compiler.proof.document import Document
from perceive_graph.compiler.proof.places import Span
from perceive_graph.compiler.support import limits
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
        name = self.instance.definition.span_name
        lengths = self.lengths[0].tolist()
        spans = [Span(name(*span), *span, n) for span, n in zip(self.spans, lengths, strict=True)]
        valid = self.labels()["valid"][0]
        fields = {
            field: {pos: value for pos, value in enumerate(column[0, valid].tolist()) if value}
            for field, column in self.fields.items()
        }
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
        if name not in known:
            hint = f"; write --set {word}" * (name in definition.params)
            raise BindError(f"'{name}' is a param{hint}" if hint else unknown("input", name, known))
        if name in definition.segments:
            lengths.append((name, _numbers(name, value)))
        else:
            values[name] = value
    planned = [
        span
        for block, count in zip(instance.layout, instance.counts, strict=True)
        for span in _spans(instance, block, count, lengths, usual_length)
    ]
    sizes = {len(each) for _, _, each in planned} - {1}
    if len(sizes) > 1:
        raise BindError("give each span one length, or one for each item; these lists differ")
    size = max(sizes, default=1)
    table = (
        np.array([each * (size // len(each)) for _, _, each in planned], int).reshape(-1, size).T
    )
    if size * table.max(axis=0, initial=0).sum() > limits.BATCH_TOKENS:
        raise BindError(f"a batch may hold at most {limits.BATCH_TOKENS:,} tokens")
    spans = [(name, index) for name, index, _ in planned]
    fields = {}
    for name in (*definition.tags, *definition.attrs):
        if name in values or usual_length is not None:
            carried = [name in definition.segments[segment].fields for segment, _ in spans]
            fields[name] = _field(name, values.get(name), name in definition.tags, table, carried)
    return Example(instance, spans, table, fields)


def _spans(
    instance: Instance, block: Block, count: int | None, words: list[_Word], usual: int | None
) -> list[tuple[str, int, list[int]]]:
    names = [segment.name for segment in block.segments]
    given = {name: [each for other, each in words if other == name] for name in names}
    made_up = _OPEN_REPEATS if usual is not None else 0
    if block.kind == "mix":
        order = [name for name, _ in words if name in names] or names * made_up
    else:
        turns = (max(map(len, given.values())) or made_up) if count is None else count
        order = names * turns
    spans = []
    totals = {name: order.count(name) for name in names}
    taken = dict.fromkeys(names, 0)
    for name, own in given.items():
        if len(own) not in (0, 1, totals[name]):
            raise BindError(f"'{name}' has {totals[name]} span(s), but is given {len(own)} times")
    for name in order:
        shortest, longest = instance.lengths[name]
        if given[name]:
            lengths = given[name][taken[name] % len(given[name])]
        elif shortest == longest or usual is not None:
            lengths = [max(shortest, min(usual or 0, usual or 0 if longest is None else longest))]
        else:
            raise BindError(f"missing input '{name}': give its length, as in {name}=128")
        for length in lengths:
            if length < shortest or (longest is not None and length > longest):
                bound = f"at least {shortest}" if length < shortest else f"at most {longest}"
                raise BindError(f"'{name}' must have {bound} tokens, not {length}")
        spans.append((name, taken[name], lengths))
        taken[name] += 1
    return spans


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
    field: Array = column * carriers * (offset < lengths[:, span])
    return field


def _addresses(lengths: Array) -> tuple[Array, Array]:
    """The span and the offset of each column."""
    widths = lengths.max(axis=0, initial=0)
    span = np.arange(len(widths)).repeat(widths)
    return span, np.arange(len(span)) - (widths.cumsum() - widths)[span]


def _numbers(name: str, value: str) -> list[int]:
    if not _NUMBERS.fullmatch(value):
        raise BindError(
            f"'{name}' takes integers, as in {name}=128 or {name}=128,96, not '{value}'"
        )
    return [int(number) for number in value.split(",")]
