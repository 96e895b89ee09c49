"""Binds a validity mask or a length for each span, laid side by side."""

from collections.abc import Mapping
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np

from perceive_graph import limits
from perceive_graph.binding.inputs import (
    Inputs,
    describe_length,
    require_batch_fits,
    require_tag_on_valid,
)
from perceive_graph.errors import BindError, unknown
from perceive_graph.instance import Instance
from perceive_graph.masks.tokens import Array, Spans, Tokens
from perceive_graph.model import Block


def bind_side_by_side(
    instance: Instance, given: Mapping[str, Any], inputs: Inputs, unfinished: bool
) -> Tokens:
    """With `unfinished`, the sequence may stop early, as it does while it is being decoded."""
    definition = instance.definition
    known = [*instance.segments, *definition.tags, *definition.attrs]
    for name in given:
        if name not in known:
            hint = f"; set params with pg.load(..., {name}=...)" * (name in definition.params)
            raise BindError(f"'{name}' is a param{hint}" if hint else unknown("input", name, known))
    given = {name: value for name, value in given.items() if value is not None}

    counts = tuple(
        _count(block, count, given)
        for block, count in zip(instance.layout, instance.counts, strict=True)
    )
    spans, members = _spans(instance, counts)
    widths = np.empty(len(spans.segment), np.int64)
    masks: dict[int, Array] = {}
    bounded = []
    for name, numbers in members.items():
        shortest, longest = instance.lengths[name]
        value = given.get(name)
        if value is None:
            if shortest != longest and numbers:
                raise BindError(f"missing input '{name}': give a [B, n] validity mask or a length")
            widths[numbers.start : numbers.stop : numbers.step] = shortest
            continue
        if shortest or longest is not None:
            bounded.append(name)
        for number, (label, each) in zip(numbers, _per_span(name, value, numbers), strict=True):
            if isinstance(each, Integral):
                widths[number] = _length(label, each)
            else:
                masks[number] = inputs.mask(label, each)
                widths[number] = masks[number].shape[1]

    pieces = {
        name: _field_pieces(instance, name, given[name], members, inputs)
        for name in known[len(members) :]
        if name in given
    }
    stops = widths.cumsum()
    starts = stops - widths
    length = int(stops[-1]) if len(stops) else 0
    require_batch_fits(inputs.size, length)
    valid = np.ones((inputs.size, length), bool)
    for number, mask in masks.items():
        valid[:, starts[number] : stops[number]] = mask

    fields: dict[str, Array] = {}
    tokens = Tokens(spans, starts, stops, valid, fields)
    for name in bounded:
        _require_lengths(instance, tokens, name, members[name], unfinished)
    for name, its_pieces in pieces.items():
        fields[name] = _assemble(name, its_pieces, tokens, is_tag=name in definition.tags)
    for name in instance.fields_read - fields.keys():
        carriers = [s for s, segment in instance.segments.items() if name in segment.fields]
        if any(widths[members[carrier]].any() for carrier in carriers):
            raise BindError(
                f"missing input '{name}': a rule reads it for each token of {carriers[0]}"
            )
        fields[name] = np.zeros(valid.shape, np.int64)
    return tokens


def _count(block: Block, count: int | None, given: Mapping[str, Any]) -> int:
    if count is not None:
        return count
    names = [segment.name for segment in block.segments]
    if block.kind == "mix":
        raise BindError(f"the order of {', '.join(names)} differs per item, so use bind_tokens")
    for name in names:
        if isinstance(given.get(name), list | tuple):
            return len(given[name])
    raise BindError(
        f"'{names[0]}' repeats any number of times, so give a list with a mask or a length for "
        "each of its spans"
    )


@lru_cache(maxsize=256)
def _spans(instance: Instance, counts: tuple[int, ...]) -> tuple[Spans, dict[str, range]]:
    """The spans of one row, and the numbers of each segment's spans among them."""
    members = {}
    total = 0
    for block, count in zip(instance.layout, counts, strict=True):
        step = len(block.segments)
        for slot, each in enumerate(block.segments):
            members[each.name] = range(total + slot, total + count * step, step)
        total += count * step
    require_batch_fits(1, total)
    segment, index = np.zeros((2, total), np.int64)
    for number, numbers in enumerate(members.values()):
        at = slice(numbers.start, numbers.stop, numbers.step)
        segment[at], index[at] = number, np.arange(len(numbers))
    return Spans(segment, index, np.zeros(total, np.int64), np.ones(total, bool)), members


def _per_span(name: str, value: Any, numbers: range) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        if len(value) != len(numbers):
            raise BindError(
                f"'{name}' has {len(numbers)} span(s), but its list has {len(value)} entries; "
                "for a length per item, use pg.from_lengths"
            )
        return [(f"{name}[{index}]", each) for index, each in enumerate(value)]
    if len(numbers) != 1 and not isinstance(value, Integral):
        raise BindError(f"'{name}' has {len(numbers)} spans, so give a list with a mask for each")
    return [(name, value)] * len(numbers)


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
    before = tokens.valid_before
    ends = before[:, tokens.stops[numbers]]
    lengths = ends - before[:, tokens.starts[numbers]]
    wrong = lengths < shortest
    if unfinished:
        wrong &= ends < before[:, -1:]
    if longest is not None:
        wrong |= lengths > longest
    for item, index in np.argwhere(wrong)[:1]:
        span = f"{name}[{index}]" if len(numbers) > 1 else name
        raise BindError(
            f"'{span}' must have {describe_length(shortest, longest)} valid tokens, but has "
            f"{lengths[item, index]} in item {item}"
        )


_Piece = tuple[str, list[int], Array]  # a label, the spans that it covers, and its values


def _field_pieces(
    instance: Instance, name: str, value: Any, members: Mapping[str, range], inputs: Inputs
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
        for number, (part, tensor) in zip(
            numbers, _per_span(label, each, range(len(numbers))), strict=True
        ):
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
