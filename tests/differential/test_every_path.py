"""The seeded slice of the differential test. docs/testing.md tells how to run more of it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import perceive_graph as pg
from tests.differential.paths import PATHS
from tests.differential.runner import Tally, run

SEEDS = 2000
INTERPRETED = {"attend triton": range(0, 2000, 10), "attend hybrid": range(0, 2000, 5)}
COMPILED = "attend flex compiled"  # each case would compile for seconds


def test_every_back_end_has_a_check():
    unchecked = set(pg.backend_names()) - {path.backend for path in PATHS.values()}
    assert not unchecked, f"give {unchecked} a check in tests/differential/paths.py"


def test_every_path_agrees_with_the_oracle():
    tally, names = Tally(), [name for name in PATHS if name not in (*INTERPRETED, COMPILED)]
    run(range(SEEDS), tally, names)
    assert [name for name in names if not tally.cases[name]] == []
    assert [name for name, count in tally.features.items() if count < 5] == []


@pytest.mark.parametrize("name", INTERPRETED)
def test_the_triton_kernel_agrees_with_the_oracle(name):
    """In a process of its own, which has the interpreter even where this one has a GPU."""
    seeds = INTERPRETED[name]
    limits = map(str, (seeds.start, seeds.stop, seeds.step))
    command = "-m", "tests.differential", *limits, "--only", name
    done = subprocess.run(
        [sys.executable, *command], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert int(re.search(rf"{name} +(\d+)", done.stdout)[1]) >= 20
