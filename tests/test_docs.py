"""The examples in the README and the docs run, and what they link to exists."""

import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

import perceive_graph as pg
from perceive_graph.cli import app
from perceive_graph.compiler.support import limits
from tests.support.examples import (
    PAGES,
    ROOT,
    blocks,
    commands,
    named_files,
    run_command,
    run_python,
)

TEXTS = {page.stem: page.read_text() for page in PAGES}


@pytest.mark.usefixtures("scratch_folder")
@pytest.mark.parametrize("name", [name for name, text in TEXTS.items() if blocks(text, "python")])
def test_python_examples_run(name):
    run_python(blocks(TEXTS[name], "python"), named_files(TEXTS[name]))


@pytest.mark.usefixtures("scratch_folder")
@pytest.mark.parametrize("command", [each for text in TEXTS.values() for each in commands(text)])
def test_commands_run(command):
    run_command(command)


def test_the_readme_shows_what_its_leak_prints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [spec], [shown] = blocks(TEXTS["README"], "yaml"), blocks(TEXTS["README"], "text")
    Path("look_think.yaml").write_text(spec.replace("checks:", "  - answer sees look\nchecks:"))
    command, printed = shown.split("\n", 1)
    assert CliRunner().invoke(app, command.split()[2:]).output == printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere_and_whole_specs_load(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
        assert (page.parent / target).exists(), target
    for text in blocks(page.read_text(), "yaml"):
        if re.search("^layout:", text, re.MULTILINE) and re.search("^rules:", text, re.MULTILINE):
            pg.loads(text)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_limits_page_has_each_limit_and_its_value():
    page = (ROOT / "docs" / "limits.md").read_text()
    rows = dict(re.findall(r"^\| `(\w+)` \| ([\d,]+) \|", page, re.MULTILINE))
    assert rows == {name: f"{value:,}" for name, value in vars(limits).items() if name.isupper()}
