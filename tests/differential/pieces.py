"""Holds the pieces that would go to FlashAttention to the oracle's mask, with no arithmetic."""

import numpy as np

from perceive_graph.backends.planner import pieces
from tests.differential.attention import check_on_accelerator
from tests.differential.masks import assert_same


def check_pieces(case, rng):
    if not case.mask.size:
        return False
    size, queries, keys = case.mask.shape
    _check_kind_of_whole(case)
    for part in _small_parts(case, rng):
        _check_kind_of_whole(part)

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


def check_one_piece(name, takes, case, rng):
    """A whole call to FlashAttention, which takes no Triton and so costs little."""
    for part in _small_parts(case, rng):
        if part.mask.size and pieces.kind_of_whole(part.cut.visibility):
            return check_on_accelerator(name, takes, part, rng)
    return False


def _small_parts(case, rng):
    """Few masks are one piece, but many rectangles near the diagonal of a single lane are."""
    if len(case.cut.visibility.lanes) != 1 or not case.length:
        return
    for _ in range(10):
        end, rows = rng.randint(1, case.length), rng.randint(1, 3)
        last_key, count = end + rng.choice([-1, 0, 0, 1]), rows + rng.randint(0, 3)
        keys = slice(max(0, last_key - count), max(1, last_key))
        yield case.with_rectangle(slice(max(0, end - rows), end), keys)


def _check_kind_of_whole(case):
    if case.mask.size and (kind := pieces.kind_of_whole(case.cut.visibility)):
        expected = np.broadcast_to(_plain(kind, *case.mask.shape[1:]), case.mask.shape)
        assert_same(case.attended, expected, f"the mask that is called {kind}")
        assert case.attended.any(axis=2).all()


def has_pieces(case):
    visibility = case.cut.visibility
    return bool(pieces.kind_of_whole(visibility) or pieces.large_pieces(visibility))


def _plain(kind, rows, keys):
    if kind == "causal":
        return np.tri(rows, keys, keys - rows, dtype=bool)
    return np.ones((rows, keys), bool)
