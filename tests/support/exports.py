"""Reads each export as its kernel's makers describe it, and holds it to their conditions."""

import numpy as np
import torch


def read_cudnn(mask_func, shape):
    """bool [B, heads, queries, keys]."""
    size, queries, keys = shape
    heads, count, total = mask_func.shape
    assert (mask_func.dtype, count % 2, total) == (torch.int32, 1, size * queries)
    assert mask_func.is_contiguous()
    ends = np.pad(mask_func.numpy(), [(0, 0), (1, 0), (0, 0)])[..., None]
    assert (np.diff(ends, axis=1) >= 0).all()
    assert (ends <= keys).all()
    seen, key = np.zeros((heads, total, keys), bool), np.arange(keys)
    for line in range(0, count, 2):
        seen |= (ends[:, line] <= key) & (key < ends[:, line + 1])
    return seen.reshape(heads, size, queries, keys).swapaxes(0, 1)


def read_magi(slices, shape):
    """bool [B, queries, keys]."""
    size, queries, keys = shape
    assert list(slices) == ["q_ranges", "k_ranges", "attn_type_map"]
    assert all(each.dtype == torch.int32 and each.is_contiguous() for each in slices.values())
    seen, taken = np.zeros((2, size * queries, size * keys), bool)
    for rows, columns, kind in zip(*(each.tolist() for each in slices.values()), strict=True):
        assert 0 <= rows[0] < rows[1] <= size * queries
        assert 0 <= columns[0] < columns[1] <= size * keys
        rectangle = slice(*rows), slice(*columns)
        assert not taken[rectangle].any(), "two slices' rectangles overlap"
        taken[rectangle] = True
        cells = np.ones_like(seen[rectangle])
        causal = np.tril(cells, cells.shape[1] - cells.shape[0])
        seen[rectangle] = [cells, causal, np.triu(cells), np.triu(causal)][kind]
    return _by_item(seen, shape)


def read_splash(mask, shape, block=(128, 128)):
    """bool [B, heads, queries, keys], asked for a block at a time."""
    size, queries, keys = shape
    assert mask.shape[1:] == (size * queries, size * keys)
    seen = np.zeros(mask.shape, bool)
    for top in range(0, size * queries, block[0]):
        for left in range(0, size * keys, block[1]):
            index = slice(None), slice(top, top + block[0]), slice(left, left + block[1])
            found = mask[index]
            assert (found.dtype, found.shape) == (bool, seen[index].shape)
            seen[index] = found
    return np.stack([_by_item(each, shape) for each in seen], axis=1)


def _by_item(seen, shape):
    size, queries, keys = shape
    item = np.arange(size)
    within = seen.reshape(size, queries, size, keys)[item, :, item]
    assert within.sum() == seen.sum(), "a query sees a key of another item"
    return within
