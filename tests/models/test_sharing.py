"""Runs with shared prefixes against the same model without, and the rows that each really runs."""

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import perceive_graph as pg
from perceive_graph.models import MaskedModel, sharing
from tests.models.tiny import IMAGE, TEXT, VISION_START, tiny
from tests.support.forks import forked_batch

CAUSAL = pg.load("causal")
PROMPT = [7, 8, 9, 10, 11, 12, 13, 14]
# They fork after 8 tokens, then after 10 and 11; the last is a prefix of the first.
ROWS = [[*PROMPT, *rest] for rest in ([1, 2, 3, 4], [5, 6], [1, 2, 9], [1, 2, 3, 8, 8], [1])]
NODES = 8 + 4 + 2 + 1 + 2


def padded(rows, left=()):
    """With so much padding in front of each row, and the rest behind it."""
    rows = [[0] * n + row for n, row in zip(left or [0] * len(rows), rows, strict=True)]
    ids = torch.tensor([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def with_labels(inputs):
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def step(model, inputs, route):
    """The outputs at valid tokens, the gradients, and how many rows the first layer ran."""
    counts = []
    layers = next(
        each for each in model.get_decoder().modules() if isinstance(each, torch.nn.ModuleList)
    )
    model.zero_grad()
    with layers[0].register_forward_pre_hook(
        lambda _, args: counts.append(args[0].shape[:2].numel())
    ):
        outputs = route(model)(**inputs)
    values = outputs.logits if "logits" in outputs else outputs.last_hidden_state
    valid = inputs["batch"].valid if "batch" in inputs else inputs.get("attention_mask")
    if valid is not None and values.ndim == 3 and "logits_to_keep" not in inputs:
        values = values[valid.bool()]
    weights = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
    loss = (values * weights).mean() + outputs.get("loss", 0)
    loss.backward()
    gradients = {
        name: each.grad for name, each in model.named_parameters() if each.grad is not None
    }
    return (values, loss, gradients), counts[0]


def rows_run(model, inputs, route=lambda model: model):
    """Asserts that sharing changes no result."""
    model.share_prefixes = False
    expected, _ = step(model, inputs, route)
    model.share_prefixes = True
    found, count = step(model, inputs, route)
    assert_close(found, expected, atol=2e-5, rtol=1e-3)
    return count


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("left", [(), (0, 3, 1, 0, 2)])
def test_each_distinct_token_runs_once(kind, left):
    model = MaskedModel(tiny(kind), CAUSAL, share_prefixes=True)
    assert rows_run(model, with_labels(padded(ROWS, left))) == NODES


def test_it_equals_the_plain_model_on_each_row_alone():
    plain = tiny("gemma3_text")
    logits = MaskedModel(plain, CAUSAL, share_prefixes=True)(**padded(ROWS)).logits
    for row, found in zip(ROWS, logits, strict=True):
        assert_close(found[: len(row)], plain(torch.tensor([row])).logits[0], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("backend", ["dense", "fused", "sdpa"])
def test_the_backbone_with_checkpointing(backend):
    model = MaskedModel(tiny("gemma3_text"), CAUSAL, backend=backend).train()
    model.gradient_checkpointing_enable()
    assert rows_run(model, padded(ROWS, (2, 0, 0, 1, 0)), lambda model: model.base_model) == NODES


def test_a_compiled_model():
    model = MaskedModel(tiny("llama", num_hidden_layers=1), CAUSAL, share_prefixes=True)
    inputs = padded(ROWS)
    assert_close(torch.compile(model, backend="eager")(**inputs).logits, model(**inputs).logits)


def test_packed_documents_share_too():
    ids = torch.tensor([[token for row in ROWS for token in row]])
    positions = torch.cat([torch.arange(len(row)) for row in ROWS])[None]
    inputs = {"input_ids": ids, "position_ids": positions, "labels": ids}
    assert rows_run(MaskedModel(tiny("llama"), CAUSAL), inputs) == NODES


@pytest.mark.parametrize(
    ("kept", "rows"), [(0, 8 + 3 * 2), (6, 4 + 3 * 2), (torch.tensor([0, 8]), 4)]
)
def test_the_output_layer_runs_each_distinct_token_once(kept, rows):
    model, counts = MaskedModel(tiny("llama"), CAUSAL), []
    inputs = padded([[*PROMPT, n, n] for n in (1, 2, 3)])
    head = model.get_output_embeddings()
    head.register_forward_hook(lambda _, args, out: counts.append(args[0].shape[:2].numel()))
    rows_run(model, inputs | {"logits_to_keep": kept})
    assert counts[1] == rows
    assert not head._forward_pre_hooks


def test_look_and_think_are_shared_with_their_question():
    spec = pg.load("perceive_deliberate", pairs=2)
    model = MaskedModel(tiny("llama"), spec, ["look", "think"])
    questions, answers = [[3, 4], [3, 4], [3, 5, 6]], [[1, 2], [9], [1, 2]]
    inputs = model.collate(prompt=[PROMPT] * 3, question=questions, answer=answers)
    assert rows_run(model, inputs) == 8 + 4 + 2 * 4 + 5


def test_kinds_of_head_and_layer():
    spec = pg.loads("""
    layout: [text]
    layers: [even, odd]
    heads: [far, near]
    rules:
      - text sees text causally if far
      - text sees text where key.pos // 3 == query.pos // 3 if near and odd
    """)
    assert rows_run(MaskedModel(tiny("llama"), spec), padded(ROWS)) == 6 + 3 + 3 + 2 + 4 + 4


def test_a_prefix_that_sees_ahead_is_shared_only_whole():
    model = MaskedModel(tiny("llama"), pg.load("prefix_lm"))
    prefixes = [PROMPT, PROMPT, PROMPT[:7], [*PROMPT[:7], 1]]
    inputs = model.collate(prefix=prefixes, suffix=[[1], [2], [14], [1]])
    assert rows_run(model, inputs) == 8 + 7 + 8 + 4


def test_random_specs(monkeypatch):
    monkeypatch.setattr(sharing, "LEAST_SAVING", 0)
    plain, saved = {}, 0
    for seed in range(100, 130):
        spec, _, batch, ids, _ = forked_batch(seed)
        definition = batch.instance.definition
        depth = definition.depth or 2
        if depth not in plain:
            plain[depth] = tiny(
                "mistral", num_hidden_layers=depth, num_attention_heads=4, sliding_window=4
            )
        model = MaskedModel(plain[depth], spec)
        saved += batch.valid.sum() - rows_run(model, {"input_ids": ids, "batch": batch})
    assert saved > 200


@pytest.mark.parametrize(
    ("rope", "nodes"),
    [
        ({"rope_type": "dynamic", "factor": 4.0}, 10 + 1 + 11 + 12 + 13),
        (
            {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
            | {"original_max_position_embeddings": 10, "factor": 1.0},
            10 + 1 + 12 + 1 + 2,
        ),
    ],
)
def test_rows_that_rope_turns_differently_are_not_shared(rope, nodes):
    plain = tiny("llama", max_position_embeddings=10, rope_parameters=rope | {"rope_theta": 100.0})
    model = MaskedModel(plain, CAUSAL)
    assert rows_run(model, padded(ROWS)) == nodes
    for row, found in zip(ROWS, model(**padded(ROWS)).logits, strict=True):
        plain(torch.tensor([[1]]))  # dynamic RoPE forgets its length
        assert_close(found[: len(row)], plain(torch.tensor([row])).logits[0], atol=2e-5, rtol=1e-4)


def test_given_positions_must_agree():
    model = MaskedModel(
        tiny("llama"), pg.loads("{layout: [a: {positions: given}], rules: [a sees a causally]}")
    )
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 7], [0, 1, 2, 3, 9, 10, 11, 12]])
    assert rows_run(model, padded([PROMPT] * 2) | {"position_ids": positions}) == 12


def with_pictures():
    """Three rows of the same ids. The last has a picture that differs in its last patch."""
    inputs = padded([[5, VISION_START, *[IMAGE] * 6, 7, last] for last in (1, 2, 3)])
    pixels = torch.randn(24, 12, generator=torch.Generator().manual_seed(0)).repeat(3, 1)
    pixels[-1] += 1
    return inputs | {
        "mm_token_type_ids": (inputs["input_ids"] == IMAGE).int(),
        "image_grid_thw": torch.tensor([[1, 4, 6]] * 3),
        "pixel_values": pixels,
    }


@pytest.mark.parametrize("kind", ["qwen2.5-vl", "qwen3-vl"])
def test_only_equal_pictures_are_shared(kind):
    model = MaskedModel(tiny(kind), CAUSAL)
    assert rows_run(model, with_pictures()) == 2 + 2 * 7 + 3
    # Now all pictures have the same embeddings, but not the same gradients.
    *_, weight, bias = model.base_model.visual.merger.parameters()
    weight.data.zero_()
    bias.data.fill_(1)
    assert rows_run(model, with_pictures()) == 2 + 2 * 7 + 3


def test_pictures_of_one_size():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 4, "patch_size": 2}
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**vision),
        text_config=hf.LlamaConfig(**TEXT),
        image_token_index=IMAGE,
    )
    model = MaskedModel(hf.LlavaForConditionalGeneration(config).eval(), CAUSAL)
    inputs = padded([[5, *[IMAGE] * 4, last] for last in (1, 2, 3)])
    inputs["pixel_values"] = torch.randn(2, 3, 4, 4)[[0, 1, 0]]
    assert rows_run(model, inputs) == 1 + 2 * 4 + 3


