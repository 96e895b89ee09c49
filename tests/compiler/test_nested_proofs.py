"""Verdicts on nested layouts, facts, heads, limited depth and `breaks`, held to the oracle."""

import itertools

import networkx as nx
import pytest
import yaml

import perceive_graph as pg
from perceive_graph.compiler.solver.solver import Solver
from tests.support.oracle import Oracle, Token
from tests.support.soundness import witness_document

TURNS = """
params: {pairs: {default: 2, min: 1}}
layout:
  - repeat: any
    of: [question: {min: 1}, {repeat: pairs, of: [look: 1, think: 1]}, answer: {min: 1}]
rules:
  - question[t] sees answer[t-1]
  - look[t, i] sees question[t], think[t, i-1]
  - think[t, i] sees look[t, i]
  - answer[t] sees think[t, last]
"""
CHAT = """
layout:
  - repeat: any
    of: [user: 1, mix: [tool: 2, [header: 1, reply: {generated: true}]]]
rules:
  - header, reply sees header, reply causally
  - tool[t, i] sees tool[t, i-1]
"""
WINDOW = """
params: {window: {default: 4, min: 2}, depth: {default: 3, min: 1}}
layout: [text: {generated: true}]
rules:
  - text sees text causally where query.pos - key.pos < window
"""
SINKS = WINDOW + "  - text sees text causally where key.pos < 4\n"
TWO_WINDOWS = """
layout: [text]
layers: [short: 2, long: 1]
rules:
  - text sees text causally where key.pos >= query.pos - 2 if short
  - text sees text causally where key.pos >= query.pos - 5 if long
"""
STAGES = """
layout: [a: 1, b: 1, c: 1, d: 1, e: 1]
layers: {once: [early: 16, late: 16]}
rules:
  - b sees a if late
  - c sees b if early
  - d sees b if late
  - e sees c if late
"""
# The only chain from `out` to `secret` comes to `word` twice: at the bottom, and from the top.
RETURN = """
layout: [secret: 1, before: 1, word: {length: 1, generated: true}, out: 1]
layers: {once: [low, high]}
rules:
  - out sees word if low
  - word sees secret if low
  - before sees word if high
"""
HEADS = """
layout: [a: 1, b: 1, c: 1]
heads: [wide, slim]
rules: [b sees a if wide, c sees b if slim]
"""
FRAMES = """
params: {side: {default: 3, min: 1}, gap: 50}
layout:
  - repeat: any
    of:
      - patch:
          attrs:
            x: {min: 1, max: side}
            time: {min: 7, rising: true}
            camera: {min: 2, per: span}
rules:
  - patch sees patch where key.time < query.time
  - patch sees patch causally where key.camera != query.camera
"""
TREE = """
layout: [node: {attrs: [end, depth], tree: {enter: pos, exit: end, depth: depth}}]
rules: [node sees node causally where key.end >= query.end]
"""

