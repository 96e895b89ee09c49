"""`check` reads every spec that it is pointed at, and no verb harms a file."""

import os
import resource
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

import perceive_graph as pg
from perceive_graph.cli import app
from perceive_graph.compiler.language.inheritance import bundled
from perceive_graph.compiler.support.files import replacing
from perceive_graph.testing import spec_tests

SOUND = "layout: [a, b]\nrules: [a sees a, b sees b]\nchecks: {apart: b never sees a}\n"
LEAKY = SOUND.replace("b sees b", "b sees a")


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(tree):
    """Each value is a file's text, or a Path that a link points to."""
    for name, content in tree.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            Path(name).symlink_to(content)
        else:
            Path(name).write_text(content)


def run(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return result.exit_code, result.output


def in_process(*arguments, **options):
    command = sys.executable, "-m", "perceive_graph", *arguments
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize(
    ("target", "tree"),
    [
        ("causal", {"causal/mine.yaml": LEAKY}),
        ("causal", {"causal": LEAKY}),
        ("causal", {"causal.yml": LEAKY}),
        ("all", {"all/linked": Path("../other"), "other/mine.yaml": LEAKY}),
        ("all", {"all/sub/up": Path(".."), "all/same": Path("."), "all/sub/mine.yaml": LEAKY}),
        ("all", {"all/MINE.YAML": LEAKY}),
        ("all", {"all/folder.yaml/mine.yml": LEAKY}),
        (".hidden", {".hidden/mine.yaml": LEAKY}),
        (
            "all",
            {
                "all/a/base.yaml": SOUND,
                "all/b/base.yaml": "layout: [a, b]\nrules: [b sees a]",
                "all/a/mine.yaml": "extends: base\nchecks: {own: b never sees a}",
                "all/b/mine.yaml": Path("../a/mine.yaml"),
            },
        ),
    ],
)
def test_check_finds_the_leak_once(target, tree):
    make({"all/sound.yaml": SOUND} | tree)
    code, output = run("check", target)
    assert (code, "1 refuted" in output) == (1, True), output


@pytest.mark.parametrize(
    ("target", "tree", "message"),
    [
        ("all", {"all/shared": Path("../gone")}, "cannot follow the link"),
        ("all", {"all/mine.yaml": Path("mine.yaml")}, "cannot follow the link"),
        ("causal", {"causal": Path("gone")}, "cannot read the file"),
        ("causal", {"causal/notes.txt": ""}, "holds no specs"),
        ("mine.yaml", {"mine.yaml": "extends: causal", "causal.yaml": Path("gone")}, "broken link"),
        ("", {}, "is empty"),
    ],
)
def test_check_refuses_what_could_conceal_a_spec(target, tree, message):
    make({"all/sound.yaml": SOUND} | tree)
    code, output = run("check", target)
    assert (code, message in output) == (2, True), output


def test_check_refuses_an_unreadable_folder_and_does_not_wait_on_a_pipe(monkeypatch):
    make({"all/sound.yaml": SOUND, "all/locked/mine.yaml": LEAKY})
    os.mkfifo("all/pipe.yaml")
    iterdir = Path.iterdir

    def listing(folder):  # permissions would not stop root
        if folder.name == "locked":
            raise PermissionError(13, "Permission denied")
        return iterdir(folder)

    monkeypatch.setattr(Path, "iterdir", listing)
    code, output = run("check", "all")
    assert code == 2
    assert "cannot read the folder: Permission denied" in output
    assert "not a regular file" in output


def test_a_gate_over_no_specs_is_an_error():
    with pytest.raises(pg.SpecError, match="name a file"):
        spec_tests()


def test_elsewhere_a_bundled_name_is_one_spec():
    make({"causal/mine.yaml": LEAKY, "causal.yaml": LEAKY, "gist": LEAKY})
    assert pg.load("causal").segments == ("text",)
    assert run("diff", "causal", "causal", "--exit-code")[0] == 0
    assert run("list")[0] == 0
    with pytest.raises(pg.SpecError, match=r"write \./gist for the file"):
        pg.load("gist")


@pytest.mark.parametrize(
    "command",
    [
        "build mine.dot a=1 b=1 -o mine.dot",
        "build mine.dot a=1 b=1 -o base.svg",
        "build mine.dot a=1 b=1 -o gone/../mine.dot",
        "build mine.dot a=1 b=1 -o link.pt",
        "build link.pt a=1 b=1 -o mine.dot",
        "build mine.dot a=1 b=1 -o hard.pt",
        "build mine.dot a=1 b=1 -o other.yaml",
        "show mine.dot -o mine.dot",
        "show mine.dot -o base.svg",
        "show other.yaml --diff mine.dot -o base.svg",
    ],
)
def test_no_verb_overwrites_a_spec(command):
    files = {"base.svg": SOUND, "mine.dot": "extends: base.svg", "other.yaml": SOUND}
    make(files | {"link.pt": Path("mine.dot")})
    os.link("mine.dot", "hard.pt")
    code, output = run(*command.split())
    assert (code, "would overwrite" in output) == (2, True), output
    assert {name: Path(name).read_text() for name in files} == files


def test_a_bundled_spec_is_not_replaced_through_a_link():
    make({"out.pt": bundled()["gist"]})
    with pytest.raises(OSError, match="would overwrite a spec"), replacing(Path("out.pt")):
        pytest.fail("the write was allowed")


def test_a_replaced_file_keeps_its_permissions_and_links():
    make({"old.dot": "old", "link.dot": Path("old.dot")})
    os.chmod("old.dot", 0o600)
    assert run("show", "causal", "-o", "link.dot")[0] == 0
    assert Path("old.dot").read_text().startswith("digraph")
    assert os.stat("old.dot").st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "command", ["show gist -o new/folder/gist.dot", "build causal text=300 -o mask.pt"]
)
def test_a_failed_write_exits_2_and_leaves_nothing(command):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))

    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    done = in_process(
        *command.split(), preexec_fn=limit_files, stdout=subprocess.DEVNULL, env=environment
    )
    assert done.returncode == 2
    assert done.stderr == f"error: cannot write {command.split()[-1]}: File too large\n"
    assert os.listdir() == []


