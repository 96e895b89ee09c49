"""A thread's memory, and moving a tile's rows between it and the tensors."""

from typing import NamedTuple

from perceive_graph.backends.cpu.kernel.call import (
    BLOCK,
    CHUNK,
    LISTS,
    MATRICES,
    SUMMARY,
    TILE,
    VECTOR,
    Floats,
    Ints,
    KernelCall,
    Longs,
    Mask,
    Strided,
    Task,
    Team,
)
from perceive_graph.backends.cpu.kernel.products import in_pairs
from perceive_graph.backends.cpu.kernel.vectors import (
    Vector,
    as_longs,
    compiled,
    differ,
    load,
    load_bfloat16,
    multiply_add,
    splat,
    store,
    store_bfloat16,
    transpose_square,
)


class Scratch(NamedTuple):
    # [queries, head size]
    q_rows: Floats
    d_out_rows: Floats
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
    widened: Floats  # [keys of a chunk, head size]: k or v, if they come in bfloat16
    counting: Longs  # 0, 1, 2, ...
    query_hashes: Longs  # for dropout
    # The keys that the tile sees, and for each the queries that see it.
    keys: Longs
    words: Longs
    # While those are listed: each key's word, and for each block the keys that have one, and
    # those that all queries see.
    all_words: Longs
    seen_by_some: Longs
    seen_by_all: Longs
    key_gradients: Floats  # [keys of the task, both head sizes]


class Tile(NamedTuple):
    item: int
    first_head: int
    fields: Ints  # its part of `Mask.of_queries`
    summaries: Ints
    queries: int
    width: int  # rounded up to whole vectors


@compiled
def scratch_of(team: Team, call: KernelCall, thread: int) -> Scratch:
    size = max(CHUNK, call.key_width, call.value_width) * CHUNK
    length = (call.mask.blocks + 1) * BLOCK
    start = team.scratch + thread * team.scratch_size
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
        start + 11 * size,
        as_longs(start + 12 * size),
        as_longs(start + 13 * size),
        lists,
        lists + length,
        lists + 2 * length,
        lists + 3 * length,
        lists + 4 * length,
        start + (MATRICES * size + 2 * LISTS * length),
    )
    for number in range(CHUNK):
        scratch.counting[number] = number
    for key in range(length):
        scratch.all_words[key] = 0
    for block in range(call.mask.blocks):
        scratch.seen_by_some[block] = scratch.seen_by_all[block] = 0
    return scratch


@compiled
def tile_of(mask: Mask, task: Task, number: int) -> Tile:
    first_field = (task.item * mask.tiles + number) * mask.query_fields
    fields, summaries = mask.of_queries + first_field * TILE, mask.summaries + first_field * SUMMARY
    queries = min(TILE, mask.queries - number * TILE)
    width = (queries + VECTOR - 1) // VECTOR * VECTOR
    return Tile(task.item, task.key_head * mask.group, fields, summaries, queries, width)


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
def read_row(target: Floats, source: Floats, size: int, bfloat16: int) -> Vector:
    """Copies a tensor's row. Gives zeros, or NaN if any number is not finite."""
    poison = splat(0.0)
    for at in range(0, size, VECTOR):
        value = load_bfloat16(source + at // 2) if bfloat16 else load(source + at)
        store(target + at, value)
        poison = multiply_add(value, splat(0.0), poison)
    return poison


@compiled
def write_row(target: Floats, source: Floats, size: int, factor: float, bfloat16: int) -> Vector:
    """The reverse of `read_row`, with a factor."""
    poison = splat(0.0)
    for at in range(0, size, VECTOR):
        value = load(source + at) * splat(factor)
        if bfloat16:
            store_bfloat16(target + at // 2, value)
        else:
            store(target + at, value)
        poison = multiply_add(value, splat(0.0), poison)
    return poison


@compiled
def read_rows(rows: Floats, tensor: Strided, tile: Tile, size: int, seeing: int) -> bool:
    """Reads the queries in the word `seeing`, and zeros for others. Tells whether all is finite."""
    poison = splat(0.0)
    for query in range(tile.width):
        if seeing >> query & 1:
            source = row_of(tensor, tile, query)
            poison = poison + read_row(rows + query * size, source, size, tensor.bfloat16)
        else:
            clear(rows + query * size, size)
    return not differ(poison, splat(0.0))


@compiled
def write_rows(tensor: Strided, tile: Tile, rows: Floats, size: int, factors: Floats) -> bool:
    """Writes each query's row, times its factor. Tells whether all is finite."""
    poison = splat(0.0)
    for query in range(tile.queries):
        target, source = row_of(tensor, tile, query), rows + query * size
        poison = poison + write_row(target, source, size, factors[query], tensor.bfloat16)
    return not differ(poison, splat(0.0))


@compiled
def rows_to_columns(columns: Floats, rows: Floats, tile: Tile, size: int) -> None:
    for query in range(0, tile.width, VECTOR):
        for at in range(0, size, VECTOR):
            transpose_square(columns + (at * TILE + query), TILE, rows + (query * size + at), size)


@compiled
def read_columns(
    columns: Floats,
    rows: Floats,
    tensor: Strided,
    tile: Tile,
    size: int,
    seeing: int,
    spare: Floats,
) -> bool:
    """`read_rows`, and then their transpose in the form that `multiply` takes."""
    finite = read_rows(rows, tensor, tile, size, seeing)
    if in_pairs(tensor, size):
        write_row(spare, rows, tile.width * size, 1.0, tensor.bfloat16)
        rows_to_columns(columns, spare, tile, size // 2)
    else:
        rows_to_columns(columns, rows, tile, size)
    return finite


@compiled
def columns_to_rows(rows: Floats, columns: Floats, tile: Tile, size: int) -> None:
    for query in range(0, tile.width, VECTOR):
        for at in range(0, size, VECTOR):
            transpose_square(rows + (query * size + at), size, columns + (at * TILE + query), TILE)
