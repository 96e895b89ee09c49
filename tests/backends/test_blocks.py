import random
import tracemalloc

import pytest
import torch

import perceive_graph as pg
from perceive_graph.backends import blocks
from tests.support.block_lists import (
    assert_safe,
    exact_blocks,
    grid_of,
    look_think,
    random_rectangle,
)
from tests.support.random_specs import random_batch

CAUSAL = "layout: [text]\nrules: [text sees text causally]"
WINDOW = CAUSAL.replace("causally", "causally where key.pos > query.pos - 300")
SINKS = WINDOW.replace("300]", "300, text sees text causally where key.pos < 4]")
CHUNKS = CAUSAL.replace("causally", "causally where key.pos // 500 == query.pos // 500")
LOOK_THINK = [
    "perceive_deliberate",
    "transition_conditioned",
    "local_visual_chain",
    "final_pair_only",
]


def flex_grids(batch, block):
    mask = pg.block_mask(batch, block)
    full = grid_of(mask.full_kv_num_blocks, mask.full_kv_indices)
    partial = grid_of(mask.kv_num_blocks, mask.kv_indices)
    assert torch.equal(grid_of(mask.full_q_num_blocks, mask.full_q_indices), full.mT)
    assert torch.equal(grid_of(mask.q_num_blocks, mask.q_indices), partial.mT)
    return full, partial


def compressed_grids(lists, size, lines, width):
    grids = torch.zeros(size * lines * 2, width, dtype=torch.bool)
    assert len(lists.offsets) == len(grids) + 1
    for grid, listed in zip(grids, lists.indices.split(lists.offsets.diff().tolist()), strict=True):
        assert listed.diff().gt(0).all()
        grid[listed] = True
    assert sorted(lists.order.tolist()) == list(range(size * lines))
    assert lists.offsets[::2].diff()[lists.order].diff().le(0).all()
    return grids.view(size, lines, 2, width).permute(2, 0, 1, 3)


def check_both_targets(batch, mask, block):
    full, partial = flex_grids(batch, block)
    assert_safe(full, partial, mask, block)
    sparsity = pg.sparsity_map(batch, block)
    size, height, width = full.shape
    forward = compressed_grids(sparsity.forward, size, height, width)
    assert torch.equal(compressed_grids(sparsity.backward, size, width, height), forward.mT)
    mask = mask & torch.tensor(batch.visibility.valid)[..., None]
    assert_safe(*forward, mask, block)
    if block == (1, 1):
        assert torch.equal(forward[0], mask)
        assert not forward[1].any()


def misjudged(batch, block=(128, 128)):
    """How many blocks per item are listed as partial without being so."""
    mask = pg.dense(batch)[:, 0]
    full, partial = flex_grids(batch, block)
    assert_safe(full, partial, mask, block)
    return int((partial != exact_blocks(mask, block)[1]).sum(dim=(1, 2)).max())


@pytest.mark.parametrize("seed", range(120))
def test_full_and_empty_blocks_are_certain(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(blocks, "_CELLS_AT_ONCE", rng.choice([1, 64, 2**18]))
    monkeypatch.setattr(blocks, "_SPARE_CUTS", rng.choice([0, 64]))
    batch, mask = random_batch(seed, size=rng.randint(1, 3), longest=rng.choice([3, 8]))
    for block in (1, 1), (2, 2), (rng.choice([1, 3, 4, 16]), rng.choice([1, 2, 5])):
        check_both_targets(batch, mask, block)
    check_both_targets(*random_rectangle(batch, mask, seed), block)


@pytest.mark.parametrize("seed", range(40))
def test_blocks_of_one_token_are_the_mask(seed):
    batch, mask = random_batch(seed)
    full, partial = flex_grids(batch, (1, 1))
    assert torch.equal(full, mask)
    assert not partial.any()


@pytest.mark.parametrize("pairs", [4, 512])
@pytest.mark.parametrize("name", LOOK_THINK)
def test_look_think_lists_are_nearly_exact(name, pairs):
    assert misjudged(look_think(3, 1500, 400, 700, name, pairs=pairs)) <= 2


@pytest.mark.parametrize("block", [(128, 128), (64, 32), (48, 100)])
@pytest.mark.parametrize("text", [CAUSAL, WINDOW, SINKS, CHUNKS])
def test_causal_masks_and_windows_are_exact(text, block):
    assert misjudged(pg.loads(text).bind(text=2000), block) == 0


@pytest.mark.parametrize("text", [CAUSAL, WINDOW])
def test_padding_on_either_side_is_nearly_exact(text):
    columns = torch.arange(2000)
    assert misjudged(pg.loads(text).bind(text=torch.stack([columns > 700, columns < 900]))) <= 1


@pytest.mark.parametrize("documents", [5, 400])
def test_packed_documents_are_exact(documents):
    draw = torch.rand(2, 3000, generator=torch.Generator().manual_seed(0))
    document = (draw < documents / 3000).cumsum(dim=1)
    batch = pg.loads(CAUSAL).bind_tokens(torch.zeros_like(document), document=document)
    assert misjudged(batch) == 0


def test_a_million_tokens_fit_in_twice_the_compressed_map():
    batch = pg.loads(SINKS).bind(text=1_000_000)
    assert batch.visibility.shape == (1, 1_000_000, 1_000_000)
    tracemalloc.start()
    sparsity = pg.sparsity_map(batch)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * kept
    offsets, indices, _ = sparsity.forward
    assert indices[offsets[-3] :].tolist() == [0, 7809, 7810, 7811, 7812]


@pytest.mark.parametrize("build", [pg.block_mask, pg.sparsity_map])
@pytest.mark.parametrize("block_size", [0, -1, 1.5, True, None, "8", (8,), (8, 0), 2**40])
def test_bad_block_sizes_are_refused(build, block_size):
    with pytest.raises(pg.BindError, match="block_size must be"):
        build(pg.loads(CAUSAL).bind(text=4), block_size)


@pytest.mark.parametrize("build", [pg.block_mask, pg.sparsity_map])
def test_lists_past_the_limit_are_refused(build):
    with pytest.raises(pg.BindError, match="past the limit"):
        build(pg.loads(CAUSAL).bind(text=1_000_000), 1)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_empty_batches_give_empty_lists(shape):
    batch = pg.loads(CAUSAL).bind(text=torch.ones(shape))
    assert pg.block_mask(batch).shape == (shape[0], 1, shape[1], shape[1])
    assert len(pg.sparsity_map(batch).forward.indices) == 0
