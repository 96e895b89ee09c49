import csv
import html
import io
import random
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from typer.testing import CliRunner

import perceive_graph as pg
from perceive_graph.ablations import measures
from perceive_graph.cli import app

EXAMPLE = Path(__file__).parents[2] / "examples" / "ablation"
BASE = """
layout: [a, b, c]
groups: {secret: a}
rules: [b sees a, c sees b]
checks: {safe: c never sees secret}
"""
ODD = [
    "a | b \\| c \\",
    "**x** _y_ a_b `z` ~~s~~ [l](u) <b>&amp; $m$ http://a.b www.a.b",
    "50% #1 {x} ^ ~ \\input{f} --",
    '[1ex] "q", r',
    "=1+1",
    "-2+3",
    "@SUM(A1)",
    "\x1b[31mred\x9b\u202e\r\nnext\x01",
]


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def plain(text):
    return re.sub("[\x1b\x9b\u202e\r\n\x01]", " ", text)


@pytest.fixture(scope="module")
def odd_table():
    spec = pg.loads("{layout: [a], rules: [a sees a]}")
    return pg.table(dict.fromkeys(ODD, spec), columns={ODD[0]: ODD, "gain": [-0.5] * len(ODD)})


def test_verdicts_say_what_is_broken_on_purpose_and_what_is_not_claimed():
    leaky = BASE.replace("c sees b", "c sees all")
    variants = {
        "base": BASE,
        "leak": leaky,
        "listed": leaky + "breaks: [safe]",
        "stale": BASE + "breaks: [safe]",
        "renamed": leaky.replace("safe", "other") + "breaks: [other]",
        "silent": BASE.partition("checks")[0],
        "silent leak": leaky.partition("checks")[0],
        "foreign": "{layout: [text], rules: []}",
    }
    found = pg.table({name: pg.loads(text) for name, text in variants.items()}).columns
    assert dict(zip(found["variant"], found["safe"], strict=True)) == {
        "base": "proved",
        "leak": "refuted",
        "listed": "refuted on purpose",
        "stale": "proved (listed under breaks)",
        "renamed": "refuted on purpose",
        "silent": "proved (not claimed)",
        "silent leak": "refuted (not claimed)",
        "foreign": "n/a",
    }


def test_one_name_with_two_meanings_makes_two_columns():
    regrouped = BASE.replace("secret: a", "secret: c")
    reworded = BASE.replace("c never sees secret", "c never reaches a")
    same = BASE.replace("sees secret", "sees a")
    texts = {"base": BASE, "regrouped": regrouped, "reworded": reworded, "same": same}
    found = pg.table({name: pg.loads(text) for name, text in texts.items()}).columns
    assert {name: own for name, own in found.items() if name.startswith("safe")} == {
        "safe (as in base)": ["proved", "n/a", "proved (not claimed)", "proved"],
        "safe (as in regrouped)": ["n/a", "proved", "n/a", "n/a"],
        "safe (as in reworded)": [
            *["refuted (not claimed)"] * 2,
            "refuted",
            "refuted (not claimed)",
        ],
    }


def test_all_is_one_claim_in_any_layout():
    text = (
        "{layout: [%s], rules: [all sees all causally], checks: {past: all never sees later all}}"
    )
    found = pg.table([pg.loads(text % "a"), pg.loads(text % "a, b")]).columns
    assert (found["variant"], found["past"]) == (["spec", "spec (2)"], ["proved", "proved"])


def test_a_proof_is_no_wider_than_it_reads():
    spec = pg.loads("""
        params: {link: false}
        layout: [a, b]
        rules: [b sees a if link]
        checks: {apart: b never sees a, joined: b reaches a if link}""")
    assert pg.table(spec).columns["apart"] == ["proved at these params"]
    found = pg.table([spec, pg.loads(BASE)], sweep={"link": [False, True]}, layers=[("b", "a")])
    assert found.columns["link"] == [False, True, None]
    assert found.columns["apart"][:2] == ["proved", "refuted"]
    assert found.columns["joined"] == ["vacuous", "proved", "n/a"]
    assert found.columns["layers from b to a"] == ["never", 1, 1]


def test_a_check_with_no_proof_is_bounded():
    rule = "a sees a where key.pos * key.pos * key.pos == 2 * query.pos * query.pos * query.pos"
    spec = pg.loads(f"{{layout: [a], rules: [{rule}], checks: {{blind: a never sees a}}}}")
    assert pg.table(spec).columns["blind"] == ["bounded"]


