from importlib.util import find_spec

import pytest
import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import perceive_graph as pg
from perceive_graph.backends.flex import _between, endpoints_behind
from tests.support.block_lists import look_think


def cells(mask, size=None, heads=1):
    return create_mask(mask.mask_mod, size or mask.shape[0], heads, *mask.shape[2:], device="cpu")


@pytest.mark.parametrize(("pairs", "is_few"), [(4, True), (6, True), (7, False)])
def test_only_few_intervals_change_the_mask_mod(pairs, is_few):
    batch = pg.load("perceive_deliberate", pairs=pairs).bind(prompt=30, question=4, answer=6)
    mask = pg.block_mask(batch, intervals=True)
    assert bool(endpoints_behind(mask.mask_mod)) == is_few
    assert torch.equal(cells(mask, 3, 2), pg.dense(batch).expand(3, 2, -1, -1))


def test_compiled_attention_is_the_same_as_sizes_change():
    torch.compiler.reset()
    attend = torch.compile(flex_attention, fullgraph=True, dynamic=True)
    for size, prompt in (3, 330), (5, 216):
        batch = look_think(size, prompt, 12, 20, pairs=1)
        mask = pg.block_mask(batch, intervals=True)
        assert endpoints_behind(mask.mask_mod)
        q, k, v = (torch.randn(size, 2, batch.shape[1], 16) for _ in range(3))
        expected = scaled_dot_product_attention(q.double(), k.double(), v.double(), pg.dense(batch))
        found = attend(q, k, v, block_mask=mask)
        torch.testing.assert_close(found.double(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("save", [pg.save_masks, torch.save])
def test_it_is_saved_loaded_and_moved(save, tmp_path):
    batch = look_think(2, 30, 4, 6, pairs=2)
    save(pg.block_mask(batch, intervals=True), tmp_path / "mask.pt")
    loaded = pg.load_masks(tmp_path / "mask.pt")
    assert torch.equal(cells(loaded), pg.dense(batch))
    moved = loaded.to("meta").mask_mod
    assert moved.func is _between
    assert all(each.is_meta for each in endpoints_behind(moved))


@pytest.mark.parametrize("change", [lambda ends: ends[1:], lambda ends: (ends[0][:1], *ends[1:])])
def test_endpoints_that_do_not_fit_are_refused(change, tmp_path):
    file = tmp_path / "mask.pt"
    pg.save_masks(pg.block_mask(look_think(2, 30, 4, 6, pairs=2), intervals=True), file)
    fields = torch.load(file)
    torch.save(fields | {"endpoints": change(fields["endpoints"])}, file)
    with pytest.raises(pg.BindError, match="endpoints"):
        pg.load_masks(file)


if find_spec("torch._inductor.kernel.flex.interval_mask_packing"):  # older versions lack it
    from torch._inductor.kernel.flex.interval_mask_packing import select_packed_mask_intervals

    @pytest.mark.parametrize("size", [1, 2])
    def test_torch_packs_it_for_flash_attention(size):
        batch = look_think(size, 30, 4, 6, pairs=4)
        endpoints = endpoints_behind(pg.block_mask(batch, intervals=True).mask_mod)

        def mask_mod(item, head, query, key, *captured):
            with TransformGetItemToIndex():
                return _between(captured, item, head, query, key)

        indices = [torch.zeros((), dtype=torch.int32) for _ in range(4)]
        graph = make_fx(mask_mod, select_decomp_table(), "fake")(*indices, *endpoints)
        with V.set_graph_handler(GraphLowering(graph)):
            assert len(select_packed_mask_intervals(graph)) == (len(endpoints) + 1) // 2
