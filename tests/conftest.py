import os
import sys

import pytest
import torch

pytest_plugins = ["tests.support.no_skips"]

# Parallel workers that each used every core would only get in each other's way.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# Triton reads this as it is imported. Without a GPU, its interpreter runs the kernels.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device, and is skipped without one")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seeded():
    """No test's random data may depend on which tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture
def scratch_folder(tmp_path, monkeypatch):
    """A working folder for an example. Another example may write a module of the same name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    imported = set(sys.modules)
    yield
    for name in {path.stem for path in tmp_path.glob("*.py")} - imported:
        sys.modules.pop(name, None)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