@pytest.mark.parametrize("seed", range(4))
def test_the_fewest_layers_are_those_of_a_stack_of_masks(seed):
    rng = random.Random(seed)
    pattern = rng.sample(["near", "near", "far", "idle"], 4)
    hops = [
        f"{seer} sees {seen} if {rng.choice(['near', 'far'])}" for seen, seer in ("ab", "bc", "cd")
    ]
    spec = pg.loads(f"{{layers: {pattern}, layout: [a, b, c, d], rules: {hops}}}")
    batch, reached, depth = spec.bind(a=1, b=1, c=1, d=1), torch.eye(4), 0
    while not reached[3, 0]:
        reached, depth = pg.dense(batch, layer=depth)[0, 0].float() @ reached, depth + 1
    assert pg.table(spec, layers=[("d", "a")]).columns["layers from d to a"] == [depth]


def test_layers_where_there_is_only_sampling_or_no_such_selector():
    sampled = pg.loads("{layout: [a, c: {generated: true}], rules: []}")
    found = pg.table([sampled, pg.loads(BASE), pg.load("causal")], layers=[("c", "a")])
    assert found.columns["layers from c to a"] == ["by sampling", 2, "n/a"]


@pytest.mark.parametrize(("block", "few_cells"), [(4, 0), (256, 0), (256, 2**25)])
def test_density_is_the_mean_over_layers_and_heads(monkeypatch, block, few_cells):
    monkeypatch.setattr(measures, "_FEW_CELLS", few_cells)
    monkeypatch.setattr(measures, "_BLOCK", block)
    spec = pg.loads("""
        params: {window: 3}
        layers: [local: 2, global: 1]
        heads: [strided: 1, plain: 3]
        layout: [text]
        rules:
          - text sees text causally if global
          - text sees text causally where query.pos - key.pos < window if local
          - text sees text where key.pos % 5 == 0 if strided""")
    query, key, head, layer = np.ix_(range(37), range(37), range(4), range(3))
    masks = [
        (key <= query) & ((layer == 2) | (query - key < window)) | (key % 5 == 0) & (head == 0)
        for window in (2, 20)
    ]
    found = pg.table(spec, text=37, sweep={"window": np.array([2, 20])}).columns
    assert found["density"] == pytest.approx([mask.mean() for mask in masks])
    assert pg.table(spec, text=0).columns["density"] == [None]


def test_no_column_takes_the_place_of_another():
    spec = pg.loads(BASE.replace("safe", "density"))
    own = {"density": torch.tensor([0.25, 0.5]), "score": {"y": np.float32(1.5)}}
    found = pg.table({"x": spec, "y": spec}, a=1, b=1, c=1, columns=own)
    assert found.csv().splitlines() == [
        "variant,tokens,density,density (2),density (3),score",
        f"x,3,{5 / 9},proved,0.25,",
        f"y,3,{5 / 9},proved,0.5,1.5",
    ]
    assert found.transposed().csv().splitlines()[:2] == ["variant,x,y", "tokens,3,3"]


def test_markdown_renders_as_the_text(odd_table):
    page = MarkdownIt().enable(["table", "strikethrough"]).render(odd_table.markdown())
    rows = [re.findall("<t[hd]>(.*)</t[hd]>", row) for row in page.split("<tr>")[1:]]
    assert "<" not in "".join(cell for row in rows for cell in row)
    assert [html.unescape(row[3]) for row in rows] == [plain(t).strip() for t in [ODD[0], *ODD]]


def test_csv_holds_no_formula(odd_table):
    rows = list(csv.reader(io.StringIO(odd_table.csv())))[1:]
    expected = [f"'{text}" if text[0] in "=-@" else plain(text) for text in ODD]
    assert [row[0] for row in rows] == [row[3] for row in rows] == expected
    assert {row[4] for row in rows} == {"-0.5"}


def test_latex_holds_no_command_of_the_user(odd_table):
    rows = [line for line in odd_table.latex().splitlines() if line.endswith("\\\\")]
    assert len(rows) == 1 + len(ODD)
    escapes = r"\\texttt\{\\char34\}|\\(text[a-z]+|mbox)\{\}|\\[&%$#_{}]|\{[\[*]\}"
    for row in rows:
        rest = re.sub(escapes, "x", row.removesuffix("\\\\"))
        assert re.findall(r"[\\&%$#_{}^~<>|\[*`]|--", rest) == ["&"] * 4
    assert r"50\% \#1 \{x\}" in rows[3]


