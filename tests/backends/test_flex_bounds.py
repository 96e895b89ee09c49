import re
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
import sympy
import torch
from torch._inductor.utils import run_and_get_code
from torch.nn.attention.flex_attention import create_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import perceive_graph as pg
from benchmarks.library import CASES, HARD_CASES
from perceive_graph.backends import bounds, flex
from perceive_graph.conformance import check_backend
from tests.support.block_lists import HEADED, look_think


def cells(mask, size=None, heads=1):
    return create_mask(mask.mask_mod, size or mask.shape[0], heads, *mask.shape[2:], device="cpu")


def intervals_of(mask):
    tensors = flex.bounds_behind(mask.mask_mod)
    return tensors and len(tensors[0]) // 2


def by_hand(case, data):
    size, length = data["valid"].shape
    item, query, key = map(torch.from_numpy, np.indices((size, length, length), sparse=True))
    return case.mask_mod(data)(item, 0, query, key)[:, None]


def assert_attends_as_by_hand(attend, name, size, length, seed=0):
    """Returns the block mask. Padding rows are left out, as the mask by hand does."""
    case = (CASES | HARD_CASES)[name]
    data = case.draw(size, length, np.random.default_rng(seed))
    mask, valid = pg.block_mask(case.bind(data)), data["valid"][:, None, :, None]
    q, k, v = (torch.randn(size, 2, length, 16) for _ in range(3))
    expected = scaled_dot_product_attention(q.double(), k.double(), v.double(), by_hand(case, data))
    found = attend(q, k, v, block_mask=mask).double()
    torch.testing.assert_close(found * valid, expected.where(valid, 0), atol=1e-4, rtol=1e-4)
    return mask


@pytest.fixture
def indexed_as_on_a_gpu(monkeypatch):
    def indexed(table, sizes, *at):
        return flex._index_bounds(table, *at)

    monkeypatch.setattr(flex, "_read_bounds", indexed)


@pytest.mark.parametrize(("pairs", "intervals"), [(1, 7), (4, 7), (5, 7), (6, None)])
def test_only_few_intervals_give_bounds(pairs, intervals):
    batch = pg.load("perceive_deliberate", pairs=pairs).bind(prompt=30, question=4, answer=6)
    mask = pg.block_mask(batch)
    assert intervals_of(mask) == intervals
    assert torch.equal(cells(mask, 3, 2), pg.dense(batch).expand(3, 2, -1, -1))


@pytest.mark.parametrize("name", ["causal", "sliding_window", "documents of 8"])
def test_a_plain_mask_takes_one_interval(name):
    assert intervals_of(assert_attends_as_by_hand(plain_attention, name, 3, 90)) == 1


def plain_attention(q, k, v, block_mask):
    return scaled_dot_product_attention(q, k, v, cells(block_mask))


@pytest.mark.parametrize("name", CASES | HARD_CASES)
def test_bundled_specs_equal_their_masks_by_hand(name):
    assert_attends_as_by_hand(plain_attention, name, 2, 400)


@pytest.mark.parametrize("most", [-1, 7], ids=["lanes", "bounds"])
def test_each_mask_mod_conforms(most, monkeypatch, indexed_as_on_a_gpu):
    def read(mask, batch):
        if 0 in mask.shape:
            return torch.zeros(mask.shape, dtype=torch.bool)
        return cells(mask, heads=mask.shape[1])

    monkeypatch.setattr(bounds, "MOST_INTERVALS", most)
    assert check_backend("flex", read, heads=3)


@pytest.mark.parametrize(
    ("name", "intervals"), [("local_visual_chain", 7), ("scattered tags", None)]
)
def test_a_kernel_for_dynamic_shapes_names_no_size_of_ours(name, intervals):
    """Whether torch would mangle such a name depends on a hash, so compiling proves too little."""
    torch.compiler.reset()
    attend = torch.compile(flex_attention, fullgraph=True, dynamic=True)
    mask, [code] = run_and_get_code(assert_attends_as_by_hand, attend, name, 3, 330)
    assert intervals_of(mask) == intervals
    assert re.search(r"auto tmp\d+ = .*in_ptr", code)
    assert not re.search(r"auto tmp\d+ = .*\b(ks|cur_qSplitSize|cur_kvSplitSize)\d", code)
    assert_attends_as_by_hand(attend, name, 5, 216)


