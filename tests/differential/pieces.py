"""Holds the pieces that would go to FlashAttention to the oracle's mask, with no arithmetic."""

import numpy as np

from perceive_graph.backends.planner import pieces
from tests.differential.masks import assert_same


def check_pieces(case, rng):
    if not case.mask.size:
        return False
    size, queries, keys = case.mask.shape
    if kind := pieces.kind_of_whole(case.cut.visibility):
        expected = np.broadcast_to(_plain(kind, queries, keys), case.mask.shape)
        assert_same(case.attended, expected, f"the mask that is called {kind}")
        assert case.attended.any(axis=2).all()

    claims, copies = np.zeros((size, queries), int), np.zeros((size, keys), int)
    for kind, item, rows, columns in pieces.large_pieces(case.cut.visibility):
        seen = np.zeros((len(rows), keys), bool)
        seen[:, columns] = _plain(kind, len(rows), len(columns))
        assert_same(seen, case.attended[item, rows], f"a piece that is called {kind}")
        assert seen.any(axis=1).all()
        assert len(rows) >= pieces.FEWEST_ROWS
        assert len(set(columns)) == len(columns)
        claims[item, rows] += 1
        copies[item, columns] += 1
    assert claims.max() <= 1
    assert copies.max() <= pieces.MOST_COPIES
    return True


def has_pieces(case):
    visibility = case.cut.visibility
    return bool(pieces.kind_of_whole(visibility) or pieces.large_pieces(visibility))


def _plain(kind, rows, keys):
    if kind == "causal":
        return np.tri(rows, keys, keys - rows, dtype=bool)
    return np.ones((rows, keys), bool)
