"""What Python hands to the kernel. Every field takes 8 bytes, and strides count floats.

A tile is up to 64 queries that share a key head: consecutive rows of the plan's order, each with
all the heads of its group. They are the columns of the tile's matrices, so a vector holds 16 of
them, softmax needs no sum across a vector, and one 64-bit word says which of them see a key.
"""

from enum import IntEnum
from typing import Annotated, Any, NamedTuple, TypeAlias

ENTRY = "perceive_graph_attention"  # the compiled function
TILE = 64
VECTOR = 16
BLOCK = 64  # keys that are tested at once
CHUNK = 96  # the most keys whose scores are held at once

# Addresses in Python, and pointers in the kernel.
Floats: TypeAlias = Annotated[Any, "float32"]
Ints: TypeAlias = Annotated[Any, "int32"]
Longs: TypeAlias = Annotated[Any, "int64"]


class Job(IntEnum):
    COUNT = 0
    FORWARD = 1
    BACKWARD = 2


class Strided(NamedTuple):
    """A tensor [items, heads, rows, columns], and its strides. All zero if there is none."""

    data: Floats = 0
    item: int = 0
    head: int = 0
    row: int = 0
    column: int = 0
    bfloat16: int = 0  # if so, each float of a row holds two numbers


# What a field holds over a tile: the least, the greatest, the bits of any, the bits of all.
LEAST, GREATEST, ANY, ALL = range(4)
SUMMARY = 4


class Mask(NamedTuple):
    """The lanes, tile by tile.

    A lane is `wants & bits` and some ranges `low <= value < high`, of which the first has the
    key's number as its value. The query fields are the row, the head within its group and `own`,
    then each lane's `wants`, lows and highs. The key fields are each lane's `bits` and values.
    """

    of_queries: Ints  # [items, tiles, query_fields, TILE]
    summaries: Ints  # [items, tiles, query_fields, SUMMARY]
    of_keys: Ints  # [items, key_fields, blocks, BLOCK]
    ranges: Ints  # how many each lane has
    lanes: int
    query_fields: int
    key_fields: int
    tiles: int
    queries: int  # of one key head: rows times group
    group: int
    blocks: int
    keys: int


class Task(NamedTuple):
    """What one thread does at a time. No two tasks write the same memory."""

    item: int
    key_head: int
    first_tile: int
    stop_tile: int
    first_block: int
    stop_block: int
    writes_queries: int  # the backward pass: whether it gives the gradients of q and the bias
    writes_keys: int  # and whether those of k and v


class Team(NamedTuple):
    """What the threads share. Those beyond the number of tasks get no scratch."""

    tasks: Longs  # [task_count] of Task
    task_count: int
    counters: Longs  # see Counter
    scratch: Floats  # an equal part for each thread
    scratch_size: int


# A thread's scratch has matrices of CHUNK by the largest of CHUNK and the head sizes, then lists
# with a long for every key and a block more, and last the sums for d_k and d_v.
MATRICES = 14
LISTS = 5


class Counter(IntEnum):
    THREADS = 0  # how many have started
    TASKS = 1  # how many have been taken
    NOT_FINITE = 2  # how many tiles met NaN or infinity


class KernelCall(NamedTuple):
    job: int
    mask: Mask
    costs: Longs = 0  # what COUNT writes: [items, tiles]
    key_width: int = 0  # head sizes, as multiples of VECTOR
    value_width: int = 0
    q: Strided = Strided()
    k: Strided = Strided()
    v: Strided = Strided()
    out: Strided = Strided()
    softmax: Strided = Strided()  # for each row: the top score, 1 / total, and out . d_out
    bias: Strided = Strided()
    sinks: Strided = Strided()
    d_out: Strided = Strided()
    d_q: Strided = Strided()
    d_k: Strided = Strided()
    d_v: Strided = Strided()
    d_bias: Strided = Strided()
    scale: float = 1.0
    softcap: float = 0.0
    dropout_p: float = 0.0
    seed: int = 0
    careful: int = 0  # whether zero times NaN or infinity must be zero
