"""Warnings, explain, diff, audit, probe, pictures and the command line, on the newer forms."""

import json
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import scaled_dot_product_attention
from typer.testing import CliRunner

import perceive_graph as pg
from perceive_graph.cli import app
from perceive_graph.compiler.analysis.example import example
from perceive_graph.compiler.ir.definition import MaskKind
from perceive_graph.pictures.flow import flow_diagram

HEADS = """\
layout: [text]
heads: [far: 1, near: 2]
rules:
  - text sees text causally if far
  - text sees text causally where query.pos - key.pos < 2 if near
checks:
  no_future: text never reaches later text
  whole_past: text reaches every text within 1 layer where key.pos < query.pos
"""
TURNS = """\
params: {turns: {default: 2, min: 1}, pairs: {default: 2, min: 1}}
layout:
  - repeat: turns
    of: [image, {repeat: pairs, of: [look: 1, think: 1]}, answer]
rules:
  - look[t, i] sees image[t], think[t, i-1]
  - think[t, i] sees look[t, i]
  - answer[t] sees think[t, last]
checks:
  own_turn: answer[t] never reaches image[!=t]
  in_order: think[t, i] never reaches look[t, >i]
"""
CHAT = """\
layout:
  - repeat: any
    of: [user, mix: [tool, [header: 1, reply]]]
rules: [all sees all causally]
"""
WINDOW = """\
layout: [text]
rules: [text sees text causally where query.pos - key.pos <= 1]
checks:
  field: text never reaches text within 2 layers where query.pos - key.pos > 2
"""
ABLATION = """\
layout: [secret, answer]
rules: [answer sees secret, secret sees secret causally]
checks:
  safe: answer never reaches secret
  no_future: all never reaches later all
breaks: [safe]
"""


def run(*words):
    return CliRunner().invoke(app, list(words))


def span_names(spec, *words):
    spans = example(spec.instance, words, 1).document().spans
    return " ".join(f"{span.name.replace(' ', '')}:{span.length}" for span in spans)


def test_words_give_the_rounds_of_a_nested_layout():
    words = ["user=3", "tool=4", "reply=2", "tool=5", "user=6", "user=7", "reply=8"]
    assert span_names(pg.loads(CHAT), *words) == (
        "user[0]:3 tool[0,0]:4 header[0,0]:1 reply[0,0]:2 tool[0,1]:5 "
        "user[1]:6 user[2]:7 header[2,0]:1 reply[2,0]:8"
    )
    spec = pg.loads("layout: [{repeat: any, of: [a, {repeat: 2, of: [b]}]}]")
    assert span_names(spec, "b=1", "b=2", "b=3", "b=4", "a=9") == (
        "a[0]:9 b[0,0]:1 b[0,1]:2 a[1]:9 b[1,0]:3 b[1,1]:4"
    )
    with pytest.raises(pg.BindError, match="no room for 'user'"):
        span_names(pg.loads(CHAT.replace("any", "1")), "user=1", "user=2")


def test_made_up_fields_keep_to_the_facts():
    rng = random.Random(0)
    facts = ["min: 3", "max: 4", "per: span", "rising: true"]
    for _ in range(40):
        enter = rng.choice(["pos", "index", "a"])
        stated = ", ".join(rng.sample(facts, rng.randint(0, 4)))
        flag = ", ".join(rng.sample(facts[2:], rng.randint(0, 2)))
        options = (
            f"{{tags: {{g: {{{flag}}}}}, tree: {{enter: {enter}, exit: b, depth: d}}, "
            f"attrs: [a, d, b: {rng.choice(['{}', '{per: span}'])}, x: {{{stated}}}]}}"
        )
        spec = pg.loads(f"layout: [head, {{repeat: 5, of: [p: {options}, gap, q: {options}]}}]")
        labels = example(spec.instance, [], rng.randint(1, 4)).labels()
        assert spec.bind_tokens(**labels).shape == labels["segment"].shape
        assert len(set(labels["d"][0].tolist())) > 2  # a real tree, and no row of lone roots


