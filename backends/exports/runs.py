"""Cuts a mask's rows into runs and its keys into stretches, within which all changes evenly.

Columns are flat here: items lie end to end, and keys are numbered through all of them.
"""

from itertools import combinations, product

import numpy as np

from perceive_graph.plugins import Array, Lane


def linear_pieces(constant: list[Array], linear: list[Array], begins: Array) -> Array:
    """`begins` with more set, so that within a piece each linear column keeps a step of 0 or 1."""
    begins, bends = begins.copy(), np.zeros_like(begins)
    for column in constant:
        begins[1:] |= column[1:] != column[:-1]
    for column in linear:
        step = np.diff(column)
        begins[1:] |= (step < 0) | (step > 1)
        bends[2:] |= step[1:] != step[:-1]
    # Any two places fit one piece. So where the step changes at each place, cut at every other.
    places = np.flatnonzero(bends[1:] & ~begins[1:] & ~begins[:-1]) + 1
    first_of_streak = np.maximum.accumulate(np.where(np.diff(places, prepend=-1) > 1, places, 0))
    begins[places[(places - first_of_streak) % 2 == 0]] = True
    return begins


def run_begins(lanes: list[Lane], stretch_begins: list[Array], item_begins: Array) -> Array:
    """Flags the first row of each run. In a run, bounds move evenly and none overtakes another.

    `stretch_begins` flags, for each lane, the keys at which its bands' values bend or jump.
    """
    bounds = [bound for lane in lanes for bound in (lane.start, lane.stop)]
    band_bounds = [bound for lane in lanes for band in lane.bands for bound in band[1:]]
    begins = linear_pieces([lane.wants for lane in lanes], bounds + band_bounds, item_begins)

    # For each key, the bits whose sets of keys begin or end there.
    borders = [
        np.where(begin, -1, lane.bits ^ np.roll(lane.bits, 1))
        for lane, begin in zip(lanes, stretch_begins, strict=True)
    ]
    is_border = np.any(borders, axis=0)
    meets = np.zeros_like(begins)
    for one, other in combinations(bounds, 2):
        meets |= _turns_true(one == other)
    for bound in bounds:
        rows = np.flatnonzero(_moves(bound) & ~begins & is_border.take(bound, mode="clip"))
        keys = bound[rows]
        for lane, border in zip(lanes, borders, strict=True):
            meets[rows[(lane.wants[rows] & border.take(keys, mode="clip")) != 0]] = True
    meets[:-1] &= ~begins[1:]  # bounds that meet in a run's last row have no time to pass
    if band_bounds:
        meets |= _band_crossings(lanes, stretch_begins, bounds, is_border)
    return begins | meets


def _band_crossings(
    lanes: list[Lane], stretch_begins: list[Array], bounds: list[Array], is_border: Array
) -> Array:
    """The rows at which a band's bound reaches the value of a key where something else ends."""
    crosses = np.zeros(len(bounds[0]), bool)
    rising = []
    for lane, begins in zip(lanes, stretch_begins, strict=True):
        for value, low, high in lane.bands:
            corners = np.append(value[is_border], np.roll(value, 1)[is_border] + 1)
            for limit in low, high:
                crosses |= _moves(limit) & np.isin(limit, corners)
            if (_moves(value) & ~begins).any():
                rising.append(_moves(low) | _moves(high))
                crosses |= _turns_true(low == high)
                for bound, limit in product(bounds, (low, high)):
                    crosses |= _turns_true(value.take(bound, mode="clip") == limit)
    if len(rising) > 1:  # where two such bands cross differs from stretch to stretch
        crosses |= np.any(rising, axis=0)
    return crosses


def _moves(column: Array) -> Array:
    return np.append(False, column[1:] != column[:-1])


def _turns_true(flags: Array) -> Array:
    return flags & _moves(flags)
