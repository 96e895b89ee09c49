"""Nested layouts, facts, heads and stronger claims: what their text means, and what is refused."""

import itertools
import json
import random

import jsonschema
import pytest
import yaml

import perceive_graph as pg
from perceive_graph.compiler.ir.expr import evaluate
from perceive_graph.compiler.language.inheritance import bundled
from perceive_graph.compiler.language.loader import read_file, read_text
from perceive_graph.compiler.language.schema import json_schema

NESTED = """\
params: {pairs: {default: 2, min: 1}, side: {default: 4, min: 1}, shade: 1}
layers: {once: [early: 2, late]}
heads: [wide, narrow: 3]
layout:
  - system: {tags: {late_tag: {per: span}}, attrs: [shade, x: {min: 0, max: side - 1}]}
  - repeat: any
    of:
      - image: {attrs: [end, depth], tree: {enter: pos, exit: end, depth: depth}}
      - {repeat: pairs, of: [look: {advances: together}, think]}
      - mix: [tool, [header, reply]]
"""


@pytest.mark.parametrize(
    ("text", "message", "underlined"),
    [
        ("rules: ['image[t, i] sees system']", "'image' has 1 index", "i"),
        ("rules: ['look[t, i, j] sees system']", "'look' has 2 indices", "j"),
        ("rules: ['look sees image[t]']", "unknown param or index name 't'", "t"),
        ("rules: ['look[t] sees image where key.pos < s']", "alone as an index on the left", "s"),
        ("rules: ['look[t], system sees image[t]']", "write 'system[t]' here", "system"),
        ("rules: ['look[t, i], think[t] sees look[t, i]']", "write 'think[*, i]'", "think[t]"),
        ("rules: ['look[t, i], think[i] sees system']", "write 'think[*, i]'", "think[i]"),
        ("rules: ['look[pairz] sees system']", "did you mean 'pairs'", "pairz"),
        ("rules: ['look[wide] sees system']", "cannot name an index", "wide"),
        ("rules: ['reply[t] sees tool[t, last]']", "only where params fix the count", None),
        ("rules: ['look sees look where key.index[2] == 0']", "is index[1]", "key.index[2]"),
        ("rules: ['look sees look where key.pos[1] == 0']", "only 'index'", "key.pos[1]"),
        ("rules: ['look sees look where index[1] == 0']", "write key.index[1]", "index[1]"),
        ("rules: ['look sees look where min(key.pos) == 0']", "two or more values", "min"),
        (
            "rules: ['look sees look where 1 < key.pos * query.pos']",
            "rearrange",
            "key.pos * query.pos",
        ),
        ("rules: ['look sees look where (key.pos - query.pos) % 3 == 1']", "rearrange", None),
        ("rules: ['look sees look where side * abs(key.pos - query.pos) < 3']", "rearrange", None),
        ("rules: ['look sees look & think']", "narrow a selector with a tag", "&"),
        ("checks: {c: look never sees look if narrow}", "only a rule can test", "narrow"),
        ("checks: {c: look never reaches tool within 2 layers except via reply}", "before", None),
        ("groups: {g: system where shade == 1}", "write token.shade", "shade"),
        ("groups: {g: all where x == 1}", "declared by every segment", "x"),
        ("groups: {g: look where offset == i}", "'i' has a meaning only", "i"),
        ("groups: {g: look where 4 // offset == 1}", "can be 0", "offset"),
        ("checks: {tight: look never sees tool}\nbreaks: [tihgt]", "mean 'tight'", "tihgt"),
    ],
)
def test_mistakes_are_named_and_placed(text, message, underlined):
    with pytest.raises(pg.SpecError) as caught:
        pg.loads(NESTED + text)
    [problem] = caught.value.problems
    assert message in problem.message
    place = problem.place
    assert underlined in (None, place.excerpt[place.column - 1 :][: place.width])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layout: [" + "{mix: [[" * 5 + "a" + "]]}" * 5 + "]", "at most 4 deep"),
        ("layout: [mix: [[[a]]]]", "expected a segment, a repeat or a mix"),
        ("layout: [mix: [a, [b, a]]]", "already declared"),
        ("layout: [mix: [{repeat: 2, off: [a]}]]", "did you mean 'of'"),
        ("layout: [mix: [{repeat: -1, of: [a]}]]", "a repeat count must lie between"),
        ("layout: [a: {attrs: {x: {rsing: true}}}]", "did you mean 'rising'"),
        ("layout: [a: {attrs: {x: {per: token}}}]", "expected 'span'"),
        ("layout: [a: {tags: {x: {min: 0}}}]", "unknown key 'min'"),
        ("layout: [a: {attrs: {x: {min: 3, max: 2}}}]", "above its max"),
        ("layout: [a: {attrs: [x], tree: {enter: x}}]", "'exit' is missing"),
        ("layout: [a: {attrs: [x], tree: {enter: x, exit: pos}}]", "unknown attr 'pos'"),
        ("layout: [a: {attrs: [x], tree: {enter: x, exit: x}}]", "already has a part"),
        ("layout: [tree: {lenght: 3}]", "did you mean 'length'"),
        ("layout: [a: {advances: together}]", "has just one"),
        ("layout: [mix: [a: {positions: 'span.index[1]'}]]", "no index[1]"),
        ("layout: [a]\nlayers: {once: []}", "must not be empty"),
        ("layout: [a]\nlayers: [x]\nheads: [x]", "already declared"),
        ("layout: [a]\nheads: {once: [x]}", "a list of kinds"),
    ],
)
def test_bad_layouts_and_patterns(text, message):
    with pytest.raises(pg.SpecError) as caught:
        pg.loads(text)
    assert message in str(caught.value)
    assert caught.value.problems[0].place


