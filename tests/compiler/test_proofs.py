import pytest
import torch
import yaml

import perceive_graph as pg
from perceive_graph.compiler.language.inheritance import bundled
from perceive_graph.compiler.solver import solver

PAIRS = [{"repeat": "n", "of": [{"look": 1}, {"think": 1}]}]
CHAIN = ["look[i] sees think[i-1]", "think[i] sees look[i]"]
ANSWER = {"answer": {"generated": True}}
MIXED = [{"mix": ["text", "image"]}]


def spec_of(layout, rules, claim, params=None, **keys):
    params = {"n": {"default": 4, "min": 1}, **(params or {})}
    spec = {"params": params, "layout": layout, "rules": rules, "checks": {"claim": claim}, **keys}
    return pg.loads(yaml.safe_dump(spec, sort_keys=False))


def result_of(*arguments, **keys):
    return spec_of(*arguments, **keys).check(warnings=False)["claim"]


@pytest.mark.parametrize("name", bundled())
def test_every_bundled_check_is_proved(name):
    assert {result.verdict for result in pg.load(name).check().values()} == {"proved"}


@pytest.mark.parametrize(
    ("layout", "rules", "claim"),
    [
        (PAIRS, CHAIN, "look[i] never reaches think[>=i]"),
        (PAIRS, CHAIN, "think[i] never reaches think[<i] except via look[i]"),
        (PAIRS, CHAIN, "think[last] never reaches look[0] except via look[1] if n > 2"),
        (PAIRS, CHAIN, "think[i] reaches look[0]"),
        (PAIRS, CHAIN, "think[i] reaches look[0] within 2 * i + 1 layers"),
        (PAIRS, CHAIN, "think[i] reaches think[i-5] within 10 layers"),
        (PAIRS, ["look[i] sees look[i-2]"], "look[i] never reaches look[i-5]"),
        (PAIRS, ["look[i] sees look[i-2]"], "look[2 * i] reaches look[0]"),
        (
            ["prompt", {"repeat": "any", "of": ["branch"]}],
            ["branch[i] sees prompt, branch[i] causally"],
            "branch[i] never reaches branch[!=i]",
        ),
        ([{"a": {"tags": ["t"]}}], ["a.t sees a", "a sees a.!t"], "a.!t never reaches a.t"),
        (
            MIXED,
            ["all sees all causally", "image[i] sees image[i]"],
            "all never reaches later text",
        ),
        (
            ["a"],
            ["a sees a causally where key.pos >= query.pos - 1"],
            "a reaches a where key.pos == 0",
        ),
        (
            ["a"],
            ["a sees a where key.pos // n == query.pos // n"],
            "a never reaches a where key.pos // n != query.pos // n",
        ),
        (["secret", {"gap": 1}, ANSWER], [], "answer never reaches secret"),
        (["secret", ANSWER], [], "answer never sees secret"),
    ],
)
def test_true_claims_are_proved(layout, rules, claim):
    assert result_of(layout, rules, claim).verdict == "proved"


@pytest.mark.parametrize("name", ["transition_conditioned", "local_visual_chain"])
def test_a_large_count_is_proved_like_a_small_one(name):
    report = pg.load(name, pairs=1_000_000).check()
    assert {result.verdict for result in report.values()} == {"proved"}


@pytest.mark.parametrize("index", [8, 5000])
def test_a_leak_that_starts_at_a_high_index(index):
    rules = [f"think[>={index}] sees prompt"]
    witness = result_of(["prompt", *PAIRS], rules, "think never reaches prompt").witness
    assert (witness.params["n"], witness.source.index) == (index + 1, index)


def test_a_leak_behind_a_flag_that_is_off():
    spec = spec_of(["a", "b"], ["b sees a if debug"], "b never reaches a", {"debug": False})
    assert spec.check()["claim"].witness.params == {"n": 4, "debug": True}
    assert not spec.check()
    assert spec.with_params(debug=False).check()["claim"].verdict == "proved"
    assert not pg.dense(spec.bind(a=1, b=1))[0, 0, 1, 0]
    with pytest.raises(pg.BindError, match=r"(?s)a check fails.*'b sees a if debug' at <spec>:"):
        spec.with_params(debug=True).bind(a=1, b=1)


def test_proofs_are_not_carried_to_other_values_of_a_fixed_param():
    spec = spec_of(["a", "b"], ["b sees a if debug"], "b never reaches a", {"debug": False})
    safe = spec.with_params(debug=False)
    assert safe.check().ok
    assert not safe.with_params(debug=True).check().ok