def test_a_made_up_tree_keeps_to_a_bound_on_its_fields():
    spec = pg.loads("layout: [p: {tree: {enter: a, exit: b}, attrs: [a, b: {min: 1}]}]")
    labels = example(spec.instance, [], 1).labels()
    assert labels["b"].tolist() == [[1]]
    assert spec.bind_tokens(**labels).shape == (1, 1)


def test_warnings_tell_kinds_of_head_apart():
    assert not pg.loads(HEADS).check().warnings
    [warning] = pg.loads(HEADS.replace(" if far", "")).check().warnings
    assert "adds nothing" in warning.message
    blind = pg.loads(HEADS.replace("< 2", "== 1") + "self_edges: false")
    assert ["sees nothing" in warning.message for warning in blind.check().warnings] == [True]


def test_explain_names_as_many_indices_as_every_chain_crosses():
    spec = pg.loads(TURNS)
    assert spec.explain("answer[1]", "image").crossings == ("think[1, 1]", "look[1, 1]")
    spec = pg.loads(TURNS.replace("think[t, last]", "think[t]"))
    assert spec.explain("answer[1]", "image").crossings == ("think[1]", "look[1]")


def test_diff_sees_heads():
    old = pg.loads(HEADS)
    assert not pg.diff(old, pg.loads(HEADS.replace("far: 1, near: 2", "far, near, near") + "\n"))
    difference = pg.diff(old, pg.loads(HEADS.replace("near: 2", "near: 1")))
    assert difference.gained
    assert all(edge.cause.endswith("in far heads") for edge in difference.gained)
    assert all(edge.cause.endswith("in far heads") for edge in difference.lost)
    [lost] = pg.diff(old, pg.loads(HEADS.replace("< 2", "< 1"))).lost
    assert lost.cause.endswith("in near heads")


def test_diff_sees_inner_indices_and_ignores_their_names():
    old = pg.loads(TURNS)
    assert not pg.diff(old, pg.loads(TURNS.replace("[t", "[u").replace("=t]", "=u]")))
    difference = pg.diff(old, pg.loads(TURNS.replace("think[t, last]", "think[t, 0]")))
    assert [edge.example[1].span for edge in difference.gained] == ["think[0, 0]"]
    assert [edge.example[1].span for edge in difference.lost] == ["think[0, 1]"]


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("a: {attrs: [x]}]", "a: {attrs: [x: {min: 0}]}]", "~ segment a: facts changed"),
        ("a]\nlayers: [p]", "a]\nlayers: {once: [p: 4]}", "~ layers: depth any -> 4"),
        ("mix: [a, b]]", "mix: [[a, b]]]", "~ layout: order changed"),
        ("mix: [{repeat: 2, of: [a]}]]", "mix: [{repeat: 3, of: [a]}]]", "a: count changed"),
        ("mix: [a]]", "mix: [a: {advances: together}]]", "~ segment a: positions changed"),
        ("a]\nchecks: {c: a reaches a}", "a]\nchecks: {c: a reaches every a}", "a new claim"),
        (
            "a]\nchecks: {c: a reaches a}",
            "a]\nchecks: {c: a reaches a}\nbreaks: [c]",
            "now listed under 'breaks'",
        ),
    ],
)
def test_diff_lists_the_other_changes(old, new, line):
    assert line in str(pg.diff(pg.loads(f"layout: [{old}"), pg.loads(f"layout: [{new}")))


def by_head(b, h, q, k):
    return (k <= q) & ((h % 3 == 0) | (q - k < 2))