def test_embeddings_are_shared_by_value_unless_they_take_a_gradient():
    model, inputs = MaskedModel(tiny("llama"), CAUSAL), padded(ROWS)
    embeddings = model.get_input_embeddings()(inputs.pop("input_ids")).detach()
    assert rows_run(model, inputs | {"inputs_embeds": embeddings}) == NODES
    embeddings[1, 4, -1] += 1
    assert NODES + 4 <= rows_run(model, inputs | {"inputs_embeds": embeddings}) < 50
    assert rows_run(model, inputs | {"inputs_embeds": embeddings.requires_grad_()}) == 5 * 13


def test_the_routers_loss_counts_each_token_as_often_as_the_caller_has_it():
    plain = tiny(
        "mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0
    )
    assert rows_run(MaskedModel(plain, CAUSAL), with_labels(padded(ROWS))) == NODES


def test_dropout_is_drawn_once_for_a_shared_token():
    model = MaskedModel(tiny("llama", attention_dropout=0.5), CAUSAL, share_prefixes=True).train()
    first, second = (model(**padded(ROWS)).logits[:, :8] for _ in range(2))
    assert (first == first[0]).all()
    assert not torch.equal(first, second)


def test_a_classifier_reads_each_rows_last_token():
    torch.manual_seed(0)
    model = MaskedModel(hf.LlamaForSequenceClassification(hf.LlamaConfig(**TEXT)), CAUSAL)
    assert rows_run(model, padded(ROWS)) == NODES


def test_what_needs_whole_rows_runs_unshared():
    model = MaskedModel(tiny("llama"), CAUSAL)
    assert rows_run(model, padded(ROWS) | {"output_attentions": True}) == 5 * 13
    assert rows_run(model, padded([[n, *PROMPT] for n in (1, 2, 3)])) == 3 * 9
    encoder = MaskedModel(hf.BertModel(hf.BertConfig(**TEXT)).eval(), CAUSAL, share_prefixes=True)
    assert encoder(**padded(ROWS)).pooler_output.shape == (5, 32)


def test_the_setting_is_saved(tmp_path):
    MaskedModel(tiny("llama"), CAUSAL, share_prefixes=True).save_pretrained(tmp_path)
    assert MaskedModel.from_pretrained(tmp_path).share_prefixes