@pytest.mark.parametrize(
    ("text", "latex"),
    [
        ("a--b", r"a-\mbox{}-b"),
        (",,<<", r",\mbox{},\mbox{}\textless{}\mbox{}\textless{}"),
        ("''", r"\textquotesingle{}\textquotesingle{}"),
        ('"a', r"\texttt{\char34}a"),
        ("e\N{COMBINING ACUTE ACCENT}", "é"),
        ("Δλ ≥ 1", r"$\Delta$$\lambda$ $\geq$ 1"),
        ("ϵεϕΡ", r"$\epsilon$$\varepsilon$$\phi$$\mathrm{P}$"),
    ],
)
def test_latex_shows_the_signs_that_were_typed(text, latex):
    assert f" {latex} " in pg.table({text: pg.load("causal")}).latex()


def test_a_table_needs_no_torch():
    program = "import sys, perceive_graph as pg; pg.table(pg.load('gist')); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "perceive_graph.ablations.measures" in modules
    assert "torch" not in modules


def test_a_param_given_as_a_length_gets_advice_for_python():
    with pytest.raises(pg.BindError, match=r"spec\.with_params\(window=4\)"):
        pg.table(pg.load("sliding_window"), window=4)


def test_text_cannot_steer_a_terminal(odd_table):
    lines = str(odd_table).split("\n")
    assert all(line.isprintable() for line in lines)
    assert all(plain(text).strip() in line for text, line in zip(ODD, lines[2:], strict=True))


@pytest.mark.usefixtures("scratch_folder")
def test_the_verb_sweeps_and_saves():
    Path("lr=3.yaml").write_text(BASE)
    words = "table sliding_window lr=3.yaml text=4 --sweep window=1,2 --column loss=3,2,1"
    result = run(*words.split(), "--from", "c", "--to", "a", "--format", "csv")
    rows = list(csv.DictReader(io.StringIO(result.output)))
    assert [(row["variant"], row["window"], row["loss"]) for row in rows] == [
        ("sliding_window", "1", "3"),
        ("sliding_window", "2", "2"),
        ("lr=3", "", "1"),
    ]
    assert [float(row["density"]) for row in rows[:2]] == [4 / 16, 7 / 16]
    assert rows[2]["layers from c to a"] == "2"
    assert run("table", "lr=3.yaml", "--transpose", "-o", "out.TEX").exit_code == 0
    assert re.search(r"safe +& proved", Path("out.TEX").read_text())


