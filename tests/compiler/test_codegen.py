"""The verb `codegen`: what it writes, what it refuses, and which params a module accepts."""

import ast
import os
import re
import subprocess
import sys

import pytest
import torch
import typer
import yaml
from torch.nn.attention.flex_attention import create_mask, flex_attention
from typer.testing import CliRunner

import perceive_graph as pg
from perceive_graph.cli.codegen import codegen
from perceive_graph.cli.common import refusing
from perceive_graph.codegen import output
from perceive_graph.codegen.module import Module
from tests.support.oracle import LIBRARY
from tests.support.random_specs import RandomSpec
from tests.support.rich_specs import RichSpec
from tests.support.standalone import generated, load

LEAKS_PAST_3 = """
params: {n: 2, window: {default: 4, min: 1}}
layout: [a, b]
rules:
  - b sees a if n > 3
  - b sees b causally where key.pos > query.pos - window
checks: {apart: b never sees a}
"""
# Pell's equation, whose least solution is too large for the solver to find.
BOUNDED = """
params: {n: 94}
layout: [a: {attrs: [x]}]
rules: [a sees a where key.x * key.x == n * query.x * query.x + 1 and query.x > 0]
checks: {none: a never sees a}
"""
app = typer.Typer()
app.command()(refusing(codegen))


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def generate(folder):
    def generate(text, *options):
        (folder / "spec.yaml").write_text(text)
        code, said = run("spec.yaml", "-o", "masks.py", *options)
        assert code == 0, said
        return load(folder / "masks.py")

    return generate


def test_the_spec_stands_on_top_with_its_rules_and_verdicts(generate, folder):
    masks = generate("extends: transition_conditioned", "--set", "pairs=6")
    top = (folder / "masks.py").read_text().partition("class Batch")[0]
    spec = pg.load("transition_conditioned")
    assert top.count("\n") < 80
    assert all(
        re.search(f"# {re.escape(rule.text)}\n +yield ", top) for rule in spec.definition.rules
    )
    header = " ".join(masks.__doc__.split())
    assert all(f"proved {c.name}: {c.text}" in header for c in spec.definition.checks)
    lengths = {"prompt": 3, "question": 2, "answer": 1, "visual": torch.ones(1, 3)}
    assert masks.dense(**lengths).shape[-1] == 18
    assert masks.dense(masks.bind(**lengths, pairs=1)).shape[-1] == 8
    with pytest.raises(masks.BindError, match=r"'pair'.* are inputs"):
        masks.dense(**lengths, pair=1)
    with pytest.raises(masks.BindError, match="a batch or else"):
        masks.dense(masks.bind(**lengths), pairs=1)
    for value in True, 1.0:
        with pytest.raises(masks.SpecError, match="'pairs' cannot be"):
            masks.dense(**lengths, pairs=value)


def test_a_flag_that_is_set_is_compiled_in(generate, folder):
    masks = generate("extends: transition_conditioned", "--set", "chain_links=false")
    assert "latent[<i] if chain_links (not in force)" in (folder / "masks.py").read_text()
    lengths = {"prompt": 3, "question": 2, "answer": 1, "visual": torch.ones(1, 3)}
    spec = pg.load("transition_conditioned", chain_links=False)
    assert torch.equal(masks.dense(**lengths), pg.dense(spec.bind(**lengths)))
    with pytest.raises(masks.SpecError, match=r"cover only {'chain_links': False}"):
        masks.dense(**lengths, chain_links=True)


def test_a_flag_may_take_the_key_out_of_a_comparison(generate):
    text = "params: {f: true}\nlayout: [a]\nrules: [a sees a where (f and key.pos) < query.pos]"
    mask = generate(text, "--set", "f=false").dense(a=3)
    assert mask[0, 0].int().tolist() == [[1, 0, 0], [1, 1, 1], [1, 1, 1]]


@pytest.mark.parametrize("options", [(), ("--set", "n=4"), ("--check",)])
def test_a_refuted_check_generates_nothing(folder, options):
    (folder / "spec.yaml").write_text(LEAKS_PAST_3)
    code, said = run("spec.yaml", "-o", "masks.py", "--tests", *options)
    assert code == 1
    assert "refuted apart" in said
    assert os.listdir() == ["spec.yaml"]