@pytest.mark.parametrize("command", ["check causal --format junit", "list", "--help"])
def test_a_broken_pipe_exits_2(command):
    reading, writing = os.pipe()
    os.close(reading)
    done = in_process(*command.split(), stdout=writing)
    os.close(writing)
    assert (done.returncode, "Broken pipe" in done.stderr) == (2, True), done.stderr


def test_a_full_or_closed_stdout_exits_2():
    def fill_up():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5, 5))

    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    with open("report.txt", "w") as report:
        full = in_process("check", "causal", stdout=report, preexec_fn=fill_up, env=environment)
    assert (full.returncode, "File too large" in full.stderr) == (2, True), full.stderr
    closed = in_process("--version", preexec_fn=lambda: os.close(1))
    assert (closed.returncode, "it is closed" in closed.stderr) == (2, True), closed.stderr


def test_a_parent_that_fits_two_files_is_refused():
    make({"base.yaml": SOUND, "base.yml": LEAKY, "a.yaml": "extends: base"})
    with pytest.raises(pg.SpecError, match=r"could mean base\.yaml or base\.yml"):
        pg.load("a.yaml")
    make({"a.yaml": "extends: base.yml"})
    assert not pg.load("a.yaml").check().ok


@pytest.mark.parametrize(
    ("words", "message"),
    [("x=3,2 x=1,2 -o m.pt", "'x' is given twice"), ("x=1 -o new/", "names a folder")],
)
def test_build_refuses_words_that_it_would_misread(words, message):
    make({"mine.yaml": "layout: [a: {attrs: [x]}]"})
    code, output = run("build", "mine.yaml", "a=2", *words.split())
    assert (code, message in output, os.listdir()) == (2, True, ["mine.yaml"]), output


def test_junit_goes_to_a_stream_of_text():
    make({"grün.yaml": SOUND})
    with redirect_stdout(StringIO()) as stream:
        app(["check", "grün.yaml", "--format", "junit"], standalone_mode=False)
    assert ElementTree.fromstring(stream.getvalue())[0].get("name") == "grün.yaml"