def test_a_leak_that_needs_an_order_of_spans():
    layout = [{"mix": ["a", "b", "c"]}]
    rules = ["a sees b[1] causally", "b sees c causally"]
    witness = result_of(layout, rules, "a never reaches c").witness
    assert [span.name for span in witness.sequence if span.length] == ["c[0]", "b[1]", "a[0]"]


def test_a_leak_through_sampling():
    witness = result_of(["secret", "gap", ANSWER], [], "answer never reaches secret").witness
    assert [hop.kind for hop in witness.hops] == ["sampling"]
    assert [span.length for span in witness.sequence] == [1, 0, 1]


def test_a_leak_too_deep_to_unroll():
    witness = result_of(PAIRS, CHAIN, "think[40] never reaches look[0]").witness
    assert len(witness.hops) == 81


def test_a_via_that_holds_only_part_of_a_segment_stops_only_that_part():
    layout = ["a", {"b": {"tags": ["t"]}}, "c"]
    result = result_of(layout, ["c sees b", "b sees a"], "c never reaches a except via b.t")
    assert result.witness.chain[1].fields == {"t": False}


def test_the_ends_of_a_chain_are_not_inside_it():
    assert result_of(["a", "b"], ["b sees a"], "b never reaches a except via a, b").witness


def test_a_positive_claim_fails_where_a_span_may_be_empty():
    rules, claim = ["c sees b", "b sees a"], "c reaches a"
    assert result_of(["a", {"b": {"min": 1}}, "c"], rules, claim).verdict == "proved"
    witness = result_of(["a", "b", "c"], rules, claim).witness
    assert ([span.length for span in witness.sequence], witness.hops) == ([1, 0, 1], ())


def test_a_depth_limit_fails_at_the_first_count_past_it():
    result = result_of(PAIRS, CHAIN, "think[last] reaches look[0] within 27 layers")
    assert result.witness.params == {"n": 15}


@pytest.mark.parametrize(
    ("layers", "depth", "verdict"),
    [
        (["near", "far"], 2, "proved"),
        (["far", "near"], 2, "refuted"),
        (["far", "near"], 3, "proved"),
        ([{"near": 5}, "far"], 5, "refuted"),
    ],
)
def test_hops_wait_for_their_kind_of_layer(layers, depth, verdict):
    rules = ["c sees b if far", "b sees a if near"]
    claim = f"c reaches a within {depth} layers"
    assert result_of(["a", {"b": 1}, "c"], rules, claim, layers=layers).verdict == verdict


def test_never_speaks_of_the_whole_stack():
    rules = ["c sees b if far", "b sees a if near"]
    assert result_of(["a", "b", "c"], rules, "c never reaches a", layers=["far", "near"]).witness


def test_a_witness_reads_as_a_story_and_is_on_the_real_mask():
    claim = "checks:\n  no_text: look[>0] never reaches prompt.!visual except via look, think"
    spec = pg.loads(f"extends: transition_conditioned\n{claim}", chain_links=False)
    story = str(spec.check()["no_text"].witness).splitlines()
    assert story[:2] == [
        "with pairs=2, question_pairs=1, chain_links=false, late_visual=true",
        "in the sequence prompt x2, look[0] x1, think[0] x1, look[1] x1, think[1] x1",
    ]
    assert story[2].startswith("1. look[1] (token 4) sees prompt (token 1, visual) by 'look[>0]")
    assert story[3].startswith("2. prompt (token 1, visual) sees prompt (token 0, not visual)")
    sound = pg.load("transition_conditioned", pairs=2, chain_links=False)
    mask = pg.dense(sound.bind(prompt=2, question=0, answer=0, visual=torch.tensor([[0, 1]])))[0, 0]
    assert (mask[4, 1].item(), mask[1, 0].item(), mask[4, 0].item()) == (True, True, False)


@pytest.mark.parametrize("claim", ["look[i] never reaches think[>=i]", "think[i] reaches look[0]"])
def test_a_solver_that_gives_up_proves_nothing(claim, monkeypatch):
    answer = solver.Solver._ask
    monkeypatch.setattr(solver.Solver, "_ask", lambda *a: answer(*a).replace("unsat", "unknown"))
    assert result_of(PAIRS, CHAIN, claim).verdict == "bounded"


def test_an_unknown_check_is_a_key_error_with_a_spelling():
    with pytest.raises(KeyError, match="did you mean 'bottleneck'"):
        pg.load("perceive_deliberate").check()["botleneck"]
