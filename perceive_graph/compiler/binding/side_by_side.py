"""Binds a validity mask or a length for each span, laid side by side."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from perceive_graph.compiler.binding.inputs import (
    Inputs,
    describe_length,
    require_batch_fits,
    require_known,
    require_tag_on_valid,
)
from perceive_graph.compiler.ir.definition import Block
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.lowering.tokens import Array, Spans, Tokens
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import BindError

_INTEGERS = (int, np.integer)
_MISSING = -1  # the width of a span that no input has settled


def bind_side_by_side(
    instance: Instance, given: Mapping[str, Any], inputs: Inputs, unfinished: bool
) -> Tokens:
    """With `unfinished`, the sequence may stop early, as it does while it is being decoded."""
    definition = instance.definition
    known = _inputs(instance)
    require_known(instance, given, known)
    given = {name: value for name, value in given.items() if value is not None}
    counts = tuple(
        _count(block, given, unfinished) if count is None else count
        for block, count in zip(instance.layout, instance.counts, strict=True)
    )
    spans, members, fixed_widths = _spans(instance, counts)
    widths = fixed_widths.copy()
    masks: dict[int, Array] = {}
    for name, numbers in members.items():
        if (value := given.get(name)) is None:
            continue
        if isinstance(value, _INTEGERS):
            widths[numbers.start : numbers.stop : numbers.step] = _length(name, value)
            continue
        parts = _per_span(name, value, len(numbers), unfinished)
        for number, (label, each) in zip(numbers, parts, strict=False):
            if isinstance(each, _INTEGERS):
                widths[number] = _length(label, each)
            else:
                masks[number] = inputs.mask(label, each)
                widths[number] = masks[number].shape[1]
        if len(parts) < len(numbers):
            widths[numbers[len(parts) :]] = _MISSING
    if len(widths) and widths[end := widths.argmin()] == _MISSING:
        _stop_early(list(members), spans, widths, int(end), given, unfinished)

    pieces = {
        name: _field_pieces(instance, name, value, members, inputs, widths)
        for name, value in given.items()
        if name not in members
    }
    stops = widths.cumsum()
    starts = stops - widths
    length = stops.item(-1) if len(stops) else 0
    require_batch_fits(inputs.size, length)
    valid = np.empty((inputs.size, length), bool)
    valid.fill(True)
    for number, mask in masks.items():
        valid[:, starts.item(number) : stops.item(number)] = mask

    fields: dict[str, Array] = {}
    tokens = Tokens(spans, starts, stops, valid, fields)
    for name, numbers in members.items():
        if name in given and instance.lengths[name] != (0, None):
            _require_lengths(instance, tokens, name, numbers, unfinished)
    for name, its_pieces in pieces.items():
        fields[name] = _assemble(name, its_pieces, tokens, is_tag=name in definition.tags)
    for name in instance.fields_read - fields.keys():
        for carrier, segment in instance.segments.items():
            if name in segment.fields and widths[members[carrier]].any():
                raise BindError(
                    f"missing input '{name}': a rule reads it for each token of {carrier}"
                )
        fields[name] = np.zeros(valid.shape, np.int64)
    return tokens


@lru_cache(maxsize=256)
def _inputs(instance: Instance) -> dict[str, None]:
    definition = instance.definition
    return dict.fromkeys([*instance.segments, *definition.tags, *definition.attrs])


def _stop_early(
    names: list[str],
    spans: Spans,
    widths: Array,
    end: int,
    given: Mapping[str, Any],
    unfinished: bool,
) -> None:
    """An unfinished sequence ends before its first missing span, unless a later one is given."""
    is_given = np.array([name in given for name in names])[spans.segment[end:]]
    if not unfinished or (is_given & (widths[end:] > 0)).any():
        name = names[spans.segment[end]]
        span = f"{name}[{spans.index[end]}]" if name in given else name
        raise BindError(f"missing input '{span}': give a [B, n] validity mask or a length")
    widths[end:] = 0


def _count(block: Block, given: Mapping[str, Any], unfinished: bool) -> int:
    names = [segment.name for segment in block.segments]
    if block.kind == "mix":
        raise BindError(f"the order of {', '.join(names)} differs per item, so use bind_tokens")
    lists = [len(given[name]) for name in names if isinstance(given.get(name), list | tuple)]
    if lists or (unfinished and given.keys().isdisjoint(names)):
        return max(lists, default=0)
    raise BindError(
        f"'{names[0]}' repeats any number of times, so give a list with a mask or a length for "
        "each of its spans"
    )


@lru_cache(maxsize=256)
def _spans(instance: Instance, counts: tuple[int, ...]) -> tuple[Spans, dict[str, range], Array]:
    """The spans of one row, the numbers of each segment's spans, and the widths that are fixed."""
    members = {}
    total = 0
    for block, count in zip(instance.layout, counts, strict=True):
        step = len(block.segments)
        for slot, each in enumerate(block.segments):
            members[each.name] = range(total + slot, total + count * step, step)
        total += count * step
    require_batch_fits(1, total)
    segment, index, widths = np.zeros((3, total), np.int64)
    for number, (name, numbers) in enumerate(members.items()):
        at = slice(numbers.start, numbers.stop, numbers.step)
        shortest, longest = instance.lengths[name]
        segment[at], index[at] = number, np.arange(len(numbers))
        widths[at] = shortest if shortest == longest else _MISSING
    return Spans(segment, index, np.zeros(total, np.int64), np.ones(total, bool)), members, widths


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


