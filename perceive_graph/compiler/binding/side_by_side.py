"""Reads a validity mask or a length for each span, laid side by side, into the token table."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from perceive_graph.compiler.binding.admission import admitted
from perceive_graph.compiler.binding.inputs import Inputs, require_batch_fits, require_known
from perceive_graph.compiler.ir.definition import Block
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.layout.automaton import automaton_of
from perceive_graph.compiler.lowering.tokens import Spans, Tokens
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.arrays import Array, first_true, offsets_within
from perceive_graph.compiler.support.errors import BindError

_INTEGERS = (int, np.integer)
_MISSING = -1  # the width of a span that no input has settled


class _Row(NamedTuple):
    """The spans that all items share."""

    spans: Spans
    numbers: dict[str, Array]  # of each segment's spans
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
    counts = tuple(
        _count(block, given, unfinished) if count is None else count
        for block, count in zip(instance.layout, instance.counts, strict=True)
    )
    row = _row(instance, counts)
    widths, masks = _read_spans(row, given, inputs, unfinished)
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


def _count(block: Block, given: Mapping[str, Any], unfinished: bool) -> int:
    """The rounds of a block whose count is open, from the lists that its segments are given."""
    names = [segment.name for segment in block.segments]
    if len(block.units) > 1:
        raise BindError(f"the order of {', '.join(names)} differs per item, so use bind_tokens")
    lists = [len(given[name]) for name in names if isinstance(given.get(name), list | tuple)]
    if lists or (unfinished and given.keys().isdisjoint(names)):
        return max(lists, default=0)
    raise BindError(
        f"'{names[0]}' repeats any number of times, so give a list with a mask or a length for "
        "each of its spans"
    )


@lru_cache(maxsize=256)
def _row(instance: Instance, counts: tuple[int, ...]) -> _Row:
    automaton = automaton_of(instance)
    require_batch_fits(1, int(np.array(counts)[automaton.block[: automaton.end]].sum()))
    segment, index = automaton.unroll(np.arange(len(counts)).repeat(counts))
    spans = Spans(segment, index, np.zeros_like(segment), np.ones(len(segment), bool))
    by_segment = np.split(
        segment.argsort(kind="stable"), np.bincount(segment, minlength=automaton.end).cumsum()
    )
    fixed = np.where(automaton.shortest == automaton.longest, automaton.shortest, _MISSING)
    return _Row(spans, dict(zip(automaton.names, by_segment, strict=False)), fixed[segment])


def _read_spans(
    row: _Row, given: Mapping[str, Any], inputs: Inputs, unfinished: bool
) -> tuple[Array, dict[int, Array]]:
    """The width of each span, and the masks of those that were given one."""
    widths = row.fixed_widths.copy()
    masks: dict[int, Array] = {}
    for name, numbers in row.numbers.items():
        value = given.get(name)
        if isinstance(value, _INTEGERS):
            widths[numbers] = _length(name, value)
        elif value is not None:
            parts = _per_span(name, value, len(numbers), unfinished)
            for number, (label, each) in zip(numbers.tolist(), parts, strict=False):
                if isinstance(each, _INTEGERS):
                    widths[number] = _length(label, each)
                else:
                    masks[number] = inputs.mask(label, each)
                    widths[number] = masks[number].shape[1]
            widths[numbers[len(parts) :]] = _MISSING

    # An unfinished sequence ends before its first missing span, unless a later one is given.
    if at := first_true(widths == _MISSING):
        (end,), names = at, list(row.numbers)
        is_given = np.array([name in given for name in names])[row.spans.segment[end:]]
        if not unfinished or (is_given & (widths[end:] > 0)).any():
            name = names[row.spans.segment[end]]
            span = f"{name}[{row.spans.index[end]}]" if name in given else name
            raise BindError(f"missing input '{span}': give a [B, n] validity mask or a length")
        widths[end:] = 0
    return widths, masks


def _per_span(name: str, value: Any, count: int, may_be_fewer: bool) -> list[tuple[str, Any]]:
    if not isinstance(value, list | tuple):
        if count != 1:
            raise BindError(f"'{name}' has {count} spans, so give a list with a mask for each")
        return [(name, value)]
    if len(value) > count or (len(value) < count and not may_be_fewer):
        raise BindError(
            f"'{name}' has {count} span(s), but its list has {len(value)} entries; "
            "a list runs over spans, so give items as a [B, n] tensor, such as from_lengths makes"
        )
    return [(f"{name}[{index}]", each) for index, each in enumerate(value)]


def _length(name: str, value: Any) -> int:
    if isinstance(value, bool) or not 0 <= value <= limits.BATCH_TOKENS:
        raise BindError(
            f"the length of '{name}' must lie between 0 and {limits.BATCH_TOKENS:,}, not {value}"
        )
    return int(value)


def _read_field(
    instance: Instance, row: _Row, name: str, value: Any, inputs: Inputs, widths: Array
) -> Iterator[_Piece]:
    """A tag or attr comes as one tensor for all of its spans, a list, or a dict by segment."""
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
            parts = _per_span(label, each, len(numbers), not widths[numbers[len(each) :]].any())
            for at, (part, tensor) in enumerate(parts):
                yield _Piece(part, numbers[at : at + 1], read(part, tensor))
        else:
            yield _Piece(label, numbers, read(label, each))


def _joined(
    name: str, pieces: list[_Piece], starts: Array, widths: Array, shape: tuple[int, int]
) -> Array:
    whole = np.zeros(shape, np.result_type(bool, *{piece.values.dtype for piece in pieces}))
    for label, numbers, values in pieces:
        columns = starts[numbers].repeat(widths[numbers]) + offsets_within(widths[numbers])
        if values.shape != (shape[0], len(columns)):
            raise BindError(
                f"'{label}' must have shape {[shape[0], len(columns)]}, like the spans that carry "
                f"'{name}', not {list(values.shape)}"
            )
        whole[:, columns] = values
    return whole
