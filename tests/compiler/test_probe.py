import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import perceive_graph as pg
from perceive_graph.compiler.analysis.example import example
from perceive_graph.compiler.language.inheritance import bundled
from perceive_graph.probing.run import probe

WIDTH = 8
SMALL = {"window": 3, "chunk": 3, "sinks": 1, "block": 2, "kernel": 2, "height": 4, "width": 4}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(0.5))
        self.extra = lambda x: 0

    def forward(self, x, mask):
        q, k, v = self.qkv(x)[:, None].chunk(3, dim=-1)
        x = x + self.out(scaled_dot_product_attention(q, k, v, mask)[:, 0]) + self.extra(x)
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(50, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.stem = self.head = lambda x: x

    def forward(self, ids, masks):
        x = self.stem(self.embed(ids))
        for number, block in enumerate(self.blocks):
            x = block(x, masks[number % len(masks)])
        return {"logits": self.head(x)}


def look_think(name="perceive_deliberate", **params):
    visual = torch.tensor([[False, True, True]])
    return pg.load(name, **params).bind(prompt=3, question=2, answer=2, visual=visual)


def probed(batch, model=None, masks=None, **options):
    ids = torch.arange(batch.shape[1]).expand(batch.shape) % 50
    return probe(batch, model or Model(), ids, masks or [pg.dense(batch)], **options)


def outcomes(findings):
    return {name: finding.outcome for name, finding in findings.items()}


def previous(x):
    return nn.functional.pad(x, (0, 0, 1, -1))


@pytest.mark.parametrize("name", bundled())
def test_a_faithful_model_passes_and_one_without_the_mask_leaks(name):
    spec = pg.load(name)
    small = {
        param: value
        for param, value in (SMALL | {"hold_out": True}).items()
        if param in spec.params
    }
    spec = spec.with_params(**small)
    words = ["state=1", "front=1"] * 6 if name == "multi_camera" else []  # more than two windows
    batch = spec.bind_tokens(
        **example(spec.instance, words, 6 if "window" in small else 3).labels()
    )
    masks = [pg.dense(batch.layer(kind.layer).head(kind.head)) for kind in spec.definition.kinds]
    findings = probed(batch, masks=masks)
    assert findings.ok, str(findings)
    unmasked = probed(batch, masks=[None])
    assert {finding.layer for finding in unmasked.values()} == {"blocks.0"}, str(unmasked)


def test_each_forbidden_edge_is_caught_and_no_other():
    spec = pg.loads(
        "layout: [a: 2, gate: 1, b: 2]\nrules: [gate sees a, b sees gate]\n"
        "checks: {gated: b never reaches a except via gate, blind: gate never sees b}"
    )
    batch = spec.bind()
    model = Model()
    for query, key in (~pg.dense(batch)[0, 0]).nonzero().tolist():
        mask = pg.dense(batch).clone()
        mask[..., query, key] = True
        found = {finding.name for finding in probed(batch, model, [mask]).leaks}
        expected = {"gated"} if query > 2 > key else {"blind"} if query == 2 < key else set()
        assert found == expected, (query, key)


def test_a_leak_names_its_first_layer_and_its_two_tokens():
    batch = look_think()
    right, wrong = pg.dense(batch), pg.dense(batch).clone()
    wrong[..., 4, 1] = True  # a question token sees the image, and the answer sees the question
    findings = probed(batch, Model(4), [right, wrong, right, right])
    assert not findings
    assert findings["clean_question"].detail.startswith(
        "question (column 4) depends on prompt (column 1), first in blocks.1 (Block)"
    )
    assert findings["bottleneck"].layer == "blocks.2"
    assert findings["no_future"].outcome == "holds"


@pytest.mark.parametrize(
    ("place", "where"),
    [("stem", "before blocks.0"), ("extra", "in blocks.2"), ("head", "after the last layer")],
)
def test_mixing_outside_attention_is_caught_wherever_it_is(place, where):
    model = Model()
    setattr(model.blocks[2] if place == "extra" else model, place, lambda x: x + previous(x))
    assert where in probed(look_think(), model)["clean_question"].detail


@pytest.mark.parametrize("leak", [lambda x: previous(x).detach(), lambda x: 1e-6 * previous(x)])
def test_leaks_without_a_gradient_and_faint_ones_are_caught(leak):
    model = Model()
    model.blocks[1].extra = leak
    assert probed(look_think(), model)["clean_question"].layer == "blocks.1"


def rounding(x):
    """Stands for a kernel whose last bit depends on what other rows hold."""
    return x * torch.finfo(x.dtype).eps * x.detach().sum().sin().sign()


def test_rounding_is_no_leak_but_in_half_precision_it_cannot_be_told_from_one():
    model = Model()
    model.blocks[1].extra = rounding
    assert probed(look_think(), model).ok
    findings = probed(look_think(), model.bfloat16())
    assert not findings.leaks
    assert "may be rounding or a leak" in findings["no_future"].detail


def test_a_faint_change_with_no_gradient_at_all_is_untested():
    model, batch = Model(), look_think()
    model.blocks[1].extra = lambda x: 1e-6 * previous(x)
    call = torch.no_grad()(lambda: model(torch.arange(15)[None], [pg.dense(batch)]))
    assert probe(batch, model, call=call)["clean_question"].outcome == "untested"


def test_padding_and_packing_are_probed_too():
    document = torch.tensor([[0, 0, 0, 1, 1, 1]])
    valid = torch.tensor([[False, True, True, True, True, True]])
    batch = pg.load("causal").bind_tokens(document * 0, valid=valid, document=document)
    assert outcomes(probed(batch)) == dict.fromkeys(
        ["no_future", "(padding)", "(packing)"], "holds"
    )
    findings = probed(batch, masks=[torch.ones(6, 6, dtype=torch.bool).tril()])
    assert [finding.name for finding in findings.leaks] == ["(padding)", "(packing)"]


def test_a_leak_in_one_item_only_is_caught():
    batch = pg.load("gist").bind(prompt=pg.from_lengths([3, 2]), gist=1, output=2)
    mask = pg.dense(batch).clone()
    mask[1, 0, 5, 0] = True
    assert "output (item 1, column 5)" in probed(batch, masks=[mask])["bottleneck"].detail


def test_a_claim_with_no_tokens_in_the_sample_does_not_pass():
    findings = probed(pg.load("sliding_window").bind(text=6))
    assert outcomes(findings) == {"no_future": "holds", "bounded_cache": "untested"}
    assert not findings.ok


def test_a_claim_that_is_not_in_force_is_skipped():
    spec = pg.load("feature_pool", hold_out=False)
    findings = probed(spec.bind(feature=3))
    assert outcomes(findings) == {"no_leak": "skipped", "features_stay_apart": "holds"}
    assert findings.ok


def silenced(model):
    for block in model.blocks:
        nn.init.zeros_(block.out.weight)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (silenced, "no leak could show"),
        (lambda model: setattr(model, "stem", torch.rand_like), "other results each time"),
        (lambda model: setattr(model, "head", lambda x: x * torch.nan), "gives NaN"),
    ],
)
def test_a_probe_that_could_not_see_a_leak_does_not_pass(spoil, reason):
    model = Model()
    spoil(model)
    findings = probed(look_think(), model, [None])
    assert set(outcomes(findings).values()) == {"untested"}
    assert reason in findings["bottleneck"].detail


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_encoder_reads_true_as_hidden(batch_first):
    batch = look_think()
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=batch_first)
    model = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    x = torch.randn((1, 15, WIDTH) if batch_first else (15, 1, WIDTH))
    mask = pg.dense(batch)[0, 0]
    assert probe(batch, model, x, mask=~mask).ok
    assert probe(batch, model, x, mask=mask)["no_future"].layer == "layers.0"


