"""Makes cases for the Triton kernel affordable in Triton's interpreter."""

from dataclasses import replace
from warnings import filterwarnings

from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

from perceive_graph.backends.triton import attention, launches
from perceive_graph.backends.triton.arguments import Side

# It computes with NumPy, which warns of the NaN that cases put in hidden tokens.
filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")
_call = InterpretedFunction.__call__


def is_worth_interpreting(case):
    """Each tile takes milliseconds, so cases have few items, and rows that see some keys."""
    return case.size <= 3 and case.length <= 70 and case.attended.sum() > 2 * case.rows.size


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
    """Two blocks each way, of one tile or of several. A GPU would take no tile below 16."""
    halves = (1 << max(1, (n - 1).bit_length() - 1) for n in case.mask.shape[1:])
    block = tuple(half + rng.choice([0, 0, 0, 0, 1]) for half in halves)
    is_halved = rng.random() < 0.15

    def side(block, best_tile):
        tile = 1 << block.bit_length() - 1 - is_halved
        return Side(block, tile, -(-block // tile))

    return [(attention, "block_for", lambda q, v: block), (launches, "_side", side)]
