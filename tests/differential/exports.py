"""Holds each export to the oracle's mask."""

import numpy as np

import perceive_graph as pg
from perceive_graph.backends import flex
from tests.differential.masks import assert_same, evaluated
from tests.differential.thresholds import patched
from tests.support.exports import read_cudnn, read_magi, read_splash


def _with_heads(backend, case, rng):
    """The export for some number of heads, and their masks."""
    case, count = case.with_all_heads(), len(case.oracle.heads or ()) + rng.randint(1, 2)
    attended = case.masks_by_head(count) & case.valid_rows[:, None, :, None]
    return pg.lower(case.bound, backend, heads=count, **case.view), attended


def check_cudnn(case, rng):
    mask_func, attended = _with_heads("cudnn", case, rng)
    assert_same(read_cudnn(mask_func, case.mask.shape), attended, "mask_func")


def check_magi(case, rng):
    slices = pg.lower(case.batch, "magi", **case.view)
    assert_same(read_magi(slices, case.mask.shape), case.attended, "the mask of the slices")


def check_splash(case, rng):
    mask, attended = _with_heads("splash", case, rng)
    block = [rng.randint(length // 3, length) + 1 for length in mask.shape[1:]]
    found = read_splash(mask, case.mask.shape, block)
    assert_same(found, np.broadcast_to(attended, found.shape), "the splash mask")


def check_bounds_mask_mod(case, rng):
    case, count = case.with_all_heads(), len(case.oracle.heads or ()) + 1
    mask_mod = pg.block_mask(case.cut, heads=count).mask_mod
    if not flex.bounds_behind(mask_mod):
        return False
    masks = case.masks_by_head(count)
    as_on_a_gpu = [(flex, "_read_bounds", _indexed)] if rng.random() < 0.5 else []
    with patched(as_on_a_gpu):
        for head in range(count):
            cells = evaluated(mask_mod, case.mask.shape, head)
            assert_same(cells, masks[:, head % masks.shape[1]], f"mask_mod for head {head}")
    return True


def _indexed(bounds, sizes, *at):
    return flex._index_bounds(bounds, *at)