@pytest.mark.usefixtures("scratch_folder")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("table gist --from output", "go together"),
        ("table gist --from outptu --to prompt -o a.md", "did you mean 'output'"),
        ("table gist --column loss=1,2 -o a.md", "2 value(s), but there are 1 row(s)"),
        ("table gist --column loss", "takes NAME=A,B"),
        ("table gist -o a.xls", "unknown table format"),
        ("table gist -o a.md --format csv", "names markdown"),
        ("table gist causal txet=3", "unknown input"),
        ("table causal text=4,2", "takes one length"),
        ("table gist gsit", "did you mean 'gist'"),
        ("table sliding_window --sweep widow=1", "did you mean 'window'"),
        ("table sliding_window --sweep window=1,x", "--sweep takes"),
        ("table sliding_window --sweep window=0", "at least 1"),
        ("table sliding_window --sweep window=1 --set window=2", "both give"),
        ("show gist causal -o a.dot", "one graph"),
        ("show gist causal --layer local -o a.svg", "unknown kind of layer"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(arguments, message):
    result = run(*arguments.split())
    assert (result.exit_code, message in result.output) == (2, True), result.output
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda spec: pg.table([]), "at least one"),
        (lambda spec: pg.table("causal"), "must come from pg.load"),
        (lambda spec: pg.table(spec, layers=("text", "text")), "pairs of selectors"),
        (lambda spec: pg.table(spec, sweep={"window": 4}), "list of values"),
        (lambda spec: pg.table(spec, columns={"x": {"slidng_window": 1}}), "did you mean"),
        (
            lambda spec: pg.table(spec, sweep={"window": [1, 2]}, columns={"x": {spec.name: 1}}),
            "several rows",
        ),
        (lambda spec: pg.table(spec.with_params(window=2), sweep={"window": [4]}), "fixes"),
        (lambda spec: pg.table([spec] * 2, columns={"x": {2, 1}}), "no order"),
        (lambda spec: pg.draw([spec] * 3, ax=Figure().subplots(2)), "each of 3"),
        (lambda spec: pg.draw(spec, colours={"rule": "gren"}), "not a colour"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((pg.SpecError, pg.BindError), match=message):
        call(pg.load("sliding_window"))


def test_headings_of_a_sweep_are_not_mistaken_for_others():
    spec = pg.loads("params: {tokens: 1}\nlayout: [text]")
    found = pg.table({"a": spec}, text=3, sweep={"tokens": [4, 2]})
    assert (found.columns["tokens (param)"], found.columns["tokens"]) == ([4, 2], [3, 3])
    assert list(found.transposed().columns) == ["variant", "a (row 1)", "a (row 2)"]


def legend(axes):
    """The colour of the swatch before each text, where there is one."""
    swatches = {}
    for patch in axes.patches:
        box = patch.get_path().get_extents()
        swatches[round(box.x1 + 5), round(box.y0 + box.height / 2 + 2.55)] = patch.get_facecolor()
    places = {text.get_text(): tuple(map(round, text.get_position())) for text in axes.texts}
    return {text: to_hex(swatches[at]) for text, at in places.items() if at in swatches}


def test_a_rule_keeps_its_colour_in_separate_pictures():
    names = "perceive_deliberate", "local_visual_chain", "transition_conditioned"
    specs = [pg.load(name, pairs=2) for name in (*names, EXAMPLE / "unguided.yaml")]
    first, *others = (legend(pg.draw(spec).figure.axes[0]) for spec in specs)
    for other in others:
        assert "think[i] sees look[i]" in other
        assert all(first[rule] == other[rule] for rule in first.keys() & other.keys())


def test_one_figure_has_one_colour_for_each_rule_and_no_overlap():
    rules = [f"a sees a where key.pos == {n}" for n in range(4)]
    specs = {f"v{n}": pg.loads(f"{{layout: [a], rules: {rules[n : n + 2]}}}") for n in range(3)}
    picture = pg.draw(specs, a=5)
    [axes] = picture.figure.axes
    assert picture.colours.items() <= legend(axes).items()
    assert len({picture.colours[rule] for rule in rules}) == 4
    shown = [text for text in axes.texts if text.get_text()]
    assert [text.get_text() for text in shown if text.get_weight() == "bold"] == list(specs)
    extents = [text.get_window_extent() for text in shown]
    assert all(extent.count_overlaps(extents) == 1 for extent in extents)
    alone = pg.draw(specs["v2"], colours=picture.colours)
    apart = pg.draw(specs, ax=Figure().subplots(3))
    for own in alone.figure.axes[0], apart.figure.axes[2]:
        assert legend(own)[rules[2]] == picture.colours[rules[2]]


@pytest.mark.parametrize("inches", [5, 20])
def test_a_picture_stays_inside_the_callers_axes(inches):
    figure = Figure(layout="constrained")
    ours, theirs = figure.subplots(1, 2)
    assert pg.draw(pg.load("gist"), ax=ours).figure is figure
    figure.set_size_inches(inches, inches / 2)
    FigureCanvasAgg(figure).draw()
    extents = [text.get_window_extent() for text in ours.texts if text.get_text()]
    assert all(ours.bbox.count_contains(extent.corners()) == 4 for extent in extents)
    assert max(extent.height for extent in extents) > ours.bbox.height / 50
    assert theirs.axison
    assert not theirs.texts


@pytest.mark.usefixtures("scratch_folder")
def test_show_takes_several_specs():
    assert run("show", "gist", "causal", "text=7", "gist=2", "-o", "both.svg").exit_code == 0
    in_terminal = run("show", "gist", "causal", "text=7").output
    assert "rows see columns: 7 tokens" in in_terminal.partition("\ncausal")[2]
    assert all(text in Path("both.svg").read_text() for text in (">gist<", ">causal<", "7 x 7"))
    assert run("show", "causal", "prefix_lm", "--diff", "gist", "-o", "diff.svg").exit_code == 0
    assert Path("diff.svg").read_text("utf-8").count("gist → ") == 2


@pytest.mark.usefixtures("scratch_folder")
def test_the_example_trains_and_only_its_blind_variant_ignores_the_picture():
    example = runpy.run_path(str(EXAMPLE / "train.py"))
    example["main"](steps=2, held_out=16, output=Path("out.csv"))
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [row["layers from answer to image"] for row in rows] == ["3", "3", "never"]
    assert (rows[2]["blind"], rows[2]["grounded"]) == ("proved", "refuted on purpose")
    assert rows[2]["accuracy"] == rows[2]["with another picture"]
    pixels, shape, _ = example["questions"](example["scenes"](8))
    for variant, is_blind in ("perceive_deliberate", False), (EXAMPLE / "blind.yaml", True):
        model = example["Reader"](pg.load(variant))
        assert torch.equal(model(pixels, shape), model(-pixels, shape)) == is_blind
