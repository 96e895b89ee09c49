import html
import random
import re
import runpy
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from typer.testing import CliRunner

import perceive_graph as pg
from perceive_graph.cli import app
from perceive_graph.compiler.ir.definition import MaskKind
from perceive_graph.compiler.language.inheritance import bundled
from perceive_graph.pictures import cells as kinds
from perceive_graph.pictures.cells import Scene, boxes
from perceive_graph.pictures.figure import draw
from perceive_graph.pictures.flow import flow_diagram
from perceive_graph.pictures.layering import carried, in_layers
from perceive_graph.pictures.notebook import report_html
from perceive_graph.pictures.sample import samples
from perceive_graph.pictures.text import dot, mermaid
from tests.support import oracle as naive
from tests.support.labelled import labels_of, packed_items

DOCS = Path(__file__).parents[2] / "docs"
SMALL = {"window": 3, "chunk": 3, "sinks": 1, "block": 2, "kernel": 2, "height": 3, "width": 3}
ODD_NAME = 'a $\\frac$ <b>&amp;"x"] --> `y`\x1b\\'


def show(*arguments):
    return CliRunner().invoke(app, ["show", *map(str, arguments)])


def texts(picture):
    root = ElementTree.fromstring(picture if isinstance(picture, str) else picture.svg())
    return [element.text for element in root.iter("{http://www.w3.org/2000/svg}text")]


def scene_of(spec, *words):
    return Scene(spec.instance, samples([spec.instance], words)[0].tokens)


@pytest.fixture
def odd_spec(tmp_path):
    path = tmp_path / f"{ODD_NAME}.yaml"
    path.write_text(
        "layout: [a, b]\nrules: [b sees a where key.pos < query.pos]\n"
        "checks: {apart: b never sees a where key.pos < query.pos}"
    )
    return pg.load(path)


@pytest.mark.parametrize("name", bundled())
def test_each_cell_has_the_colour_of_the_first_rule_that_allows_it(name):
    text = naive.bundled(name)
    params = {param: SMALL[param] for param in text.get("params", {}) if param in SMALL}
    oracle, spec = naive.Oracle(text, **params), pg.load(name, **params)
    items = packed_items(oracle, random.Random(0), most_documents=2, padding=0)
    batch = spec.bind_tokens(**labels_of(oracle, items))
    item = max((0, 1), key=lambda number: sum(token.valid for token in items[number]))
    valid = batch.tokens.valid[item]
    for kind in spec.definition.kinds:
        cells = Scene(spec.instance, batch.tokens, item).by_rule(kind)
        taken = np.zeros((len(valid),) * 2, bool)
        for rule in text["rules"]:
            alone = naive.Oracle(text | {"rules": [rule], "self_edges": False}, **params)
            own = np.array(alone.mask(items[item], *kind)) > taken
            assert np.array_equal(cells.get(rule, own & False)[valid], own[valid]), rule
            taken |= own
        whole = pg.dense(batch.layer(kind.layer).head(kind.head))[item, 0].numpy()
        assert np.array_equal(sum(cells.values()), whole)


def test_the_pixels_are_the_mask():
    spec = pg.loads("layout: [a]\nrules: ['a sees a where key.pos % 3 <= query.pos % 4 - 1']")
    batch = spec.bind(a=10)
    figure = draw(batch).figure
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[..., :3]
    frame = figure.axes[0].patches[0].get_window_extent()
    middles = (np.arange(10) + 0.5) / 10
    rows = (len(pixels) - frame.y1 + middles * frame.height).astype(int)
    columns = (frame.x0 + middles * frame.width).astype(int)
    inked = (pixels[np.ix_(rows, columns)] != 255).any(axis=-1)
    assert np.array_equal(inked, pg.dense(batch)[0, 0].numpy())


def test_rectangles_cover_exactly_the_cells():
    cells = np.random.default_rng(0).random((12, 9)) < 0.6
    covered = np.zeros(cells.shape, int)
    for left, top, right, bottom in boxes(cells, np.arange(13), np.arange(10)):
        covered[top:bottom, left:right] += 1
    assert np.array_equal(covered, cells)


def test_single_tokens_stay_visible_among_a_hundred_thousand():
    spec = pg.load("perceive_deliberate", pairs=32)
    scene = scene_of(spec, "prompt=100000", "question=64", "answer=200")
    rows, keys = scene.axes
    assert len(rows.cells) < 500
    latents = np.arange(100_064, 100_129)
    assert np.diff(rows.place(latents)).min() > 1 / 150
    chain = scene.by_rule(MaskKind())["look[i] sees think[i-1] if chain_links"]
    expected = [[rows.cell_of(look), keys.cell_of(look - 1)] for look in latents[2:-1:2]]
    assert np.argwhere(chain).tolist() == expected


