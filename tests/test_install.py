"""The package, installed outside the checkout, does the README's first job."""

import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import yaml

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True, **options
    )


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files that a clone would have, as a repository of their own."""
    copy = tmp_path_factory.mktemp("repository")
    for name in "perceive_graph", "backends", "specs":
        shutil.copytree(
            ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, copy)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "commit",
        "-m",
        "Copy",
        cwd=copy,
    )
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_under_one_import_name(wheel, repository):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    tracked = run("git", "ls-files", "*/*", cwd=repository).stdout.split()
    files = [name for name in tracked if (repository / name).is_file()]
    assert packed == {f"perceive_graph/{name.removeprefix('perceive_graph/')}" for name in files}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_checks_and_builds(origin, wheel, repository, tmp_path):
    source = wheel if origin == "wheel" else f"git+{repository.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", source)
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(tmp_path / "site")}}

    readme = (ROOT / "README.md").read_text().replace("\\\n", "")
    command = shlex.split(readme[readme.index("perceive-graph build") :].splitlines()[0])
    output = run(tmp_path / "site" / "bin" / command[0], *command[1:], **options).stdout
    assert "proved  bottleneck: answer never reaches image except via think" in output
    assert all(f"built   {name}" in output for name in ("dense", "flex", "triton"))
    saved = torch.load(tmp_path / "masks.pt", weights_only=True)
    assert list(saved) == ["dense", "flex", "triton"]
    assert saved["dense"].numel() > 8 * 1_200**2

    program = "import perceive_graph.backends.dense as d, perceive_graph.specs as s; print(d, s)"
    assert run(sys.executable, "-c", program, **options).stdout.count(str(tmp_path / "site")) == 2


def test_the_hook_and_the_workflow_fail_on_a_leak(tmp_path):
    [hook] = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    workflow = yaml.safe_load((ROOT / "examples" / "check-specs.yml").read_text())
    commands = [
        hook["entry"].split() + hook["args"],
        workflow["jobs"]["check"]["steps"][-1]["run"].split(),
    ]
    (tmp_path / "specs").mkdir()
    for rule, code in ("answer sees think", 0), ("answer sees look", 1):
        (tmp_path / "specs" / "mine.yaml").write_text(
            f"extends: perceive_base\nrules: [look sees prompt, {rule}]"
        )
        for _, *arguments in commands:
            done = subprocess.run(
                [sys.executable, "-m", "perceive_graph", *arguments], cwd=tmp_path
            )
            assert done.returncode == code