def test_the_error_for_an_ampersand_does_not_lead_to_a_union():
    with pytest.raises(pg.SpecError) as caught:
        pg.loads("{layout: [a, b], rules: [a sees a & b]}")
    assert "and" not in caught.value.problems[0].message.replace("'", " ").split()


NEW_WORDS = ["every", "heads", "abs", "once", "t", "breaks", "tree", "rising", "per", "token"]
NAMED = {
    "segment": "layout: [NAME, b]\nrules: [b sees NAME, NAME sees NAME where key.pos < 2]\n"
    "checks:\n  c: b reaches NAME\n  d: b reaches NAME within 1 layer\n"
    "  e: b reaches NAME except b\n  f: b reaches NAME, b\n  g: b reaches NAME if true\n"
    "  h: b reaches NAME where key.pos > 0\n  j: b reaches NAME[0]",
    "param": "params: {NAME: 1}\nlayout: [{repeat: 3, of: [a]}]\n"
    "rules: ['a[NAME] sees a[NAME + 1] where key.offset < NAME if NAME']",
    "attr": "layout: [a: {attrs: [NAME]}]\nrules: [a sees a where key.NAME < query.NAME]",
    "group": "layout: [a, b]\ngroups: {NAME: a}\nrules: [b sees NAME]\nchecks: {c: b reaches NAME}",
    "layer": "layout: [a]\nlayers: [NAME: 2, other]\nrules: [a sees a if NAME]",
}


@pytest.mark.parametrize("role", NAMED)
def test_new_words_are_free_as_names(role):
    def meaning(name):
        definition = read_text(NAMED[role].replace("NAME", name))
        clauses = [(each.queries, each.keys, each.comparisons) for each in definition.clauses]
        checks = [(each.every, each.targets, each.where, each.within) for each in definition.checks]
        return repr((clauses, checks, definition.layers, definition.depth, definition.heads))

    for word in NEW_WORDS:
        assert meaning(word) == meaning("plain").replace("plain", word)


def test_every_can_be_claimed_of_a_segment_called_every():
    [check] = read_text("{layout: [every, b], checks: {c: b reaches every every}}").checks
    assert check.every
    assert list(check.targets) == ["every"]


def random_sum(rng, depth):
    if depth == 0:
        return rng.choice(["query.x", "key.x", "query.y", "key.y", "n", str(rng.randint(0, 3))])
    forms = ["{} + {}", "{} - ({})", "abs({})", "-({})", "2 * ({})", "min({}, {})", "max({}, {})"]
    return rng.choice(forms).format(*(random_sum(rng, rng.randrange(depth)) for _ in range(2)))


