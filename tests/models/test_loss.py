"""The loss is that of the same data run plainly, however it is packed or split."""

import pytest
import torch
import transformers as hf
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import perceive_graph as pg
from perceive_graph.models import MaskedModel, shift_labels
from tests.models.architectures import build
from tests.models.tiny import ids, tiny

CHAT = pg.loads("layout: [prompt, answer: {generated: true}]\nrules: [all sees all causally]")
FULL = pg.loads("layout: [text]\nrules: [text sees text]")


def first_loss(model, collate, rows, steps, folder, **options):
    arguments = hf.TrainingArguments(
        folder,
        max_steps=1,
        per_device_train_batch_size=len(rows) // steps,
        gradient_accumulation_steps=steps,
        remove_unused_columns=False,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    return hf.Trainer(model, arguments, collate, train_dataset=rows).train().training_loss


def answer_loss(model, pairs, **options):
    scores = [model(torch.tensor([p + a])).logits[0, len(p) - 1 : -1] for p, a in pairs]
    targets = torch.tensor([token for _, answer in pairs for token in answer])
    return cross_entropy(torch.cat(scores), targets, **options)


@pytest.mark.parametrize("steps", [1, 2, 4])
@pytest.mark.parametrize("kind", ["gpt2", "gemma3_text"])
def test_micro_batches_with_few_labels_or_none(kind, steps, tmp_path):
    pairs = list(zip(ids(2, 4, 1, 3), ids(3, 0, 1, 5), strict=True))
    model = tiny(kind, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    expected, masked = answer_loss(model, pairs).item(), MaskedModel(model, CHAT)
    rows = [{"prompt": prompt, "answer": answer} for prompt, answer in pairs]

    def collate(rows):
        inputs = masked.collate(rows)
        return {"labels": torch.full_like(inputs["input_ids"], -100)} | inputs

    assert first_loss(masked, collate, rows, steps, tmp_path) == pytest.approx(expected, abs=1e-4)


def test_label_smoothing(tmp_path):
    pairs, model = list(zip(ids(2, 4), ids(3, 1), strict=True)), tiny("llama")
    expected = answer_loss(model, pairs, label_smoothing=0.2).item()
    masked, rows = MaskedModel(model, CHAT), [{"prompt": p, "answer": a} for p, a in pairs]
    found = first_loss(masked, masked.collate, rows, 1, tmp_path, label_smoothing_factor=0.2)
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("steps", [1, 2])
def test_labels_that_nothing_predicts_are_not_counted(steps, tmp_path):
    documents, model = torch.tensor(ids(*[3] * 6)), tiny("llama")
    expected = model(documents, labels=documents).loss.item()

    def collate(rows):
        tokens = torch.tensor(rows)
        positions = (torch.arange(9) % 3).expand_as(tokens)
        return {"input_ids": tokens, "labels": tokens, "position_ids": positions}

    masked, rows = MaskedModel(model, pg.load("causal")), documents.view(2, 9).tolist()
    assert first_loss(masked, collate, rows, steps, tmp_path) == pytest.approx(expected, abs=1e-4)


def test_the_routers_loss_is_added_once_for_all_micro_batches(tmp_path):
    model = tiny(
        "mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0
    )
    tokens = torch.tensor(ids(6))
    expected = model(tokens, labels=tokens).loss.item()
    masked, rows = MaskedModel(model, pg.load("causal")), [{"text": tokens[0].tolist()}] * 3
    assert first_loss(masked, masked.collate, rows, 3, tmp_path) == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("steps", [1, 3])
def test_a_masked_lm(steps, tmp_path):
    model = build("masked LM", "modernbert", small_windows=True)
    tokens = torch.tensor(ids(8, 8, 8))
    labels = tokens.where(torch.arange(8) < torch.tensor([[5], [0], [2]]), -100)
    expected = model(tokens, labels=labels).loss.item()
    rows = [{"input_ids": a, "labels": b} for a, b in zip(tokens, labels, strict=True)]
    found = first_loss(MaskedModel(model, FULL), None, rows, steps, tmp_path)
    assert found == pytest.approx(expected, abs=1e-4)


def test_each_branch_begins_from_the_prompt():
    model, (prompt, *branches) = tiny("llama"), ids(3, 2, 1, 4)
    masked = MaskedModel(model, pg.load("shared_prefix"))
    inputs = masked.collate([{"prompt": prompt, "branch": branches}])
    labels = inputs["input_ids"].where(inputs["batch"].where("branch"), -100)
    found = masked(**inputs | {"labels": labels}).loss
    expected = answer_loss(model, [(prompt, branch) for branch in branches])
    assert_close(found, expected)
    weight = model.lm_head.weight
    assert_close(*(torch.autograd.grad(loss, weight) for loss in (found, expected)))
    with pytest.raises(pg.BindError, match="several branches"):
        shift_labels(labels, inputs["batch"])

    # A trainer that takes the backbone's states shifts them by one column.
    states = masked.base_model(inputs["input_ids"], batch=inputs["batch"]).last_hidden_state
    assert_close(cross_entropy(model.lm_head(states)[0, :-1], labels[0, 1:]), expected)


def test_a_node_of_a_tree_is_predicted_by_its_parent():
    numbers = {"enter": [0, 5, 1, 6], "exit": [4, 9, 2, 7], "depth": [0, 0, 1, 1]}
    attrs = {name: torch.tensor([values]) for name, values in numbers.items()}
    batch = pg.load("draft_tree").bind(prefix=2, node=4, **attrs)
    labels = torch.tensor([[-100, -100, -100, 11, 12, 13]])
    assert shift_labels(labels, batch).tolist() == [[-100, 11, 12, 13, -100, -100]]
