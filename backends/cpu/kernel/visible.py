"""Lists the keys that a tile sees, from the lanes, and cuts the list into chunks.

The list is made anew whenever a tile is run. That costs little beside the products, and kept
lists would take memory quadratic in the length.
"""

from typing import NamedTuple

from perceive_graph.backends.cpu.kernel.call import CHUNK, TILE, VECTOR, Ints, Longs, Mask, Task
from perceive_graph.backends.cpu.kernel.tiles import Scratch, Tile
from perceive_graph.backends.cpu.kernel.vectors import compiled, containing, sharing_bits

_BLOCK = 64  # keys that share a flag in `touched`
_STEP = 12  # keys by which a chunk grows


class Chunk(NamedTuple):
    """Some of the listed keys, and the whole vectors of queries that see any of them."""

    keys: Longs
    words: Longs
    count: int
    first_query: int
    stop_query: int


@compiled
def _hull(bounds: Ints) -> tuple[int, int]:
    """The least low and the greatest high of a tile's queries."""
    low, high = bounds[0], bounds[TILE]
    for query in range(TILE):
        low, high = min(low, bounds[query]), max(high, bounds[TILE + query])
    return low, high


@compiled
def _mark_lane(
    scratch: Scratch, task: Task, wants: Ints, bits: Ints, bands: int, keys: int
) -> None:
    start, stop = _hull(wants + TILE)
    start, stop = max(start, task.first_key), min(stop, task.stop_key)
    # The first band's hull rejects most keys of a strided mask with two comparisons.
    low, high = _hull(wants + 3 * TILE) if bands else (0, 0)
    last_bits = wanting = 0
    for key in range(start, stop):
        if bands and not low <= bits[keys + key] < high:
            continue
        if bits[key] != last_bits:
            last_bits = bits[key]
            wanting = sharing_bits(wants, last_bits)
        if wanting:
            word = wanting & containing(wants + TILE, key)
            for band in range(1, bands + 1):
                word &= containing(wants + (2 * band + 1) * TILE, bits[band * keys + key])
            scratch.all_words[key] |= word
            scratch.touched[key // _BLOCK] = 1


@compiled
def list_keys(mask: Mask, task: Task, tile: Tile, scratch: Scratch) -> tuple[int, int]:
    """Fills `keys` and `words`. Gives their number, and the word of the queries that see any."""
    own = tile.fields + 2 * TILE
    for query in range(tile.queries):
        if task.first_key <= own[query] < task.stop_key:
            scratch.all_words[own[query]] |= 1 << query
            scratch.touched[own[query] // _BLOCK] = 1

    wants = own + TILE
    bits = mask.of_keys + task.item * mask.key_fields * mask.keys
    for lane in range(mask.lanes):
        bands = mask.bands[lane] + 0
        _mark_lane(scratch, task, wants, bits, bands, mask.keys)
        wants = wants + (3 + 2 * bands) * TILE
        bits = bits + (1 + bands) * mask.keys

    count = seeing = 0
    for block in range(task.first_key // _BLOCK, (task.stop_key + _BLOCK - 1) // _BLOCK):
        if scratch.touched[block]:
            scratch.touched[block] = 0
            for key in range(block * _BLOCK, (block + 1) * _BLOCK):
                word = scratch.all_words[key]
                scratch.all_words[key] = 0
                scratch.keys[count], scratch.words[count] = key, word
                count += word != 0
                seeing |= word
    return count, seeing


@compiled
def _queries_of(words: Longs, count: int) -> tuple[int, int]:
    seeing = 0
    for at in range(count):
        seeing |= words[at]
    first, stop = TILE, 0
    for query in range(0, TILE, VECTOR):
        if seeing >> query & (1 << VECTOR) - 1:
            first, stop = min(first, query), query + VECTOR
    return first, stop


@compiled
def chunk_at(scratch: Scratch, done: int, listed: int) -> Chunk:
    """The keys after the first `done`, for as long as the same vectors of queries see them."""
    words, most = scratch.words + done, min(CHUNK, listed - done)
    count = min(_STEP, most)
    queries = _queries_of(words, count)
    while count < most:
        step = min(_STEP, most - count)
        if _queries_of(words + count, step) != queries:
            break
        count += step
    return Chunk(scratch.keys + done, words, count, queries[0], queries[1])


@compiled
def cost_of(mask: Mask, task: Task, tile: Tile, scratch: Scratch) -> int:
    """The pairs that the tile computes, and half a vector for reading each key."""
    listed, _ = list_keys(mask, task, tile, scratch)
    done = cost = 0
    while done < listed:
        chunk = chunk_at(scratch, done, listed)
        cost += chunk.count * (chunk.stop_query - chunk.first_query + VECTOR // 2)
        done += chunk.count
    return cost
