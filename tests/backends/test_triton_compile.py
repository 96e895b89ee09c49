"""The kernels build for real chips, with no GPU present."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("capability", "case", "kernels"),
    [
        (80, "bfloat16:96", 3),  # the tiling that takes the most shared memory
        (90, "bfloat16:96", 3),
        (80, "float32:256", 3),
        (90, "float16:256:scores", 3),
        (80, "float16:256:bias", 3),
        (90, "bfloat16:64:decode", 2),
    ],
)
def test_the_best_tiles_fit_and_new_data_compiles_nothing(capability, case, kernels):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.support.compile_kernels", str(capability), case],
        cwd=Path(__file__).parents[2],
        env={name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
    )
    reports = [json.loads(line) for line in output.splitlines()]
    assert len(reports) == kernels
    for report in reports:
        assert report["shared"] > 0, report
        assert report["too large"] == 0, report
        assert report["compilations"] == 1, report