def test_audit_holds_each_head_to_its_kind():
    batch = pg.loads(HEADS).bind(text=5)
    q, k = torch.arange(5)[:, None], torch.arange(5)
    right = by_head(0, torch.arange(6)[:, None, None], q, k)[None]
    blocks = create_block_mask(by_head, 1, None, 5, 5, device="cpu")
    assert all(pg.audit(batch, mask) for mask in (right, by_head, blocks))
    assert pg.audit(batch.head("near"), right[:, 1:3])

    def found(mask, batch=batch, **options):
        audit = pg.audit(batch, mask, **options)
        return [(m.kind, m.head_kind, m.count) for m in audit.mismatches], list(audit.broken)

    assert found(k <= q) == ([("extra", "near", 6)], [])
    assert found(right[:, 1:2]) == ([("missing", "far", 6)], ["whole_past"])
    assert found(q == k, batch.head("near")) == ([("missing", "near", 4)], [])
    late_leak = lambda b, h, q, k: by_head(b, h, q, k) | (h == 4)  # noqa: E731
    assert found(late_leak, heads=6) == ([("extra", "near", 16)], ["no_future"])


def test_audit_follows_inner_indices_and_depth():
    batch = pg.loads(TURNS).bind(image=1, answer=1)
    mask = pg.dense(batch)[0, 0].clone()
    mask[batch.columns("think[1, 0]"), batch.columns("look[1, 1]")] = True
    audit = pg.audit(batch, mask)
    assert list(audit.broken) == ["in_order"]
    assert audit.broken["in_order"].witness.target.span == "look[1, 1]"

    batch = pg.loads(WINDOW).bind(text=6)
    assert list(pg.audit(batch, lambda b, h, q, k: (k <= q) & (q - k <= 2)).broken) == ["field"]
    assert not pg.audit(batch, lambda b, h, q, k: q == k).broken


class Stack(nn.Module):
    class Layer(nn.Linear):
        def forward(self, x, mask):
            heads = super().forward(x).unflatten(-1, (3, 4)).transpose(1, 2)
            mixed = scaled_dot_product_attention(heads, heads, heads, mask)
            return x + mixed.transpose(1, 2).flatten(2)

    def __init__(self, depth):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(self.Layer(12, 12) for _ in range(depth))

    def forward(self, x, mask):
        for layer in self.layers:
            x = layer(x, mask)
        return x


def outcomes(batch, mask, depth=4):
    x = torch.randn(*batch.shape, 12, generator=torch.Generator().manual_seed(0))
    return {name: each.outcome for name, each in pg.probe(batch, Stack(depth), x, mask).items()}


def test_probe_stops_at_the_depth_that_a_claim_names():
    batch = pg.loads(WINDOW).bind(text=6)
    assert outcomes(batch, pg.dense(batch)) == {"field": "holds"}
    assert outcomes(batch, torch.ones(6, 6).tril().triu(-2).bool()) == {"field": "leaks"}
    batch = pg.loads(WINDOW.replace("within 2 layers", "") + "layers: {once: [p: 2]}").bind(text=6)
    assert outcomes(batch, pg.dense(batch), depth=2) == {"field": "holds"}
    with pytest.raises(pg.BindError, match="exactly 2 layers, not 4"):
        outcomes(batch, pg.dense(batch))


def test_probe_finds_a_leak_in_one_head_and_between_inner_rounds():
    batch = pg.loads(HEADS).bind(text=4)
    mask = pg.dense(batch, heads=3).clone()
    assert outcomes(batch, mask) == {"no_future": "holds"}
    mask[0, 2, 0, 3] = True
    assert outcomes(batch, mask) == {"no_future": "leaks"}

    batch = pg.loads(TURNS).bind(image=1, answer=1)
    mask = pg.dense(batch)[0, 0].clone()
    assert outcomes(batch, mask) == {"own_turn": "holds", "in_order": "holds"}
    mask[batch.columns("think[1, 0]"), batch.columns("look[1, 1]")] = True
    assert outcomes(batch, mask) == {"own_turn": "holds", "in_order": "leaks"}


def test_an_ablation_binds_and_keeps_its_witness():
    with pytest.raises(pg.BindError, match=r"breaks: \[safe\]"):
        pg.loads(ABLATION.replace("breaks: [safe]", "")).bind(secret=2, answer=2)
    spec = pg.loads(ABLATION)
    batch = spec.bind(secret=2, answer=2)
    assert spec.check().ok
    assert spec.check()["safe"].witness.target.segment == "secret"
    assert outcomes(batch, pg.dense(batch)) == {"safe": "skipped", "no_future": "holds"}
    assert list(pg.audit(batch, torch.ones(4, 4, dtype=torch.bool)).broken) == ["no_future"]


