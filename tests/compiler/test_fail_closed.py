"""A `never` check with no proof is no pass, and binds only a batch on which it holds."""

import json
from collections import Counter

import pytest
import torch
from typer.testing import CliRunner

import perceive_graph as pg
from perceive_graph.cli import app
from perceive_graph.compiler.checks import never, replay
from perceive_graph.compiler.checks.verdicts import Result
from perceive_graph.compiler.support import limits
from perceive_graph.models.sampling import require_safe_to_sample
from tests.support.labelled import labels_of
from tests.support.oracle import Oracle
from tests.support.random_specs import RandomSpec
from tests.support.soundness import random_document, trial

# Pell's equation. Its least solution is too large for the solver to find.
PELL = """
layout: [a: {attrs: [x]}]
rules: [a sees a where key.x * key.x == 94 * query.x * query.x + 1 and query.x > 0]
checks: {blind: a never sees a}
"""
SOLUTION = [2_143_295, 221_064]
ACCEPTED = PELL + "unproved: [blind]\n"


@pytest.fixture
def no_proofs(monkeypatch):
    monkeypatch.setattr(never.Never, "decide", lambda self: Result(self.check, "bounded", None, 1))


def test_an_unproved_check_is_no_pass_unless_the_file_accepts_it():
    report, accepted = pg.loads(PELL).check(), pg.loads(ACCEPTED).check()
    assert report["blind"].verdict == accepted["blind"].verdict == "bounded"
    assert (report.ok, bool(report), bool(report["blind"])) == (False, False, False)
    assert (accepted.ok, accepted["blind"].fails(strict=True)) == (True, True)
    assert "#D1242F" in report._repr_html_()
    assert "#D1242F" not in accepted._repr_html_()


@pytest.mark.parametrize(
    ("text", "flags", "passes"),
    [(PELL, [], False), (ACCEPTED, [], True), (ACCEPTED, ["--strict"], False)],
    ids=["unproved", "accepted", "strict"],
)
def test_every_format_agrees(text, flags, passes, tmp_path):
    (path := tmp_path / "pell.yaml").write_text(text)
    output = {}
    for form in "text", "json", "junit", "github":
        result = CliRunner().invoke(app, ["check", str(path), "--format", form, *flags])
        assert result.exit_code == (0 if passes else 1)
        output[form] = result.output
    report = json.loads(output["json"])
    assert report["ok"] == report["specs"][0]["checks"][0]["passes"] == passes
    assert ("<failure" in output["junit"]) == ("::error" in output["github"]) == (not passes)


def test_binding_searches_each_document():
    spec, segment = pg.loads(PELL), torch.zeros(2, 4, dtype=torch.int64)
    x = torch.tensor([[1, 2, 3, 4], [5, 6, *SOLUTION]])
    assert spec.bind_tokens(segment, document=torch.tensor([[0, 0, 0, 1]] * 2), x=x)
    assert spec.bind_tokens(segment, valid=torch.tensor([[True, True, True, False]] * 2), x=x)
    with pytest.raises(pg.BindError, match=r"(?s)fails on this batch.*x=2143295"):
        spec.bind_tokens(segment, document=torch.tensor([[0, 0, 1, 1]] * 2), x=x)
    with pytest.raises(pg.BindError, match="fails on this batch"):
        spec.bind(a=4, x=x, unfinished=True)
    batch = pg.loads(ACCEPTED).bind(a=4, x=x)
    assert list(pg.audit(batch, pg.dense(batch)).broken) == ["blind"]


def test_a_refuted_check_cannot_be_accepted():
    spec = pg.loads("{layout: [a], rules: [a sees a], checks: {c: a never sees a}, unproved: [c]}")
    assert not spec.check().ok
    with pytest.raises(pg.BindError, match="a check fails"):
        spec.bind(a=1)


def test_acceptance_is_inherited_and_goes_with_a_dropped_check(tmp_path):
    (tmp_path / "plain.yaml").write_text(PELL)
    (tmp_path / "accepted.yaml").write_text("extends: plain\nunproved: [blind]")

    def child(text):
        (tmp_path / "child.yaml").write_text(f"extends: accepted\n{text}")
        return pg.load(tmp_path / "child.yaml")

    assert child("checks: {other: a never sees later a}\nunproved: [other]").check().ok
    anew = child("drop: [blind]\nchecks: {blind: a never sees a}")
    assert not anew.check().ok
    assert "no longer listed under 'unproved'" in str(pg.diff(child(""), anew))
    with pytest.raises(pg.SpecError, match=r"child.yaml:2:12: unknown check 'blnd'; did you mean"):
        child("unproved: [blnd]")
    with pytest.raises(pg.SpecError, match="unknown check 'blind'"):
        child("drop: [blind]\nunproved: [blind]")


