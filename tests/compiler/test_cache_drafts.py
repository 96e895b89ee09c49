"""Drafts, trees, forks, gradients and kinds of head in the key cache."""

import random

import pytest
import torch
from torch.testing import assert_close

import perceive_graph as pg

HEADS = """
layout: [text: {generated: true}]
heads: PATTERN
rules:
  - text sees text causally if far
  - text sees text causally where query.pos - key.pos < 4
  - text sees text causally where key.pos < 1
"""


def weights_of(q, k, mask):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    return (q @ k.mT / q.shape[3] ** 0.5).masked_fill(~mask, -torch.inf).softmax(dim=3)


def by_formula(q, k, v, mask):
    return weights_of(q, k, mask) @ v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)


def window_mask(length, window=4, sinks=1):
    query, key = torch.arange(length)[:, None], torch.arange(length)
    return (key <= query) & ((query - key < window) | (key < sinks))


def heads_mask(length, is_far):
    return torch.stack([window_mask(length, length if far else 4) for far in is_far])


def draw(*shape):
    return torch.randn(*shape, dtype=torch.float64)


@pytest.mark.parametrize(
    ("pattern", "is_far", "key_heads", "small"),
    [
        ("[far: 1, near: 3]", [1, 0, 0, 0] * 2, 8, [1, 2, 3, 5, 6, 7]),
        ("[far: 1, near: 3]", [1, 0, 0, 0] * 2, 4, [1, 3]),
        ("[far: 1, near: 3]", [1, 0, 0, 0] * 2, 2, []),
        ("[near: 4, far: 1]", [0, 0, 0, 0, 1, 0], 2, [0]),
    ],
)
def test_a_key_head_drops_what_none_of_its_query_heads_sees(pattern, is_far, key_heads, small):
    spec, cache = pg.loads(HEADS.replace("PATTERN", pattern)), pg.KeyCache()
    q, (k, v) = draw(2, len(is_far), 90, 4), draw(2, 2, key_heads, 90, 4)
    mask, batch = heads_mask(90, is_far), spec.bind(text=torch.ones(2, 90))
    for new in torch.arange(90).split([40, 3, *[1] * 47]):
        step = (each[:, :, new] for each in (q, k, v))
        out, weights = cache.attend(*step, batch, layer=0, queries=new, weights=True)
        assert_close(out, by_formula(q, k, v, mask)[:, :, new])
        assert_close(weights, weights_of(q, k, mask)[:, :, new])
    held = [len(cache.columns(0, head)[0]) for head in range(key_heads)]
    assert [head for head, count in enumerate(held) if count < 25] == small
    assert all(count < 25 or count == 90 for count in held)


def test_a_layer_keeps_its_kinds_of_head():
    batch = pg.loads(HEADS.replace("PATTERN", "[far: 1, near: 1]")).bind(text=2)
    cache, x = pg.KeyCache(), draw(1, 2, 1, 4)
    cache.attend(x, x, x, batch.head("near"), layer=0, queries=slice(1))
    with pytest.raises(pg.BindError, match="has had heads of the kinds"):
        cache.attend(x, x, x, batch, layer=0)
    with pytest.raises(pg.BindError, match="'sinks' must have shape"):
        cache.attend(x, x, x, batch, layer=1, queries=slice(1), sinks=draw(3))
    with pytest.raises(pg.BindError, match="no head 2"):
        cache.columns(0, head=2)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("is_tree", [False, True])
def test_random_drafts_and_rollbacks_equal_each_path_run_alone(is_tree, gradients):
    rng, spec = random.Random(0), pg.loads(HEADS.replace("PATTERN", "[far: 1, near: 2]"))
    cache, count = pg.KeyCache(gradients=gradients), 6
    kept = [draw(3, 1, 3, 0, 4)] * 2  # q, k and v of each item so far

    def path(parents, node):
        return [*path(parents, parents[node]), node] if node >= 0 else []

    for _ in range(25):
        done = torch.tensor([each.shape[3] for each in kept])
        trees = [[rng.randrange(-1, n) if is_tree else n - 1 for n in range(count)] for _ in kept]
        depth = max(len(path(parents, node)) for parents in trees for node in range(count))
        batch = spec.bind(text=pg.from_lengths((done + depth).tolist()))
        options = {"queries": done[:, None] + torch.arange(depth), "commit": False}
        options["parents"] = trees if is_tree else None
        new = draw(3, 2, 3, count, 4)
        for layer in range(2):
            cache.attend(*torch.full_like(new, torch.nan), batch, layer=layer, **options)
        for layer in range(2):
            out = cache.attend(*new, batch, layer=layer, **options)

        def whole(item, node, new=new, trees=trees):
            return torch.cat([kept[item], new[:, item, None, :, path(trees[item], node)]], dim=3)

        for item in range(2):
            for node in range(count):
                x = whole(item, node)
                expected = by_formula(*x, heads_mask(x.shape[3], [1, 0, 0]))[0, :, -1]
                assert_close(out[item, :, node], expected)
        last = [rng.randrange(-1, count) for _ in kept]
        cache.commit(last)
        kept[:] = [whole(item, node) for item, node in enumerate(last)]
    assert len(cache.columns(1, head=1)[0]) < len(cache.columns(1, head=0)[0])


