"""A mask's columns in one int32 buffer: one copy to a device, and one argument to a kernel."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from perceive_graph.plugins import Array, Band, BindError, Lane, Visibility

HEADER = 16  # free entries at the head of the buffer
OWN = 0  # the slot of `Visibility.own` among the query columns
_MOST_ENTRIES = 2**31 - 1


class Columns(NamedTuple):
    """Query slots hold own, starts, stops, bands' bounds, wants; key slots bits, bands' values."""

    buffer: Array
    queries: Array  # a view of it: [slots, B or 1, queries]
    keys: Array  # another: [slots, B, keys]
    lanes: tuple[Lane, ...]  # with a slot number in the place of each column


def pack(visibility: Visibility, blind_padding: bool = False) -> Columns:
    """With `blind_padding`, padding queries see nothing, not even themselves."""
    size, queries, keys = visibility.shape
    lanes = visibility.lanes
    words = {id(lane.bits): lane.bits for lane in lanes}
    slots = _slots(tuple((list(words).index(id(lane.bits)), len(lane.bands)) for lane in lanes))
    bands = [band for lane in lanes for band in lane.bands]
    of_queries = [visibility.own, *(lane.start for lane in lanes), *(lane.stop for lane in lanes)]
    of_queries += [bound for band in bands for bound in (band.low, band.high)]
    of_queries += [lane.wants for lane in lanes]
    of_keys = [*words.values(), *(band.value for band in bands)]

    blind = blind_padding and not visibility.valid.all()
    rows = size if blind or any(len(column) != 1 for column in of_queries) else 1
    border = HEADER + len(of_queries) * rows * queries
    if (entries := border + len(of_keys) * size * keys) > _MOST_ENTRIES:
        raise BindError(
            f"the mask's columns take {entries:,} entries, past the limit of {_MOST_ENTRIES:,}; "
            "split the batch"
        )
    buffer = np.empty(entries, np.int32)
    buffer[:HEADER] = 0
    by_query = buffer[HEADER:border].reshape(len(of_queries), rows, queries)
    by_key = buffer[border:].reshape(len(of_keys), size, keys)
    for table, columns in (by_query, of_queries), (by_key, of_keys):
        for slot, column in enumerate(columns):
            table[slot] = column
    if blind:
        padding = ~visibility.valid
        np.copyto(by_query[OWN], -1, where=padding)
        np.copyto(by_query[1 + len(lanes) :], 0, where=padding)
    return Columns(buffer, by_query, by_key, slots)


def find_borders(table: Array) -> Array:
    """For a table [slots, items, n], bool [n + 1]: both ends, and where any entry changes."""
    is_border = np.ones(table.shape[2] + 1, bool)
    (table[..., 1:] != table[..., :-1]).any(axis=(0, 1), out=is_border[1:-1])
    return is_border


@lru_cache(maxsize=256)
def _slots(form: tuple[tuple[int, int], ...]) -> tuple[Lane, ...]:
    """Lanes of slot numbers, given each one's word of bits and its number of bands."""
    count = len(form)
    value = len({word for word, _ in form})
    low = 1 + 2 * count
    wants = low + 2 * sum(bands for _, bands in form)
    lanes = []
    for n, (word, bands) in enumerate(form):
        its_bands = tuple(Band(value + i, low + 2 * i, low + 2 * i + 1) for i in range(bands))
        lanes.append(Lane(1 + n, 1 + count + n, wants + n, word, its_bands))
        value, low = value + bands, low + 2 * bands
    return tuple(lanes)
