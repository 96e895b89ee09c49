import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import (
    create_block_mask,
    create_mask,
    flex_attention,
    noop_mask,
)

import perceive_graph as pg
from perceive_graph.backends.flex import bounds_behind
from tests.support.block_lists import grid_of, look_think, random_rectangle
from tests.support.random_specs import random_batch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LISTS = ["kv", "full_kv", "q", "full_q"]
STRIDED = """
layout: [image, text]
rules:
  - text sees image
  - text sees text causally where key.pos % 3 == query.pos % 3
"""


def cells(mask):
    size, _, queries, keys = mask.shape
    return create_mask(mask.mask_mod, size, 1, queries, keys, device="cpu")[:, 0]


def assert_equals_sdpa(attend, batch, mask):
    size, queries, keys = batch.visibility.shape
    q, k, v = (torch.randn(size, 2, n, 16, device=batch.device) for n in (queries, keys, keys))
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), pg.dense(batch))
    out = attend(q, k, v, block_mask=mask)
    torch.testing.assert_close(out.double(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("most_intervals", [-1, 7], ids=["lanes", "bounds"])
def test_the_mask_mod_equals_the_oracle(seed, most_intervals, monkeypatch):
    monkeypatch.setattr("perceive_graph.backends.bounds.MOST_INTERVALS", most_intervals)
    batch, expected = random_batch(seed, size=1 + seed % 3)
    if seed % 2:
        batch, expected = random_rectangle(batch, expected, seed)
    assert torch.equal(cells(pg.block_mask(batch)), expected)


@pytest.mark.parametrize("block_size", [128, (64, 32)])
def test_all_four_lists_equal_torchs(block_size):
    batch = look_think(3, 900, 70, 300)
    dense, length = pg.dense(batch), batch.shape[1]
    ours = pg.block_mask(batch, block_size)
    theirs = create_block_mask(
        lambda b, h, q, k: dense[b, 0, q, k], 3, None, length, length, "cpu", block_size
    )
    assert (ours.shape, ours.BLOCK_SIZE) == (theirs.shape, theirs.BLOCK_SIZE)
    for name in LISTS:
        lists = [
            [getattr(mask, f"{name}_{part}") for part in ("num_blocks", "indices")]
            for mask in (ours, theirs)
        ]
        assert all(each.dtype == torch.int32 and each.is_contiguous() for each in lists[0])
        assert torch.equal(grid_of(*lists[0]), grid_of(*lists[1]))


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_attention_over_changing_lengths_and_batch_sizes(device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    attend = torch.compile(flex_attention, backend=counter, fullgraph=True)
    shapes = [(2, 200), (3, 330), (5, 216), (2, 1500), (9, 140), (4, 777), (3, 472), (17, 250)]
    for seed, (size, prompt) in enumerate(shapes * 2):
        batch = look_think(size, prompt + seed // 8, 12, 20, seed=seed).to(device)
        if seed >= 8:  # rows picked per item, so that no column is shared
            batch = batch.select(queries=torch.arange(batch.shape[1]).expand(size, -1))
        assert_equals_sdpa(attend, batch, pg.block_mask(batch))
    assert counter.frame_count == 2  # torch's first, static graph, and then a dynamic one


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_attention_on_a_saved_rectangle_with_dynamic_shapes(device):
    torch.compiler.reset()
    attend = torch.compile(flex_attention, fullgraph=True, dynamic=True)
    for image, text in (300, 200), (140, 411):
        batch = pg.loads(STRIDED).bind(image=image, text=text).select(queries="text")
        torch.save(pg.block_mask(batch), file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert_equals_sdpa(attend, batch.to(device), loaded.to(device))


def test_a_pickled_mask_is_the_same_mask():
    batch = look_think(2, 200, 12, 20)
    mask = pickle.loads(pickle.dumps(pg.block_mask(batch)))
    assert torch.equal(cells(mask), pg.dense(batch)[:, 0])
    assert torch.equal(mask.to_dense(), pg.block_mask(batch).to_dense())


def test_a_mask_of_one_item_serves_any_batch_size():
    batch = look_think(1, 30, 4, 6)
    length = batch.shape[1]
    seen = create_mask(pg.block_mask(batch).mask_mod, 3, 1, length, length, device="cpu")
    assert torch.equal(seen, pg.dense(batch).expand(3, -1, -1, -1))


def on_meta(mask):
    parts = (*mask.as_tuple(), *(bounds_behind(mask.mask_mod) or mask.mask_mod.args))
    return [part.is_meta for part in parts if torch.is_tensor(part)]


BOUNDS_AND_LANES = pytest.mark.parametrize(("pairs", "tensors"), [(4, 10), (9, 9)])


@BOUNDS_AND_LANES
def test_the_mask_is_on_the_batch_device(pairs, tensors):
    batch = look_think(2, 30, 4, 6, pairs=pairs)
    assert on_meta(pg.block_mask(batch.to("meta"))) == [True] * tensors


@BOUNDS_AND_LANES
def test_to_moves_all_that_the_mask_reads_and_leaves_the_original(pairs, tensors):
    batch = look_think(2, 30, 4, 6, pairs=pairs)
    mask = pg.block_mask(batch)
    copy = pickle.loads(pickle.dumps(mask.to("cpu")))
    assert on_meta(copy.to("meta")) == [True] * tensors
    assert on_meta(copy) == [False] * tensors
    assert torch.equal(cells(copy), pg.dense(batch)[:, 0])


def test_to_keeps_a_mask_mod_that_the_user_put_in():
    mask = pg.block_mask(look_think(2, 30, 4, 6))
    mask.mask_mod = noop_mask
    assert mask.to("meta").mask_mod is noop_mask


def test_a_moved_mask_slices():
    mask = pg.block_mask(look_think(2, 200, 12, 20), 32)
    assert torch.equal(mask.to("cpu")[1, :, 2:4].to_dense(), mask.to_dense()[1:, :, 2:4])


@pytest.mark.parametrize("blocks", [255, 256, 257])
def test_lists_as_long_as_a_narrow_integer_can_count(blocks):
    mask = pg.block_mask(pg.load("causal").bind(text=blocks), 1)
    assert mask.full_kv_num_blocks.flatten().tolist() == list(range(1, blocks + 1))
    assert mask.full_kv_indices[0, 0, -1].tolist() == list(range(blocks))


@pytest.mark.parametrize("pairs", [4, 9])
def test_int32_indices_past_the_mask_read_within_the_buffer(pairs):
    mask = pg.block_mask(look_think(2, 30, 4, 6, pairs=pairs))
    far = torch.tensor([2**31 - 1, 2**30], dtype=torch.int32)
    assert not mask.mask_mod(far, far, far, far).any()