NEVER, BACK = "text never reaches text", "query.pos - key.pos"
CLAIMS = [
    (TURNS, "answer[t] never reaches question[t] except via look[t, 0]", "refuted"),
    (TURNS, "answer[t] never reaches question[t] except via think[t, last]", "proved"),
    (TURNS, "answer[t] never reaches question[t] except via look[t]", "proved"),
    (TURNS, "look[t, i] never reaches think[t, >=i], think[>t]", "proved"),
    (TURNS, "look[t, i] never reaches think[*, >=i]", "refuted"),
    (TURNS, "think[t, i] reaches look[t, 0]", "proved"),
    (TURNS, "think[t, i] reaches every look[t, <=i]", "proved"),
    (TURNS, "think[t, i] reaches every look[t]", "refuted"),
    (TURNS, "answer[t] reaches every question[t] within 3 layers", "proved"),
    (TURNS, "answer[t] reaches every question[t] within 2 layers", "refuted"),
    (TURNS, "think[3, 5] never sees look where key.pos == 53", "refuted"),
    (TURNS, "think[3, 5] never sees look where key.pos < 53", "proved"),
    (CHAT, "reply never reaches tool, user", "proved"),
    (CHAT, "tool[t, last] reaches every tool[t, 0] where key.index[1] < query.index[1]", "proved"),
    (CHAT, "tool[t, last] never sees tool[t, <last - 1]", "proved"),
    (CHAT, "header[2, last] never sees reply[0, 3]", "refuted"),
    (CHAT, f"tool[0, 1] never sees tool where {BACK} > 9", "refuted"),
    (WINDOW, f"{NEVER} within 32 layers where {BACK} > 32 * (window - 1)", "proved"),
    (WINDOW, f"{NEVER} within 32 layers where {BACK} >= 32 * (window - 1)", "refuted"),
    (WINDOW, f"{NEVER} within depth layers where {BACK} > depth * (window - 1)", "proved"),
    (WINDOW, f"{NEVER} within 0 layers", "proved"),
    (WINDOW, "text reaches every text where key.pos < query.pos", "proved"),
    (
        WINDOW,
        f"text reaches every text within 2 layers where 0 < {BACK} <= 2 * (window - 1)",
        "proved",
    ),
    (WINDOW, f"text reaches every text within 2 layers where 0 < {BACK} < 2 * window", "refuted"),
    (SINKS, f"{NEVER} within 24 layers where 4 <= key.pos < query.pos - 24 * window", "proved"),
    (SINKS, f"{NEVER} within 24 layers where 3 <= key.pos < query.pos - 24 * window", "refuted"),
    (TWO_WINDOWS, f"{NEVER} within 20 layers where {BACK} > 14 * 2 + 6 * 5", "proved"),
    (TWO_WINDOWS, f"{NEVER} within 20 layers where {BACK} == 14 * 2 + 6 * 5", "refuted"),
    (TWO_WINDOWS, f"{NEVER} within 2 layers where {BACK} > 4", "proved"),
    (STAGES, "c never reaches a", "proved"),
    (STAGES, "e never reaches a", "proved"),
    (STAGES, "d never reaches a", "refuted"),
    (STAGES, "d never reaches a within 17 layers", "proved"),
    (STAGES, "c reaches a", "refuted"),
    (STAGES, "c reaches a within 99 layers", "refuted"),
    (STAGES, "e reaches b", "proved"),
    (
        STAGES.replace("{once: [early: 16, late: 16]}", "[early, late]"),
        "c never reaches a",
        "refuted",
    ),
    (RETURN, "out never reaches secret", "refuted"),
    (RETURN, "out never reaches secret within 2 layers", "proved"),
    (HEADS, "c never reaches a", "refuted"),
    (HEADS, "c reaches a within 2 layers", "proved"),
    (FRAMES, "patch never reaches later patch", "proved"),
    (FRAMES.replace(", rising: true", ""), "patch never reaches later patch", "refuted"),
    (FRAMES, "patch[t] never sees patch[t] where key.time == query.time", "proved"),
    (FRAMES, f"patch[3] never sees patch[0] where {BACK} > 50 + gap", "refuted"),
    (TREE, "node never reaches node where key.depth >= query.depth", "proved"),
    (TREE, f"node never sees node where {BACK} > 100", "refuted"),
]


@pytest.mark.parametrize(("text", "claim", "verdict"), CLAIMS, ids=[each[1] for each in CLAIMS])
def test_verdict(text, claim, verdict):
    result = pg.loads(text).check(claim)[claim]
    assert result.verdict == verdict
    if verdict == "refuted":
        params, tokens, spans = witness_document(result.witness)
        oracle = Oracle(yaml.safe_load(text), **params)
        assert result.witness.replayed
        assert oracle.admits(tokens, spans)
        assert oracle.violations({"claim": claim}, tokens, spans)