def test_a_param_is_pinned_only_if_a_proof_needs_its_value(generate):
    masks = generate(LEAKS_PAST_3, "--set", "n=3", "--set", "window=2")
    assert masks.PINNED == {"n": 3}
    assert "with n=3" in " ".join(masks.__doc__.split())
    assert masks.dense(a=1, b=3, window=3)[0, 0, -1].tolist() == [False, True, True, True]
    with pytest.raises(masks.SpecError, match=r"cover only {'n': 3}"):
        masks.dense(a=1, b=3, n=4)


def test_an_unproved_check_generates_nothing(folder):
    (folder / "spec.yaml").write_text(BOUNDED)
    code, said = run("spec.yaml", "-o", "masks.py", "--set", "n=94")
    assert code == 1
    assert "accept the risk under 'unproved'" in said
    assert os.listdir() == ["spec.yaml"]


def test_a_check_that_may_stay_unproved_pins_the_params(generate):
    masks = generate(BOUNDED + "unproved: [none]", "--set", "n=94")
    header = " ".join(masks.__doc__.split())
    assert re.search("bounded none: .* accepts this risk under 'unproved'", header)
    assert masks.dense(a=2, x=torch.tensor([[1, 2]])).shape == (1, 1, 2, 2)
    with pytest.raises(masks.SpecError, match="cover only"):
        masks.dense(a=2, x=torch.tensor([[1, 2]]), n=3)


def test_decoding_is_refused_wherever_a_row_may_see_ahead(generate):
    text = "params: {ahead: 0}\nlayout: [a]\nrules: [a sees a where key.pos <= query.pos + ahead]"
    masks = generate(text)
    assert masks.decode_mask(a=3).all()
    assert masks.dense(a=3, ahead=2).all()
    with pytest.raises(masks.BindError, match="decoding was checked only for ahead=0"):
        masks.decode_mask(a=3, ahead=1)
    with pytest.raises(masks.BindError, match="decoding was checked only for ahead=0"):
        masks.decode_positions(masks.bind(a=3, ahead=1))
    with pytest.raises(ValueError, match="cannot be decoded"):
        generate(text, "--set", "ahead=1").decode_mask(a=3)


def test_check_tells_current_files_from_stale_ones(folder):
    command = "spec.yaml", "-o", "out/masks.py", "--tests"
    (folder / "spec.yaml").write_text("extends: sliding_window")
    assert run(*command, "--check")[0] == 1
    assert not (folder / "out").exists()
    assert run(*command)[0] == 0
    module = folder / "out/masks.py"
    module.write_bytes(module.read_bytes().replace(b"\n", b"\r\n"))
    assert run(*command, "--check")[0] == 0
    (folder / "out/test_masks.py").unlink()
    assert run(*command, "--check") == (1, "current out/masks.py\nstale   out/test_masks.py\n")
    (folder / "spec.yaml").write_text("extends: attention_sinks")
    assert "stale   out/masks.py" in run(*command, "--check")[1]
    assert run(*command)[0] == run(*command, "--check")[0] == 0


@pytest.mark.parametrize("name", ["masks.py", "test_masks.py"])
def test_files_of_others_are_left_alone(folder, name):
    (folder / name).write_text("mine = 1\n")
    code, said = run("causal", "-o", "masks.py", "--tests")
    assert code == 2
    assert f"{name} was not written by codegen" in said
    assert os.listdir() == [name]
    assert (folder / name).read_text() == "mine = 1\n"


def test_a_failed_write_changes_no_file(folder):
    first, second = folder / "a.py", folder / "b.py"
    output.write({first: output.MARK})
    with pytest.raises(UnicodeEncodeError):
        output.write({first: output.MARK + "\nnew = 1", second: "\ud800"})
    assert os.listdir() == ["a.py"]
    assert first.read_text() == output.MARK


