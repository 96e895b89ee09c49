"""Lists the keys that a tile sees, from the lanes, and cuts the list into chunks.

The list is made anew whenever a tile is run. That costs little beside the products, and kept
lists would take memory quadratic in the length.
"""

from typing import NamedTuple

from perceive_graph.backends.cpu.kernel.call import (
    ALL,
    ANY,
    BLOCK,
    CHUNK,
    GREATEST,
    LEAST,
    SUMMARY,
    TILE,
    VECTOR,
    Ints,
    Longs,
    Mask,
    Task,
)
from perceive_graph.backends.cpu.kernel.tiles import Scratch, Tile
from perceive_graph.backends.cpu.kernel.vectors import (
    between,
    compiled,
    containing,
    lowest_bit,
    sharing_bits,
)

_OWN = 2  # the number of its field
_STEP = 12  # keys by which a chunk grows


class Chunk(NamedTuple):
    """Some of the listed keys, and the whole vectors of queries that see any of them."""

    keys: Longs
    words: Longs
    size: int
    first_query: int
    stop_query: int
    masked: bool  # whether any query misses any of them


class _Lane(NamedTuple):
    """Where its first field is, in each of the mask's arrays."""

    wants: Ints
    summaries: Ints
    bits: Ints
    ranges: int
    length: int  # of a key field


@compiled
def _sieve(lane: _Lane, block: int) -> tuple[int, int]:
    """The block's keys that some query may see, and those that all surely see, by the summaries."""
    bits = lane.bits + block * BLOCK
    some, every = sharing_bits(bits, lane.summaries[ANY]), sharing_bits(bits, lane.summaries[ALL])
    for number in range(lane.ranges):
        values = bits + (number + 1) * lane.length
        low = lane.summaries + (2 * number + 1) * SUMMARY
        high = low + SUMMARY
        some &= between(values, low[LEAST], high[GREATEST])
        if not some:
            return 0, 0
        every &= between(values, low[GREATEST], high[LEAST])
    return some, every


@compiled
def _mark_lane(lane: _Lane, task: Task, scratch: Scratch) -> None:
    start, stop = lane.summaries[SUMMARY + LEAST], lane.summaries[2 * SUMMARY + GREATEST]
    first_block = max(start // BLOCK, task.first_block)
    for block in range(first_block, min((stop + BLOCK - 1) // BLOCK, task.stop_block)):
        some, every = _sieve(lane, block)
        scratch.seen_by_some[block] |= some
        scratch.seen_by_all[block] |= every
        unsure = some & ~scratch.seen_by_all[block]
        while unsure:
            key = block * BLOCK + lowest_bit(unsure)
            unsure &= unsure - 1
            word = sharing_bits(lane.wants, lane.bits[key])
            for number in range(lane.ranges):
                value = lane.bits[(number + 1) * lane.length + key]
                word &= containing(lane.wants + (2 * number + 1) * TILE, value)
            scratch.all_words[key] |= word


@compiled
def list_keys(mask: Mask, task: Task, tile: Tile, scratch: Scratch) -> tuple[int, int]:
    """Fills `keys` and `words`. Gives their number, and the word of the queries that see any."""
    for query in range(tile.queries):
        key = tile.fields[_OWN * TILE + query]
        if task.first_block <= key // BLOCK < task.stop_block:
            scratch.all_words[key] |= 1 << query
            scratch.seen_by_some[key // BLOCK] |= 1 << key % BLOCK

    field, key_field, length = _OWN + 1, task.item * mask.key_fields, mask.blocks * BLOCK
    for number in range(mask.lanes):
        wants, summaries = tile.fields + field * TILE, tile.summaries + field * SUMMARY
        ranges = mask.ranges[number]
        lane = _Lane(wants, summaries, mask.of_keys + key_field * length, ranges, length)
        _mark_lane(lane, task, scratch)
        field += 1 + 2 * ranges
        key_field += 1 + ranges

    count = seeing = 0
    for block in range(task.first_block, task.stop_block):
        some, every = scratch.seen_by_some[block], scratch.seen_by_all[block]
        scratch.seen_by_some[block] = scratch.seen_by_all[block] = 0
        while some:
            bit = lowest_bit(some)
            some &= some - 1
            key = block * BLOCK + bit
            word = -1 if every >> bit & 1 else scratch.all_words[key]
            scratch.all_words[key] = 0
            scratch.keys[count], scratch.words[count] = key, word
            if word:
                count += 1
            seeing |= word
    return count, seeing


@compiled
def _vectors_of(words: Longs, count: int) -> tuple[int, int, bool]:
    """The first and the stop query of the vectors that see any key, and whether any misses one."""
    some, every = 0, -1
    for at in range(count):
        some, every = some | words[at], every & words[at]
    first, stop = TILE, 0
    for query in range(0, TILE, VECTOR):
        if some >> query & (1 << VECTOR) - 1:
            first, stop = min(first, query), query + VECTOR
    return first, stop, every != -1


@compiled
def chunk_at(scratch: Scratch, done: int, listed: int) -> Chunk:
    """The keys after the first `done`, for as long as the same vectors of queries see them."""
    words, most = scratch.words + done, min(CHUNK, listed - done)
    count = min(_STEP, most)
    first, stop, masked = _vectors_of(words, count)
    while count < most:
        step = min(_STEP, most - count)
        next_first, next_stop, next_masked = _vectors_of(words + count, step)
        if next_first != first or next_stop != stop:
            break
        count += step
        masked |= next_masked
    return Chunk(scratch.keys + done, words, count, first, stop, masked)


@compiled
def cost_of(mask: Mask, task: Task, tile: Tile, scratch: Scratch) -> int:
    """The pairs that the tile computes, and half a vector for reading each key."""
    listed, _ = list_keys(mask, task, tile, scratch)
    done = cost = 0
    while done < listed:
        chunk = chunk_at(scratch, done, listed)
        cost += chunk.size * (chunk.stop_query - chunk.first_query + VECTOR // 2)
        done += chunk.size
    return cost