def test_thin_stripes_and_rare_rows_survive_in_cells_of_many_tokens():
    spec = pg.loads(
        "layout: [text: {tags: [wide]}]\n"
        "rules: [text sees text where key.pos == 777, text.wide sees text]"
    )
    wide = torch.arange(20_000)[None] % 97 == 50
    batch = spec.bind(text=20_000, wide=wide)
    scene = Scene(spec.instance, batch.tokens)
    stripe, rows, _ = scene.by_rule(MaskKind()).values()
    assert stripe[:, scene.axes[1].cell_of(777)].all()
    assert stripe.sum() == len(stripe)
    cells = sorted({scene.axes[0].cell_of(token) for token in wide[0].nonzero()[:, 0].tolist()})
    assert rows.any(axis=1).nonzero()[0].tolist() == cells


def test_blocks_are_those_of_the_mask():
    spec = pg.load("sliding_window", window=20)
    batch = spec.bind(text=pg.from_lengths([40, 64]))
    cells, _, counts = Scene(spec.instance, batch.tokens, item=1).blocks(MaskKind(), 8)
    tiles = pg.dense(batch)[1, 0].numpy().reshape(8, 8, 8, 8)
    full, some = tiles.all(axis=(1, 3)), tiles.any(axis=(1, 3))
    assert np.array_equal(cells[kinds.FULL], full)
    assert np.array_equal(cells[kinds.PARTIAL], some > full)
    assert list(counts.values()) == [full.sum(), (some > full).sum(), (~some).sum()]


def test_a_diff_shows_the_cells_gained_and_lost():
    old, new = pg.load("perceive_deliberate"), pg.load("local_visual_chain")
    words = "prompt=4", "question=2", "answer=2", "visual=1:3"
    cells = scene_of(new, *words).against(scene_of(old, *words), MaskKind(), MaskKind())
    given = {"prompt": 4, "question": 2, "answer": 2, "visual": torch.tensor([[0, 1, 1, 0]]) > 0}
    before, after = (pg.dense(spec.bind(**given))[0, 0].numpy() for spec in (old, new))
    assert np.array_equal(cells[kinds.GAINED], after > before)
    assert np.array_equal(cells[kinds.LOST], after < before)
    assert np.array_equal(cells[kinds.SAME], after & before)
    assert {"gained", "lost", "in both"} <= set(texts(draw(new, against=old)))


def test_specs_with_other_layouts_are_compared_side_by_side():
    shown = texts(draw(pg.load("gist"), "text=5", "gist=2", against=pg.load("causal")))
    assert "old, rows see columns, 5 x 5" in shown
    assert "new, rows see columns, 14 x 14" in shown


@pytest.mark.parametrize("name", bundled())
def test_the_drawn_arrows_are_the_edges_of_the_graph(name):
    spec = pg.load(name)
    graph = flow_diagram(spec.instance, MaskKind())
    layering = in_layers(dict.fromkeys(graph.nodes, 40), graph.arrows)
    drawn = {*layering.direct}.union(*(carried(bus, layering.layer) for bus in layering.buses))
    edges = spec.graph().edges(data="rules")
    assert drawn == {(key, query, rule.text) for query, key, rules in edges for rule in rules}
    assert all(layering.layer[seen] <= layering.layer[seer] for seen, seer, _ in drawn)


@pytest.mark.parametrize(("pairs", "nodes"), [(32, 12), (2_000, 5)])
def test_a_long_repeat_is_folded_and_no_labels_overlap(pairs, nodes):
    spec = pg.load("transition_conditioned", pairs=pairs)
    assert len(flow_diagram(spec.instance, MaskKind()).nodes) == nodes
    figure = draw(spec, "prompt=5000").figure
    extents = [text.get_window_extent() for text in figure.axes[0].texts if text.get_text()]
    assert all(extent.count_overlaps(extents) == 1 for extent in extents)
    assert all(figure.bbox.count_contains(extent.corners()) == 4 for extent in extents)


def test_a_witness_names_each_hop_and_no_folder():
    shown = texts(draw(pg.load(DOCS / "images/leaky.yaml"), witness="bottleneck"))
    assert {"leaky: bottleneck is refuted", "1", "2", "the chain"} <= set(shown)
    assert any(text.endswith("by 'question sees prompt' at leaky.yaml:4") for text in shown)


@pytest.mark.parametrize(
    ("check", "expected"),
    [("b never reaches a", "sampled from"), ("a reaches b", "spec: claim is refuted")],
)
def test_witnesses_without_an_attention_hop(check, expected):
    spec = pg.loads(f"layout: [a, b: {{generated: true}}]\nrules: []\nchecks: {{claim: {check}}}")
    assert expected in texts(draw(spec, witness="claim"))


