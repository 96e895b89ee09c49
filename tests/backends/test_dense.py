import pytest
import torch
import yaml
from torch.nn.attention.flex_attention import create_mask

import perceive_graph as pg
from perceive_graph.backends.dense import bits
from perceive_graph.backends.dense import mask as writers
from tests.support.labelled import labels_of
from tests.support.oracle import Oracle, Token
from tests.support.random_specs import RandomSpec, random_batch, side_by_side

CAUSAL = "layout: [text]\nrules: [text sees text causally]"
OVERFLOW = "an expression in the spec may overflow 64 bits on this data"
CROSS = "layout: [image, text]\nrules: [text sees image]\nself_edges: false"


@pytest.mark.parametrize("seed", range(300))
def test_equals_the_oracle(seed, monkeypatch):
    batch, expected = random_batch(seed)
    assert torch.equal(pg.dense(batch)[:, 0], expected)
    monkeypatch.setattr(writers, "_FEW_CELLS", 0)
    monkeypatch.setattr(writers, "_FEW_ROWS", 0)
    monkeypatch.setattr(bits, "_CELLS_AT_ONCE", 50)
    for cells_per_run in 0, 10**9:
        monkeypatch.setattr(writers, "_CELLS_PER_RUN", cells_per_run)
        assert torch.equal(pg.dense(batch)[:, 0], expected)
    assert (batch.visibility.tile(slice(None), slice(None)) == expected.numpy()).all()


@pytest.mark.parametrize("seed", range(6))
def test_long_spans_equal_the_oracle(seed):
    batch, expected = random_batch(seed, size=2, longest=60)
    assert torch.equal(pg.dense(batch)[:, 0], expected)


