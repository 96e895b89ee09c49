"""The tree of shared prefixes, against the oracle's mask of each document on its own."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

import perceive_graph as pg
from perceive_graph.models.prefix_tree import on_tree, prefix_tree
from tests.support.forks import forked_batch


def tree_of(batch, ids):
    row = pg.Batch(batch.instance, batch.tokens.end_to_end, batch.device)
    return row, prefix_tree(row, [ids.numpy()])


def longest_exact_prefix(first, second):
    """Each is a document's ids, its tokens, and its masks as [kinds, n, n]."""
    longest = 0
    for length, ((id_a, a), (id_b, b)) in enumerate(zip(first[0], second[0], strict=False), 1):
        if id_a != id_b or a != b:
            break
        if not any(masks[:, :length, length:].any() for _, masks in (first, second)):
            longest = length
    return longest


def test_random_specs_share_all_that_is_exact_and_keep_their_masks():
    shared = held_back = 0
    for seed in range(80):
        _, oracle, batch, ids, items = forked_batch(seed)
        row, tree = tree_of(batch, ids)
        kinds = batch.instance.definition.kinds
        on_nodes = np.array(
            [pg.dense(on_tree(row, tree).layer(k.layer).head(k.head)) for k in kinds]
        )
        documents, paths, start = [], [], 0
        for item, item_ids in zip(items, ids.tolist(), strict=True):
            for number in sorted({token.document for token in item if token.valid}):
                pairs = zip(item_ids, item, strict=True)
                own = [
                    (n, replace(t, document=0))
                    for n, t in pairs
                    if t.valid and t.document == number
                ]
                masks = np.array([oracle.mask([token for _, token in own], *k) for k in kinds])
                path = tree.node_of[start : start + len(own)]
                rows = on_nodes[:, 0, 0, path]
                assert (rows[:, :, path] == masks).all(), seed
                assert rows.sum() == masks.sum(), seed
                documents.append((own, masks))
                paths.append(path)
                start += len(own)
        for a, b in combinations(range(len(paths)), 2):
            expected = longest_exact_prefix(documents[a], documents[b])
            assert len(np.intersect1d(paths[a], paths[b])) == expected, seed
            shared += expected > 0
            held_back += not expected and documents[a][0][0] == documents[b][0][0]
    assert shared > 100
    assert held_back > 10


@pytest.mark.parametrize(
    ("rule", "nodes"),
    [
        ("a sees a causally", 7),
        ("a sees a", 10),
        ("a sees a where key.pos // 2 == query.pos // 2", 8),
        ("a sees a where key.pos % 4 == query.pos % 4 and query.pos > 0", 7),
        ("a sees a where key.pos % 2 == query.pos % 2 and query.pos > 1 if far", 8),
    ],
)
def test_a_fork_moves_back_to_where_nothing_sees_past_it(rule, nodes):
    spec = pg.loads(f"{{layout: [a], heads: [near, far], rules: ['{rule}']}}")
    row = pg.Batch(spec.instance, spec.bind(a=pg.from_lengths([5, 5])).tokens.end_to_end, "cpu")
    assert len(prefix_tree(row, [np.array([1, 2, 3, 4, 5, 1, 2, 3, 6, 7])]).token_of) == nodes
