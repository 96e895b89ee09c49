"""Saved masks open as data, are checked, and equal what was saved."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask, noop_mask
from typer.testing import CliRunner

import perceive_graph as pg
from perceive_graph.cli import app
from tests.support.block_lists import random_rectangle
from tests.support.random_specs import random_batch

RELEASED = Path(__file__).parents[1] / "data" / "a200c76"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "masks.pt"


def cells_of_block_mask(mask):
    """As a kernel reads them: the lists first, and the mask_mod only in partial blocks."""
    size, _, queries, keys = mask.shape
    seen = create_mask(mask.mask_mod, size, 1, queries, keys, device="cpu")[:, 0]
    rows, columns = mask.BLOCK_SIZE
    cells = torch.zeros_like(seen)
    for item, line in np.ndindex(size, mask.kv_indices.shape[2]):
        for name, source in ("kv", seen), ("full_kv", torch.ones_like(seen)):
            count = getattr(mask, f"{name}_num_blocks")[item, 0, line]
            for block in getattr(mask, f"{name}_indices")[item, 0, line, :count].tolist():
                top, left = line * rows, block * columns
                at = item, slice(top, top + rows), slice(left, left + columns)
                cells[at] = source[at]
    return cells


def cells_of_map(sparsity):
    key = torch.arange(sparsity.shape[2])
    by_query, by_key = sparsity.query_columns[..., None], sparsity.key_columns[:, :, None]
    seen = (by_query[0] == key).expand(sparsity.shape)
    for lane in sparsity.lanes:
        seen = seen | lane.allows(by_query.__getitem__, by_key.__getitem__, key)
    return seen


def all_masks(batch):
    return {
        "dense": pg.dense(batch),
        "flex": pg.block_mask(batch, (4, 8)),
        "triton": pg.sparsity_map(batch, (4, 8)),
    }


@pytest.mark.parametrize("seed", range(12))
def test_masks_come_back_as_they_were(seed, file):
    batch, expected = random_batch(seed, size=1 + seed % 3)
    if seed % 2:
        batch, expected = random_rectangle(batch, expected, seed)
    masks = all_masks(batch)
    pg.save_masks(masks | {"numpy": [expected.numpy()[:, ::-1], 3]}, file)
    assert torch.equal(torch.load(file, weights_only=True)["dense"][:, 0], expected)
    loaded = pg.load_masks(file)
    assert torch.equal(cells_of_block_mask(loaded["flex"]), expected)
    torch.testing.assert_close(loaded["flex"].as_tuple()[2:10], masks["flex"].as_tuple()[2:10])
    torch.testing.assert_close(loaded["triton"], masks["triton"])
    array, number = loaded["numpy"]
    assert (type(array), array.tolist(), number) == (np.ndarray, expected.flip(1).tolist(), 3)


@pytest.mark.parametrize("side", ["queries", "keys"])
def test_empty_masks_come_back(side, file):
    batch = pg.load("causal").bind(text=torch.ones(2, 5)).select(**{side: slice(0, 0)})
    pg.save_masks(masks := all_masks(batch), file)
    assert [each.shape for each in pg.load_masks(file).values()] == [
        each.shape for each in masks.values()
    ]


def test_masks_load_to_a_device(file):
    pg.save_masks(all_masks(pg.load("causal").bind(text=9)), file)
    dense, flex, sparsity = pg.load_masks(file, "meta").values()
    tensors = dense, flex.q_indices, flex.mask_mod.args[0], *sparsity.forward, sparsity.key_columns
    assert all(tensor.is_meta for tensor in tensors)


@pytest.mark.parametrize("backend", ["pool", "attention"])
def test_build_refuses_to_save_what_is_not_data(backend, file):
    words = ["build", "causal", "text=4", "-b", "dense", "-b", backend, "-o", str(file)]
    result = CliRunner().invoke(app, words)
    assert (result.exit_code, "is not data" in result.output) == (2, True)
    assert os.listdir(file.parent) == []


def test_a_mask_mod_from_elsewhere_is_neither_saved_nor_loaded(file):
    mask = create_block_mask(noop_mask, 1, 1, 4, 4, "cpu")
    with pytest.raises(pg.BindError, match="not data"):
        pg.save_masks(mask, file)
    torch.save(mask, file)
    with pytest.raises(pg.BindError, match="code from elsewhere"):
        pg.load_masks(file)


def test_a_mask_that_could_not_be_loaded_is_not_saved(file):
    whole = pg.block_mask(pg.load("causal").bind(text=torch.ones(2, 5)))
    second = whole[1]
    second.mask_mod = whole.mask_mod  # which would read the first item's columns
    with pytest.raises(pg.BindError, match="does not fit"):
        pg.save_masks(second, file)
    assert not file.exists()


def test_pickled_code_does_not_run(file):
    made = file.with_name("made")

    class MakesAFile:
        def __reduce__(self):
            return open, (str(made), "w")

    torch.save({"dense": MakesAFile()}, file)
    allowed = set(torch.serialization.get_safe_globals())
    with pytest.raises(pg.BindError, match="pickled open"):
        pg.load_masks(file)
    assert not made.exists()
    assert set(torch.serialization.get_safe_globals()) == allowed


def with_entry(at, value):
    def change(tensor):
        tensor = tensor.clone()
        tensor.view(-1)[at] = value
        return tensor

    return change


def in_list(number, change):
    return lambda lists: (*lists[:number], change(lists[number]), *lists[number + 1 :])


@pytest.mark.parametrize(
    ("mask", "field", "change"),
    [
        ("flex", "version", lambda _: 2),
        ("flex", "columns", with_entry(0, 10**6)),
        ("flex", "columns", with_entry(1, 10**6)),
        ("flex", "columns", with_entry(5, 1)),
        ("flex", "columns", lambda columns: columns[:-1]),
        ("flex", "columns", torch.Tensor.long),
        ("flex", "kv_indices", with_entry(0, 2)),
        ("flex", "full_q_indices", with_entry(0, -1)),
        ("flex", "q_num_blocks", with_entry(0, 4)),
        ("flex", "lanes", lambda _: ((1, 2, -3, 0, ()),)),
        ("triton", "forward", in_list(0, with_entry(1, 99))),
        ("triton", "forward", in_list(1, with_entry(0, 2))),
        ("triton", "backward", in_list(2, torch.zeros_like)),
        ("triton", "query_columns", lambda columns: columns[:-1]),
        ("triton", "key_columns", lambda columns: columns[:, :, :-1].contiguous()),
    ],
)
def test_a_field_that_a_kernel_would_misread_is_refused(mask, field, change, file, monkeypatch):
    monkeypatch.setattr("perceive_graph.backends.bounds.MOST_INTERVALS", 0)  # so it saves lanes
    pg.save_masks(all_masks(pg.load("causal").bind(text=12))[mask], file)
    fields = torch.load(file)
    torch.save(fields | {field: change(fields[field])}, file)
    with pytest.raises(pg.BindError, match=f"masks.pt: .*{field}"):
        pg.load_masks(file)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-40],
        lambda content: content.replace(b"\x01" * 30, b"\x01" * 29 + b"\x00", 1),
    ],
)
def test_a_damaged_file_is_refused(damage, file):
    pg.save_masks(pg.dense(pg.load("causal").bind(text=40)), file)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(pg.BindError, match="damaged"):
        pg.load_masks(file)


def released_mask():
    """The mask of a200c76/spec.yaml at image=9,5 text=11,7, and which rows are not padding."""
    token = torch.arange(20)
    text = token >= 9
    valid = torch.stack([token >= 0, (token < 5) | (text & (token < 16))])
    step = token[:, None] - token
    seen = (~text | (text[:, None] & (step >= 0) & (step % 3 == 0))) & valid[:, None]
    return seen, valid


@pytest.mark.parametrize("name", ["dense", "additive", "flex", "triton", "numpy", "all"])
def test_what_the_release_saved_opens(name):
    readers = {
        "dense": lambda mask: mask[:, 0],
        "additive": lambda mask: mask[:, 0] == 0,
        "flex": cells_of_block_mask,
        "triton": cells_of_map,
        "numpy": torch.from_numpy,
    }
    loaded = pg.load_masks(RELEASED / f"{name}.pt")
    expected, valid = released_mask()
    masks = loaded if name == "all" else {name: loaded}
    assert len(masks) == (4 if name == "all" else 1)
    for kind, mask in masks.items():
        assert torch.equal(readers[kind](mask)[valid], expected[valid])


@pytest.mark.parametrize("name", ["pool", "attention"])
def test_code_that_the_release_saved_is_refused_with_advice(name):
    with pytest.raises(pg.BindError, match=r"make it anew with pg\.lower"):
        pg.load_masks(RELEASED / f"{name}.pt")


def test_masks_that_torch_save_pickled_open_too(file):
    batch, expected = random_batch(0, size=2)
    torch.save(all_masks(batch), file)
    for loaded in pg.load_masks(file), torch.load(file, weights_only=False):
        assert isinstance(loaded["flex"], BlockMask)
        assert torch.equal(cells_of_block_mask(loaded["flex"]), expected)
        torch.testing.assert_close(loaded["triton"], pg.sparsity_map(batch, (4, 8)))


def test_numbers_that_are_saved_load_again(tmp_path):
    largest = 2**2039 - 1
    pg.save_masks([np.int64(1), np.float32(0.5), np.True_, largest, -largest], tmp_path / "n.pt")
    assert pg.load_masks(tmp_path / "n.pt") == [1, 0.5, True, largest, -largest]
    with pytest.raises(pg.BindError, match="more than 2,039 bits"):
        pg.save_masks({"n": largest + 1}, tmp_path / "n.pt")


def test_the_name_of_a_folder_is_not_taken_for_a_file(tmp_path):
    with pytest.raises(OSError, match="names a folder"):
        pg.save_masks(1, f"{tmp_path}/new/")
    assert not list(tmp_path.iterdir())
