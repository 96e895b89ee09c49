"""The backward pass of one tile. It computes the weights again, from each row's top and total."""

from perceive_graph.backends.cpu.kernel.call import BLOCK, TILE, VECTOR, KernelCall, Task
from perceive_graph.backends.cpu.kernel.products import Matrix, Picked, add_product, add_transposed
from perceive_graph.backends.cpu.kernel.scores import (
    along_head,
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
    head_of,
    read_columns,
    read_rows,
    row_of,
    rows_to_columns,
    write_row,
    write_rows,
)
from perceive_graph.backends.cpu.kernel.vectors import (
    compiled,
    if_bit,
    load,
    multiply_add,
    present,
    splat,
    store,
)
from perceive_graph.backends.cpu.kernel.visible import Chunk, chunk_at, list_keys


@compiled
def clear_key_gradients(call: KernelCall, task: Task, scratch: Scratch) -> None:
    keys = (task.stop_block - task.first_block) * BLOCK
    clear(scratch.key_gradients, keys * (call.key_width + call.value_width))


@compiled
def _key_gradients(call: KernelCall, task: Task, scratch: Scratch) -> Matrix:
    """Each row is a key's gradient, then its value's. Only the task's keys have one."""
    stride = call.key_width + call.value_width
    return Matrix(scratch.key_gradients + -task.first_block * BLOCK * stride, stride)


@compiled
def write_key_gradients(call: KernelCall, task: Task, scratch: Scratch) -> None:
    d_k, d_v, sums = call.d_k, call.d_v, _key_gradients(call, task, scratch)
    for key in range(task.first_block * BLOCK, min(task.stop_block * BLOCK, call.mask.keys)):
        row = sums.data + key * sums.stride
        write_row(head_of(d_k, task) + key * d_k.row, row, call.key_width, call.scale, d_k.bfloat16)
        row = row + call.key_width
        write_row(head_of(d_v, task) + key * d_v.row, row, call.value_width, 1.0, d_v.bfloat16)


@compiled
def _read_tile(call: KernelCall, tile: Tile, scratch: Scratch, seeing: int) -> bool:
    """Reads q, the output's gradient and `softmax`. Tells whether the first two are finite."""
    key_width, value_width = call.key_width, call.value_width
    q_rows, d_out_rows, spare = scratch.q_rows, scratch.d_out_rows, scratch.result
    finite = read_columns(scratch.q, q_rows, call.q, tile, key_width, seeing, spare)
    finite &= read_columns(scratch.d_out, d_out_rows, call.d_out, tile, value_width, seeing, spare)
    # Under the weights, the mean of their gradients is out . d_out.
    out_rows = scratch.result_rows
    read_rows(out_rows, call.out, tile, value_width, seeing)
    for query in range(tile.width):
        parts = splat(0.0)
        for at in range(query * value_width, (query + 1) * value_width, VECTOR):
            parts = multiply_add(load(out_rows + at), load(d_out_rows + at), parts)
        store(spare + query * VECTOR, parts)
    rows_to_columns(out_rows, spare, tile, VECTOR)
    for query in range(0, tile.width, VECTOR):
        mean = splat(0.0)
        for at in range(query, VECTOR * TILE, TILE):
            mean = mean + load(out_rows + at)
        store(scratch.softmax + (2 * TILE + query), mean)
    for query in range(tile.queries):
        saved = row_of(call.softmax, tile, query)
        scratch.softmax[query], scratch.softmax[TILE + query] = saved[0], saved[1]
    return finite


