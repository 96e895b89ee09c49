"""Holds each form of a mask to the oracle's. Each check takes a case and a `random.Random`."""

import numpy as np
import pytest
import torch

import perceive_graph as pg
from perceive_graph.backends.dense import mask as writers
from tests.differential.thresholds import patched


def assert_same(found, expected, what):
    found = np.asarray(found)
    assert found.shape == expected.shape, f"{what} has shape {found.shape}, not {expected.shape}"
    assert (found == expected).all(), f"{what} differs at {np.argwhere(found != expected)[0]}"


def check_tile(case, rng):
    visibility = case.cut.visibility
    assert_same(visibility.tile(slice(None), slice(None)), case.mask, "the whole tile")
    part = tuple(slice(*sorted(rng.choices(range(n + 1), k=2))) for n in case.mask.shape)
    assert_same(visibility.tile(*part), case.mask[part], f"the tile {part}")
    assert_same(visibility.valid, case.valid_rows, "valid")
    assert_same(visibility.valid_keys, case.valid_keys, "valid_keys")
    for lane in visibility.lanes:
        for column in *lane[:4], *(each for band in lane.bands for each in band):
            assert column.dtype == np.int32
            assert column.min(initial=0) >= 0


def check_dense_formula(case, rng):
    return _check_writer(case, "write_by_formula", _FEW_CELLS=2**60)


def check_dense_runs(case, rng):
    return _check_writer(case, "write_runs", _FEW_CELLS=0, _FEW_ROWS=0, _CELLS_PER_RUN=0)


def check_dense_bits(case, rng):
    return _check_writer(case, "write_bits", _FEW_CELLS=0, _FEW_ROWS=0, _CELLS_PER_RUN=2**60)


def _check_writer(case, name, **thresholds):
    """The case counts only if that writer ran. The run writer, for one, never gets bands."""
    write, calls = getattr(writers, name), []

    def counted(*arguments):
        calls.append(arguments)
        return write(*arguments)

    with patched([(writers, *pair) for pair in (*thresholds.items(), (name, counted))]):
        assert_same(pg.dense(case.cut), case.mask[:, None], "the mask")
    return bool(calls)


def check_dense_additive(case, rng):
    dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])
    if (~case.mask.any(axis=2) & (case.rows >= 0)).any():
        with pytest.raises(pg.BindError, match="sees nothing"):
            pg.dense(case.batch, dtype=dtype, **case.view)
        return
    found = pg.dense(case.batch, dtype=dtype, **case.view)
    assert found.dtype == dtype
    expected = np.where(case.mask[:, None], 0, torch.finfo(dtype).min)
    assert_same(found.double(), expected, "the additive mask")


def random_block(rng):
    sides = [1, 2, 2, 3, 4, 5, 8, 16, 40]
    return rng.choice([(1, 1), (rng.choice(sides),) * 2, *[tuple(rng.choices(sides, k=2))] * 3])


def check_block_lists(case, rng):
    block = random_block(rng)
    assert_block_lists(pg.block_mask(case.cut, block), case.mask, block)
    if case.length > 256:  # the last number of blocks that fits a byte, and the first two beyond
        for keys in 255, 256, 257:
            wide, block = case.with_rectangle(None, slice(keys)), (rng.choice([40, 1000]), 1)
            assert_block_lists(pg.block_mask(wide.cut, block), wide.mask, block)


def check_mask_mod(case, rng):
    block_mask = pg.block_mask(case.cut)
    if rng.random() < 0.2:
        block_mask = block_mask.to("cpu")
    # Kernels also call it past the last token, where it may say anything but must not fail.
    size, queries, keys = case.mask.shape
    seen = evaluated(block_mask.mask_mod, (size, queries + 2, keys + 2))
    assert_same(seen[:, :queries, :keys], case.mask, "mask_mod")


def check_masks_by_head(case, rng):
    if not case.oracle.heads:
        return False
    case = case.with_all_heads()
    assert_masks_by_head(pg, case.batch, case, rng)
    count, block = len(case.oracle.heads), random_block(rng)
    sparsity = pg.sparsity_map(case.cut, block, heads=count)
    attended = case.masks_by_head(count) & case.valid_rows[:, None, :, None]
    assert sparsity.heads == count
    _assert_sparsity_map(sparsity, attended.reshape(case.size * count, *attended.shape[2:]), block)
    return True


