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
    by_hand = create_mask(case.mask_mod(data), size, 1, length, length, device="cpu")
    differs = (pg.dense(case.bind(data)) != by_hand)[:, 0].any(dim=-1)
    assert not torch.any(differs & data["valid"])