def test_layers_can_be_named_and_must_exist():
    batch, block = look_think(), Block()
    arguments = torch.randn(1, 15, WIDTH), pg.dense(batch)
    assert probe(batch, block, *arguments, layers=[block]).ok
    assert probe(batch, block, arguments[0], None, layers=[block]).leaks
    with pytest.raises(pg.BindError, match="pass layers="):
        probe(batch, nn.Linear(WIDTH, WIDTH), arguments[0])
    with pytest.raises(pg.BindError, match="modules of the model"):
        probe(batch, block, *arguments, layers=[Block()])


def test_the_model_is_left_as_it_was():
    model = Model()
    model.blocks[1].eval()
    model.blocks[1].extra = rounding
    before, random = copy.deepcopy(model), torch.get_rng_state()
    probed(look_think(), model)
    assert torch.equal(random, torch.get_rng_state())
    for now, then in zip(model.modules(), before.modules(), strict=True):
        assert now.training == then.training
        assert not now._forward_hooks
        assert not now._forward_pre_hooks
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (lambda: pg.loads("layout: [a]\nrules: [a sees a]").bind(a=3), "nothing to probe"),
        (lambda: pg.load("causal").bind(text=2_100), "more than 2,000 forward passes"),
        (lambda: look_think().select("answer"), "not a rectangle"),
        (lambda: pg.load("causal"), "takes a batch"),
    ],
)
def test_refusals(batch, message):
    with pytest.raises(pg.BindError, match=message):
        probe(batch(), Model())