@compiled
def _through_softmax(chunk: Chunk, scratch: Scratch) -> None:
    """Turns scores into weights, and the weights' gradients into those of the scores."""
    zero = splat(0.0)
    for query in range(chunk.first_query, chunk.stop_query, VECTOR):
        saved = scratch.softmax + query
        top, inverse_total, mean = load(saved), load(saved + TILE), load(saved + 2 * TILE)
        for key in range(chunk.size):
            at, word = key * TILE + query, chunk.words[key] >> query
            weight = exp(load(scratch.scores + at) - top) * inverse_total
            d_score = weight * (load(scratch.d_scores + at) - mean)
            store(scratch.scores + at, if_bit(word, weight, zero))
            store(scratch.d_scores + at, if_bit(word, d_score, zero))


@compiled
def _through_softcap(chunk: Chunk, scratch: Scratch) -> None:
    for key in range(chunk.size):
        for query in range(chunk.first_query, chunk.stop_query, VECTOR):
            at = key * TILE + query
            d_score = load(scratch.d_scores + at) * load(scratch.slopes + at)
            store(scratch.d_scores + at, if_bit(chunk.words[key] >> query, d_score, splat(0.0)))


@compiled
def _add_chunk(call: KernelCall, task: Task, tile: Tile, chunk: Chunk, scratch: Scratch) -> None:
    key_width, value_width, careful = call.key_width, call.value_width, call.careful
    first, queries = chunk.first_query, chunk.stop_query - chunk.first_query
    weights = columns_of(scratch.scores, chunk)
    d_scores = columns_of(scratch.d_scores, chunk)

    score(call, task, tile, chunk, scratch)
    along_head(scratch.d_scores, call.v, scratch.d_out, value_width, 1.0, task, chunk, scratch)
    if call.dropout_p:
        draw_dropout(call, tile, chunk, scratch)
        multiply_each(scratch.d_scores, scratch.kept, chunk)
    _through_softmax(chunk, scratch)
    if call.dropout_p:
        multiply_each(scratch.scores, scratch.kept, chunk)
    if task.writes_queries and present(call.d_bias.data):
        for query in range(first, min(chunk.stop_query, tile.queries)):
            d_bias = row_of(call.d_bias, tile, query)
            for key in range(chunk.size):
                d_bias[chunk.keys[key]] = scratch.d_scores[key * TILE + query]
    if call.softcap:
        _through_softcap(chunk, scratch)

    if task.writes_queries:
        k = keys_of(call.k, key_width, task, chunk, scratch)
        d_q = columns_of(scratch.result, chunk)
        add_transposed(d_q, k, d_scores, (key_width, chunk.size, queries), careful)
    if task.writes_keys:
        sums = _key_gradients(call, task, scratch)
        d_k = Picked(sums.data, chunk.keys, sums.stride)
        q_rows = Matrix(scratch.q_rows + first * key_width, key_width)
        add_product(d_k, d_scores, q_rows, (chunk.size, queries, key_width), careful)
        d_v = Picked(sums.data + key_width, chunk.keys, sums.stride)
        d_out_rows = Matrix(scratch.d_out_rows + first * value_width, value_width)
        add_product(d_v, weights, d_out_rows, (chunk.size, queries, value_width), careful)


@compiled
def backward(call: KernelCall, task: Task, tile: Tile, scratch: Scratch) -> bool:
    """Writes rows of `d_q`, and adds to `key_gradients`. Tells whether all is finite."""
    listed, seeing = list_keys(call.mask, task, tile, scratch)
    if not listed and not task.writes_queries:
        return True
    finite = _read_tile(call, tile, scratch, seeing)
    clear(scratch.result, call.key_width * TILE)
    done = 0
    while done < listed:
        chunk = chunk_at(scratch, done, listed)
        done += chunk.size
        _add_chunk(call, task, tile, chunk, scratch)
    if task.writes_queries:
        factors = scratch.softmax
        for query in range(tile.queries):
            row_of(call.softmax, tile, query)[2] = scratch.softmax[2 * TILE + query]
            factors[query] = call.scale
        columns_to_rows(scratch.result_rows, scratch.result, tile, call.key_width)
        finite &= write_rows(call.d_q, tile, scratch.result_rows, call.key_width, factors)
    return finite
