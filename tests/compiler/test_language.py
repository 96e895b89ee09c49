import pickle
import random
import subprocess
import sys
from textwrap import dedent

import pytest
import torch

import perceive_graph as pg
from perceive_graph.compiler.support import limits
from tests.support.oracle import LIBRARY

CLEAN = """\
doc: Plain.
params:
  n: {default: 2, min: 1}
layout:
  - prompt: {tags: [on]}
  - repeat: n
    of: [step: 1]
  - answer
rules:
  - step[i] sees prompt.on, step[i-1]
  - answer sees step[last]
checks:
  narrow: answer never reaches prompt except via step
"""
BASE = "params: {n: 2, f: true}\nlayout:\n- a: {tags: [t], attrs: [x]}\n- {repeat: n, of: [b]}\n"


def meaning(spec):
    on = torch.tensor([[1, 0, 1]])
    return pg.dense(spec.bind(prompt=3, on=on, answer=2)).tolist(), spec.check()["narrow"].verdict


def refusal(text, **params):
    with pytest.raises(pg.SpecError) as caught:
        pg.loads(text, **params)
    return caught.value


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "  \t\n"),
        CLEAN.replace(" sees ", "   sees\u00a0 ").replace("[i-1]", "[ i - 1 ]"),
        CLEAN.replace("\n", "  # a comment: with, marks\n"),
        CLEAN.replace("prompt.on, ", "prompt.on,\n      "),
        CLEAN.replace("narrow: answer never ", "narrow: >\n    answer never\n    "),
        CLEAN.replace("- answer sees step[last]", '- "answer sees step[last]"'),
        CLEAN.replace("Plain.", "Größe, 視線 and 🙂.").replace("step", "étape"),
        f"---\n{CLEAN}...\n",
        CLEAN.rstrip(),
    ],
)
def test_files_as_people_save_them_mean_the_same(saved, tmp_path):
    path = tmp_path / "spec.yaml"
    path.write_bytes(saved.encode())
    assert meaning(pg.load(path)) == meaning(pg.loads(saved)) == meaning(pg.loads(CLEAN))


def test_an_error_has_a_place_a_caret_and_a_spelling(tmp_path):
    path = tmp_path / "typo.yaml"
    path.write_text(CLEAN.replace("answer sees step", "answer sees stpe"))
    with pytest.raises(pg.SpecError) as caught:
        pg.load(path)
    assert str(caught.value).splitlines() == [
        f"{path}:11:17: unknown segment or group 'stpe'; did you mean 'step'?",
        "      - answer sees stpe[last]",
        "                    ^^^^",
    ]


