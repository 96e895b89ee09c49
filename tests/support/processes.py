"""Runs a module as the two ranks of a job."""

import subprocess
import sys
from pathlib import Path

import torch


def results_of_two_ranks(module, folder):
    """The module gets the folder and its rank, and saves its results there as RANK.pt."""
    command, root = (sys.executable, "-m", module, folder), Path(__file__).parents[2]
    processes = [subprocess.Popen([*command, str(rank)], cwd=root) for rank in range(2)]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]
