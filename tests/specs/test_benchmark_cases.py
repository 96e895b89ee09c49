import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

import perceive_graph as pg
from benchmarks.library import CASES, HARD_CASES
from benchmarks.variants import VARIANTS
from perceive_graph.compiler.language.inheritance import bundled


def test_every_mask_in_the_library_has_a_case():
    assert set(bundled()) - set(CASES) <= {"perceive_base", "feature_pool"}


@pytest.mark.parametrize("name", [*CASES, *HARD_CASES, *VARIANTS])
@pytest.mark.parametrize(("size", "length"), [(3, 150), (1, 2200)])
def test_the_hand_written_mask_mod_is_the_same_mask(name, size, length):
    case = (CASES | HARD_CASES | VARIANTS)[name]
    data = case.draw(size, length, np.random.default_rng(0))
    by_hand = create_mask(case.mask_mod(data), size, case.heads, length, length, device="cpu")
    differs = (pg.dense(case.bind(data), heads=case.heads) != by_hand).any(dim=(1, 3))
    assert not torch.any(differs & data["valid"])


@pytest.mark.parametrize(
    "name", ["perceive_dialogue", "tool_chat", "multi_camera", "parallel_paths"]
)
def test_lanes_do_not_grow_with_the_turns(name):
    turns, lanes = [], []
    for length in 8_000, 200_000:
        data = CASES[name].draw(1, length, np.random.default_rng(0))
        turns.append(int(data["index"][..., 0].max()) + 1)
        lanes.append(len(CASES[name].bind(data).visibility.lanes))
    assert turns[1] > 15 * turns[0]
    assert lanes[1] <= lanes[0] <= 4


@pytest.mark.parametrize("name", ["perceive_dialogue", "tool_chat", "multi_camera"])
def test_the_labels_show_the_indices(name):
    data = CASES[name].draw(2, 3000, np.random.default_rng(0))
    without_index = {key: labels for key, labels in data.items() if key != "index"}
    batch, expected = CASES[name].bind(without_index), CASES[name].bind(data)
    for selector in "all[1]", "all[*, 0]", "all[2, 1]":
        assert torch.equal(batch.where(selector), expected.where(selector))