def test_what_a_draft_left_behind_reaches_no_later_step():
    spec, cache, x = pg.load("causal"), pg.KeyCache(), draw(2, 1, 9, 4)
    valid = pg.from_lengths([9, 4], padding="left")
    cache.attend(*[x[:, :, :7]] * 3, spec.bind(text=valid[:, :7]), layer=0)
    wild = torch.full((2, 1, 2, 4), torch.nan, dtype=torch.float64)
    cache.attend(wild, wild, wild, spec.bind(text=valid), layer=0, commit=False)
    for each in cache.fork(), cache:
        each.attend(*[x[:, :, 7:8]] * 3, spec.bind(text=valid[:, :8]), layer=0)
        assert not each._layers[0].stores[0].keys.isnan().any()


def test_a_fork_goes_its_own_way():
    spec, cache, x = pg.load("causal"), pg.KeyCache(), draw(1, 1, 5, 4)
    cache.attend(*[x[:, :, :3]] * 3, spec.bind(text=3), layer=0)
    ways = [
        (each, x.index_fill(2, torch.tensor(3), n)) for n, each in enumerate([cache.fork(), cache])
    ]
    for stop in 4, 5:
        for each, own in ways:
            out = each.attend(*[own[:, :, stop - 1 : stop]] * 3, spec.bind(text=stop), layer=0)
            assert_close(out, by_formula(own, own, own, window_mask(5, 5))[:, :, stop - 1 : stop])


def test_gradients_flow_through_dropped_and_reordered_keys():
    spec, cache = pg.load("attention_sinks", window=4, sinks=1), pg.KeyCache(gradients=True)
    x, weight, total = draw(3, 1, 2, 50, 4).requires_grad_(), draw(1, 2, 50, 4), 0
    for new in torch.arange(50).split([9, *[1] * 41]):
        out = cache.attend(*x[:, :, :, new], spec.bind(text=int(new[-1]) + 1), layer=0)
        total = total + (out * weight[:, :, new]).sum()
        cache.reorder(torch.tensor([0]))
    expected = (by_formula(*x, window_mask(50)) * weight).sum()
    assert_close(torch.autograd.grad(total, x), torch.autograd.grad(expected, x))
    assert len(cache.columns(0)[0]) < 25
    assert not pg.KeyCache().attend(*x, spec.bind(text=50), layer=0).requires_grad


def test_drafts_that_cannot_be_kept_are_refused():
    spec, cache, x = pg.load("block_diffusion", block=2), pg.KeyCache(), draw(1, 1, 2, 4)
    first, both = (spec.bind(noisy=[], clean=[2] * count) for count in (1, 2))
    with pytest.raises(pg.BindError, match="no draft to commit"):
        cache.commit()
    for layer in range(2):
        cache.attend(x, x, x, first, layer=layer)
    with pytest.raises(pg.BindError, match="sees one that follows it"):
        cache.attend(x, x, x, both, layer=0, commit=False, parents=[-1, 0])
    with pytest.raises(pg.BindError, match="an earlier token"):
        cache.attend(x, x, x, both, layer=0, commit=False, parents=[1, -1])
    cache.attend(x, x, x, both, layer=0, commit=False)
    with pytest.raises(pg.BindError, match="layer 1 has not had the draft"):
        cache.commit()
    cache.attend(x, x, x, both, layer=1, commit=False)
    with pytest.raises(pg.BindError, match="must come in one step"):
        cache.commit(last=0)
    with pytest.raises(pg.BindError, match="'last' must name a token"):
        cache.commit(last=2)
    assert cache.columns(1) == [[0, 1]]
    cache.commit()
    assert cache.columns(1) == [[0, 1, 2, 3]]