@pytest.mark.parametrize(
    ("rule", "line", "column"),
    [
        ('"a  sees  zzz"', 6, 13),
        ("a sees\n    b,\n    zzz", 8, 5),
        (">-\n  a sees b,\n  zzz", 8, 3),
    ],
)
def test_places_survive_quotes_and_folds(rule, line, column):
    place = refusal(f"{BASE}rules:\n- {rule}").problems[0].place
    assert (place.line, place.column) == (line, column)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("a see b", "did you mean 'sees'"),
        ("a sees b causaly", "did you mean 'causally'"),
        ("a sees", "ends too soon"),
        ("a sees b[-1]", "write 'last'"),
        ("a sees b[i]", "write 'a[i]'"),
        ("b[i+1] sees b[i]", "write 'b[i]'"),
        ("b sees a if i > 0", "write 'b[i]'"),
        ("b sees a.u", "unknown tag 'u'"),
        ("a sees b.t", "unknown tag 't'"),
        ("a sees a if ff", "did you mean 'f'"),
        ("a sees a if last > 0", "inside a selector's brackets"),
        ("a sees a if key.pos > 0", "compare tokens in a 'where'"),
        ("a sees b where key.x > 0", "unknown field 'x'"),
        ("a sees a where query.pos * key.pos < 3", "one side"),
        ("a sees a where key.pos / 2 == query.pos", "integer division is '//'"),
        ("a sees a where key.pos // n == query.pos", "divisor can be 0"),
        ("a sees a where key.pos % query.x == 0", "one side"),
        ("a sees a where 7 % key.x == 0", "divisor can be 0"),
        ("a sees a if 1 // 0", "divisor is 0"),
        ("a sees a if abs(n, 1)", "abs takes one value"),
        ("a sees a if __import__('os')", "unexpected"),
        ("a sees a if n < 99999999999", "integers may be at most"),
        ("a sees: b", "split this text at a colon"),
    ],
)
def test_bad_rules(rule, message):
    error = refusal(f"{BASE}rules:\n- {rule}")
    assert message in str(error)
    assert error.problems[0].place.line == 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("# only a comment\n", "is empty"),
        ("- a", "a spec is a mapping"),
        ("doc: no layout", "needs a 'layout'"),
        ("layout: [a]\nlayout: [b]", "duplicate key 'layout'; it is also on line 1"),
        ("layout: [a]\n---\nlayout: [b]", "holds one spec"),
        ("layout: [a]\nrule: []", "did you mean 'rules'"),
        ("layout: [a]\nrules:", "'rules' has no value"),
        ("layout: [a, null]", "has no value"),
        ("layout: [!!python/object/apply:os.system [ls]]", "tags are not allowed"),
        ("layout: &x [*x]", "names no finished value"),
        ("layout:\n\t- a", "not tabs"),
        ("layout:\xa0[a]", "no-break space"),
        ("layout: [a]\ngroups: {g: a where}", "ends too soon"),
        ("layout: [a\x00]", "U+0000"),
        ("layout: [a, a]", "already declared"),
        ("layout: [valid]", "reserved word"),
        ("layout: [a: {tags: [a]}]", "already declared"),
        ("layout: [a: {tags: [t]}, b: {attrs: [t]}]", "already declared"),
        ("layout: [my-span]", "cannot name a segment"),
        ("layout: [a: {lenght: 2}]", "did you mean 'length'"),
        ("layout: [a: {length: {mn: 2}}]", "did you mean 'min'"),
        ("layout: [a: {generated: yes}]", "expected true or false"),
        ("layout: [a: {positions: slot}]", "did you mean 'slots'"),
        ("layout: [a: {min: 3, max: 2}]", "least length of 'a'"),
        ("layout: [a: -1]", "least length of 'a'"),
        ("layout: [{repeat: 2}]", "'of' is missing"),
        ("layout: [{repeat: 2, of: [[a]]}]", "a segment, a repeat or a mix"),
        ("layout: [{repeat: any, of: [a]}]\nrules:\n- a sees a[last]", "params fix the count"),
        ("layout: [a, b]\nrules: [a sees a, b]", "splits text at each comma"),
        ("layout: [a, b]\ngroups: {both: a, b}", "splits text at each comma"),
        ("layout: [a]\ngroups: {g: h, h: g}", "a cycle of groups: g -> h -> g"),
        ("layout: [a]\ngroups: {a: a}", "already declared"),
        ("layout: [a]\nparams: {f: True}", "expected true, false, an integer"),
        ("layout: [a]\nparams: {f: {default: true, min: 0}}", "no min or max"),
        ("layout: [a]\nparams: {n: {default: 1, max: m}, m: 3}", "unknown param 'm'"),
        ("layout: [a]\nparams: {n: -1}", "must be at least 0"),
        ("layout: [a: 1]\nchecks: {c: a never sees a}", "nothing to speak of"),
        ("layout: [a, b]\nchecks:\n c: a never sees b[1]", "nothing to speak of"),
        ("layout: [a, b]\nchecks: {c: a never sees b if 1 > 2}", "nothing to speak of"),
        ('layout: [a]\nchecks: {"two\\nlines": a never sees a}', "one line"),
        ("extends: perceive_bse", "did you mean 'perceive_base'"),
        ("extends: perceive_base\ndrop: [botleneck]", "did you mean 'bottleneck'"),
        ("extends: perceive_base\nchecks: {bottleneck: look never sees think}", "'drop'"),
    ],
)
def test_bad_specs(text, message):
    error = refusal(text)
    assert message in str(error)
    assert error.problems[0].place is not None


def test_every_bad_rule_and_check_is_reported():
    error = refusal(
        f"{BASE}rules:\n- a sees c\n- a sees a\n- d sees a\nchecks:\n  x: a never sees e"
    )
    assert [problem.place.line for problem in error.problems] == [6, 8, 10]
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"pair": 2}, "did you mean 'pairs'"),
        ({"pairs": 0}, "at least 1"),
        ({"pairs": 2, "question_pairs": 3}, "at most 2"),
        ({"pairs": True}, "must be an integer"),
        ({"pairs": 2.0}, "must be an integer"),
        ({"chain_links": 1}, "must be true or false"),
        ({"pairs": limits.REPEAT_COUNT + 1}, "repeat count"),
    ],
)
def test_bad_params(params, message):
    with pytest.raises(pg.SpecError, match=message):
        pg.load("transition_conditioned", **params)


@pytest.mark.parametrize(
    "expression",
    [
        "-7 // n + 9",
        "7 % -n + 5",
        "(n or 7) + (0 or 2) + (n and 4)",
        "1 + (1 < n < 4) + (not n) + f",
        "max(1, n, 2) * min(n, 2) - -1",
        "10 - n - 2 * 3 // 2",
    ],
)
def test_expressions_mean_what_they_do_in_python(expression):
    spec = pg.loads(f"params: {{n: {{default: 3, min: 1}}, f: true}}\nlayout:\n- a: {expression}")
    assert spec.bind().shape[1] == eval(expression, {"n": 3, "f": True})


def test_a_divisor_may_get_its_bound_from_the_layout():
    text = """
    params: {n: 2}
    layout: [a: {min: 1, max: n}, b: 4 // n]
    rules: [b sees a where key.pos // n == 0]
    """
    assert pg.dense(pg.loads(text).bind(a=1))[0, 0, -1].tolist() == [True, False, True]
    with pytest.raises(pg.SpecError, match="these params make a divisor 0"):
        pg.loads(text, n=0)


