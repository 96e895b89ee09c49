"""Plain ids by markers, spans that were tokenised apart, and batches that frameworks take apart."""

import copy
import pickle

import pytest
import torch
from accelerate.utils import concatenate, get_data_structure, send_to_device, slice_tensors
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch.nn.parallel import scatter_gather
from torch.utils.data._utils.pin_memory import pin_memory
from transformers import PreTrainedTokenizerFast

import perceive_graph as pg
from perceive_graph.models import MaskedModel
from perceive_graph.models.labelling import Labelling
from perceive_graph.models.markers import Step
from tests.models.chats import labelled, spans_of
from tests.models.tiny import tiny

PARTS = pg.loads("""
layout: [prompt, {repeat: any, of: [passage]}, answer: {generated: true}]
rules: [all sees all causally]
""")
NESTED = pg.loads("""
layout:
  - repeat: any
    of:
      - question: {attrs: {time: {per: span, rising: true}}}
      - {repeat: 2, of: [look: 1]}
      - {repeat: any, of: [step]}
      - answer: {generated: true}
rules:
  - all[t] sees all[t] causally
  - answer sees question where key.time > 4
""")
THOUGHTS = {"starts_after": {"thought": 7, "summary": 8, "answer": [[9, 9]]}}


def names(spans):
    return " ".join(name + "".join(map(str, indices)) for name, *indices in spans)


def test_one_segment_needs_no_markers_even_with_latents():
    spec = pg.loads("layout: [soft: 2, text]\nrules: []")
    valid = torch.tensor([[0, 1, 1, 1], [1, 1, 0, 0]]).bool()
    document = torch.tensor([[0, 0, 1, 1], [0, 0, 0, 0]])
    batch, source = Labelling(spec, {"soft": 2}).label(None, valid, document)
    assert source.tolist() == [[-1, -1, 1, -1, -1, 2, 3], [-1, -1, 0, 1, -1, -1, -1]]
    assert batch.columns("soft").tolist() == [[0, 1, 3, 4], [0, 1, -1, -1]]


def test_a_full_span_leads_into_the_next():
    spec = pg.loads("layout: [{repeat: any, of: [block: 2, gist: 1]}]\nrules: []")
    spans = labelled(Labelling(spec, {"gist": 1}), [5] * 5)
    assert names(spans) == "block0 block0 gist0 block1 block1 gist1 block2"


def test_markers_label_as_decoding_would():
    labelling = Labelling(pg.load("compressed_thoughts"), {"summary": 1}, THOUGHTS)
    spans = labelled(labelling, [1, 7, 2, 8, 3, 9, 9, 4, 8, 7, 5])
    assert names(spans) == (
        "question0 question0 thought0 thought0 summary0 thought1 thought1 thought1 summary1 "
        "answer0 answer0 answer0 answer0"
    )
    assert labelling.after_sampling([2, 8]) == Step(then="summary")
    assert labelling.after_sampling([9]) == Step()
    assert labelling.after_sampling([9, 9]) == Step(then="answer")


@pytest.mark.parametrize("ids", [[1, 9], [1, 2]])
def test_a_prompt_ends_with_the_latents_before_what_is_generated(ids):
    labelling = Labelling(pg.load("gist"), {"gist": 2}, {"starts_after": {"output": 9}})
    assert names(labelled(labelling, ids)) == "prompt0 prompt0 gist0 gist0"


@pytest.mark.parametrize(
    ("name", "latents", "markers"),
    [
        (
            "compressed_thoughts",
            {"summary": 2},
            {"thought": 2, "summary": {3, 4}, "answer": [[5], [6, 7]]},
        ),
        ("gist", {"gist": 2}, {"output": 2}),
    ],
)
def test_sampled_markers_score_as_they_were_sampled(name, latents, markers):
    markers = {"starts_after": markers}
    model = MaskedModel(tiny("llama", vocab_size=10), pg.load(name), latents, markers=markers)
    prompt = torch.tensor([[8, 9, 2]] * 16)
    options = {"do_sample": True, "return_dict_in_generate": True, "output_logits": True}
    sampled = model.generate(prompt, max_new_tokens=10, **options)
    assert {2, 3, 5} <= set(sampled.sequences[:, 3:].flatten().tolist())
    scored = model(sampled.sequences).logits[:, 2:-1]
    torch.testing.assert_close(scored, torch.stack(sampled.logits, 1), atol=1e-4, rtol=1e-4)


