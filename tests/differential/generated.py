"""Holds a generated module's masks and attention to the oracle."""

from functools import lru_cache

from tests.differential.attention import Takes, check_attend
from tests.differential.binding import assert_admits_as_the_oracle, assert_positions
from tests.differential.masks import (
    assert_block_lists,
    assert_masks_by_head,
    assert_same,
    evaluated,
    random_block,
)
from tests.support.standalone import for_module, generated

_module = lru_cache(maxsize=2)(generated)
_TAKES = Takes(options=("scale",))


def check_generated(case, rng):
    if not case.length:
        return False
    spec, inputs, labelled = case.subject.spec, case.data.inputs, case.data.labelled
    module = _module(spec, labels=labelled, attention=True)
    module.STRIP = rng.choice([1, 3, 256])
    batch = module.bind(**inputs if labelled else for_module(spec, inputs))
    # A module cuts rectangles only by slices and by the names of segments.
    sides = case.view["queries"], case.view["keys"]
    case = case.with_rectangle(*(side if _is_plain(side) else None for side in sides))
    case = case.with_all_heads()

    if case.has_all_heads:
        assert_masks_by_head(module, batch, case, rng)
    else:
        _assert_masks(module, batch, case, rng)
    assert_positions(module.positions, batch, case)
    if labelled:
        assert_admits_as_the_oracle(module.bind, ValueError, case, rng)
    if case.mask.size:
        check_attend(
            lambda q, k, v, **more: module.attend(q, k, v, batch, **case.view, **more),
            _TAKES,
            case,
            rng,
        )
    return True


def _assert_masks(module, batch, case, rng):
    assert_same(module.dense(batch, **case.view), case.mask[:, None], "the dense mask")
    if case.mask.size:
        block = random_block(rng)
        block_mask = module.block_mask(batch, block, **case.view)
        assert_block_lists(block_mask, case.mask, block)
        assert_same(evaluated(block_mask.mask_mod, case.mask.shape), case.mask, "mask_mod")


def _is_plain(side):
    return isinstance(side, slice) or (isinstance(side, str) and side.isidentifier())
