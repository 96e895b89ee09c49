import pytest
import torch

import perceive_graph as pg
from perceive_graph.backends.dense import bits, runs
from perceive_graph.backends.dense.mask import compare_on_device
from tests.support.oracle import Oracle
from tests.support.random_specs import RandomSpec, random_batch, side_by_side

CAUSAL = "layout: [text]\nrules: [text sees text causally]"
CROSS = "layout: [image, text]\nrules: [text sees image]\nself_edges: false"


@pytest.mark.parametrize("seed", range(300))
def test_equals_the_oracle(seed, monkeypatch):
    batch, expected = random_batch(seed)
    assert torch.equal(pg.dense(batch)[:, 0], expected)
    monkeypatch.setattr(runs, "_SMALL_ITEM", 0)
    monkeypatch.setattr(runs, "_CELLS_PER_RUN", 0)
    assert torch.equal(pg.dense(batch)[:, 0], expected)
    monkeypatch.setattr("perceive_graph.backends.dense.mask.write_runs", lambda _: None)
    assert torch.equal(pg.dense(batch)[:, 0], expected)
    monkeypatch.setattr(bits, "_CELLS_AT_ONCE", 50)
    monkeypatch.setattr(bits, "_COMPARED_AT_ONCE", 50)
    assert torch.equal(pg.dense(batch)[:, 0], expected)
    assert torch.equal(compare_on_device(batch.visibility, batch.device), expected)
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
