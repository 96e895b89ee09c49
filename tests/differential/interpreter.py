"""Makes cases for the Triton kernel affordable in Triton's interpreter."""

from dataclasses import replace

from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

from perceive_graph.backends.triton import attention, launches
from perceive_graph.backends.triton.arguments import Side

_call = InterpretedFunction.__call__


def is_worth_interpreting(case):
    """Each tile and lane takes milliseconds, so cases are small, and rows must see some keys."""
    lanes = case.cut.visibility.lanes
    is_small = case.size <= 3 and case.length <= 70 and case.size * len(lanes) <= 6
    return is_small and case.attended.sum() > 2 * case.rows.size


def settings(case, rng):
    # The interpreter works out overflow checks, which it then ignores outside its debug mode.
    options = replace(interpreter_builder.options, sanitize_overflow=False)
    quicker = [
        (interpreter_builder, "options", options),
        (InterpretedFunction, "__call__", _call_without_patching),
    ]
    return quicker if rng.random() < 0.2 else quicker + _small_tiles(case, rng)


def _call_without_patching(function, *arguments, **keywords):
    """The launch has patched `tl` already, and only Triton's own functions need more."""
    if function.fn.__module__.startswith("triton"):
        return _call(function, *arguments, **keywords)
    return function.rewrite()(*arguments, **keywords)


def _small_tiles(case, rng):
    """About two blocks each way. A GPU would take no tile below 16."""
    halves = [1 << max(1, (n - 1).bit_length() - 1) for n in case.mask.shape[1:]]
    if rng.random() < 0.4:  # keys are split among programs only for one block of rows
        halves[0] *= 2
    block = tuple(half - rng.choice([0, 0, 0, 0, 1]) for half in halves)  # a tile may stick out
    halved = rng.choice([None, None, None, None, *block])  # or a block hold two

    def side(block, best_tile):
        tile = 1 << (block - 1).bit_length()
        if block == halved and tile > 2:
            tile //= 2
        return Side(block, tile, -(-block // tile))

    return [(attention, "block_for", lambda q, v: block), (launches, "_side", side)]