@pytest.mark.usefixtures("no_proofs")
def test_the_search_of_a_batch_agrees_with_the_oracle():
    outcomes = Counter()
    for seed in range(150):
        generator = RandomSpec(seed, layered=True)
        claims = {"claim": generator.claim()}
        params, tokens, spans = random_document(generator)
        oracle = Oracle(generator.spec, **params)
        if " never " not in claims["claim"] or "last" in claims["claim"] or not tokens:
            continue
        try:
            spec = generator.load(claims, **params)
        except pg.SpecError:
            continue
        try:
            refused = not spec.bind_tokens(**labels_of(oracle, [tokens]))
        except pg.BindError as error:
            refused = str(error)
        assert bool(refused) == bool(oracle.violations(claims, tokens, spans)), (seed, refused)
        outcomes[bool(refused)] += 1
    assert min(outcomes[True], outcomes[False]) >= 10


@pytest.mark.usefixtures("no_proofs")
@pytest.mark.parametrize(
    ("claim", "inputs", "refusal"),
    [
        ("b never sees a where key.pos == i and key.pos > 40", {"a": 41}, None),
        ("b never sees a where key.pos == i and key.pos > 40", {"a": 42}, "i=41"),
        ("b never sees a if i // 7 // 7 // 7 == 3", {"a": 1}, "i=1029"),
        ("b never sees a where key.pos == i % 3 + 5", {"a": 5}, None),
        ("b never sees a if i > 1000000", {"a": 1}, "its 'i' may have more.*'unproved'"),
        ("b never sees a.secret", {"a": 1}, "'secret', which was not given.*'unproved'"),
        ("b never sees a.secret", {"a": 1, "secret": torch.tensor([[False]])}, None),
        ("b never sees a.secret", {"a": 0}, None),
        ("a never sees b", {"a": 40_000}, "too large.*'unproved'"),
        ("c never sees b", {"a": 0, "c": [1]}, None),
        ("c never reaches a", {"a": 1, "c": [1]}, "is sampled from"),
        ("c[last] never sees b", {"a": 0, "c": [1]}, "'last'.*'unproved'"),
    ],
)
def test_what_the_search_of_a_batch_covers(claim, inputs, refusal):
    layout = "[a: {tags: [secret]}, b, {repeat: any, of: [c: {generated: true}]}]"
    spec = pg.loads(f"layout: {layout}\nrules: [b sees a]\nchecks:\n  c: {claim}")
    inputs = {"b": 1, "c": [], **inputs}
    if refusal is None:
        assert spec.bind(**inputs).shape[0] == 1
    else:
        with pytest.raises(pg.BindError, match=refusal):
            spec.bind(**inputs)


@pytest.mark.usefixtures("no_proofs")
def test_sampling_into_an_unmarked_segment_needs_a_proof():
    text = "layout: [a, b: 1, c]\nchecks: {apart: c never reaches a}\n"
    with pytest.raises(pg.BindError, match="leave a check unproved"):
        require_safe_to_sample(pg.loads(text).instance, frozenset("c"), "sampling into")
    require_safe_to_sample(
        pg.loads(text + "unproved: [apart]").instance, frozenset("c"), "sampling into"
    )


def test_an_audit_names_the_checks_that_it_could_not_try():
    spec = pg.loads("layout: [a: {tags: [secret]}, b]\nchecks: {c: b never sees a.secret}")
    found = pg.audit(spec.bind(a=1, b=1), torch.ones(2, 2, dtype=torch.bool))
    assert "untested c: it reads 'secret'" in str(found)


def test_the_defaults_are_tried_before_giving_up(monkeypatch):
    decide = never.Never.decide

    def only_at_fixed_params(self):
        return decide(self) if self.flow.fixed else Result(self.check, "bounded", None, 1)

    monkeypatch.setattr(never.Never, "decide", only_at_fixed_params)
    spec = pg.loads("params: {n: 3}\nlayout: [a]\nrules: [a sees a where key.pos == n]")
    [result] = spec.check("a never sees a").values()
    assert (result.witness.params, result.witness.target.pos) == ({"n": 3}, 3)