def test_ragged_batches_of_few_and_many_intervals_stay_within_the_recompile_limit():
    torch.compiler.reset()
    attend = torch.compile(flex_attention, backend="eager", fullgraph=True)  # raises at the limit
    shapes = [(2, 300), (2, 1400), (3, 500), (2, 1100), (4, 100), (1, 1300), (1, 400), (3, 200)]
    masks = [
        assert_attends_as_by_hand(attend, "compressed_thoughts", size, length, seed)
        for seed, (size, length) in enumerate(shapes)
    ]
    assert set(map(intervals_of, masks)) == {7, None}


@pytest.mark.parametrize("save", [pg.save_masks, torch.save])
def test_it_is_saved_loaded_and_moved(save, tmp_path):
    batch = pg.loads(HEADED).bind(text=pg.from_lengths([60, 45]))
    save(pg.block_mask(batch, heads=3), tmp_path / "mask.pt")
    loaded = pg.load_masks(tmp_path / "mask.pt")
    assert torch.equal(cells(loaded, heads=3), pg.dense(batch, heads=3))
    assert [each.is_meta for each in flex.bounds_behind(loaded.to("meta").mask_mod)] == [True] * 2


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("bounds", lambda table: table[1:]),
        ("bounds", lambda table: table[:, :1].contiguous()),
        ("bounds", lambda table: table[..., 1:].contiguous()),
        ("kind_of_head", lambda kinds: kinds + 1),
        ("kind_of_head", lambda kinds: kinds[:0]),
    ],
)
def test_bounds_that_do_not_fit_are_refused(field, change, tmp_path):
    file = tmp_path / "mask.pt"
    pg.save_masks(pg.block_mask(look_think(2, 30, 4, 6, pairs=2)), file)
    fields = torch.load(file)
    torch.save(fields | {field: change(fields[field])}, file)
    with pytest.raises(pg.BindError, match=field):
        pg.load_masks(file)


if find_spec("torch._inductor.kernel.flex.interval_mask_packing"):  # older versions lack it
    from torch._inductor.kernel.flex.interval_mask_packing import select_packed_mask_intervals

    @pytest.mark.parametrize(
        ("batch", "heads", "dynamic"),
        [
            (look_think(1, 130, 4, 6, pairs=4), None, False),
            (look_think(3, 130, 4, 6, pairs=4), None, True),
            (pg.loads(HEADED).bind(text=pg.from_lengths([160, 45])), 4, True),
        ],
        ids=["one item", "dynamic", "heads"],
    )
    def test_torch_packs_it_for_flash_attention(
        batch, heads, dynamic, monkeypatch, indexed_as_on_a_gpu
    ):
        """The analysis gets the graph that Inductor's own lowering has at hand."""
        packed = []

        def lower(query, key, value, subgraph, block_mask, *others):
            graph, captured = block_mask[-1].graph_module, others[-1]
            sizes = {each: str(each) for each in captured if isinstance(each, sympy.Symbol)}
            packed.append(select_packed_mask_intervals(graph, captured, sizes))
            raise NotImplementedError("no kernel is needed")

        lowering = import_module("torch._inductor.kernel.flex.flex_attention")
        monkeypatch.setattr(lowering, "lower_cpu", lower)
        torch.compiler.reset()
        mask, x = (
            pg.block_mask(batch, heads=heads),
            torch.ones(batch.shape[0], 4, batch.shape[1], 16),
        )
        with pytest.raises(Exception, match="no kernel is needed"):
            torch.compile(flex_attention, fullgraph=True, dynamic=dynamic)(x, x, x, block_mask=mask)
        assert len(packed[0]) == 1 + intervals_of(mask)


@pytest.mark.parametrize("most", [0, bounds.MOST_INTERVALS], ids=["lanes", "bounds"])
@pytest.mark.parametrize("heads", [None, 4])
def test_a_mask_of_one_item_serves_a_larger_batch(monkeypatch, most, heads):
    monkeypatch.setattr(bounds, "MOST_INTERVALS", most)
    batch = pg.loads(HEADED).bind(text=pg.from_lengths([50], width=60))
    batch = batch if heads else batch.head("near")
    mask = pg.block_mask(batch, heads=heads)
    assert bool(intervals_of(mask)) == bool(most)
    assert cells(mask, 3, heads or 1).equal(pg.dense(batch, heads=heads).expand(3, -1, -1, -1))
