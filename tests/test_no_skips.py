"""In CI, only tests that need a GPU may skip."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest

@pytest.mark.gpu
def test_on_a_gpu(): pytest.skip("no GPU")

@pytest.mark.skipif(True, reason="no tool")
def test_with_a_tool(): pass

def test_with_a_download(): pytest.skip("no network")
"""


@pytest.mark.parametrize(
    ("ci", "words"), [("true", ["1 failed", "1 skipped", "2 errors"]), ("", ["4 skipped"])]
)
def test_a_skip_fails_only_in_ci(ci, words, tmp_path, pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("tests.support.no_skips")
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('not_installed')")
    options = "-p", "tests.support.no_skips", "--continue-on-collection-errors"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options],
        cwd=tmp_path,
        env=os.environ | {"CI": ci, "PYTHONPATH": str(Path(__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == (1 if ci else 0)
    assert all(word in done.stdout.splitlines()[-1] for word in words), done.stdout
