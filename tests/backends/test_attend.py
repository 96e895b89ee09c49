from functools import partial

import pytest
import torch

import perceive_graph as pg
from tests.support.attention import assert_right, mask_of, tensors, with_gradients
from tests.support.random_specs import random_batch

CAUSAL = "layout: [text]\nrules: [text sees text causally]"
PATHS = ["auto", "dense", "sdpa"]


@pytest.mark.parametrize("seed", range(150))
def test_equals_the_definition_under_the_oracle_mask(seed):
    batch, mask = random_batch(seed)
    inputs = tensors(*mask.shape)
    for path in "dense", "sdpa":
        attend = partial(pg.attend, batch=batch, backend=path, scale=0.7)
        assert_right(attend, mask & batch.valid[:, :, None], inputs, scale=0.7)


@pytest.mark.parametrize("seed", range(20))
def test_long(seed):
    batch, mask = random_batch(seed, longest=100)
    inputs = tensors(*mask.shape)
    assert_right(partial(pg.attend, batch=batch), mask & batch.valid[:, :, None], inputs)
