"""Masks and attention where heads have kinds, against a formula written out for each head."""

import pickle

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask, flex_attention
from torch.testing import assert_close

import perceive_graph as pg
from perceive_graph.conformance import check_backend
from perceive_graph.runtime.saving.records import from_data, to_data
from tests.support.attention import tensors, with_gradients

SPEC = pg.loads("""
layout: [{repeat: any, of: [{repeat: 2, of: [text]}]}]
layers: [early, late]
heads: [whole: 1, near: 2, even: 1]
rules:
  - text sees text causally if whole
  - text sees text causally where query.pos - key.pos < 4 if near
  - text sees text[0, 0] causally if near and late
  - text[t, i] sees text[t, i] where key.pos % 2 == 0 if even
""")
SPAN, LENGTH, HEADS = 9, 36, 6
VALID = torch.arange(LENGTH) >= torch.tensor([[0], [5]])


def bound():
    spans = VALID.split(SPAN, dim=1)
    return SPEC.bind(text=[list(spans[:2]), list(spans[2:])])


def expected_mask(heads=HEADS):
    """In a late layer, with nothing in padding rows."""
    column, pos = torch.arange(LENGTH), VALID.cumsum(1) - 1
    causal, span = column <= column[:, None], column // SPAN
    near = causal & ((pos[:, :, None] - pos[:, None] < 4) | (span == 0))
    even = (span == span[:, None]) & (pos[:, None] % 2 == 0) | (column == column[:, None])
    pattern = [causal.expand_as(near), near, near, even]
    mask = torch.stack([pattern[head % 4] for head in range(heads)], dim=1)
    return mask & VALID[:, None, None] & VALID[:, None, :, None]


def by_formula(q, k, v, bias=0, sinks=None):
    mask = expected_mask(q.shape[1])
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    weights = (q @ k.mT * q.shape[3] ** -0.5 + bias).exp() * mask
    rest = 1e-30 if sinks is None else sinks.exp()[:, None, None]
    return weights / (weights.sum(3, keepdim=True) + rest) @ v


def valid_rows(mask):
    return mask & VALID[:, None, :, None]


def cells_of(block_mask):
    """What a kernel lets through: full blocks, and `mask_mod` in partial ones."""
    size, heads, queries, keys = block_mask.shape
    height, width = block_mask.BLOCK_SIZE

    def listed(counts, indices):
        used = torch.arange(indices.shape[3]) < counts[..., None]
        blocks = torch.zeros_like(indices).scatter_add(3, indices.long(), used.int()) > 0
        return blocks.repeat_interleave(height, 2).repeat_interleave(width, 3)[..., :queries, :keys]

    partial = listed(block_mask.kv_num_blocks, block_mask.kv_indices)
    if partial.numel():
        partial = partial & create_mask(block_mask.mask_mod, size, heads, queries, keys, "cpu")
    return partial | listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)


def test_masks_have_a_head_axis():
    batch, expected = bound(), expected_mask()
    assert torch.equal(valid_rows(pg.dense(batch, layer=1, heads=HEADS)), expected)
    blocks = pg.block_mask(batch, (4, 8), layer=1, heads=HEADS)
    assert blocks.shape == expected.shape
    assert torch.equal(valid_rows(cells_of(blocks)), expected)
    assert torch.equal(valid_rows(cells_of(blocks.to("cpu"))), expected)
    assert blocks.kv_num_blocks[:, 1].sum() < blocks.to_dense()[:, 0].sum()


def test_the_newest_rows_have_a_head_axis():
    spec = pg.loads("""
    layout: [text]
    heads: [whole, near]
    rules: [text sees text causally if whole, text sees text where key.pos == query.pos - 1]
    """)
    rows = pg.decode_mask(spec.bind(text=3), heads=3)
    assert rows[0, :, 0].int().tolist() == [[1, 1, 1], [0, 1, 1], [1, 1, 1]]


@pytest.mark.parametrize("build", [pg.dense, pg.block_mask, pg.sparsity_map])
def test_the_number_of_heads_is_never_guessed(build):
    with pytest.raises(pg.BindError, match="heads=COUNT"):
        build(bound(), layer=0)
    with pytest.raises(pg.BindError, match="none of the kind 'even'"):
        build(bound(), layer=0, heads=3)
    with pytest.raises(pg.BindError, match="heads must be an integer"):
        build(pg.load("causal").bind(text=2), heads=0)


def test_a_back_end_that_knows_no_heads_runs_once_for_each_kind():
    with pytest.raises(pg.BindError, match="kind of head"):
        pg.lower(bound(), "pool", layer=1)
    pools = pg.lower(bound(), "pool", layer=1, heads=HEADS)
    visible = torch.stack([pool.visible for pool in pools], dim=1)
    assert torch.equal(visible, expected_mask()[:, :, -1, :-1])
    assert pools[1] is pools[2]
    assert len(pg.lower(pg.load("feature_pool").bind(feature=3), "pool", heads=2)) == 2


def test_conformance_covers_the_head_axis():
    assert check_backend("flex", lambda mask, _: cells_of(mask), heads=4, block_size=16)

    def first_kind_only(batch, heads):
        return pg.dense(batch.head(0)).expand(-1, len(batch.heads(heads)), -1, -1)

    with pytest.raises(AssertionError, match=r"heads, one item: item 0, head 1, row \d+"):
        check_backend(first_kind_only, heads=3)


