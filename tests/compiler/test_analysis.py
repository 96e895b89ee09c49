"""Graphs, warnings, explanations and differences."""

import networkx as nx
import pytest

import perceive_graph as pg
from tests.support.oracle import Oracle
from tests.support.random_specs import RandomSpec, random_params


def test_the_graph_has_a_node_per_span_and_a_rule_per_edge():
    graph = pg.load("perceive_deliberate", pairs=2).graph()
    assert list(graph) == [
        "prompt",
        "question",
        "look[0]",
        "think[0]",
        "look[1]",
        "think[1]",
        "answer",
    ]
    assert set(graph["look[1]"]) == {"prompt", "question", "think[0]"}
    edge = graph.edges["look[1]", "think[0]"]
    assert (edge["rule"], edge["line"]) == ("look[i] sees think[i-1] if chain_links", 12)
    assert nx.shortest_path_length(graph, "answer", "prompt") == 3


def test_the_dag_merges_cycles_and_open_counts_give_segments():
    spec = pg.loads("layout: [a, mix: [b, c]]\nrules: [b sees c, c sees all causally]")
    assert set(spec.graph().edges) == {("b", "c"), ("c", "a"), ("c", "b"), ("c", "c")}
    dag = spec.dag()
    assert nx.is_directed_acyclic_graph(dag)
    assert [dag.nodes[node]["members"] for node in nx.topological_sort(dag)] == [{"b", "c"}, {"a"}]


def test_the_graph_leaves_out_edges_that_positions_rule_out():
    rule = "a sees a causally where key.pos > query.pos - 3"
    text = f"layout: [{{repeat: 4, of: [a: 2]}}]\nrules: [{rule}]"
    assert set(pg.loads(text).graph()["a[3]"]) == {"a[2]", "a[3]"}


def test_a_graph_past_the_limit_is_refused():
    with pytest.raises(pg.SpecError, match="too many"):
        pg.load("transition_conditioned", pairs=100_000).graph()


@pytest.mark.parametrize("seed", range(30))
def test_the_graph_holds_every_edge_of_the_oracle(seed):
    generator = RandomSpec(seed)
    params = random_params(generator.rng)
    oracle, graph = Oracle(generator.spec, **params), generator.load(**params).graph()
    node = {(facts["segment"], facts["index"]): name for name, facts in graph.nodes(data=True)}
    spans = oracle.random_spans(generator.rng)
    tokens = [token for span in spans for token in oracle.random_span(generator.rng, *span)]
    names = [node.get((t.segment, t.index)) or node[t.segment, None] for t in tokens]
    for row, seen in enumerate(oracle.mask(tokens)):
        assert all(
            graph.has_edge(names[row], names[k]) for k in range(len(seen)) if seen[k] and k != row
        )


TIDY = """\
params: {debug: false}
layout: [a, b: 1, c: {generated: true}]
checks: {narrow: c never reaches a except via b if not debug}
rules:
- a sees a causally
- b sees a
- c sees b, c causally
- c sees a if debug
"""


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (TIDY + "- a sees c causally", 9, "never matches"),
        (TIDY + "- c sees b[1]", 9, "never matches"),
        (TIDY + "- b sees a where key.pos < 3", 9, "adds nothing"),
        (TIDY + "- b sees a", 9, "adds nothing"),
        (TIDY + "- b sees b", 9, "adds nothing"),
        (
            TIDY.replace("via b if not debug", "via b if debug")
            .replace("- c sees a if debug", "")
            .replace("b sees a", "b sees a if not debug"),
            3,
            "no chain to guard",
        ),
        (TIDY.replace("[a,", "[z, a,") + "- z sees z", 2, "no generated token depends on z"),
        (TIDY.replace("- a sees a causally", ""), 2, "no rule lets 'a' see anything"),
        (TIDY + "self_edges: false", 2, "a row of 'b' sees nothing"),
    ],
)
def test_warnings(text, line, message):
    [warning] = pg.loads(text).check().warnings
    assert message in warning.message
    assert warning.place.line == line


def test_a_tidy_spec_has_no_warnings():
    assert pg.loads(TIDY).check().warnings == ()


def test_idle_spans_are_named_one_by_one():
    messages = [warning.message for warning in pg.load("final_pair_only", pairs=3).check().warnings]
    assert "no generated token depends on think[0], think[1] with pairs=3" in messages


def test_explain_gives_the_fewest_layers_and_the_spans_crossed():
    found = pg.load("transition_conditioned").explain("answer", "image")
    assert (found.reaches, found.layers, found.is_fewest) == (True, 3, True)
    assert found.crossings == ("think[3]", "look")


def test_explain_follows_a_long_chain():
    found = pg.load("local_visual_chain", pairs=8).explain("think[last]", "question")
    assert (found.layers, len(found.crossings)) == (16, 15)


def test_explain_points_to_other_params_and_to_sampling():
    found = pg.load("perceive_deliberate", chain_links=False).explain("look[1]", "look[0]")
    assert (found.reaches, found.elsewhere) == (False, None)
    assert (
        pg.loads(TIDY.replace("b sees a", "a sees a")).explain("c", "a").elsewhere.params["debug"]
    )
    assert "only through sampling" in str(pg.load("perceive_base").explain("answer", "think"))


def test_a_rewording_is_no_difference():
    reworded = TIDY.replace(
        "c sees b, c causally", "c sees b\n- c sees c where key.pos <= query.pos"
    )
    assert not pg.diff(pg.loads(TIDY), pg.loads(reworded.replace("narrow", "renamed")))


def test_diff_finds_an_edge_that_the_defaults_hide():
    added = "extends: perceive_deliberate\nrules:\n- answer sees look[>=9]"
    old, new = pg.load("perceive_deliberate"), pg.loads(added)
    difference = pg.diff(old, new)
    [edge], [verdicts] = difference.gained, difference.verdicts
    assert (edge.query, edge.key, edge.params["pairs"], difference.lost) == (
        "answer",
        "look",
        10,
        (),
    )
    assert (verdicts.name, verdicts.old.verdict, verdicts.new.verdict) == (
        "bottleneck",
        "proved",
        "refuted",
    )
    assert pg.diff(new, old).lost == difference.gained


def test_diff_tries_a_dropped_check_on_the_new_spec():
    new = pg.loads("extends: perceive_deliberate\ndrop: [bottleneck]\nrules: [answer sees look]")
    assert "bottleneck: proved -> refuted (no longer claimed)" in str(
        pg.diff(pg.load("perceive_deliberate"), new)
    )


def test_diff_reports_params_layout_layers_and_self_edges():
    old = pg.loads(TIDY)
    changed = TIDY.replace("debug: false", "debug: true").replace("b: 1", "b: 2, d")
    settings = pg.diff(old, pg.loads(changed)).settings
    assert {"param debug: value false -> true", "segment d added"} < set(settings)
    assert [(e.query, e.key) for e in pg.diff(old, pg.loads(TIDY + "self_edges: false")).lost] == [
        ("b", "b")
    ]
    layered = pg.loads(TIDY.replace("b sees a", "b sees a if far") + "layers: [near, far]")
    [edge] = pg.diff(old, layered).lost
    assert edge.cause.endswith("in near layers")