@pytest.mark.parametrize("seed", range(60))
def test_rectangles_are_parts_of_the_whole_mask(seed):
    batch, expected = random_batch(seed)
    generator = torch.Generator().manual_seed(seed)
    size, length = batch.shape
    rows = torch.randint(-1, length, (size, 5), generator=generator)
    keys = torch.rand(size, length, generator=generator).argsort()[:, : length // 2].sort().values
    keys[0, length // 4 :] = -1
    padded = torch.nn.functional.pad(expected, (0, 1, 0, 1))
    wanted = padded[torch.arange(size)[:, None, None], rows[:, :, None], keys[:, None]]
    assert torch.equal(pg.dense(batch, queries=rows, keys=keys)[:, 0], wanted)


def test_a_window_longer_than_a_run_of_rows():
    spec = pg.loads(CAUSAL.replace("causally", "causally where key.pos > query.pos - 300"))
    distance = torch.arange(1100)[:, None] - torch.arange(1100)
    assert torch.equal(pg.dense(spec.bind(text=1100))[0, 0], (distance >= 0) & (distance < 300))


def test_selectors_cut_a_rectangle():
    image = torch.tensor([[1, 0, 1], [1, 1, 1]])
    mask = pg.dense(pg.loads(CROSS).bind(image=image, text=2), queries="text", keys="image")
    assert torch.equal(mask, image.bool()[:, None, None].expand(2, 1, 2, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_additive_masks_hide_what_boolean_ones_do(dtype):
    batch = pg.loads(CAUSAL).bind(text=torch.tensor([[0, 1, 1, 0, 1]]))
    additive, visible = pg.dense(batch, dtype=dtype), pg.dense(batch)
    assert additive.dtype == dtype
    assert torch.equal(additive == 0, visible)
    assert torch.equal(additive.softmax(-1) > 0, visible)


def test_additive_masks_refuse_a_row_that_sees_nothing():
    batch = pg.loads(CROSS).bind(image=torch.tensor([[1], [0]]), text=2)
    with pytest.raises(pg.BindError, match="row 0 of item 1 sees nothing"):
        pg.dense(batch, dtype=torch.float32, queries="text", keys="image")


def test_integer_masks_are_refused():
    with pytest.raises(pg.BindError, match="bool or floating"):
        pg.dense(pg.loads(CAUSAL).bind(text=2), dtype=torch.int64)


def test_a_mask_past_the_limit_is_refused():
    with pytest.raises(pg.BindError, match="past the limit"):
        pg.dense(pg.loads(CAUSAL).bind(text=1_000_000))


def test_the_mask_is_on_the_batch_device():
    assert pg.dense(pg.loads(CAUSAL).bind(text=3).to("meta")).is_meta


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_empty_batches_give_empty_masks(shape):
    mask = pg.dense(pg.loads(CAUSAL).bind(text=torch.ones(shape)))
    assert mask.shape == (shape[0], 1, shape[1], shape[1])


@pytest.mark.parametrize("seed", range(40))
def test_batches_of_the_same_widths_do_not_share_their_data(seed):
    generator = RandomSpec(seed, kinds=("single", "repeat"))
    oracle, spec = Oracle(generator.spec), generator.load()
    batches = []
    for _ in range(3):
        items, inputs = side_by_side(oracle, generator.rng, spare=0)
        batches.append((spec.bind(**inputs), torch.tensor([oracle.mask(item) for item in items])))
    for batch, expected in batches:
        assert torch.equal(pg.dense(batch)[:, 0], expected)
        assert pg.audit(batch, pg.block_mask(batch, block_size=2)).ok


def test_a_spec_is_no_batch():
    with pytest.raises(pg.BindError, match="must come from bind or bind_tokens, not Spec"):
        pg.dense(pg.loads(CAUSAL))


@pytest.mark.parametrize("few_cells", [0, 10**9])
def test_a_band_in_one_item_does_not_reach_the_next(few_cells, monkeypatch):
    monkeypatch.setattr(writers, "_FEW_CELLS", few_cells)
    monkeypatch.setattr(writers, "_FEW_ROWS", 0)
    spec = pg.loads(CAUSAL.replace("causally", "causally where key.pos % 4 == query.pos % 4"))
    row = pg.decode_mask(spec.bind(text=pg.from_lengths([10, 2], padding="left")))[:, 0, 0]
    assert row.nonzero().tolist() == [[0, 1], [0, 5], [0, 9], [1, 9]]


@pytest.mark.parametrize(
    "where",
    [
        "key.pos // max(1, n * n) == query.offset",
        "key.pos * n * n // max(1, n * n) == query.offset",
        "key.pos < min(n * n * n, query.offset)",
        "key.pos < n * n * n",
        "key.pos > query.offset - n * n * 4",
        "key.pos % max(1, n * n * n) == query.offset",
        "key.offset * n * n == query.offset * n * n",
        "key.x == query.x",
        "key.x < query.x",
        "key.x + key.x + key.x + key.x + key.x < query.x",
        "key.x // max(1, n) == query.x // max(1, n)",
        "max(key.x, 0 - key.x) >= min(query.x, n)",
        "key.index < query.index * n * n * n",
    ],
)
def test_huge_numbers_give_pythons_result_or_a_refusal(where):
    text = {
        "params": {"n": 2**30},
        "layout": [{"repeat": 2, "of": [{"a": {"attrs": ["x"]}}]}],
        "rules": [f"a sees a where {where}"],
    }
    spec, oracle = pg.loads(yaml.safe_dump(text)), Oracle(text)
    values = [2**61 - 1, 1 - 2**61, 2**31, -(2**31), 0, 2**32, 2**61 - 1, 3] * 3
    items = [
        [Token("a", at // 12, fields={"x": x}) for at, x in enumerate(order)]
        for order in (values, sorted(values))
    ]
    for some in items, items[1:]:
        batch = spec.bind_tokens(**labels_of(oracle, some))
        try:
            found = pg.dense(batch)[:, 0].tolist()
        except pg.BindError as error:
            found = str(error)
        assert found in ([oracle.mask(item) for item in some], OVERFLOW)
        assert found != OVERFLOW or "* n * n" in where or "n * 4" in where or "+" in where


@pytest.mark.parametrize("build", [pg.dense, pg.block_mask, pg.sparsity_map])
def test_masks_can_be_built_inside_a_compiled_function(build):
    def last_row(mask):
        if build is pg.sparsity_map:
            return mask.query_columns[1:3, 0, -1].tolist()
        seen = mask if build is pg.dense else create_mask(mask.mask_mod, 1, 1, 600, 600, "cpu")
        keys = seen[0, 0, -1].nonzero()
        return [int(keys.min()), int(keys.max()) + 1]

    batch = pg.load("sliding_window", window=5).bind(text=600)
    assert last_row(torch.compile(lambda: build(batch), backend="eager")()) == [595, 600]
