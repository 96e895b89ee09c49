"""Size thresholds, drawn anew for each case, so that tiny inputs reach what large ones do."""

from contextlib import contextmanager
from importlib import import_module

_CELLS = [1, 7, 60, 500, 2**22]
THRESHOLDS = {
    "backends.attention.flex": {"_BLOCK": [1, 2, 4, 16]},
    "backends.attention.guard": {"_CELLS_AT_ONCE": _CELLS},
    "backends.blocks": {"_CELLS_AT_ONCE": [20, 100, 500, 2**18, 2**18], "_SPARE_CUTS": [0, 2, 64]},
    "backends.bounds": {"MOST_INTERVALS": [0, 7, 7, 12]},
    "backends.cpu.attention": {"LEAST_WORK": [0, 2**25]},
    "backends.cpu.memory": {"HUGE_BYTES": [2**13, 2**22]},
    "backends.cpu.plan": {"_SORTING_MUST_SAVE": [-10, 0.05]},
    "backends.cpu.tasks": {"_SPLIT_COST": [0.1, 0.1, 1.4, 100], "_RANGES_PER_THREAD": [1, 2, 4]},
    "backends.dense.bits": {"_CELLS_AT_ONCE": _CELLS, "_ROWS_AT_ONCE": [1, 3, 128]},
    "backends.dense.mask": {
        "_CELLS_AT_ONCE": [60, 500, 2**27],
        "_FEW_CELLS": [0, 100, 2**17],
        "_FEW_ROWS": [0, 8],
        "_CELLS_PER_RUN": [0, 30, 40_000],
    },
    "backends.dense.runs": {"_ROWS_AT_ONCE": [1, 2, 3, 7, 256]},
    "backends.exports.cudnn": {"_CELLS_AT_ONCE": _CELLS},
    "backends.planner.calls": {
        "BLOCK": [(2, 3), (4, 1), (5, 4), (16, 8), (128, 32)],
        "MOST_PAIRS": [60, 2**22, 2**22],
        "_SPARE_WORK": [1.2, 3],
    },
    "backends.planner.pieces": {"FEWEST_ROWS": [2, 2, 3, 5], "MOST_COPIES": [1, 2, 4]},
    "backends.triton.launches": {"KEYS_PER_SPLIT": [2, 4, 9, 512]},
    "backends.pool": {"_HOST_CELLS": _CELLS, "_CPU_CELLS": _CELLS, "_SPARSE_SHARE": [0, 0.2, 1]},
    "runtime.cache.history": {"_CELLS_AT_ONCE": _CELLS},
    "runtime.cache.slots": {"_slack": [lambda slots: 1, lambda slots: 3, lambda slots: 16]},
    "runtime.dispatch.choice": {"_FEW_ROWS": [0, 16], "_DENSE_KEYS": [0, 512]},
}


def drawn(rng):
    """A module, a name and a value for each threshold."""
    return [
        (import_module(f"perceive_graph.{module}"), name, rng.choice(values))
        for module, names in THRESHOLDS.items()
        for name, values in names.items()
    ]


@contextmanager
def patched(settings):
    """As `mock.patch.object` for each, which would take a tenth of a case's time."""
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in settings]
    try:
        for owner, name, value in settings:
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in before:
            setattr(owner, name, value)