def test_text_stays_text_and_any_name_works(folder):
    text = "coding: rot13 \"\"\" ''' \\N{ {{ 7 * 7 }} \x1b\u2028\nraise SystemExit # \\"
    text += f" long({'word' * 30})"
    names = "class", "torch", "dtype", "batch", "\ufb01n", "fin"
    spec = {
        "doc": text,
        "params": {"torch": 1, "lambda": 2},
        "layout": [{"class": {"tags": ["in"], "positions": "given"}}, *names[1:]],
        "layers": ["global"],
        "rules": [
            "all sees class.in causally where key.pos > query.pos - lambda - torch if global"
        ],
        "checks": {'"""\\': "class never sees fin"},
    }
    path = folder / 'a"""\nraise SystemExit\\.yaml'
    path.write_text(yaml.safe_dump(spec, sort_keys=False))
    code, said = run(path, "-o", "x'\"\nimport y.py", "--tests")
    assert code == 0, said
    ast.parse((folder / "test_x'\"\nimport y.py").read_text())
    masks = load(folder / "x'\"\nimport y.py")
    assert " ".join(text.split()) in " ".join(masks.__doc__.split())
    assert path.name in masks.__doc__
    assert list(masks.SEGMENTS) == list(names)
    tag = torch.tensor([[1, 0, 1]])
    lengths = {"torch": 1, "dtype_": 1, "batch": 1, "fin": 1, "fin_": 2}
    batch = pg.load(path, torch=2).bind(
        **dict(zip(names, [3, 1, 1, 1, 1, 2], strict=True)), **{"in": tag}
    )
    assert torch.equal(masks.dense(class_=3, in_=tag, torch_=2, **lengths), pg.dense(batch))


def test_output_depends_on_no_folder_or_hash_seed(folder):
    for name in "one", "two":
        (folder / name).mkdir()
        (folder / name / "spec.yaml").write_text("extends: bidirectional_images")
    script = (
        "import perceive_graph as pg; from perceive_graph.codegen.module import Module;"
        "print(end=Module(pg.load('spec.yaml'), attention=True).text)"
    )
    text = subprocess.check_output(
        [sys.executable, "-c", script], cwd="one", env=os.environ | {"PYTHONHASHSEED": "7"}
    )
    assert text.decode() == Module(pg.load(folder / "two/spec.yaml"), attention=True).text


def test_the_generated_tests_pass_and_can_fail(folder):
    for name, *options in [
        ("local_visual_chain", "--attention"),
        ("neighbourhood",),
        ("bidirectional_images",),
        ("perceive_dialogue",),
        ("parallel_paths",),
        ("tool_chat",),
        ("prefix_tree",),
        ("streaming_heads", "--attention"),
    ]:
        assert run(name, "-o", f"{name}.py", "--tests", *options)[0] == 0
        assert not re.search(r"^ *\d+,$", (folder / f"test_{name}.py").read_text(), re.MULTILINE)
    assert run("causal", "-o", "broken.py", "--tests")[0] == 0
    broken = folder / "broken.py"
    broken.write_text(broken.read_text().replace("[(t.column, le, t.column)]", "[]", 1))
    script = "import sys, pytest; sys.modules['perceive_graph'] = None; pytest.main(['-qrfEp'])"
    said = subprocess.check_output([sys.executable, "-c", script], text=True)
    failed = [line for line in said.splitlines() if line.startswith(("FAILED", "ERROR"))]
    assert [line.split()[1] for line in failed] == [
        "test_broken.py::test_dense[None]",
        "test_broken.py::test_block_mask[None]",
    ]
    assert said.count("\nPASSED") > 20


def assert_ruff_passes():
    config = LIBRARY.parent / "pyproject.toml"
    for verb in ["check"], ["check", "--ignore", "E501"], ["format", "--diff"]:
        command = [sys.executable, "-m", "ruff", *verb, "--config", config, "--no-cache", "."]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-4000:]


def test_modules_are_short_and_pass_the_linters(folder):
    for name in sorted(path.stem for path in LIBRARY.glob("*.yaml")):
        pg.write_module(pg.load(name), f"{name}.py", tests=True)
        pg.write_module(pg.load(name), f"{name}_more.py", labels=True, attention=True)
        assert (folder / f"{name}.py").read_text().count("\n") <= 300, name
    for seed in range(20):
        drawn = RandomSpec(seed, layered=True) if seed < 8 else RichSpec(seed, mixes=seed % 3 == 0)
        spec = pg.loads(yaml.safe_dump(drawn.spec | {"checks": {}}, sort_keys=False))
        pg.write_module(spec, f"random_{seed}.py", labels=seed % 2 == 0)
    assert_ruff_passes()


