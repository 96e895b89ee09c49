"""Mistakes that newcomers make, and the way out that each message names."""

from pathlib import Path

import pytest
import torch

import perceive_graph as pg

HEAD = "layers: [near, far]\nlayout: [text, gist: 1, answer]\n"
RULES = "rules:\n- all sees all causally where key.pos >= query.pos - 1\n"
SPEC = pg.loads(HEAD + RULES)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("checks: {c: answer sees gist}", "within 1 layer"),
        ("checks: {c: answer never sees text within 2 layers}", "one layer"),
        ("checks: {c: answer never reaches text except through gist}", "'except via'"),
        ("checks: {c: answer never reaches text via gist}", "'except via'"),
        ("checks: {c: answer never sees text if near}", "only a rule"),
        ("checks: {c: answer reaches all text}", "'reaches every'"),
        ("rules: [answer never sees text]", "under 'checks'"),
        ("checks: {c: answer never reaches every text}", "leave 'every' out"),
        ("rules: [text sees text where key.pos < 4 or key.pos > 9]", "a line for each"),
        ("rules: [answer sees text and gist]", "with a comma"),
        ("rules: [text sees text where key.pos < 4 causally]", "goes before"),
        ("rules: [text sees text bidirectionally]", "both ways"),
        ("rules: [text sees text where key.position < 4]", "did you mean 'pos'"),
        ("description: A spec.", "did you mean 'doc'"),
        ("name: mine", "named after its file"),
    ],
)
def test_in_rules_and_checks(text, advice):
    with pytest.raises(pg.SpecError, match=advice):
        pg.loads(HEAD + text)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("layout: [a: {generated:true}]", "space after the colon"),
        ("layout:\n- a:\n  generated: true", "indented further"),
        ("layout: [a: {length: any}]", "leave 'length' out"),
        ("layout: [a: {positions: reset}]", "token.offset"),
        ("layout: [{repeat: {min: 1}, of: [a]}]", "or any"),
        ("```yaml\nlayout: [a]\n```", "Markdown"),
        ("layout: [a]\nlayers: 12", r"\[local: 2"),
    ],
)
def test_in_the_layout(text, advice):
    with pytest.raises(pg.SpecError, match=advice):
        pg.loads(text)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: pg.load(HEAD), "pg.loads"),
        (lambda: pg.load({"layout": ["a"]}), "not dict"),
        (lambda: pg.load("window=3"), "--set window=3"),
        (lambda: pg.loads(Path("a.yaml")), "load takes a file"),
        (lambda: pg.diff("causal", "gist"), "'old' must come from pg.load"),
        (lambda: pg.mermaid("causal"), "must come from pg.load"),
        (lambda: pg.write_module("causal", "masks.py"), "must come from pg.load"),
        (lambda: pg.positions(SPEC), "must come from bind"),
        (lambda: pg.decode_mask(SPEC), "must come from bind"),
        (lambda: pg.audit(SPEC, torch.ones(1, 1)), "must come from bind"),
        (lambda: SPEC.check(3), "must be text"),
        (lambda: SPEC.bind_tokens(torch.tensor([0, 1])), "add an axis for one item$"),
        (lambda: SPEC.bind_tokens(torch.tensor([[0, 1, 0, 1]])), "`document`"),
        (lambda: SPEC.bind_tokens(pg.label_tokens(SPEC, torch.tensor([[1]]))), r"\*labels"),
        (lambda: SPEC.bind(text=[[1, 1], [1, 0]], answer=1), "runs over spans"),
    ],
)
def test_in_calls(call, advice):
    with pytest.raises((pg.SpecError, pg.BindError), match=advice):
        call()


def test_a_file_named_without_its_ending(tmp_path):
    (tmp_path / "mine.yaml").write_text(HEAD)
    with pytest.raises(pg.SpecError, match=r"did you mean '.*mine\.yaml'"):
        pg.load(tmp_path / "mine")


def test_asserting_one_result_fails_on_a_leak():
    leak, gate = "answer never reaches text", "answer never reaches text except via gist"
    report = SPEC.check(leak, gate)
    assert [(each.verdict, bool(each)) for each in report.values()] == [
        ("refuted", False),
        ("proved", True),
    ]
    assert list(report) == [leak, gate]


def test_an_except_that_was_meant_as_except_via_draws_a_warning():
    def warnings(gate):
        checks = f"checks:\n  c: answer never reaches text except {gate}"
        return [each.message for each in pg.loads(HEAD + RULES + checks).check().warnings]

    assert warnings("gist") == ["'c' would hold with 'except via' in place of 'except'"]
    assert warnings("answer") == []


def test_fixing_a_param_never_loses_a_proof():
    text = """
params: {chunk: {default: 4, min: 1}, left: {default: 2, min: 1}}
layout: [a]
rules:
  - a sees a where query.pos // chunk - left <= key.pos // chunk <= query.pos // chunk
checks:
  c: a reaches a where key.pos == 0 and query.pos > 0
"""
    assert pg.loads(text, chunk=4).check(warnings=False)["c"].verdict == "proved"


def test_an_index_name_of_unknown_depth_is_not_put_at_the_outermost():
    layout = "layout: [{repeat: any, of: [{repeat: 2, of: [a, b]}]}]"
    with pytest.raises(pg.SpecError, match=r"depth that you mean, as in 'b\[i\]' or 'b\[\*, i\]'"):
        pg.loads(f"{layout}\nrules:\n- b sees a[*, i]")
