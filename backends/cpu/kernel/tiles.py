"""A thread's memory, and moving a tile's rows between it and the tensors."""

from typing import NamedTuple

from perceive_graph.backends.cpu.kernel.call import (
    LISTS,
    MATRICES,
    TILE,
    VECTOR,
    Floats,
    Ints,
    Longs,
    Mask,
    Strided,
    Task,
    Team,
)
from perceive_graph.backends.cpu.kernel.vectors import (
    as_longs,
    compiled,
    differ,
    load,
    multiply_add,
    splat,
    store,
    transpose_square,
)


class Scratch(NamedTuple):
    # [queries, head size]
    q_rows: Floats
    out_rows: Floats  # the output, or its gradient
    result_rows: Floats
    # [head size, queries]
    q: Floats
    d_out: Floats
    result: Floats  # the output, or the gradient of q
    # [keys of a chunk, queries]
    scores: Floats
    d_scores: Floats
    slopes: Floats  # of the soft cap
    kept: Floats  # by dropout: 0, or 1 / (1 - p)
    softmax: Floats  # [3, queries]
    counting: Longs  # 0, 1, 2, ...
    query_hashes: Longs  # for dropout
    # The keys that the tile sees, and for each the queries that see it.
    keys: Longs
    words: Longs
    # While those are listed: the word of every key, and which blocks of keys have any.
    all_words: Longs
    touched: Longs


class Tile(NamedTuple):
    item: int
    first_head: int
    fields: Ints  # its part of `Mask.of_queries`
    queries: int
    width: int  # rounded up to whole vectors


@compiled
def scratch_of(team: Team, thread: int) -> Scratch:
    size, length = team.height * TILE, team.length
    start = team.scratch + thread * (MATRICES * size + 2 * LISTS * length)
    lists = as_longs(start + MATRICES * size)
    scratch = Scratch(
        start,
        start + size,
        start + 2 * size,
        start + 3 * size,
        start + 4 * size,
        start + 5 * size,
        start + 6 * size,
        start + 7 * size,
        start + 8 * size,
        start + 9 * size,
        start + 10 * size,
        as_longs(start + 11 * size),
        as_longs(start + 12 * size),
        lists,
        lists + length,
        lists + 2 * length,
        lists + 3 * length,
    )
    for number in range(team.height):
        scratch.counting[number] = number
    for key in range(length):
        scratch.all_words[key] = 0
        scratch.touched[key] = 0
    return scratch


@compiled
def tile_of(mask: Mask, task: Task, number: int) -> Tile:
    fields = mask.of_queries + (task.item * mask.tiles + number) * mask.query_fields * TILE
    queries = min(TILE, mask.queries - number * TILE)
    width = (queries + VECTOR - 1) // VECTOR * VECTOR
    return Tile(task.item, task.key_head * mask.group, fields, queries, width)


@compiled
def head_and_row(tile: Tile, query: int) -> tuple[int, int]:
    return tile.first_head + tile.fields[TILE + query], tile.fields[query]


@compiled
def row_of(tensor: Strided, tile: Tile, query: int) -> Floats:
    head, row = head_and_row(tile, query)
    return tensor.data + (tile.item * tensor.item + head * tensor.head + row * tensor.row)


@compiled
def head_of(tensor: Strided, task: Task) -> Floats:
    return tensor.data + (task.item * tensor.item + task.key_head * tensor.head)


@compiled
def clear(target: Floats, count: int) -> None:
    for at in range(0, count, VECTOR):
        store(target + at, splat(0.0))


@compiled
def read_rows(
    rows: Floats, tensor: Strided, tile: Tile, size: int, factor: float, seeing: int
) -> bool:
    """Copies the rows of the queries in the word `seeing`, times a factor; others become zeros.

    Tells whether all is finite.
    """
    zero = poison = splat(0.0)
    for query in range(tile.width):
        if seeing >> query & 1:
            source, row_poison = row_of(tensor, tile, query), zero
            for at in range(0, size, VECTOR):
                value = load(source + at) * splat(factor)
                store(rows + (query * size + at), value)
                row_poison = multiply_add(value, zero, row_poison)
            poison = poison + row_poison
        else:
            clear(rows + query * size, size)
    return not differ(poison, zero)


@compiled
def write_rows(tensor: Strided, tile: Tile, rows: Floats, size: int, factors: Floats) -> bool:
    """Copies each query's row, times its factor. Tells whether all is finite."""
    zero = poison = splat(0.0)
    for query in range(tile.queries):
        target, factor, row_poison = row_of(tensor, tile, query), splat(factors[query]), zero
        for at in range(0, size, VECTOR):
            value = load(rows + (query * size + at)) * factor
            store(target + at, value)
            row_poison = multiply_add(value, zero, row_poison)
        poison = poison + row_poison
    return not differ(poison, zero)


@compiled
def rows_to_columns(columns: Floats, rows: Floats, tile: Tile, size: int) -> None:
    for query in range(0, tile.width, VECTOR):
        for at in range(0, size, VECTOR):
            transpose_square(columns + (at * TILE + query), TILE, rows + (query * size + at), size)


@compiled
def columns_to_rows(rows: Floats, columns: Floats, tile: Tile, size: int) -> None:
    for query in range(0, tile.width, VECTOR):
        for at in range(0, size, VECTOR):
            transpose_square(rows + (query * size + at), size, columns + (at * TILE + query), TILE)