def test_ids_may_hold_the_rows_of_latents():
    markers = {"placeholders": {"gist": 8}, "starts_at": {"output": 9}}
    labelling = Labelling(pg.load("gist"), {"gist": 2}, markers)
    ids = torch.tensor([[1, 8, 8, 9, 2]])
    batch, source = labelling.label(ids, ids > 0, None)
    assert source is None
    assert names(spans_of(batch)) == "prompt0 gist0 gist0 output0 output0"
    assert labelling.after_sampling([9]) == Step(opens="output")
    assert labelling.after_sampling([8]).ends


def test_ids_that_cannot_be_labelled():
    with pytest.raises(pg.BindError, match="markers= or processor="):
        labelled(Labelling(PARTS, {}), [1, 2])
    with pytest.raises(pg.BindError, match="item 0: the layout does not let 'prompt' follow"):
        labelled(Labelling(PARTS, {}, {"starts_at": {"passage": 8, "prompt": 9}}), [1, 8, 9])
    with pytest.raises(pg.BindError, match="starts_after"):
        Labelling(PARTS, {}, {"starts_aftr": {}})
    with pytest.raises(pg.BindError, match="needs processor="):
        Labelling(PARTS, {}, roles={"user": "prompt"})


def tokenizer(template="$A", space=None):
    vocabulary = ["<pad>", "<s>", "</s>", "a", "b", "c", "▁", "▁a", "▁b", "▁c", "ab"]
    merges = [("▁", "a"), ("▁", "b"), ("▁", "c"), ("a", "b")]
    inner = Tokenizer(models.BPE({each: n for n, each in enumerate(vocabulary)}, merges))
    if space == "prepended":
        inner.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=space or "never")
    inner.post_processor = processors.TemplateProcessing(template, None, [("<s>", 1), ("</s>", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>")


def valid_ids(inputs):
    pairs = zip(inputs["input_ids"], inputs["batch"].valid, strict=True)
    return [ids[valid].tolist() for ids, valid in pairs]


@pytest.mark.parametrize("template", ["<s> $A", "$A </s>", "<s> $A </s>"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_spans_tokenised_apart_give_the_ids_of_the_joined_text(template, side):
    encode, labelling = tokenizer(template), Labelling(PARTS, {})
    texts = {"prompt": ["a b", ""], "passage": ["", " c"], "answer": [" c", " a a"]}
    joined = encode(["a b c", " c a a"])["input_ids"]
    padded = {k: encode(v, padding=True, padding_side=side) for k, v in texts.items()}
    assert valid_ids(labelling.collate(None, padded)) == joined
    rows = [{name: encode(each[item]) for name, each in texts.items()} for item in range(2)]
    assert valid_ids(labelling.collate(rows, {})) == joined
    several = {"prompt": encode("a"), "passage": encode([" b", " c"]), "answer": encode(" a")}
    assert valid_ids(labelling.collate([several], {})) == [encode("a b c a")["input_ids"]]


def test_a_bos_in_every_span_of_a_data_set_is_refused():
    encode = tokenizer("<s> $A")
    row = {"prompt": dict(encode("a")), "answer": dict(encode(" b"))}
    for labelling in Labelling(PARTS, {}, bos=1), Labelling(PARTS, {}, processor=encode):
        with pytest.raises(pg.BindError, match=r"'answer' has .* add_special_tokens=False"):
            labelling.collate([row], {})
    bare = {"prompt": [1, 3], "answer": [1, 8]}
    assert valid_ids(Labelling(PARTS, {}, bos=1).collate([bare], {})) == [[1, 3, 1, 8]]


@pytest.mark.parametrize(
    ("space", "answer"), [("first", "b"), ("prepended", "b"), ("prepended", " b")]
)
def test_a_space_that_the_tokenizer_adds_is_refused_and_text_has_none(space, answer):
    encode = tokenizer("<s> $A", space)
    labelling = Labelling(PARTS, {}, processor=encode)
    with pytest.raises(pg.BindError, match="put a space before 'answer'"):
        labelling.collate(None, {"prompt": encode(["c"]), "answer": encode([answer])})
    inputs = labelling.collate([{"prompt": "c", "answer": answer}], {})
    assert valid_ids(inputs) == [encode("c" + answer)["input_ids"]]
    assert inputs["batch"].where("answer").tolist() == [[False, False, True]]


def test_a_space_of_the_text_stays_and_no_token_lies_in_two_spans():
    encode = tokenizer(space="first")
    labelling = Labelling(PARTS, {}, processor=encode)
    inputs = labelling.collate(None, {"prompt": encode(["c"]), "answer": encode([" b"])})
    assert valid_ids(inputs) == [encode("c b")["input_ids"]]
    assert labelling.collate([{"prompt": "c ", "answer": "b"}], {})["labels"].tolist() == [
        [-100, 8]
    ]
    with pytest.raises(pg.BindError, match="'ab' runs on past the end of 'prompt'"):
        labelling.collate([{"prompt": "ca", "answer": "b"}], {})


def nested_rows():
    first, second = {"input_ids": [1], "time": 4}, {"input_ids": [2, 3], "time": [5, 5]}
    steps = [[[4], [5, 6]], []]
    listed = [("question", second), "look", "look", ("step", [7]), ("answer", [8])]
    return [{"question": [first, second], "step": steps, "answer": [[7], [8]]}, listed]


def test_rows_of_a_nested_layout_with_facts():
    labelling = Labelling(NESTED, {"look": 1})
    batch = labelling.collate(nested_rows(), {})["batch"]
    assert names(spans_of(batch, 0)) == (
        "question00 look00 look01 step00 step01 step01 answer00 "
        "question10 question10 look10 look11 answer10"
    )
    assert names(spans_of(batch, 1)) == "question00 question00 look00 look01 step00 answer00"
    side_by_side = {"question": [[2, 3]], "step": [[7]], "answer": [[8]]}
    inputs = labelling.collate(None, side_by_side | {"time": torch.tensor([[5, 5]])})
    assert spans_of(inputs["batch"]) == spans_of(batch, 1)
    falling = [{"input_ids": [1], "time": time} for time in (5, 4)]
    with pytest.raises(pg.BindError, match="rising"):
        labelling.collate([{"question": falling, "answer": [[7], [8]]}], {})


def test_rows_always_have_labels_and_none_that_nothing_predicts():
    labelling = Labelling(PARTS, {})
    assert labelling.collate([{"prompt": [1, 2]}], {})["labels"].tolist() == [[-100, -100]]
    assert labelling.collate([{"prompt": [], "answer": [1, 2]}], {})["labels"].tolist() == [
        [-100, 2]
    ]


def side_by_side():
    given = {"prompt": [[1, 2, 3], [4]], "output": [[8], [9, 1]]}
    return Labelling(pg.load("gist"), {"gist": 2}).collate(None, given)


@pytest.mark.parametrize(
    "collate", [side_by_side, lambda: Labelling(NESTED, {"look": 1}).collate(nested_rows(), {})]
)
def test_frameworks_can_split_join_and_send_the_batch(collate, monkeypatch):
    inputs = collate()
    valid = inputs["batch"].valid

    def meaning(batch, items=slice(None)):
        assert isinstance(batch, pg.Batch)
        own = valid[items]
        return pg.dense(batch)[:, 0][own].tolist(), pg.positions(batch)[own].tolist()

    whole = meaning(inputs["batch"])
    monkeypatch.setattr(scatter_gather.Scatter, "apply", lambda _, __, dim, x: x.chunk(2, dim))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self.clone())
    halves = scatter_gather.scatter_kwargs((), send_to_device(inputs, "cpu"), [0, 1])[1]
    first, second = (meaning(half["batch"], [item]) for item, half in enumerate(halves))
    assert (first[0] + second[0], first[1] + second[1]) == whole
    assert meaning(slice_tensors(inputs, slice(1, 2))["batch"], [1]) == second
    for made in concatenate(halves), pin_memory(inputs), copy.deepcopy(inputs):
        assert meaning(made["batch"]) == meaning(pickle.loads(pickle.dumps(made))["batch"]) == whole
    # accelerate tells other processes the shapes first, in a batch that holds no tensor.
    shapes = pickle.loads(pickle.dumps(get_data_structure(inputs)))
    assert shapes["batch"]["valid"].shape == valid.shape
    q = torch.randn(2, 1, valid.shape[1], 8)
    rebuilt = concatenate(halves)["batch"]
    assert pg.attend(q, q, q, rebuilt).allclose(pg.attend(q, q, q, inputs["batch"].bound))
    assert rebuilt.to("meta").select("all").device.type == "meta"