@pytest.mark.usefixtures("scratch_folder")
def test_check_fails_if_a_listed_check_is_not_refuted():
    Path("broken.yaml").write_text(ABLATION)
    Path("mended.yaml").write_text("extends: broken\ndrop: [answer sees secret]")
    marks = {"text": "not broken as listed", "junit": "<failure", "github": "::error"}
    for form, mark in marks.items():
        broken, mended = (run("check", f"{n}.yaml", "--format", form) for n in ("broken", "mended"))
        assert (broken.exit_code, mended.exit_code) == (0, 1)
        assert "answer (token 1) sees secret" in broken.output
        assert mark in mended.output
        assert mark not in broken.output
    report = json.loads(run("check", "broken.yaml", "--strict", "--format", "json").output)
    safe = report["specs"][0]["checks"][0]
    assert (report["ok"], safe["breaks"], safe["verdict"]) == (True, True, "refuted")
    assert run("build", "broken.yaml", "secret=2", "answer=2").exit_code == 0


@pytest.mark.usefixtures("scratch_folder")
def test_the_command_line_takes_heads_and_nested_lengths():
    Path("heads.yaml").write_text(HEADS)
    q, k = torch.arange(4)[:, None], torch.arange(4)
    expected = by_head(0, torch.arange(6)[:, None, None], q, k)
    assert "--heads COUNT" in run("build", "heads.yaml", "text=4").output
    run("build", "heads.yaml", "text=4", "--heads", "6", "-o", "all.pt")
    run("build", "heads.yaml", "text=4", "--head", "near", "-o", "near.pt")
    assert pg.load_masks("all.pt")[0].equal(expected)
    assert pg.load_masks("near.pt")[0].equal(expected[1:2])
    shown = run("show", "heads.yaml", "text=4").output
    assert shown.index("far heads") < shown.index("# # # #") < shown.index("near heads")
    assert "# # # #" not in run("show", "heads.yaml", "text=4", "--head", "near").output
    assert "if far" not in run("show", "heads.yaml", "--head", "near", "--format", "dot").output
    assert "did you mean 'near'" in run("show", "heads.yaml", "--head", "naer").output

    Path("turns.yaml").write_text(TURNS)
    run("build", "turns.yaml", "image=2", "image=3", "answer=1", "-o", "turns.pt")
    assert pg.load_masks("turns.pt").equal(pg.dense(pg.loads(TURNS).bind(image=[2, 3], answer=1)))
    Path("leak.yaml").write_text("extends: turns\nrules: ['think[1, 0] sees look[1, 1]']")
    report = json.loads(run("check", "leak.yaml", "--format", "json").output)
    witness = report["specs"][0]["checks"][1]["witness"]
    assert (witness["indices"], witness["target"]["indices"]) == ({"t": 1, "i": 0}, [1, 1])


def test_pictures_show_each_kind_of_head_and_inner_indices():
    svg = pg.draw(pg.loads(HEADS)).svg()
    assert "far heads" in svg
    assert "near heads" in svg
    assert "far heads" not in pg.draw(pg.loads(HEADS).bind(text=4).head("near"), blocks=2).svg()
    assert "look[1, 1]" in pg.draw(pg.loads(TURNS).bind(image=2, answer=1)).svg()
    assert "7 x 7" in pg.draw(pg.loads("layout: [head, tail: 2]"), head=5).svg()
    nodes = flow_diagram(pg.loads(TURNS, turns=7, pairs=8).instance, MaskKind()).nodes
    assert [name for name, is_folded in nodes.items() if is_folded] == [
        "look, think [0, 2 to 5]",
        "look, think [1, 2 to 5]",
        "image, look, think, answer [2 to 4]",
        "look, think [5, 2 to 5]",
        "look, think [6, 2 to 5]",
    ]