def test_a_batch_shows_its_item_its_padding_and_its_rectangle():
    batch = pg.load("gist").bind(prompt=pg.from_lengths([3, 5]), gist=2, output=4)
    assert "padding" in texts(draw(batch))
    assert "padding" not in texts(draw(batch, item=1))
    assert "rows see columns, 4 x 2" in texts(draw(batch.select("output", "gist")))
    assert "rows see columns, 0 x 0" in texts(draw(pg.load("causal").bind(text=0), blocks=4))


def test_users_text_stays_text(odd_spec):
    name = ODD_NAME.replace("\x1b", " ")
    with matplotlib.rc_context({"text.usetex": True}):
        assert name in texts(draw(odd_spec))
    page = report_html(odd_spec.check())
    assert "<b>&amp;" not in page
    assert "key.pos &lt; query.pos" in page
    assert ODD_NAME in html.unescape(page)
    assert re.findall(r'\|"(.*)"\|', mermaid(odd_spec)) == ["b sees a where key.pos #60; query.pos"]
    quoted = re.fullmatch(r'digraph "((?:[^"\\]|\\\\)*)" \{', dot(odd_spec).splitlines()[0])
    assert html.unescape(quoted[1].replace("\\\\", "\\")) == name


def test_graphviz_reads_the_dot(odd_spec):
    import pygraphviz  # whose wheels carry Graphviz

    drawn = pygraphviz.AGraph(string=dot(odd_spec)).draw(format="svg", prog="dot")
    assert texts(drawn.decode()) == ["a", "b", "b sees a where key.pos < query.pos"]


def test_mermaid_and_dot_hold_the_graph(tmp_path):
    spec = pg.load("gist")
    expected = {(key, query) for query, key in spec.graph().edges}
    assert show("gist", "-o", tmp_path / "gist.dot").exit_code == 0
    for text in show("gist", "--format", "mermaid").output, (tmp_path / "gist.dot").read_text():
        names = dict(re.findall(r'^ +(n\d+) ?\[(?:label=)?"(\w+)"', text, re.M))
        assert {(names[a], names[b]) for a, b in re.findall(r"(n\d+) -.* (n\d+)", text)} == expected


@pytest.mark.parametrize(
    ("suffix", "head"), [("svg", b"<?xml"), ("png", b"\x89PNG"), ("PDF", b"%PDF")]
)
def test_show_writes_the_same_file_each_time(tmp_path, suffix, head):
    files = [tmp_path / f"{n}.{suffix}" for n in "ab"]
    assert [show("gist", "prompt=3", "-o", file).exit_code for file in files] == [0, 0]
    assert files[0].read_bytes().startswith(head)
    assert files[0].read_bytes() == files[1].read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o a.bmp", "must end in one of"),
        ("--blocks 8", "add -o"),
        ("-o a.svg --blocks 0", "at least 1"),
        ("-o a.svg --witness bottleneck", "is proved, so it has no witness"),
        ("-o a.svg --witness botleneck", "did you mean 'bottleneck'"),
        ("-o a.svg --witness bottleneck prompt=3", "its own sequence"),
        ("-o a.svg --diff causal --blocks 8", "choose one"),
        ("-o a.svg --diff causal promt=3", "unknown input"),
        ("-o a.svg --format dot", "names a picture"),
        ("-o a.svg --layer local", "unknown kind of layer"),
        ("--layer local", "unknown kind of layer"),
        ("-o a.svg prompt=999999999", "at most"),
    ],
)
def test_show_refuses_bad_input_and_writes_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = show("gist", *arguments.split())
    assert result.exit_code == 2
    assert message in result.output
    assert not list(tmp_path.iterdir())


def test_drawing_needs_no_torch_and_the_terminal_no_matplotlib():
    code = """if True:
        import sys, perceive_graph as pg
        from perceive_graph.cli import app
        app(["show", "gist"], standalone_mode=False)
        assert "matplotlib" not in sys.modules
        from perceive_graph.pictures.figure import draw
        draw(pg.load("gist")).svg()
        assert not {"torch", "matplotlib.pyplot"} & set(sys.modules)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "rows see columns" in done.stdout
    assert "dead after the prefill: prompt" in done.stdout


def test_every_bundled_spec_is_drawn_and_in_the_gallery():
    script = runpy.run_path(DOCS / "images/draw.py")
    assert script["gallery"]() == (DOCS / "gallery.md").read_text(encoding="utf-8")
    for name, picture in script["pictures"]():
        stored = (DOCS / f"images/{name}.svg").read_text(encoding="utf-8")
        assert texts(stored)[0] == picture.figure.axes[0].texts[0].get_text()