def witness_of(text, claim):
    return pg.loads(text).check(claim)[claim].witness


def test_a_witness_names_layers_and_may_return_to_a_token():
    witness = witness_of(RETURN, "out never reaches secret")
    assert [token.span for token in witness.chain] == ["out", "word", "before", "word", "secret"]
    assert [hop.layer for hop in witness.hops] == [0, None, 1, 0]
    assert "in layer 1 by 'before sees word if high'" in str(witness)


def test_a_witness_names_each_index():
    witness = witness_of(TURNS, "look[t, i] never sees think[t, <i] if t > 1 and i > 2")
    assert witness.indices == {"t": 2, "i": 3}
    assert witness.params == {"pairs": 4}
    assert (witness.source.span, witness.target.indices) == ("look[2, 3]", (2, 2))


def test_a_witness_shows_a_last_round_that_could_be_empty():
    text = "{layout: [{repeat: any, of: [mix: [a: 1, b: 1]]}], rules: [a sees b]}"
    witness = witness_of(text, "a[<last] never sees b")
    assert witness.source.index < max(span.number for span in witness.sequence)


def test_a_batch_is_searched_for_every_pair_of_indices():
    spec = pg.loads(TURNS + "checks: {own: 'look[t, i] never sees think[t, <i-1], think[<t, i]'}")
    batch = spec.bind(question=[1, 1, 1], look=1, think=1, answer=1)
    mask = pg.dense(batch)[0, 0].clone()
    assert not pg.audit(batch, mask).broken
    mask[15, 10] = True
    assert pg.audit(batch, mask).broken["own"].witness.indices == {"t": 2, "i": 1}


@pytest.mark.parametrize(("claim", "passes"), [("c never sees b", True), ("c never sees a", False)])
def test_a_check_under_breaks_passes_only_if_it_is_refuted(claim, passes):
    report = pg.loads(f"{HEADS}checks: {{own: {claim}}}\nbreaks: [own]").check()
    assert report.ok == passes == (not report["own"].fails(strict=True))
    assert ("on purpose" if passes else "must be refuted") in str(report["own"])


def test_the_graph_of_nested_spans_has_the_oracles_edges():
    text = TURNS.replace("repeat: any", "repeat: 3")
    spans = []
    for turn in range(3):
        pairs = [(name, (turn, pair)) for pair in range(2) for name in ("look", "think")]
        spans += [("question", turn), *pairs, ("answer", turn)]
    mask = Oracle(yaml.safe_load(text)).mask([Token(*span) for span in spans])
    names = [f"{name}[{str(index).strip('()')}]" for name, index in spans]
    cells = itertools.permutations(range(len(spans)), 2)
    spec = pg.loads(text)
    assert list(spec.graph()) == names
    assert set(spec.graph().edges) == {(names[q], names[k]) for q, k in cells if mask[q][k]}
    assert spec.graph().nodes["look[2, 1]"]["indices"] == (2, 1)
    assert len(spec.dag()) == len(names)
    assert nx.is_directed_acyclic_graph(spec.dag())


def test_a_segment_of_open_count_stands_among_the_spans_around_it():
    graph = pg.loads("""
        layout: [first, {repeat: 2, of: [head: 1, mix: [body]]}]
        rules: [all sees all causally]
    """).graph()
    assert list(graph) == ["first", "head[0]", "body", "head[1]"]
    assert set(graph["body"]) == set(graph)
    assert set(graph["head[0]"]) == {"first"}
    assert set(graph["head[1]"]) == {"first", "head[0]", "body"}


def test_a_proof_takes_as_many_questions_at_any_count():
    def questions(pairs):
        spec, before = pg.load("perceive_dialogue", pairs=pairs), Solver.questions_asked
        assert all(spec.check(check.text).ok for check in spec.definition.checks)
        return Solver.questions_asked - before

    assert questions(1_000_000) < 2 * questions(4)
