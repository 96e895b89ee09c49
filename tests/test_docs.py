"""The examples in the README and the docs run, and what they link to exists."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import perceive_graph as pg
from perceive_graph.cli import app
from perceive_graph.compiler.support import limits

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.stem)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for text in blocks(page, "yaml"):
        if named := re.match(r"# (\S+\.yaml)\n", text):
            Path(named[1]).write_text(text)
    Path("example.py").write_text("\n".join(blocks(page, "python")))
    runpy.run_path("example.py", run_name="__main__")


COMMANDS = [
    line
    for page in PAGES
    for text in blocks(page, "sh")
    for line in text.replace("\\\n", "").splitlines()
    if line.startswith("perceive-graph ")
]


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_run(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, shlex.split(command)[1:])
    assert result.exit_code == 0, result.output


def test_the_readme_shows_what_its_leak_prints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [spec], [shown] = blocks(PAGES[0], "yaml"), blocks(PAGES[0], "text")
    Path("look_think.yaml").write_text(spec.replace("checks:", "  - answer sees look\nchecks:"))
    command, printed = shown.split("\n", 1)
    assert CliRunner().invoke(app, command.split()[2:]).output == printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere_and_whole_specs_load(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    for text in blocks(page, "yaml"):
        if re.search("^layout:", text, re.MULTILINE) and re.search("^rules:", text, re.MULTILINE):
            pg.loads(text)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_limits_page_has_each_limit_and_its_value():
    page = (ROOT / "docs" / "limits.md").read_text()
    rows = dict(re.findall(r"^\| `(\w+)` \| ([\d,]+) \|", page, re.MULTILINE))
    assert rows == {name: f"{value:,}" for name, value in vars(limits).items() if name.isupper()}