@pytest.mark.parametrize(
    ("key", "replayed", "field", "least"),
    [
        ("a where key.x // 1000 > 1700000000", True, "x", 1_700_000_001_000),
        (
            "a where key.x // 2000000000 * 2000000000 * 4 // 2000000000 > 2000000000",
            False,
            "x",
            1e18,
        ),
        ("a where key.pos == 100000000", False, "pos", 100_000_000),
        ("a[30000000]", False, "index", 30_000_000),
    ],
)
def test_a_chain_of_any_size_refutes(key, replayed, field, least):
    layout = "layout: [{repeat: any, of: [a: {attrs: [x]}]}]"
    spec = pg.loads(f"{layout}\nrules:\n- a sees {key}\nchecks: {{c: a never sees a}}")
    witness = spec.check()["c"].witness
    assert witness.target.read(field) >= least
    assert witness.replayed == replayed
    with pytest.raises(pg.BindError, match="a check fails"):
        spec.bind(a=[1], x=torch.tensor([[0]]))


def test_an_attr_that_cannot_be_bound_refutes_nothing():
    rule = "a sees a where key.x // 2000000000 // 2000000000 > 0"
    assert pg.loads(f"layout: [a: {{attrs: [x]}}]\nrules: [{rule}]").check("a never sees a").ok


def test_chains_that_are_not_replayed_agree_with_the_oracle(monkeypatch):
    confirmed = []
    by_rules = replay._by_rules
    monkeypatch.setattr(replay, "_by_rules", lambda *a: confirmed.append(a) or by_rules(*a))
    monkeypatch.setattr(limits, "WITNESS_TOKENS", 0)
    assert [false for seed in range(8) for false in trial(seed)[1]] == []
    assert len(confirmed) > 10


@pytest.mark.parametrize(
    "read",
    [
        lambda spec, text: spec.check(f"{text} never sees a"),
        lambda spec, text: spec.check(f"a reaches a except {text}"),
        lambda spec, text: spec.explain(text, "a"),
        lambda spec, text: spec.explain("a", text),
        lambda spec, text: spec.bind(a=2).where(text),
        lambda spec, text: spec.bind(a=2).columns(text),
        lambda spec, text: spec.bind(a=2).select(keys=text),
        lambda spec, text: pg.dense(spec.bind(a=2), queries=text),
    ],
)
def test_a_callers_divisor_is_checked(read):
    with pytest.raises(pg.SpecError, match=r">:1:\d+: this divisor can be 0"):
        read(pg.loads("params: {n: 0}\nlayout: [a]"), "a[4 % n]")


def test_a_batch_judges_a_divisor_at_its_own_params():
    assert pg.loads("params: {n: 8}\nlayout: [a]").bind(a=2).where("a[4 // n]").all()


@pytest.mark.usefixtures("no_proofs")
def test_a_claim_that_overflows_on_the_batch_is_refused():
    claim = "a never sees a where key.x * 65536 > query.x"
    spec = pg.loads(f"layout: [a: {{attrs: [x]}}]\nrules: [a sees a]\nchecks: {{c: {claim}}}")
    # In 64 bits each product is 0, and the check would seem to hold.
    with pytest.raises(pg.BindError, match=r"overflow|fails on this batch"):
        spec.bind(a=2, x=torch.tensor([[2**48, 2**48]]))


def test_the_graph_keeps_an_edge_whose_test_overflows():
    rule = "a sees a where key.index * 65536 * 65536 * 65536 * 65536 > query.index"
    graph = pg.loads(f"layout: [{{repeat: 2, of: [a: 1]}}]\nrules: [{rule}]").graph()
    assert list(graph.edges) == [("a[0]", "a[1]")]


@pytest.mark.parametrize(
    ("text", "x", "code", "message"),
    [
        (PELL, (5, 6), 0, "holds   blind: on this batch"),
        (PELL, SOLUTION, 1, "fails on this batch"),
        (ACCEPTED, SOLUTION, 0, "bounded blind"),
    ],
    ids=["holds", "leaks", "accepted"],
)
def test_build_refuses_what_binding_refuses(text, x, code, message, tmp_path):
    spec, mask = tmp_path / "pell.yaml", tmp_path / "mask.pt"
    spec.write_text(text)
    words = ["build", str(spec), "a=2", f"x={x[0]},{x[1]}", "-o", str(mask)]
    result = CliRunner().invoke(app, words)
    assert (result.exit_code, message in result.output) == (code, True), result.output
    assert mask.exists() == (code == 0)
