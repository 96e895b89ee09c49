"""The claims of the nested, tree and per-head specs say something: a small fault refutes each."""

import pytest
import yaml

import perceive_graph as pg
from tests.support.oracle import Oracle, bundled
from tests.support.soundness import witness_document

MORE_EDGES = [
    ("perceive_dialogue", "answer[t] sees look[t, last]", "bottleneck"),
    ("perceive_dialogue", "look[t] sees image[t+1]", "no_future"),
    ("perceive_dialogue", "question[t] sees think[t]", "clean_question"),
    ("tool_chat", "header[t] sees tool[t-1]", "current_results"),
    ("tool_chat", "user[t] sees tool[t-1]", "through_replies"),
    ("multi_camera", "wrist[t] sees wrist[t - window]", "bounded_cache"),
    ("multi_camera", "state[t] sees state[t - window]", "receptive_field"),
    ("parallel_paths", "branch[t, i] sees branch[t, i-1]", "branches_apart"),
    ("prefix_tree", "node sees node where key.pos == query.pos - 1", "only_ancestors"),
    ("streaming_heads", "text sees text where key.pos < sinks if streaming", "no_future"),
]


def assert_refuted(written, check):
    result = pg.loads(yaml.safe_dump(written, sort_keys=False)).check(warnings=False)[check]
    assert result.verdict == "refuted"
    params, tokens, spans = witness_document(result.witness)
    oracle = Oracle(written, **params)
    assert oracle.admits(tokens, spans)
    assert oracle.violations(written["checks"], tokens, spans) >= {check}


def with_only(name, check):
    written = bundled(name)
    return written | {"checks": {check: written["checks"][check]}}


@pytest.mark.parametrize(("name", "rule", "check"), MORE_EDGES)
def test_a_further_rule_is_caught(name, rule, check):
    written = with_only(name, check)
    written["rules"].append(rule)
    assert_refuted(written, check)


@pytest.mark.parametrize(
    ("name", "rule", "check"),
    [
        ("perceive_dialogue", "answer[t] sees think[<=t]", "grounded"),
        ("tool_chat", "tool[t], reply[t] sees tool[t] causally", "results_arrive"),
        ("parallel_paths", "prompt, merge sees all causally", "all_merge"),
        ("streaming_heads", "text sees text causally if retrieval", "whole_past"),
    ],
)
def test_a_missing_rule_is_caught(name, rule, check):
    written = with_only(name, check)
    written["rules"].remove(rule)
    assert_refuted(written, check)


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("prefix_tree", "only_ancestors"),
        ("draft_tree", "only_ancestors"),
        ("draft_tree", "every_ancestor"),
    ],
)
def test_the_claims_on_ancestors_rest_on_the_tree_fact(name, check):
    written = with_only(name, check)
    del written["layout"][-1]["node"]["tree"]
    assert_refuted(written, check)


def test_without_a_header_a_reply_is_sampled_from_an_old_result():
    written = with_only("tool_chat", "through_replies")
    written["checks"]["through_replies"] = "assistant[t] never reaches tool[<t] except via reply"
    assert pg.loads(yaml.safe_dump(written, sort_keys=False)).check(warnings=False).ok
    written["layout"][1]["of"] = [
        "user",
        {"mix": ["tool", "header", {"assistant": {"generated": True}}]},
    ]
    assert_refuted(written, "through_replies")