def _require_lengths(
    instance: Instance, tokens: Tokens, name: str, numbers: range, unfinished: bool
) -> None:
    shortest, longest = instance.lengths[name]
    before, at = tokens.valid_before, slice(numbers.start, numbers.stop, numbers.step)
    ends = before[:, tokens.stops[at]]
    lengths = ends - before[:, tokens.starts[at]]
    wrong = lengths < shortest
    if unfinished:
        wrong &= ends < before[:, -1:]
    if longest is not None:
        wrong |= lengths > longest
    for item, index in np.argwhere(wrong)[:1]:
        span = f"{name}[{index}]" if len(numbers) > 1 else name
        is_open = instance.definition.block_of[name].count is None and not lengths[item, index]
        hint = "; where items differ in their number of rounds, use bind_tokens" * is_open
        raise BindError(
            f"'{span}' must have {describe_length(shortest, longest)} valid tokens, but has "
            f"{lengths[item, index]} in item {item}{hint}"
        )


_Piece = tuple[str, list[int], Array]  # a label, the spans that it covers, and its values


def _field_pieces(
    instance: Instance,
    name: str,
    value: Any,
    members: Mapping[str, range],
    inputs: Inputs,
    widths: Array,
) -> list[_Piece]:
    """A tag or attr comes as one tensor for all of its spans, a list, or a dict by segment."""
    read = inputs.mask if name in instance.definition.tags else inputs.integers
    carriers = {s: members[s] for s, each in instance.segments.items() if name in each.fields}
    if not isinstance(value, Mapping):
        groups = [(name, sorted(n for numbers in carriers.values() for n in numbers), value)]
    elif value.keys() == carriers.keys():
        groups = [(f"{name}['{s}']", list(carriers[s]), value[s]) for s in carriers]
    else:
        raise BindError(f"'{name}' must have one entry for each of: {', '.join(carriers)}")
    pieces = []
    for label, numbers, each in groups:
        if not isinstance(each, list | tuple):
            pieces.append((label, numbers, read(label, each)))
            continue
        parts = _per_span(label, each, len(numbers), not widths[numbers[len(each) :]].any())
        for number, (part, tensor) in zip(numbers, parts, strict=False):
            pieces.append((part, [number], read(part, tensor)))
    return pieces


def _assemble(name: str, pieces: list[_Piece], tokens: Tokens, is_tag: bool) -> Array:
    whole = np.zeros(tokens.shape, bool if is_tag else np.int64)
    for label, numbers, values in pieces:
        columns: slice | Array
        if len(numbers) == 1:
            columns = slice(tokens.starts[numbers[0]], tokens.stops[numbers[0]])
        else:
            covered = np.zeros(len(tokens.starts), bool)
            covered[numbers] = True
            columns = tokens.spread(covered)[0]
        valid = tokens.valid[:, columns]
        if values.shape != valid.shape:
            raise BindError(
                f"'{label}' must have shape {list(valid.shape)}, like the spans that carry "
                f"'{name}', not {list(values.shape)}"
            )
        if is_tag:
            require_tag_on_valid(label, values, valid)
        whole[:, columns] = values
    return whole