def test_a_module_imports_only_torch_and_the_standard_library():
    for labels in False, True:
        tree = ast.parse(Module(pg.load("transition_conditioned"), labels, attention=True).text)
        imports = [n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
        names = {getattr(node, "module", None) or node.names[0].name for node in imports}
        assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {"torch"}


def test_the_module_in_the_docs_is_current():
    path = LIBRARY.parent / "examples" / "look_think_masks.py"
    assert run("perceive_deliberate", "-o", path, "--check")[0] == 0
    page = (LIBRARY.parent / "docs" / "codegen.md").read_text()
    [shown] = re.findall(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert shown in path.read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"queries": "latent"}, "a segment's name, or a slice"),
        ({"keys": torch.arange(2)}, "a segment's name, or a slice"),
        ({"visual": [torch.ones(1, 3)]}, "'visual' needs a 0/1 tensor"),
        ({"visual": {"prompt": torch.ones(1, 3)}}, "'visual' needs a 0/1 tensor"),
        ({"visual": None}, "missing input 'visual'"),
        ({"visual": torch.ones(1, 4)}, "as wide as its spans"),
        ({"question": torch.ones(2, 3)}, "with one B"),
        ({"question": torch.ones(3)}, r"must be \[B, n\]"),
        ({"question": torch.tensor([[1, 2]])}, r"'question' needs a 0/1 tensor; see \[0, 1\]"),
        ({"question": -1}, "'question' needs"),
        ({"question": True}, "'question' needs"),
        ({"look": 2}, r"as the layout says; see \[0, 2\]"),
        ({"pairs": 0}, "'pairs' is out of bounds"),
        ({"question_pairs": 5}, "'question_pairs' is out of bounds"),
        ({"dtype": torch.int32}, "bool or a floating type"),
        ({"dtype": "float32"}, "bool or a floating type"),
        ({"layer": "local"}, "no kinds of layer"),
    ],
)
def test_what_a_module_cannot_read_is_refused(arguments, cause, look_think):
    inputs = {"prompt": 3, "question": 2, "answer": 1, "visual": torch.ones(1, 3)}
    with pytest.raises(look_think.BindError, match=cause):
        look_think.dense(**inputs | arguments)


@pytest.fixture(scope="module")
def look_think():
    return generated(pg.load("transition_conditioned"))


def test_arithmetic_that_could_overflow_is_refused():
    text = "layout: [a: {attrs: [x]}]\nrules: [a sees a where key.x * 4 < query.x]"
    masks = generated(pg.loads(text))
    assert masks.dense(a=2, x=torch.tensor([[2**57, 2**60 - 1]]))[0, 0, 1, 0]
    with pytest.raises(masks.BindError, match="may overflow"):
        masks.bind(a=2, x=torch.tensor([[0, -(2**60)]]))


def test_attrs_may_be_as_large_as_in_the_library():
    masks = generated(
        pg.loads("layout: [a: {attrs: [x]}]\nrules: [a sees a where key.x < query.x]")
    )
    found = masks.dense(a=2, x=torch.tensor([[2**61 - 1, 2**61 - 2]]))
    assert found[0, 0].tolist() == [[True, True], [False, True]]
    for unfit in 2**62, -(2**63), 1 + 2j:
        with pytest.raises(masks.BindError, match="needs integers"):
            masks.bind(a=1, x=torch.tensor([[unfit]]))


def test_from_lengths_equals_the_librarys(look_think):
    for width, padding in (None, "right"), (5, "left"):
        expected = pg.from_lengths([3, 0, 1], width, padding=padding)
        assert torch.equal(look_think.from_lengths([3, 0, 1], width, padding=padding), expected)
    with pytest.raises(look_think.BindError, match="between 0 and the width"):
        look_think.from_lengths([3], 2)
    with pytest.raises(look_think.BindError, match="between 0 and the width"):
        look_think.from_lengths([-1])


