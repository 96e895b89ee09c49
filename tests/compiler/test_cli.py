import json
import subprocess
import sys
from xml.etree import ElementTree

import jsonschema
import pytest
import torch
import yaml
from torch.nn.attention.flex_attention import BlockMask
from typer.testing import CliRunner

import perceive_graph as pg
from perceive_graph.cli import app
from perceive_graph.compiler.language.inheritance import bundled
from tests.support.oracle import LIBRARY

LEAKY = "extends: perceive_deliberate\nrules:\n  - answer sees look\n"
BOUNDED = """
layout: [a]
rules: [a sees a where key.pos * key.pos * key.pos == 2 * query.pos * query.pos * query.pos]
checks: {far: a never sees a}
unproved: [far]
"""
LENGTHS = "prompt=40,30", "question=8", "answer=5,7"


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "specs" / "more").mkdir(parents=True)
    (tmp_path / "specs" / "good.yaml").write_text("extends: perceive_deliberate")
    (tmp_path / "specs" / "leaky.yaml").write_text(LEAKY)
    (tmp_path / "specs" / "more" / "bounded.yml").write_text(BOUNDED)
    (tmp_path / "specs" / "typo.yaml").write_text("layout: [a]\nrules: [a sees b, a sees c]")
    return tmp_path


def test_a_leak_exits_1_with_the_chain_and_the_line(folder):
    code, output = run("check", "specs/leaky.yaml")
    assert code == 1
    assert "refuted bottleneck: answer never reaches image except via think" in output
    assert "by 'answer sees look' at specs/leaky.yaml:3" in output


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["perceive_deliberate", "specs/good.yaml"], 0, "10 proved"),
        (["specs/more"], 0, "1 bounded"),
        (["specs/more", "--strict"], 1, "neither a proof"),
        (["specs"], 2, "9 proved, 1 refuted, 1 bounded, 2 error(s)"),
        (["specs/good.yaml", "causal", "--set", "pairs=9"], 0, "proved"),
        (["specs/good.yaml", "--set", "pair=9"], 2, "did you mean 'pairs'"),
        (["specs/good.yaml", "--set", "pairs=many"], 2, "true, false or an integer"),
        (["gone.yaml", "causal"], 2, "no such file"),
        ([], 2, "name a file"),
    ],
)
def test_exit_codes(folder, arguments, code, message):
    actual, output = run("check", *arguments)
    assert (actual, message in output) == (code, True), output


def test_a_folder_with_no_specs(tmp_path):
    code, output = run("check", tmp_path)
    assert (code, "holds no specs" in output) == (2, True)


def test_json(folder):
    report = json.loads(run("check", "specs", "--format", "json")[1])
    good, leaky, bounded, typo = report["specs"]
    assert (report["ok"], {check["verdict"] for check in good["checks"]}) == (False, {"proved"})
    assert leaky["checks"][0]["witness"]["hops"][0]["rule"]["line"] == 3
    assert bounded["checks"][0]["holds_up_to"] == 1
    assert [(error["line"], error["column"]) for error in typo["errors"]] == [(2, 16), (2, 26)]


@pytest.mark.parametrize(
    ("flags", "failures", "skipped"), [([], "1", "1"), (["--strict"], "2", "0")]
)
def test_junit(folder, flags, failures, skipped):
    root = ElementTree.fromstring(run("check", "specs", "--format", "junit", *flags)[1])
    counts = [root.get(name) for name in ("tests", "failures", "errors", "skipped")]
    assert counts == ["13", failures, "2", skipped]
    assert "answer sees look" in root.find(".//failure").text


def test_github_annotations(folder):
    lines = run("check", "specs/leaky.yaml", "specs/typo.yaml", "--format", "github")[
        1
    ].splitlines()
    assert lines[0].startswith("::error file=")
    assert "bottleneck is refuted::answer never reaches image except via think%0Awith" in lines[0]
    assert lines[1].startswith("::notice file=specs/leaky.yaml,line=3,col=5,")
    assert all(line.startswith("::") for line in lines[:-1])


def test_names_stay_text_in_reports(folder):
    name = '"<x> & 100%, ::error::y"'
    (folder / "odd.yaml").write_text(
        f"layout: [a]\nrules: [a sees a]\nchecks: {{{name}: a never sees a}}"
    )
    assert "100%25%2C %3A%3Aerror%3A%3Ay" in run("check", "odd.yaml", "--format", "github")[1]
    junit = ElementTree.fromstring(run("check", "odd.yaml", "--format", "junit")[1])
    assert junit.find(".//testcase").get("name").startswith("<x>")
    (folder / "odd.yaml").write_text('layout: ["\\e[31m"]')
    assert "\x1b" not in run("check", "odd.yaml")[1]


