"""Several masks of one batch as the items of one `Visibility`, which is how heads get theirs."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from perceive_graph.plugins import Array, Band, Lane, Visibility

_ZERO = np.zeros((1, 1), np.int32)
_EMPTY_LANE = Lane(_ZERO, _ZERO, _ZERO, _ZERO)
_OPEN_BAND = Band(_ZERO, _ZERO, _ZERO + 1)


def stacked(masks: Sequence[Visibility]) -> Visibility:
    """Mask m of item b becomes item `b * len(masks) + m`."""
    if len(masks) == 1:
        return masks[0]
    size, queries, keys = masks[0].shape
    items = size * len(masks)

    def stack(columns: Sequence[Array], length: int) -> Array:
        table = np.empty((size, len(masks), length), columns[0].dtype)
        for number, column in enumerate(columns):
            table[:, number] = column
        return table.reshape(items, length)

    def stack_bands(bands: Sequence[Band]) -> Band:
        values, lows, highs = zip(*bands, strict=True)
        return Band(stack(values, keys), stack(lows, queries), stack(highs, queries))

    def stack_lanes(lanes: Sequence[Lane]) -> Lane:
        starts, stops, wants, bits, bands = zip(*lanes, strict=True)
        return Lane(
            stack(starts, queries),
            stack(stops, queries),
            stack(wants, queries),
            stack(bits, keys),
            tuple(map(stack_bands, zip_longest(*bands, fillvalue=_OPEN_BAND))),
        )

    lanes = zip_longest(*(mask.lanes for mask in masks), fillvalue=_EMPTY_LANE)
    return Visibility(
        (items, queries, keys),
        tuple(map(stack_lanes, lanes)),
        stack([mask.own for mask in masks], queries),
        stack([mask.valid for mask in masks], queries),
        stack([mask.valid_keys for mask in masks], keys),
    )
