"""The seeded slice of the differential test. docs/testing.md tells how to run more of it."""

from itertools import count, islice

import pytest

import perceive_graph as pg
from perceive_graph.backends.triton import kernels
from tests.differential.cases import CASES_PER_SPEC
from tests.differential.paths import PATHS
from tests.differential.runner import FORMS, Tally, run
from tests.differential.specs import subject

SEEDS = 1600
INTERPRETED = dict.fromkeys(["attend triton", "attend hybrid"], range(0, SEEDS, 5))
COMPILED = "attend flex compiled"  # each case would compile for seconds
MAIN_PATHS = [
    "admission",
    "block lists",
    "attend fused",
    "attend flex",
    "cache",
    "cache drafts",
    "cache trees",
    "generated module",
]


def test_every_back_end_has_a_check():
    unchecked = set(pg.backend_names()) - {path.backend for path in PATHS.values()}
    assert not unchecked, f"give {unchecked} a check in tests/differential/paths.py"


def test_every_path_agrees_with_the_oracle():
    tally, names = Tally(), [name for name in PATHS if name not in (*INTERPRETED, COMPILED)]
    run(range(SEEDS), tally, names)
    assert [name for name in names if not tally.cases[name]] == []
    assert [name for name, cases in tally.features.items() if cases < 5] == []


@pytest.mark.parametrize("form", FORMS)
def test_each_form_meets_the_main_paths(form):
    """The slice gives some paths so few specs that they could miss a form."""
    numbers = (
        number for number in count(SEEDS // CASES_PER_SPEC) if FORMS[form](subject(number).oracle)
    )
    seeds = [number * CASES_PER_SPEC + case for number in islice(numbers, 3) for case in range(3)]
    tally = Tally()
    run(seeds, tally, MAIN_PATHS, every_seed=True)
    assert [name for name in MAIN_PATHS if not tally.cases_by_form[name, form]] == []


if kernels.INTERPRETED:  # which it is wherever there is no GPU

    @pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of NaN in hidden tokens
    @pytest.mark.parametrize("name", INTERPRETED)
    def test_the_triton_kernel_agrees_with_the_oracle(name):
        tally = Tally()
        run(INTERPRETED[name], tally, [name], every_seed=True)
        assert tally.cases[name] >= 15