@pytest.mark.parametrize("size", [0, -1, 2.0, True, (2,), (2, 2, 2), (2, 0), [2, 2]])
def test_a_bad_block_size_is_refused(size):
    with pytest.raises(ValueError, match="block_size needs"):
        generated(pg.load("causal")).block_mask(text=3, block_size=size)


@pytest.mark.parametrize("side", ["queries", "keys"])
def test_a_side_may_be_empty(side):
    masks = generated(pg.load("prefix_lm"), attention=True)
    batch, view = masks.bind(prefix=0, suffix=3), {side: "prefix"}
    height, width = (0, 3) if side == "queries" else (3, 0)
    assert masks.block_mask(batch, **view).shape == (1, 1, height, width)
    q, k = torch.ones(1, 1, height, 4), torch.ones(1, 1, width, 4)
    for backend in "sdpa", "flex":
        assert torch.equal(masks.attend(q, k, k, batch, backend, **view), torch.zeros_like(q))


@pytest.mark.parametrize("labels", [False, True])
def test_only_segments_with_columns_need_given_ids(labels):
    spec = pg.loads("layout: [a: {positions: given}, b, c: {positions: given}]")
    masks = generated(spec, labels)
    inputs = {"segment": torch.tensor([[0, 0, 1]])} if labels else {"a": 2, "b": 1}
    batch, ids = masks.bind(**inputs, unfinished=True), torch.tensor([[4, 7, 0]])
    assert masks.decode_positions(batch, given={"a": ids}).tolist() == [[8]]
    with pytest.raises(masks.BindError, match="'a'"):
        masks.decode_positions(batch, given={"c": ids})
    with pytest.raises(masks.BindError, match="takes only the ids of a and c"):
        masks.decode_positions(batch, given={"a": ids, "b": ids})


@pytest.mark.parametrize(
    ("name", "function", "value"),
    [
        ("block_size", "block_mask", 128),
        ("steps", "decode_mask", 1),
        ("steps", "decode_positions", 2),
        ("given", "positions", 0),
        ("scale", "attend", 2),
        ("dropout_p", "attend", 0),
    ],
)
def test_a_param_is_not_mistaken_for_an_argument(name, function, value):
    rule = f"a sees a causally where key.pos >= query.pos - {name}"
    spec = pg.loads(f"params: {{{name}: 1}}\nlayout: [a]\nrules: [{rule}]")
    masks = generated(spec, attention=True)
    call = getattr(masks, function)
    tensors = torch.ones(3, 1, 1, 4, 2) if function == "attend" else ()
    with pytest.raises(masks.BindError, match=f"pass `{name}_` too"):
        call(*tensors, a=4, **{name: value})
    call(*tensors, a=4)
    call(*tensors, a=4, **{name: value, f"{name}_": 3})
    call(*tensors, masks.bind(a=4), **{name: value})
    item_head_query_key = torch.tensor([0, 0, 3, 0])
    assert not masks.mask_mod(a=4)(*item_head_query_key)
    assert masks.mask_mod(a=4, **{f"{name}_": 3})(*item_head_query_key)


@pytest.mark.parametrize(
    ("q", "k", "v", "view", "cause"),
    [
        ((2, 2, 1, 4), (2, 2, 5, 4), (2, 2, 5, 4), {}, r"q must be \[2, heads, 5, width\]"),
        ((2, 2, 5, 4), (2, 2, 5, 4), (2, 2, 5, 4), {"queries": slice(-1, None)}, "q must be"),
        ((2, 2, 1, 4), (2, 2, 1, 4), (2, 2, 1, 4), {"queries": slice(-1, None)}, "k must be"),
        ((2, 2, 5, 4), (2, 2, 5, 4), (2, 2, 1, 4), {}, "v must be"),
        ((2, 5, 4), (2, 5, 4), (2, 5, 4), {}, "q must be"),
        ((1, 2, 5, 4), (1, 2, 5, 4), (1, 2, 5, 4), {}, "q must be"),
        ((2, 2, 5, 4), (2, 2, 5, 4), (2, 1, 5, 4), {}, "as many heads"),
        ((2, 1, 5, 4), (2, 2, 5, 4), (2, 2, 5, 4), {}, "as many heads"),
        ((2, 2, 5, 4), (2, 2, 5, 1), (2, 2, 5, 4), {}, "the same width"),
    ],
)
def test_attend_broadcasts_nothing(q, k, v, view, cause):
    masks = generated(pg.load("causal"), attention=True)
    with pytest.raises(masks.BindError, match=cause):
        masks.attend(*map(torch.ones, (q, k, v)), text=masks.from_lengths([5, 3]), **view)


