"""The forward pass of one tile: softmax is updated chunk by chunk, as in FlashAttention."""

import math

import numpy as np

from perceive_graph.backends.cpu.kernel.call import TILE, VECTOR, KernelCall, Task
from perceive_graph.backends.cpu.kernel.products import add_transposed
from perceive_graph.backends.cpu.kernel.scores import (
    columns_of,
    draw_dropout,
    exp,
    keys_of,
    multiply_each,
    score,
)
from perceive_graph.backends.cpu.kernel.tiles import (
    Scratch,
    Tile,
    clear,
    columns_to_rows,
    read_columns,
    row_of,
    write_rows,
)
from perceive_graph.backends.cpu.kernel.vectors import (
    Vector,
    compiled,
    differ,
    if_bit,
    if_less,
    load,
    present,
    splat,
    store,
)
from perceive_graph.backends.cpu.kernel.visible import Chunk, chunk_at, list_keys

_LOWEST = float(np.finfo(np.float32).min)


@compiled
def _larger(x: Vector, y: Vector) -> Vector:
    return if_less(y, x, x, y)


@compiled
def _update_softmax(chunk: Chunk, scratch: Scratch, value_width: int) -> None:
    """Turns scores into weights relative to each query's top score so far."""
    tops, totals = scratch.softmax, scratch.softmax + TILE
    for query in range(chunk.first_query, chunk.stop_query, VECTOR):
        scores = scratch.scores + query
        if chunk.masked:
            for key in range(chunk.size):
                place = scores + key * TILE
                store(place, if_bit(chunk.words[key] >> query, load(place), splat(-math.inf)))
        top = old_top = load(tops + query)
        for key in range(0, chunk.size, 2):  # in pairs, or each step would wait for the last
            other = min(key + 1, chunk.size - 1)
            top = _larger(_larger(load(scores + key * TILE), load(scores + other * TILE)), top)
        total = splat(0.0)
        for key in range(chunk.size):
            weight = exp(load(scores + key * TILE) - top)
            store(scores + key * TILE, weight)
            total = total + weight
        old_total = load(totals + query)
        if differ(top, old_top):
            shrink = exp(old_top - top)
            old_total = old_total * shrink
            for at in range(query, value_width * TILE, TILE):
                store(scratch.result + at, load(scratch.result + at) * shrink)
        store(tops + query, top)
        store(totals + query, old_total + total)


@compiled
def forward(call: KernelCall, task: Task, tile: Tile, scratch: Scratch) -> bool:
    """Writes the tile's rows of `out` and `softmax`. Tells whether they are finite."""
    listed, seeing = list_keys(call.mask, task, tile, scratch)
    read_columns(scratch.q, scratch.q_rows, call.q, tile, call.key_width, seeing, scratch.result)
    clear(scratch.result, call.value_width * TILE)
    tops, totals = scratch.softmax, scratch.softmax + TILE
    for query in range(TILE):
        tops[query], totals[query] = _LOWEST, 0.0
    if present(call.sinks.data):
        for query in range(tile.queries):
            sink = row_of(call.sinks, tile, query)[0]
            if seeing >> query & 1 and sink != -math.inf:
                tops[query], totals[query] = sink, 1.0

    done = 0
    while done < listed:
        chunk = chunk_at(scratch, done, listed)
        done += chunk.size
        score(call, task, tile, chunk, scratch)
        _update_softmax(chunk, scratch, call.value_width)
        if call.dropout_p:
            draw_dropout(call, tile, chunk, scratch)
            multiply_each(scratch.scores, scratch.kept, chunk)
        add_transposed(
            columns_of(scratch.result, chunk),
            keys_of(call.v, call.value_width, task, chunk, scratch),
            columns_of(scratch.scores, chunk),
            (call.value_width, chunk.size, chunk.stop_query - chunk.first_query),
            call.careful,
        )

    for query in range(tile.queries):
        if totals[query] != 0:
            totals[query] = np.float32(1) / totals[query]
        if present(call.softmax.data):
            saved = row_of(call.softmax, tile, query)
            saved[0], saved[1] = tops[query], totals[query]
    columns_to_rows(scratch.result_rows, scratch.result, tile, call.value_width)
    return write_rows(call.out, tile, scratch.result_rows, call.value_width, totals)