def test_a_divisor_is_judged_by_the_bounds_of_its_params():
    params = "params: {n: 4, m: {default: 1, max: n}}\nlayout:\n- a: 8 // (n - m%s)"
    assert pg.loads(params % " + 1").bind().shape == (1, 2)
    assert "divisor can be 0" in str(refusal(params % ""))


def test_extends_merges_appends_replaces_and_drops(tmp_path):
    (tmp_path / "base.yaml").write_text(CLEAN)
    (tmp_path / "variants").mkdir()
    child = tmp_path / "variants" / "child.yaml"
    text = """
        extends: ../base.yaml
        doc: Wider.
        drop: ["answer  sees step[ last ]", narrow]
        params: {n: 3, wide: true}
        rules: [answer sees step if wide]
        checks: {narrow: answer never sees prompt}
    """
    child.write_text(dedent(text))
    spec = pg.load(child)
    assert (spec.name, spec.doc, spec.params) == ("child", "Wider.", {"n": 3, "wide": True})
    assert [rule.place.line for rule in spec.definition.rules] == [10, 6]
    assert spec.check()["narrow"].check.text == "answer never sees prompt"


def test_a_sibling_comes_before_a_bundled_name(tmp_path):
    (tmp_path / "perceive_base.yml").write_text("layout: [mine]")
    (tmp_path / "child.yaml").write_text("extends: perceive_base")
    assert pg.load(tmp_path / "child.yaml").segments == ("mine",)


def test_a_cycle_of_extends_is_named(tmp_path):
    (tmp_path / "a.yaml").write_text("extends: b")
    (tmp_path / "b.yaml").write_text("extends: a")
    with pytest.raises(pg.SpecError, match=r"b.yaml:1:10: .* a.yaml -> b.yaml -> a.yaml"):
        pg.load(tmp_path / "a.yaml")


def test_files_that_cannot_be_read(tmp_path):
    (tmp_path / "wide.yaml").write_text(CLEAN, encoding="utf-16")
    for name, message in ("wide.yaml", "not UTF-8"), ("gone.yaml", "no such file"), ("", "cannot"):
        with pytest.raises(pg.SpecError, match=message):
            pg.load(tmp_path / name)


_PAST_LIMITS = r"""
import resource, perceive_graph as pg
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
rule = "params: {n: 1}\nlayout: [a: {tags: [t, u]}]\nrules:\n- "
laughs = "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 9}]\n" for n in range(30))
groups = "".join(f"  g{n + 1}: g{n}.t, g{n}.u except g{n}[{n}]\n" for n in range(60))
for text in [
    "doc: " + "x" * 10**8,
    "layout: " + "[" * 100_000,
    "k0: &k0 [x]\n" + laughs,
    "layout: [{repeat: 2000000000, of: [a]}]",
    "layout: [" + ", ".join(f"s{n}" for n in range(5000)) + "]",
    rule + "a sees a if " + "-" * 50_000 + "n",
    rule + "a sees a if " + "n + " * 50_000 + "n",
    rule + "a sees a if max(" + "n, " * 5_000 + "n)",
    rule + "a sees a if " + "(n < " * 40 + "n" + " < 3)" * 40,
    rule + "a sees a if " + "9" * 100_000,
    rule + "a sees a where " + " and ".join(f"key.pos != query.pos + {n}" for n in range(40)),
    rule + "a sees a\n- " * 3000 + "a sees a",
    "layout: [a: {tags: [t, u]}]\ngroups:\n  g0: a\n" + groups,
]:
    try:
        pg.loads(text)
    except pg.SpecError as error:
        assert "at most" in str(error) or "must lie between" in str(error), error
    else:
        raise SystemExit(text[:80])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_input_past_a_limit_is_refused_under_a_cap_on_memory_and_time():
    subprocess.run([sys.executable, "-c", _PAST_LIMITS], check=True)


def mutated(rng):
    """A bundled spec with a few random edits."""
    texts = [path.read_text() for path in sorted(LIBRARY.glob("*.yaml"))]
    text = rng.choice(texts)
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(text)), rng.choice(texts)
        start = rng.randrange(len(other))
        pieces = [*"[]{}(),:.!-#&*|>'\"\n\t\\%?01i", " except ", "[last]", "// 0", "\n- ", "é", ""]
        piece = rng.choice([rng.choice(pieces), other[start : start + rng.randint(1, 30)]])
        text = text[:at] + piece + text[at + rng.choice([0, 0, 1, 4, 20]) :]
    return text


def test_damaged_specs_load_or_give_a_placed_error():
    rng = random.Random(0)
    errors = []
    for _ in range(300):
        try:
            pg.loads(mutated(rng))
        except pg.SpecError as error:
            errors.append(error)
    assert 150 < len(errors) < 300
    assert all(problem.place for error in errors for problem in error.problems)


def test_loading_and_checking_never_import_torch():
    program = (
        "import sys, perceive_graph as pg, perceive_graph.cli;"
        "spec = pg.load('transition_conditioned'); spec.check(); spec.graph();"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