def test_mask_mod_runs_under_vmap():
    masks = generated(pg.load("prefix_lm"))
    inputs = {"prefix": pg.from_lengths([4, 1]), "suffix": 3}
    found = create_mask(masks.mask_mod(**inputs), 2, 1, 7, 7, device="cpu")
    assert torch.equal(found, pg.dense(pg.load("prefix_lm").bind(**inputs)))


def test_a_block_mask_compiles_for_dynamic_lengths():
    rule = "b sees all causally where key.pos > query.pos - 50"
    spec = pg.loads(f"layout: [a, b]\nrules: [a sees a, {rule}]")
    masks, compiled = generated(spec), torch.compile(flex_attention, dynamic=True)
    for lengths in [200, 90, 1], [300, 20, 7]:
        inputs = {"a": pg.from_lengths(lengths), "b": 70}
        mask = pg.dense(spec.bind(**inputs))
        generator = torch.Generator().manual_seed(0)
        q, k, v = (torch.randn(3, 2, mask.shape[2], 16, generator=generator) for _ in "qkv")
        scores = (q.double() @ k.double().mT / 4).masked_fill(~mask, -torch.inf)
        found = compiled(q, k, v, block_mask=masks.block_mask(**inputs))
        torch.testing.assert_close(found, (scores.softmax(-1) @ v.double()).float())


@pytest.mark.parametrize("backend", ["auto", "flex"])
def test_attend_equals_the_formula(backend):
    masks = generated(pg.load("prefix_lm"), attention=True)
    generator = torch.Generator().manual_seed(0)
    batch = masks.bind(prefix=masks.from_lengths([270, 7]), suffix=20)
    valid = batch.valid[:, None, :, None]
    q, k, v = (torch.randn(2, heads, 290, 16, generator=generator) for heads in (2, 1, 1))
    scores = (q.double() @ k.double().mT * 0.3).masked_fill(~masks.dense(batch), -torch.inf)
    expected = (scores.softmax(-1) @ v.double() * valid).float()
    spoiled = (each.where(valid, torch.nan) for each in (q, k, v))
    torch.testing.assert_close(masks.attend(*spoiled, batch, backend, scale=0.3), expected)


def test_attend_takes_a_rectangle_of_packed_labels_and_has_gradients():
    spec = pg.load("media_cross_attention")
    labels = {
        "segment": torch.tensor([[1, 0, 1, 1, 0, 1], [0, 0, 1, 0, 1, 0]]),
        "document": torch.tensor([[0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 0, 0]]),
    }
    view = {"queries": "text", "keys": "image"}
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(3, 2, 2, 4, 8, dtype=torch.float64, generator=generator).requires_grad_()
    q, k, v = inputs
    mask = pg.dense(spec.bind_tokens(**labels), **view)
    weights = (q @ k.mT / 8**0.5).exp() * mask
    expected = weights / weights.sum(-1, keepdim=True).clamp(min=1e-100) @ v
    found = generated(spec, labels=True, attention=True).attend(q, k, v, **labels, **view)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.square().sum(), inputs) for out in (found, expected))
    )


def test_long_rules_are_broken_as_ruff_would(folder):
    names = [f"a_segment_with_a_long_name_{n}" for n in range(6)]
    keys = ", ".join(f"{name}[>{n}]" for n, name in enumerate(names[1:]))
    total = " + ".join(f"max(query.pos // {n}, query.offset % {n})" for n in range(2, 8))
    source = {
        "layout": [{"repeat": 7, "of": names}],
        "rules": [f"{', '.join(names[:5])} sees {keys} where key.pos * 40 < ({total}) * 2"],
    }
    spec = pg.loads(yaml.safe_dump(source))
    pg.write_module(spec, "masks.py")
    assert_ruff_passes()
    inputs = dict.fromkeys(names, 2)
    assert torch.equal(load("masks.py").dense(**inputs), pg.dense(spec.bind(**inputs)))
