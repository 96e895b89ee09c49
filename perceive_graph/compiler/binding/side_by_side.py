"""Reads a validity mask or a length for each span, laid side by side, into the token table."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from perceive_graph.compiler.binding.admission import admitted
from perceive_graph.compiler.binding.inputs import (
    Inputs,
    by_span,
    require_batch_fits,
    require_known,
)
from perceive_graph.compiler.ir.definition import Block, Segment
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.layout.automaton import Indices, automaton_of
from perceive_graph.compiler.lowering.tokens import Spans, Tokens
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.arrays import Array, first_true, ranges
from perceive_graph.compiler.support.errors import BindError

_INTEGERS = (int, np.integer)
_MISSING = -1  # the width of a span that no input has settled

_Outline: TypeAlias = "tuple[_Outline, ...] | None"
"""How an input's lists nest, with None for a mask or a length."""
_Slots: TypeAlias = "list[_Slots] | int"
"""The numbers of a segment's spans, in a list for each block around it."""


class _Row(NamedTuple):
    """The spans that all items share."""

    spans: Spans
    numbers: dict[str, Array]  # of each segment's spans
    slots: dict[str, _Slots]
    fixed_widths: Array


class _Piece(NamedTuple):
    """The values of a tag or attr on some spans."""

    label: str
    numbers: Array
    values: Array


def bind_side_by_side(
    instance: Instance, given: Mapping[str, Any], inputs: Inputs, unfinished: bool
) -> Tokens:
    """With `unfinished`, the sequence may stop early, as it does while it is being decoded."""
    definition = instance.definition
    require_known(instance, given, [*instance.segments, *definition.tags, *definition.attrs])
    given = {name: value for name, value in given.items() if value is not None}
    outlines = tuple(
        (name, _outline(value, definition.nesting))
        for name, value in given.items()
        if name in instance.segments
    )
    row = _row(instance, outlines, unfinished)
    widths, masks = _read_spans(instance, row, given, inputs, unfinished)
    pieces = {
        name: list(_read_field(instance, row, name, value, inputs, widths))
        for name, value in given.items()
        if name not in row.numbers
    }

    stops = widths.cumsum()
    starts = stops - widths
    shape = inputs.size, stops.item(-1) if len(stops) else 0
    require_batch_fits(*shape)
    valid = np.ones(shape, bool)
    for number, mask in masks.items():
        valid[:, starts.item(number) : stops.item(number)] = mask
    fields = {name: _joined(name, own, starts, widths, shape) for name, own in pieces.items()}
    return admitted(instance, Tokens(row.spans, starts, stops, valid, fields), unfinished)


def _outline(value: Any, depth: int) -> _Outline:
    if not isinstance(value, list | tuple):
        return None
    if depth == 1:
        return (None,) * len(value)
    return tuple(_outline(each, depth - 1) for each in value)


@lru_cache(maxsize=256)
def _row(instance: Instance, outlines: tuple[tuple[str, _Outline], ...], unfinished: bool) -> _Row:
    automaton, by_name = automaton_of(instance), dict(outlines)
    total = sum(map(_fixed_spans, instance.layout))
    require_batch_fits(1, total)

    def count_of(block: Block, outer: Indices) -> int:
        if block.count is not None:
            return instance.value(block.count)
        return _open_count(block, outer, by_name, unfinished)

    def rounds(block: Block, outer: Indices) -> list[int]:
        nonlocal total
        count = count_of(block, outer)
        total += count * sum(map(_fixed_spans, block.parts))
        require_batch_fits(1, total)
        return [0] * count

    def nested(blocks: list[Block], outer: Indices, numbers: Iterator[int]) -> _Slots:
        count = count_of(blocks[len(outer)], outer)
        if len(outer) + 1 == len(blocks):
            return list(islice(numbers, count))
        return [nested(blocks, (*outer, index), numbers) for index in range(count)]

    segment, indices = automaton.unroll(rounds)
    spans = Spans(segment, indices, np.zeros_like(segment), np.ones(len(segment), bool))
    by_segment = np.split(
        segment.argsort(kind="stable"), np.bincount(segment, minlength=automaton.end).cumsum()
    )
    numbers = dict(zip(automaton.names, by_segment, strict=False))
    slots = {
        name: nested(automaton.blocks_around(at), (), iter(own.tolist()))
        for at, (name, own) in enumerate(numbers.items())
    }
    fixed = np.where(automaton.shortest == automaton.longest, automaton.shortest, _MISSING)
    return _Row(spans, numbers, slots, fixed[segment])


def _fixed_spans(part: Segment | Block) -> int:
    """How many spans it has if no open block has a round. A block with none counts as one."""
    if isinstance(part, Segment) or not isinstance(part.count, int):
        return 1
    return max(1, part.count * sum(map(_fixed_spans, part.parts)))


