"""The seeded slice of the differential test. docs/testing.md tells how to run more of it."""

import pytest

import perceive_graph as pg
from perceive_graph.backends.triton import kernels
from tests.differential.paths import PATHS
from tests.differential.runner import Tally, run

SEEDS = 1600
INTERPRETED = dict.fromkeys(["attend triton", "attend hybrid"], range(0, SEEDS, 5))
COMPILED = "attend flex compiled"  # each case would compile for seconds


def test_every_back_end_has_a_check():
    unchecked = set(pg.backend_names()) - {path.backend for path in PATHS.values()}
    assert not unchecked, f"give {unchecked} a check in tests/differential/paths.py"


def test_every_path_agrees_with_the_oracle():
    tally, names = Tally(), [name for name in PATHS if name not in (*INTERPRETED, COMPILED)]
    run(range(SEEDS), tally, names)
    assert [name for name in names if not tally.cases[name]] in ([], ["masks by head"])
    assert [name for name, count in tally.features.items() if count < 5] == []


if kernels.INTERPRETED:  # which it is wherever there is no GPU

    @pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of NaN in hidden tokens
    @pytest.mark.parametrize("name", INTERPRETED)
    def test_the_triton_kernel_agrees_with_the_oracle(name):
        tally = Tally()
        run(INTERPRETED[name], tally, [name], every_seed=True)
        assert tally.cases[name] >= 15