def assert_masks_by_head(library, batch, case, rng):
    """`library` is this package or a generated module."""
    count, block = len(case.oracle.heads) + rng.randint(0, 3), random_block(rng)
    masks = case.masks_by_head(count)
    assert_same(library.dense(batch, heads=count, **case.view), masks, "the mask by head")
    if masks.size:
        block_mask = library.block_mask(batch, block, heads=count, **case.view)
        assert block_mask.shape == masks.shape
        for head in range(count):
            assert_block_lists(block_mask, masks[:, head], block, head)
            cells = evaluated(block_mask.mask_mod, case.mask.shape, head)
            assert_same(cells, masks[:, head], f"mask_mod for head {head}")


def evaluated(mask_mod, shape, head=0):
    item, query, key = map(torch.from_numpy, np.indices(shape, sparse=True))
    return mask_mod(item, torch.tensor(head), query, key).expand(shape)


def assert_block_lists(block_mask, mask, block, head=0):
    assert (block_mask.BLOCK_SIZE, block_mask.seq_lengths) == (block, mask.shape[1:])
    full, partial = grid(block_mask, "full_kv", head), grid(block_mask, "kv", head)
    assert_same(grid(block_mask, "full_q", head).mT, full, "the list of full blocks by key")
    assert_same(grid(block_mask, "q", head).mT, partial, "the list of partial blocks by key")
    _assert_certain(full, partial, mask, block)


def grid(block_mask, name, head):
    """One of a `BlockMask`'s lists as bool [B, lines, blocks]."""
    counts = getattr(block_mask, f"{name}_num_blocks").numpy()[:, head]
    indices = getattr(block_mask, f"{name}_indices").numpy()[:, head]
    listed = np.arange(indices.shape[2]) < counts[:, :, None]
    found = np.zeros(indices.shape, bool)
    found[*listed.nonzero()[:2], indices[listed]] = True
    assert found.sum() == counts.sum(), f"the list '{name}' repeats a block"
    return found


def _assert_certain(full, partial, mask, block):
    """Full and empty blocks must be so. Any block may be partial, unless it is a single cell."""
    size, queries, keys = mask.shape
    height, width = -(-queries // block[0]), -(-keys // block[1])
    cells = np.zeros((size, height * block[0], width * block[1]), bool)
    cells[:, :queries, :keys] = mask
    counts = cells.reshape(size, height, block[0], width, block[1]).sum(axis=(2, 4))
    assert_same(full & (counts == block[0] * block[1]) & ~partial, full, "being full")
    assert_same((full | partial) & (counts > 0), counts > 0, "being listed")
    if block == (1, 1):
        assert_same(full | partial, mask, "the list of single cells")


def check_sparsity_map(case, rng):
    block = random_block(rng)
    _assert_sparsity_map(pg.sparsity_map(case.cut, block), case.attended, block)


def _assert_sparsity_map(sparsity, attended, block):
    size, queries, keys = shape = attended.shape
    assert (sparsity.shape, sparsity.block_size) == (shape, block)
    height, width = -(-queries // block[0]), -(-keys // block[1])
    forward = _compressed_grids(sparsity.forward, size, height, width)
    assert_same(_compressed_grids(sparsity.backward, size, width, height).mT, forward, "backward")
    _assert_certain(*forward, attended, block)

    at_query = sparsity.query_columns.numpy()[:, :, :, None]
    at_key, key = sparsity.key_columns.numpy()[:, :, None], np.arange(keys)
    seen = np.broadcast_to(at_query[0] == key, shape)
    for lane in sparsity.lanes:
        allowed = (at_query[lane.wants] & at_key[lane.bits]) != 0
        allowed &= (at_query[lane.start] <= key) & (key < at_query[lane.stop])
        for value, low, high in lane.bands:
            allowed &= (at_query[low] <= at_key[value]) & (at_key[value] < at_query[high])
        seen = seen | allowed
    assert_same(seen, attended, "the mask in the columns")


def _compressed_grids(lists, size, lines, width):
    """The full and the partial blocks, as bool [2, B, lines, width]."""
    offsets, indices, order = (each.numpy() for each in lists)
    owners = np.arange(2 * size * lines).repeat(np.diff(offsets))
    assert (np.diff(owners * width + indices) > 0).all(), "a list does not increase"
    assert_same(np.sort(order), np.arange(size * lines), "the sorted order")
    assert (np.diff(np.diff(offsets[::2])[order]) <= 0).all(), "the longest lines are not first"
    grids = np.zeros((2 * size * lines, width), bool)
    grids[owners, indices] = True
    return grids.reshape(size, lines, 2, width).transpose(2, 0, 1, 3)