def _open_count(
    block: Block, outer: Indices, outlines: Mapping[str, _Outline], unfinished: bool
) -> int:
    """The rounds of a block whose count is open: the longest list that its segments have there."""
    names = [segment.name for segment in block.segments]
    if len(block.units) > 1:
        raise BindError(f"the order of {', '.join(names)} differs per item, so use bind_tokens")
    entries = [outlines[name] for name in names if name in outlines]
    for index in outer:  # a length, which is None here, stands for all that lies under it
        reaching = (each for each in entries if each is None or index < len(each))
        entries = [None if each is None else each[index] for each in reaching]
    lists = [len(each) for each in entries if each is not None]
    if lists or (unfinished and not entries):
        return max(lists, default=0)
    label = names[0] + "".join(f"[{index}]" for index in outer)
    raise BindError(
        f"'{label}' repeats any number of times, so give a list with a mask or a length for "
        "each of its spans"
    )


def _read_spans(
    instance: Instance, row: _Row, given: Mapping[str, Any], inputs: Inputs, unfinished: bool
) -> tuple[Array, dict[int, Array]]:
    """The width of each span, and the masks of those that were given one."""
    widths = row.fixed_widths.copy()
    masks: dict[int, Array] = {}

    def read(label: str, value: Any, slots: _Slots) -> None:
        if isinstance(value, _INTEGERS):
            widths[_numbers(slots)] = _length(label, value)
        elif isinstance(slots, int):
            masks[slots] = inputs.mask(label, value)
            widths[slots] = masks[slots].shape[1]
        elif isinstance(value, list | tuple):
            _require_entries(label, len(value), len(slots), unfinished)
            for index, each in enumerate(value):
                read(f"{label}[{index}]", each, slots[index])
            if len(value) < len(slots):
                widths[_numbers(slots[len(value) :])] = _MISSING
        elif len(slots) == 1:
            read(label, value, slots[0])
        else:
            raise BindError(
                f"'{label}' has {len(slots)} spans, so give a list with a mask for each"
            )

    for name, numbers in row.numbers.items():
        value = given.get(name)
        if isinstance(value, _INTEGERS):
            widths[numbers] = _length(name, value)
        elif value is not None:
            read(name, value, row.slots[name])

    # An unfinished sequence ends before its first missing span, unless a later one is given.
    if at := first_true(widths == _MISSING):
        (end,), names = at, list(row.numbers)
        is_given = np.array([name in given for name in names])[row.spans.segment[end:]]
        if not unfinished or (is_given & (widths[end:] > 0)).any():
            name = names[row.spans.segment[end]]
            indices = row.spans.indices[:, end].tolist()
            span = instance.definition.span_name(name, indices) if name in given else name
            raise BindError(f"missing input '{span}': give a [B, n] validity mask or a length")
        widths[end:] = 0
    return widths, masks


def _numbers(slots: _Slots) -> list[int]:
    if isinstance(slots, int):
        return [slots]
    return [number for each in slots for number in _numbers(each)]


def _require_entries(name: str, entries: int, count: int, may_be_fewer: bool) -> None:
    if entries > count or (entries < count and not may_be_fewer):
        raise BindError(
            f"'{name}' has {count} span(s), but its list has {entries} entries; "
            "a list runs over spans, so give items as a [B, n] tensor, such as from_lengths makes"
        )


def _length(name: str, value: Any) -> int:
    if isinstance(value, bool) or not 0 <= value <= limits.BATCH_TOKENS:
        raise BindError(
            f"the length of '{name}' must lie between 0 and {limits.BATCH_TOKENS:,}, not {value}"
        )
    return int(value)


def _read_field(
    instance: Instance, row: _Row, name: str, value: Any, inputs: Inputs, widths: Array
) -> Iterator[_Piece]:
    """A tag or attr comes as one tensor for all of its spans, in lists, or as a dict by segment."""
    read = inputs.mask if name in instance.definition.tags else inputs.integers
    carriers = {s: row.numbers[s] for s, each in instance.segments.items() if name in each.fields}
    if not isinstance(value, Mapping):
        groups = [(name, np.sort(np.concatenate(list(carriers.values()))), value)]
    elif value.keys() == carriers.keys():
        groups = [(f"{name}['{s}']", carriers[s], value[s]) for s in carriers]
    else:
        raise BindError(f"'{name}' must have one entry for each of: {', '.join(carriers)}")
    for label, numbers, each in groups:
        if isinstance(each, list | tuple):
            tensors = by_span(label, each, row.spans.indices[:, numbers])
            rest_is_empty = not widths[numbers[len(tensors) :]].any()
            _require_entries(label, len(tensors), len(numbers), rest_is_empty)
            for at, tensor in enumerate(tensors):
                yield _Piece(f"{label}[{at}]", numbers[at : at + 1], read(f"{label}[{at}]", tensor))
        else:
            yield _Piece(label, numbers, read(label, each))


def _joined(
    name: str, pieces: list[_Piece], starts: Array, widths: Array, shape: tuple[int, int]
) -> Array:
    whole = np.zeros(shape, np.result_type(bool, *{piece.values.dtype for piece in pieces}))
    for label, numbers, values in pieces:
        columns = ranges(starts[numbers], widths[numbers])
        if values.shape != (shape[0], len(columns)):
            raise BindError(
                f"'{label}' must have shape {[shape[0], len(columns)]}, like the spans that carry "
                f"'{name}', not {list(values.shape)}"
            )
        whole[:, columns] = values
    return whole