def test_the_schema_accepts_the_library_and_refuses_mistakes():
    schema = json.loads(run("schema")[1])
    assert schema == json.loads((LIBRARY.parent / "docs" / "spec.schema.json").read_text())
    validator = jsonschema.Draft202012Validator(schema)
    for path in bundled().values():
        validator.validate(yaml.safe_load(path.read_text()))
    for text in "rule: []", "layout: [a: {lenght: 1}]", "params: {n: x}", "layout: [{of: [a]}]":
        assert not validator.is_valid(yaml.safe_load(text))


def test_list_and_show():
    assert all(name in run("list")[1] for name in bundled())
    code, output = run(
        "show", "perceive_deliberate", "prompt=2", "question=1", "answer=1", "--set", "pairs=1"
    )
    assert (code, "think[i] sees look[i]" in output) == (0, True)
    assert "answer   . . # . # #" in output


def test_show_lists_each_rule_between_two_spans(tmp_path):
    assert "key.pos < sinks" in " ".join(run("show", "attention_sinks")[1].split())
    rules = ["b sees a where key.pos < 1", "b, c sees a"]  # the second also joins other spans
    (tmp_path / "two.yaml").write_text(json.dumps({"layout": ["a", "b", "c"], "rules": rules}))
    assert " ".join(run("show", str(tmp_path / "two.yaml"))[1].split()).count("a b, c sees a") == 2


@pytest.mark.parametrize("name", bundled())
def test_every_bundled_spec_shows(name):
    assert run("show", name)[0] == 0


def test_build_saves_each_back_end(folder):
    backends = "-b", "dense", "-b", "flex", "-b", "triton", "--option", "block_size=16"
    assert run("build", "perceive_deliberate", *LENGTHS, *backends, "-o", "out/masks.pt")[0] == 0
    saved = pg.load_masks("out/masks.pt")
    prompt, answer = (pg.from_lengths(torch.tensor(n)) for n in ([40, 30], [5, 7]))
    batch = pg.load("perceive_deliberate").bind(prompt=prompt, question=8, answer=answer)
    assert torch.equal(saved["dense"], pg.dense(batch))
    assert isinstance(saved["flex"], BlockMask)
    assert (saved["flex"].BLOCK_SIZE, pg.audit(batch, saved["flex"]).ok) == ((16, 16), True)
    assert type(saved["triton"]) is type(pg.sparsity_map(batch))


def test_build_takes_tags_orders_and_options(folder):
    words = "prompt=3", "visual=1:2", "question=1", "answer=0", "--option", "dtype=bfloat16"
    assert run("build", "local_visual_chain", *words, "-o", "mask.pt")[0] == 0
    assert (torch.load("mask.pt")[0, 0, 5, :3] == 0).tolist() == [False, True, False]
    assert run("build", "noised_splits", "noised=2", "text=1", "noised=1", "-o", "mask.pt")[0] == 0
    assert torch.load("mask.pt")[0, 0].sum(-1).tolist() == [2, 2, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["specs/leaky.yaml", *LENGTHS], 1, "leaky.yaml:3"),
        (["specs/good.yaml", "prompt=4"], 2, "missing input 'question'"),
        (["specs/good.yaml", *LENGTHS, "pairs=2"], 2, "write --set pairs=2"),
        (["specs/good.yaml", *LENGTHS, "look=2"], 2, "at most 1"),
        (["specs/good.yaml", *LENGTHS, "-b", "flax"], 2, "did you mean 'flex'"),
        (["specs/good.yaml", *LENGTHS, "--option", "dtyp=x"], 2, "did you mean 'dtype'"),
        (["local_visual_chain", *LENGTHS], 2, "visual"),
        (["causal", "text=1000000"], 2, "past the limit"),
    ],
)
def test_a_failed_build_leaves_the_old_file(folder, arguments, code, message):
    (folder / "mask.pt").write_text("old")
    actual, output = run("build", *arguments, "-o", "mask.pt")
    assert (actual, message in output) == (code, True), output
    assert (folder / "mask.pt").read_text() == "old"


def test_explain_and_diff(folder):
    assert "in 2 layers at the fewest" in run("explain", "specs/leaky.yaml", "answer", "image")[1]
    assert run("explain", "specs/leaky.yaml", "answer", "imag")[0] == 2
    code, output = run("diff", "specs/good.yaml", "specs/leaky.yaml", "--exit-code")
    assert (code, "+ answer sees look" in output, "proved -> refuted" in output) == (1, True, True)
    assert run("diff", "specs/good.yaml", "perceive_deliberate", "--exit-code")[0] == 0


def test_one_line_makes_pytest_cases(folder):
    line = "from perceive_graph.testing import spec_tests\ntest_specs = spec_tests('specs')"
    (folder / "test_masks.py").write_text(line)
    output = subprocess.run([sys.executable, "-m", "pytest"], capture_output=True, text=True).stdout
    assert "3 failed, 9 passed" in output
    assert all(
        f"test_specs[{name}]" in output for name in ("leaky-bottleneck", "bounded-far", "typo")
    )