def test_rearranged_comparisons_mean_what_python_says():
    rng = random.Random(0)
    ops = ["<", "<=", "==", "!=", ">=", ">"]
    texts = [f"{random_sum(rng, 3)} {rng.choice(ops)} {random_sum(rng, 2)}" for _ in range(120)]
    texts += [
        "(query.x - key.x + 1) % n == 0",
        "0 != (key.x + 2 * query.y) % -3",
        "(n - 3) * (query.x - key.x) < key.y",
        "0 <= query.x - key.x < n",
        "abs(query.x - key.x) + abs(query.y - key.y) == n",
    ]
    head = "params: {n: {default: 2, min: 1}}\nlayout: [a: {attrs: [x, y]}]\nrules:\n"
    spec = pg.loads(head + "".join(f"- a sees a where {text}\n" for text in texts))
    clauses = spec.instance.clauses()
    for text, rule in zip(texts, spec.definition.rules, strict=True):
        own = [clause for clause in clauses if clause.rule is rule]
        for numbers in rng.sample(list(itertools.product(range(-2, 3), repeat=4)), 40):
            values = dict(zip(["query_x", "query_y", "key_x", "key_y"], numbers, strict=True))

            def holds(test, values=values):
                return evaluate(test, lambda var: values[f"{var.scope}_{var.name}"])

            expected = eval(text.replace(".", "_"), {"n": 2, **values})
            assert any(all(map(holds, clause.exprs)) for clause in own) == expected, (text, values)


def test_a_condition_in_a_group_narrows_both_sides_of_a_rule():
    spec = pg.loads("""
        layout: [text]
        groups: {odd: text where offset % 2 == 1 or pos == 0}
        rules: [odd sees text except odd]""")
    batch = spec.bind(text=5)
    odd = [0, 1, 3]
    expected = [[q == k or (q in odd and k not in odd) for k in range(5)] for q in range(5)]
    assert pg.dense(batch)[0, 0].tolist() == expected
    assert batch.columns("odd where token.pos > 0").tolist() == [[1, 3]]


def test_the_editor_schema_takes_the_additions():
    schema = json.loads(json.dumps(json_schema()))
    jsonschema.validate(yaml.safe_load(NESTED + "breaks: [c]"), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(NESTED.replace("per: span", "per: item")), schema)


def test_meaning_tells_each_addition_apart():
    text = NESTED + "rules: [look sees think if narrow]"
    changes = [
        ("{once: [early: 2, late]}", "[early: 2, late]"),
        ("narrow: 3", "narrow: 2"),
        ("if narrow", "if wide"),
        ("min: 0", "min: 1"),
        (", depth: depth", ""),
        ("together", "true"),
        ("[header, reply]", "header, reply"),
        ("repeat: pairs", "repeat: any"),
    ]
    meaning = pg.loads(text).instance.meaning
    assert pg.loads("\n\n" + text).instance.meaning == meaning
    for old, new in changes:
        assert pg.loads(text.replace(old, new)).instance.meaning != meaning, old


def test_a_spec_as_yaml_needs_no_other_file(tmp_path):
    (tmp_path / "base.yaml").write_text(
        NESTED + "doc: 'true'\nrules: [look sees tool, look sees system]\nself_edges: false\n"
        "checks: {'1': look never sees tool, gone: look never sees system}\nbreaks: ['1', gone]"
    )
    (tmp_path / "child.yaml").write_text(
        "extends: base\ndrop: [look sees system, gone]\nheads: [only]\n"
        "checks: {gone: look never sees system}\nunproved: [gone]"
    )
    child = pg.load(tmp_path / "child.yaml", pairs=3)
    listed = [(check.name, check.broken_on_purpose) for check in child.definition.checks]
    assert listed == [("1", True), ("gone", False)]
    assert child.definition.heads == ("only",)

    def claims(spec):
        return [vars(check) | {"place": None} for check in spec.definition.checks]

    for spec in child, *(pg.Spec(read_file(name), {}) for name in bundled()):
        copy = pg.Spec(read_text(spec.to_yaml()), spec.fixed)
        assert copy.definition.files == ()
        assert (copy.instance.meaning, copy.doc) == (spec.instance.meaning, spec.doc)
        assert claims(copy) == claims(spec)
