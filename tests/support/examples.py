"""Finds and runs the examples in a page of Markdown."""

import re
import runpy
import shlex
from pathlib import Path

from typer.testing import CliRunner

from perceive_graph.cli import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands(text):
    """The calls of our command, also where a line of the shell first installs it."""
    script = "".join(blocks(text, "sh")).replace("\\\n", "")
    return re.findall(r"(?:^|\.venv/bin/)(perceive-graph .*)", script, re.MULTILINE)


def named_files(text):
    """A block of YAML that starts with `# NAME.yaml` is a file that the examples read."""
    return {
        named[1]: block
        for block in blocks(text, "yaml")
        if (named := re.match(r"# (\S+\.yaml)\n", block))
    }


def run_python(python_blocks, files):
    """Runs the blocks as one program, in the working folder."""
    for name, content in files.items():
        Path(name).write_text(content)
    Path("example.py").write_text("\n".join(python_blocks))
    runpy.run_path("example.py", run_name="__main__")


def run_command(command):
    result = CliRunner().invoke(app, shlex.split(command)[1:])
    assert result.exit_code == 0, result.output
