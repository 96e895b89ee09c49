import pytest
import torch

import perceive_graph as pg
from perceive_graph.backends import pool as backend

ROWS, FEATURES, WIDTH = 70, 200, 6


def pool_of(feature, **tags):
    spec = pg.load("feature_pool", hold_out=bool(tags))
    return pg.lower(spec.bind(feature=feature, **tags), "pool")


def draw(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    shapes = (ROWS, FEATURES), (FEATURES, WIDTH), (WIDTH,)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def random_mask(share):
    visible = torch.rand(ROWS, FEATURES, generator=torch.Generator().manual_seed(1)) < share
    visible[3] = False
    return visible


def by_definition(gates, embeddings, query, visible, index=None):
    """Ordinary attention over a token for each visible feature, one row at a time."""
    rows = []
    for row, seen in enumerate(visible):
        named = embeddings[seen] if index is None else embeddings[index[row, seen]]
        tokens = gates[row, seen, None] * named
        rows.append((tokens @ query / WIDTH**0.5).softmax(0) @ tokens)
    return torch.stack(rows)


def with_gradients(pool, inputs, *extra):
    inputs = [each.detach().requires_grad_() for each in inputs]
    out = pool(*inputs, *extra)
    grad = torch.linspace(-1, 1, out.numel()).view_as(out).to(out.dtype)
    return out, *torch.autograd.grad(out, inputs, grad)


@pytest.mark.parametrize("share", [0, 0.02, 0.5, 1])
def test_dense_equals_the_definition_whatever_hidden_gates_hold(share, monkeypatch):
    monkeypatch.setattr(backend, "_CPU_CELLS", 1)  # several chunks of rows
    visible, (gates, *rest) = random_mask(share), draw()
    found = with_gradients(pool_of(visible), [gates.masked_fill(~visible, torch.nan), *rest])
    torch.testing.assert_close(found, with_gradients(by_definition, [gates, *rest], visible))
    assert not found[0][3].any()


def test_with_no_mask_every_feature_takes_part_zeros_included():
    gates, *rest = draw()
    inputs = [gates.relu(), *rest]
    found = with_gradients(pool_of(FEATURES), inputs)
    everything = torch.ones(ROWS, FEATURES, dtype=torch.bool)
    torch.testing.assert_close(found, with_gradients(by_definition, inputs, everything))
    assert not torch.allclose(found[0], pool_of(gates > 0)(*inputs))


@pytest.mark.parametrize("share", [0.02, 0.5])
def test_one_mask_serves_all_rows(share):
    visible = random_mask(share)[:1]
    expected = with_gradients(by_definition, draw(), visible.expand(ROWS, -1))
    torch.testing.assert_close(with_gradients(pool_of(visible), draw()), expected)


def test_slots_that_name_one_feature_add_up():
    index = torch.randint(5, (ROWS, 9), generator=torch.Generator().manual_seed(2))
    visible, (gates, *rest) = random_mask(0.7)[:, :9], draw()
    expected = with_gradients(by_definition, [gates[:, :9], *rest], visible, index)
    junk = gates[:, :9].masked_fill(~visible, torch.nan)
    found = with_gradients(pool_of(visible), [junk, *rest], index.masked_fill(~visible, -1))
    torch.testing.assert_close(found, expected)


def test_the_two_forms_agree_when_the_mask_shows_only_the_slots():
    gates, embeddings, query = draw()
    index = gates.abs().topk(60).indices
    visible = torch.zeros(ROWS, FEATURES, dtype=torch.bool).scatter_(1, index, True)
    indexed = pool_of(60)(gates.gather(1, index), embeddings, query, index)
    torch.testing.assert_close(indexed, pool_of(visible)(gates, embeddings, query))


def test_the_spec_decides_what_is_pooled():
    held_out = random_mask(0.3)
    found = pool_of(FEATURES, held_out=held_out)(*draw())
    torch.testing.assert_close(found, by_definition(*draw(), ~held_out))
    variant = "layout: [cls: 1, gene]\nrules: [cls sees gene where key.offset < 50]"
    pool = pg.lower(pg.loads(variant).bind(gene=FEATURES), "pool", queries="cls", keys="gene")
    first = (torch.arange(FEATURES) < 50).expand(ROWS, -1)
    torch.testing.assert_close(pool(*draw()), by_definition(*draw(), first))


def test_the_checks_are_proved():
    report = pg.load("feature_pool").check()
    for name in "no_leak", "reads_its_row", "features_stay_apart":
        assert report[name].verdict == "proved"


@pytest.mark.parametrize("share", [0.02, 0.5])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scores_past_the_range_of_float16_give_no_nan(share, dtype):
    visible, (gates, embeddings, query) = random_mask(share), draw(dtype)
    inputs = [gates * 100, embeddings, query * 1000]
    found = with_gradients(pool_of(visible), inputs)
    assert all(each.dtype == dtype and not each.isnan().any() for each in found)
    expected = by_definition(*(each.double() for each in inputs), visible)
    torch.testing.assert_close(found[0].double(), expected, atol=0.5, rtol=0.01)


def test_autocast_does_not_narrow_the_scores():
    pool, inputs = pool_of(random_mask(0.5)), draw(torch.float32)
    with torch.autocast("cpu", torch.float16):
        found = pool(*inputs)
    assert torch.equal(found, pool(*inputs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gates": torch.zeros(ROWS, 7)}, r"'gates' must have shape \[N, 200\]"),
        ({"gates": torch.zeros(ROWS, FEATURES).long()}, "'gates' must be a floating tensor"),
        ({"query": torch.zeros(5)}, "'query' has 5 numbers"),
        ({"query": torch.zeros(WIDTH, device="meta")}, "'query' on meta"),
        ({"embeddings": torch.zeros(9, WIDTH)}, "pass index="),
        ({"index": torch.zeros(ROWS, FEATURES)}, "'index' must be an integer tensor"),
        ({"index": torch.full((ROWS, FEATURES), 200)}, "slot 0 of row 0 names feature 200"),
        ({"index": torch.full((ROWS, FEATURES), -1)}, "names feature -1"),
    ],
)
def test_refusals(change, message):
    arguments = dict(zip(["gates", "embeddings", "query"], draw(), strict=True))
    with pytest.raises(pg.BindError, match=message):
        pool_of(FEATURES)(**arguments | change)


def test_more_than_one_query_is_refused():
    with pytest.raises(pg.BindError, match="one query for each item, not 4"):
        pg.lower(pg.load("feature_pool").bind(feature=4), "pool", queries="feature")
