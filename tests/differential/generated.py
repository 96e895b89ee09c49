"""Holds a generated module's masks and attention to the oracle."""

from functools import lru_cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import perceive_graph as pg
from tests.differential.attention import Takes, check_attend
from tests.differential.masks import assert_block_lists, assert_same, evaluated, random_block

_TAKES = Takes(options=("scale",))


def check_generated(case, rng):
    if not case.length:
        return False
    module = _module(case.subject.spec, case.data.labelled)
    module.ROWS_AT_ONCE = rng.choice([1, 3, 256])
    inputs = dict(case.data.inputs)
    if not case.data.labelled:  # a module takes each tag or attr as one tensor
        fields = inputs.keys() - case.oracle.options.keys()
        inputs |= {name: torch.cat(inputs[name], dim=1) for name in fields}
    batch = module.bind(**inputs)
    # A module cuts rectangles only by slices and by the names of segments.
    sides = case.view["queries"], case.view["keys"]
    case = case.with_rectangle(*(side if _is_plain(side) else None for side in sides))

    assert_same(module.dense(batch, **case.view), case.mask[:, None], "the dense mask")
    if case.mask.size:
        block = random_block(rng)
        block_mask = module.block_mask(batch, block, **case.view)
        assert_block_lists(block_mask, case.mask, block)
        assert_same(evaluated(block_mask.mask_mod, case.mask.shape), case.mask, "mask_mod")
        check_attend(
            lambda q, k, v, **more: module.attend(q, k, v, batch, **case.view, **more),
            _TAKES,
            case,
            rng,
        )
    return True


def _is_plain(side):
    return isinstance(side, slice) or (isinstance(side, str) and side.isidentifier())


@lru_cache(maxsize=2)
def _module(spec, labelled):
    with TemporaryDirectory() as folder:
        path = Path(folder, "generated_masks.py")
        pg.write_module(spec, path, labels=labelled, attention=True)
        found = spec_from_file_location(path.stem, path)
        module = module_from_spec(found)
        found.loader.exec_module(module)
    return module