@pytest.mark.parametrize(
    ("path", "heads"),
    [
        *(("dense", heads) for heads in [(4, 4), (4, 1), (6, 2), (6, 3), (12, 2)]),
        *((path, (6, 2)) for path in ("auto", "fused", "sdpa")),
        *((path, (4, 4)) for path in ("triton", "hybrid")),
    ],
)
def test_attention_and_its_gradients(path, heads):
    q, k, v, grad = tensors(2, LENGTH, LENGTH, heads, width=16)
    generator = torch.Generator().manual_seed(1)
    bias = torch.randn(1, heads[0], LENGTH, LENGTH, generator=generator)
    sinks = torch.randn(heads[0], generator=generator)

    def results(attend, dtype):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in (q, k, v, bias, sinks)]
        out = attend(*leaves)
        return [each.float() for each in (out, *torch.autograd.grad(out, leaves, grad.to(dtype)))]

    def ours(q, k, v, bias, sinks):
        return pg.attend(q, k, v, bound(), path, layer=1, bias=bias, sinks=sinks)

    found, expected = results(ours, torch.float32), results(by_formula, torch.float64)
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_rectangle_under_compile():
    q, k, v, grad = tensors(2, LENGTH, LENGTH, (HEADS, 2))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def layer(q, k, v, batch):
        return pg.attend(q[:, :, -7:], k, v, batch, layer=1, queries=slice(-7, None))

    found = with_gradients(lambda *qkv: layer(*qkv, bound()), q, k, v, grad[:, :, -7:])
    expected = with_gradients(lambda *qkv: by_formula(*qkv)[:, :, -7:], q, k, v, grad[:, :, -7:])
    assert_close(found, expected)


def test_compiled_flex_attention_reads_each_heads_mask():
    q, k, v, _ = tensors(2, LENGTH, LENGTH, (HEADS, 2), width=16, dtype=torch.float32)
    blocks = pg.block_mask(bound(), 16, layer=1, heads=HEADS)
    out = torch.compile(flex_attention, fullgraph=True)(q, k, v, block_mask=blocks, enable_gqa=True)
    assert_close(out * VALID[:, None, :, None], by_formula(q, k, v), atol=1e-4, rtol=1e-4)


def test_the_kernel_reads_a_sparsity_map_with_heads():
    from perceive_graph.backends.triton.attention import attention

    q, k, v, _ = tensors(2, LENGTH, LENGTH, (4, 2), width=16, dtype=torch.float32)
    sparsity = pg.sparsity_map(bound(), 32, layer=1, heads=4)
    assert (sparsity.shape, sparsity.heads) == ((8, LENGTH, LENGTH), 4)
    assert_close(attention(q, k, v, sparsity), by_formula(q, k, v), atol=1e-4, rtol=1e-4)
    with pytest.raises(pg.BindError, match="for 4 query heads, not 2"):
        attention(q[:, :2], k, v, sparsity)


@pytest.mark.parametrize("path", ["dense", "fused", "sdpa"])
def test_kinds_of_head_drop_different_weights(path):
    batch = pg.loads("{layout: [a], heads: [x, y], rules: [a sees a]}").bind(a=32)
    zeros, values = torch.zeros(1, 2, 32, 32), torch.eye(32).expand(1, 2, 32, 32)

    def kept():
        torch.manual_seed(0)
        return pg.attend(zeros, zeros, values, batch, path, dropout_p=0.5)[0] > 0

    first, second = kept()
    assert 0.4 < (first == second).float().mean() < 0.6
    assert torch.equal(kept()[1], second)


def test_attention_that_was_lowered_for_some_heads_takes_no_others():
    q, k, v, _ = tensors(2, LENGTH, LENGTH, (HEADS, 2))
    attention = pg.lower(bound(), "attention", layer=1, heads=HEADS)
    assert_close(attention(q, k, v), by_formula(q, k, v))
    assert attention.explain(q, k, v).path == "dense"
    with pytest.raises(pg.BindError, match="for 6 head"):
        attention(q[:, :4], k, v)


@pytest.mark.parametrize("save", [pg.save_masks, torch.save])
def test_saved_masks_keep_their_heads(save, tmp_path):
    batch = pickle.loads(pickle.dumps(bound())).layer(1)
    sparsity = pg.sparsity_map(batch, 8, heads=HEADS)
    save([pg.block_mask(batch, 8, heads=HEADS), sparsity], tmp_path / "masks.pt")
    blocks, loaded = pg.load_masks(tmp_path / "masks.pt")
    assert torch.equal(valid_rows(cells_of(blocks)), expected_mask())
    assert loaded.heads == HEADS
    assert_close(loaded, sparsity)


def test_a_saved_mask_whose_heads_do_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr("perceive_graph.backends.bounds.MOST_INTERVALS", 0)  # so it saves lanes
    batch = bound().layer(1)
    blocks = to_data(pg.block_mask(batch, heads=HEADS))
    blocks["columns"][-1] = 3  # there are three kinds
    for record in blocks, to_data(pg.sparsity_map(batch, heads=HEADS)) | {"heads": 5}:
        with pytest.raises(pg.BindError, match="does not fit"):
            from_data(record, torch.device("cpu"))
