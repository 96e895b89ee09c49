"""Every implementation that the test forces, and the share of the cases that each one gets."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from perceive_graph.backends.attention import flex
from perceive_graph.compiler.registry import ATTENTION_PATHS, names_in
from tests.differential import binding, cache, exports, interpreter, masks, stand_ins
from tests.differential.attention import (
    NARROW,
    Takes,
    check_on_a_map,
    check_on_accelerator,
    check_path,
)
from tests.differential.generated import check_generated
from tests.differential.interpreter import is_worth_interpreting
from tests.differential.pieces import check_one_piece, check_pieces, has_pieces
from tests.differential.pooling import check_pool
from tests.differential.thresholds import patched


class Path(NamedTuple):
    check: Callable  # of a case and a `random.Random`; it gives False if the case does not suit it
    share: float = 1
    backend: str | None = None  # the registered back end that it exercises
    by_spec: bool = False  # whether it takes all the cases of a spec or none


def _attention(name, share, takes, settings=None, suits=None, check=check_path):
    def check_case(case, rng):
        if suits and not suits(case):
            return False
        with patched(settings(case, rng) if settings else []):
            return check(name, takes, case, rng)

    return Path(check_case, share, "attention")


_on_accelerator = partial(_attention, check=check_on_accelerator)


def _thread_count(case, rng):
    return [(torch, "get_num_threads", partial(int, rng.choice([1, 1, 1, 2, 3])))]


def _flex_uncompiled(case, rng):
    return [
        (flex, "flex_attention", stand_ins.flex_attention),
        (flex, "_compile_copy", lambda: flex._flex),
        (flex, "_compiled", {}),
    ]


def _flex_compiled(case, rng):
    return [(flex, "_BLOCK", 128)]


def _either_triton(name, takes, case, rng):
    check = check_on_a_map if rng.random() < 0.1 else check_path
    check(name, takes, case, rng)


def _suits_triton(case):
    """Few cases have bands, so the others make room for them."""
    has_bands = any(lane.bands for lane in case.cut.visibility.lanes)
    return is_worth_interpreting(case) and (has_bands or case.seed % 4 == 0)


def _reaches_flash(case):
    return is_worth_interpreting(case) and has_pieces(case)


_FLEX = Takes(NARROW, ("scale", "softcap", "sinks", "wild key"))
_TRITON = Takes(NARROW, heads=((1, 1), (1, 1), (2, 1), (4, 2), (2, 2), (4, 2)), chance=0.5)
_FLASH = Takes((torch.float16,), ("scale",), ((1, 1), (2, 1)), ((8, 8), (16, 16)))
_ONE_PIECE = _FLASH._replace(options=(), strides=("plain", "heads inside"))

PATHS = {
    "tile": Path(masks.check_tile),
    "dense by formula": Path(masks.check_dense_formula, backend="dense"),
    "dense by runs": Path(masks.check_dense_runs, backend="dense"),
    "dense by bits": Path(masks.check_dense_bits, backend="dense"),
    "dense additive": Path(masks.check_dense_additive, 0.2, "dense"),
    "block lists": Path(masks.check_block_lists, backend="flex"),
    "mask_mod": Path(masks.check_mask_mod, 0.5, "flex"),
    "sparsity map": Path(masks.check_sparsity_map, backend="triton"),
    "masks by head": Path(masks.check_masks_by_head),
    "cudnn": Path(exports.check_cudnn, 0.5, "cudnn"),
    "magi": Path(exports.check_magi, 0.5, "magi"),
    "splash": Path(exports.check_splash, 0.3, "splash"),
    "mask_mod of bounds": Path(exports.check_bounds_mask_mod, 0.3, "flex"),
    "positions": Path(binding.check_positions, 0.5),
    "labels without index": Path(binding.check_without_index, 0.3),
    "admission": Path(binding.check_admission, 0.5),
    "pool": Path(check_pool, 0.2, "pool"),
    # A path that is registered joins here, and needs a line below only to state its limits.
    **{f"attend {name}": _attention(name, 0.15, Takes()) for name in names_in(ATTENTION_PATHS)},
    "attend auto": _attention("auto", 0.05, Takes()),
    "attend flex": _attention("flex", 0.05, _FLEX, _flex_uncompiled),
    "attend flex compiled": _attention("flex", 0.0001, _FLEX, _flex_compiled),
    "attend fused": _attention("fused", 0.4, Takes(NARROW), _thread_count),
    "attend triton": _attention(
        "triton", 0.03, _TRITON, interpreter.settings, _suits_triton, _either_triton
    ),
    "attend hybrid": _on_accelerator("hybrid", 0.07, _FLASH, interpreter.settings, _reaches_flash),
    "hybrid's pieces": Path(check_pieces, 0.5),
    "hybrid as one piece": _attention("hybrid", 0.14, _ONE_PIECE, check=check_one_piece),
    "dense on an accelerator": _on_accelerator("dense", 0.005, Takes()),
    "flex on an accelerator": _on_accelerator("flex", 0.005, _FLEX, _flex_uncompiled),
    "sdpa on an accelerator": _on_accelerator("sdpa", 0.006, Takes()),
    "cache": Path(cache.check_steps, 0.1, by_spec=True),
    "cache drafts": Path(cache.check_drafts, 0.1),
    "cache trees": Path(cache.check_trees, 0.1),
    "cache forks": Path(cache.check_forks, 0.05),
    "generated module": Path(check_generated, 0.1, by_spec=True),
}
