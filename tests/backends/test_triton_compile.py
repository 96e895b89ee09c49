"""The kernels build for real chips, with no GPU present."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}  # the most that one thread block may take
# The largest head of each dtype, and the tiling that takes the most shared memory.
CASES = ["bfloat16:96", "float16:256", "float32:256"]


def test_kernels_fit_each_chip_and_new_data_compiles_nothing():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    compilers = {
        capability: subprocess.Popen(
            [sys.executable, "-m", "tests.support.compile_kernels", str(capability), *CASES],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdout=subprocess.PIPE,
        )
        for capability in SHARED_MEMORY
    }
    outputs = {capability: each.communicate()[0] for capability, each in compilers.items()}
    for capability, output in outputs.items():
        reports = [json.loads(line) for line in output.splitlines()]
        assert len(reports) == 3 * len(CASES)
        for report in reports:
            assert report["binary"] > 0, report
            assert 0 < report["shared"] <= SHARED_MEMORY[capability], report
            assert report["compilations"] == 1, report
