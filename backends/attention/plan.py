"""From a mask to a list of SDPA calls, each for one or more groups of rows of like shape."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perceive_graph.backends.attention.costs import Costs
from perceive_graph.backends.attention.group_keys import Group
from perceive_graph.backends.attention.grouping import groups_of
from perceive_graph.backends.attention.places import Places
from perceive_graph.backends.attention.strands import strands_of
from perceive_graph.plugins import Array, Visibility

_KEPT_CELLS_PER_ROW = 2048  # masks past this are made anew for each use, so memory stays linear


class Call:
    """All rows see the first `shared` keys. The others are causal, or go by `bias`."""

    def __init__(self, groups: list[Group], visibility: Visibility, device: torch.device) -> None:
        _, queries, length = visibility.shape
        self.causal = groups[0].causal
        rows, real_rows = _stack([group.rows for group in groups])
        keys, real_keys = _stack([group.keys for group in groups])
        shared, _ = _stack([group.shared for group in groups])
        shared &= real_keys
        self.shape: tuple[int, int, int] = len(groups), rows.shape[1], keys.shape[1]
        items = rows[:, 0] // queries
        rows, keys = rows % queries, keys % length
        self.keys = Places(items, keys, real_keys, device)
        if not self.causal and not self.keys.view:
            order = (~shared).argsort(axis=1, kind="stable")
            keys, shared = (np.take_along_axis(each, order, axis=1) for each in (keys, shared))
            self.keys = Places(items, keys, real_keys, device)
        self.shared = int(np.append(shared.all(axis=0), False).argmin())
        if self.causal:
            self.shared = keys.shape[1] - rows.shape[1]
        self.masked = not self.causal and self.shared < keys.shape[1]
        self.rows = Places(items, rows, real_rows, device)
        self.keeps_bias = False
        self._visibility = visibility
        self._blind: Array | None = None
        self._biases: dict[torch.dtype, Tensor] = {}
        if self.masked and not self.shared and any(lane.bands for lane in visibility.lanes):
            self._set_aside_blind_rows()

    @property
    def pairs(self) -> int:
        count, rows, keys = self.shape
        return count * (rows * keys - self.causal * rows * (rows - 1) // 2)

    def bias(self, dtype: torch.dtype) -> Tensor:
        """[G, 1, rows, keys past the shared ones]: 0 where visible, and -inf where hidden."""
        if dtype in self._biases:
            return self._biases[dtype]
        with torch.inference_mode(False):
            bias = additive(self._seen(self.rows.device)[:, None], dtype)
        if self.keeps_bias:
            self._biases[dtype] = bias
        return bias

    def _seen(self, device: torch.device) -> Tensor:
        items, keys = self.keys.items[:, None], self.keys.columns[:, self.shared :]

        def move(array: Array) -> Any:
            return array if device.type == "cpu" else torch.from_numpy(array).to(device)

        def at_query(column: Array) -> Any:
            return move(column[items % len(column), self.rows.columns])[:, :, None]

        def at_key(column: Array) -> Any:
            return move(column[items % len(column), keys])[:, None]

        key = move(keys.astype(np.int32))[:, None]
        seen = at_query(self._visibility.own) == key
        for lane in self._visibility.lanes:
            seen |= lane.allows(at_query, at_key, key)
        seen &= move(self.keys.real[:, None, self.shared :])
        if self._blind is not None:
            seen |= move(self._blind[:, :, None])
        return torch.as_tensor(seen)

    def _set_aside_blind_rows(self) -> None:
        """Bands can leave a row with no key. Such a row is computed unmasked and thrown away."""
        rows, own = self.rows, self._visibility.own
        if (own[rows.items[:, None] % len(own), rows.columns] < 0).any():
            self._blind = blind = ~self._seen(torch.device("cpu")).any(dim=2).numpy()
            self.rows = Places(rows.items, rows.columns, rows.real & ~blind, rows.device)


class Plan:
    def __init__(self, visibility: Visibility, costs: Costs, device: torch.device) -> None:
        size, queries, _ = visibility.shape
        groups = groups_of(strands_of(visibility), queries, costs) if all(visibility.shape) else []
        groups = [_widened(group, costs) for group in groups]
        self.calls = [Call(alike, visibility, device) for alike in _batched(groups, costs)]
        # With the largest first, each call's copies fit in the memory that the last one freed.
        self.calls.sort(key=lambda call: -call.shape[0] * call.shape[2])
        self.pairs = sum(call.pairs for call in self.calls)
        self.cost = sum(
            _cost(*call.shape, call.causal, bool(call.keys.view), costs) for call in self.calls
        )
        room = _KEPT_CELLS_PER_ROW * size * queries
        for call in self.calls:
            count, rows, keys = call.shape
            room -= call.masked * count * rows * (keys - call.shared)
            call.keeps_bias = room >= 0


def additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    # Arithmetic is several times quicker than a masked fill: 1 - 1/1 is 0, and 1 - 1/0 is -inf.
    return seen.view(torch.uint8).to(dtype).reciprocal_().neg_().add_(1)


def _cost(count: int, rows: int, keys: int, causal: bool, view: bool, costs: Costs) -> float:
    each = costs.of_group(rows, keys, gathered=not view) - causal * rows**2 / 2
    return float(costs.per_call + count * each)


def _gaps(group: Group) -> int:
    return int(group.keys[-1] - group.keys[0]) + 1 - len(group.keys)


def _widened(group: Group, costs: Costs) -> Group:
    """The group with the gaps in its keys filled and masked, if that costs less than a copy."""
    rows, keys, gaps = len(group.rows), len(group.keys), _gaps(group)
    as_view, as_copy = costs.of_group(rows, keys + gaps), costs.of_group(rows, keys, gathered=1)
    if group.causal or not gaps or as_view >= as_copy or rows > costs.masked_rows:
        return group
    shared = np.zeros(keys + gaps, bool)
    shared[group.keys - group.keys[0]] = group.shared
    return group._replace(keys=np.arange(keys + gaps) + group.keys[0], shared=shared)


def _batched(groups: list[Group], costs: Costs) -> Iterator[list[Group]]:
    """Put groups of like shape in one call, while filling them up costs less than a call."""

    def kind(group: Group) -> int:
        return len(group.keys) - len(group.rows) if group.causal else -1

    def shape(group: Group) -> tuple[int, ...]:
        return kind(group), (len(group.rows) ** 2).bit_length(), len(group.keys), len(group.rows)

    alike: list[Group] = []
    rows = keys = 0
    for group in sorted(groups, key=shape):
        its_rows, its_keys, count = len(group.rows), len(group.keys), len(alike)
        most_rows, most_keys = max(rows, its_rows), max(keys, its_keys)
        together = _cost(count + 1, most_rows, most_keys, group.causal, False, costs)
        apart = _cost(count, rows, keys, group.causal, count == 1 and not _gaps(alike[0]), costs)
        apart += _cost(1, its_rows, its_keys, group.causal, not _gaps(group), costs)
        fits = together <= costs.per_call + costs.call_work
        if alike and not (fits and together <= apart and kind(group) == kind(alike[0])):
            yield alike
            alike, most_rows, most_keys = [], its_rows, its_keys
        alike.append(group)
        rows, keys = most_rows, most_keys
    if alike:
        yield alike


def _stack(arrays: list[Array]) -> tuple[Array, Array]:
    """Arrays filled up to one length with their last entries, and which entries are real."""
    lengths = np.array([len(each) for each in arrays])[:, None]
    place = np.arange(lengths.max())
    at = lengths.cumsum()[:, None] - lengths + np.minimum(place, lengths - 1)
    return np.concatenate(arrays)[at], place < lengths
