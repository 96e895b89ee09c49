import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import perceive_graph as pg
from perceive_graph.models import MaskedModel
from tests.models.tiny import IMAGE, VOCABULARY, ids, padded, pictures, tiny

LOOK_THINK = pg.load("perceive_deliberate", pairs=2)
LATENTS = ["look", "think"]
RECORD = {"return_dict_in_generate": True, "output_logits": True}


def generated(masked, inputs, steps, **options):
    """The new tokens, and the logits behind them as [B, steps, vocabulary]."""
    output = masked.generate(**inputs, max_new_tokens=steps, **RECORD, **options)
    width = inputs["input_ids"].shape[1]
    assert output.sequences[:, :width].equal(inputs["input_ids"])
    return output.sequences[:, width:], torch.stack(output.logits, dim=1)


def predictions(masked, inputs, steps):
    """From one full pass: the logits that predict each item's last labelled tokens."""
    logits, valid = masked(**inputs).logits, inputs["batch"].valid
    labelled = inputs["labels"] != -100
    rows = zip(logits, valid, labelled, strict=True)
    return torch.stack([own[real][:-1][chosen[real][1:]][-steps:] for own, real, chosen in rows])


def assert_same(ours, theirs):
    assert_close(ours, theirs, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen2.5-vl", "qwen3-vl", "gpt2"])
def test_steps_equal_one_full_pass_and_the_full_cache(kind):
    masked = MaskedModel(tiny(kind), LOOK_THINK, LATENTS)
    prompt = pictures() if "vl" in kind else padded([1] * 9, [0] * 3 + [1] * 6)
    parts, begun = {"prompt": prompt, "question": ids(2, 4)}, ids(2, 0)
    inputs = masked.collate(**parts, answer=begun)
    text_only = {"suppress_tokens": list(range(IMAGE, VOCABULARY))}
    tokens, logits = generated(masked, inputs, 24, **text_only)
    answers = [start + rest for start, rest in zip(begun, tokens.tolist(), strict=True)]
    assert_same(logits, predictions(masked, masked.collate(**parts, answer=answers), 24))
    kept_tokens, kept_logits = generated(masked, inputs, 24, drop_dead=False, **text_only)
    assert kept_tokens.equal(tokens)
    assert_same(logits, kept_logits)


@pytest.mark.parametrize(
    ("name", "params", "given", "written"),
    [
        ("sliding_window", {"window": 4}, "text", "text"),
        ("attention_sinks", {"window": 4, "sinks": 2}, "text", "text"),
        ("chunked", {"chunk": 5}, "text", "text"),
        ("prefix_lm", {}, "prefix", "suffix"),
        ("gist", {}, "prompt", "output"),
    ],
)
def test_ragged_items_equal_each_alone(name, params, given, written):
    latents = {"gist": 2} if name == "gist" else ()
    masked = MaskedModel(tiny("llama", num_hidden_layers=4), pg.load(name, **params), latents)
    prompts = ids(3, 11)
    tokens, logits = generated(masked, masked.collate(**{given: prompts}), 30, do_sample=True)
    for prompt, new, ours in zip(prompts, tokens.tolist(), logits, strict=True):
        whole = {given: [prompt], written: [prompt * (given == written) + new]}
        assert_same(ours, predictions(masked, masked.collate(**whole), 30)[0])


def test_the_prompt_and_look_leave_the_cache_after_the_prefill():
    masked = MaskedModel(tiny("llama"), LOOK_THINK, LATENTS)
    inputs = masked.collate(prompt=ids(600, 20), question=ids(2, 1))
    decoding = masked.start(**inputs)
    assert decoding.cache.columns(layer=2) == [[600, 601, 603, 605], [600, 603, 605]]
    assert masked.start(**inputs, drop_dead=False).cache.nbytes > 25 * decoding.cache.nbytes


class Script(hf.LogitsProcessor):
    def __init__(self, rows):
        self.steps = iter(torch.tensor(rows).T)

    def __call__(self, input_ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, next(self.steps)[:, None], 0)


def test_compressed_thoughts_move_on_at_each_items_own_delimiters():
    end, done = 62, 63
    masked = MaskedModel(tiny("llama"), pg.load("compressed_thoughts"), {"summary": 2})
    items = [
        {"question": [1, 2], "thought": [[3, 4, end], [5, end], [6, done]], "answer": [7, end, 8]},
        {"question": [9, 1, 2], "thought": [[3, 4, 5, 6, 7, 8, end], [done]], "answer": [5, 6]},
    ]
    script = [[t for span in [*item["thought"], item["answer"]] for t in span] for item in items]
    tokens, logits = generated(
        masked,
        masked.collate(question=[item["question"] for item in items]),
        10,
        starts_after={"summary": end, "answer": done},
        logits_processor=[Script(script)],
    )
    assert tokens.tolist() == script
    for item, ours in zip(items, logits, strict=True):
        whole = masked.collate([{name: item[name] for name in ("question", "thought", "answer")}])
        assert_same(ours, predictions(masked, whole, 10)[0])


def test_a_thought_leaves_the_cache_once_it_is_summarised():
    masked = MaskedModel(tiny("llama"), pg.load("compressed_thoughts"), {"summary": 2})
    decoding = masked.start(**masked.collate(question=ids(2)))
    decoding.feed(ids(40))
    assert len(decoding.cache.columns(0)[0]) == 42
    decoding.enter("summary")
    decoding.feed(torch.tensor([5]))
    assert decoding.segments == ["thought"]
    assert decoding.cache.columns(0) == [[0, 1, 42, 43, 44]]


def test_full_spans_lead_on_and_the_end_of_the_layout_stops():
    spec = pg.loads("""
        layout:
          - question
          - {repeat: 2, of: [step: {generated: true, length: 2}, note: 1]}
          - answer: {generated: true, length: {max: 3}}
        rules: [all sees all except step causally, "step[i], note[i] sees step[i] causally"]
    """)
    masked, question = MaskedModel(tiny("llama"), spec, ["note"]), ids(2, 3)
    tokens, logits = generated(masked, masked.collate(question=question), 20)
    assert tokens.shape == (2, 7)
    first, second, answer = tokens.split([2, 2, 3], dim=1)
    for item, ours in enumerate(logits):
        steps = [first[item], second[item]]
        row = {"question": question[item], "step": steps, "answer": answer[item]}
        assert_same(ours, predictions(masked, masked.collate([row]), 7)[0])


def test_a_mix_with_an_image_fed_between_texts():
    spec = pg.load("bidirectional_images", window=3)
    masked, tokens = MaskedModel(tiny("llama", num_hidden_layers=6), spec), torch.tensor(ids(12))
    segment = torch.tensor([[0, 0, 1, 1, 1, 0, 0, 1, 1, 1, 0, 0]])
    expected = masked(tokens, spec.bind_tokens(segment)).logits
    decoding = masked.start(tokens[:, :5], spec.bind_tokens(segment[:, :5]))
    assert_same(decoding.logits, expected[:, 4])
    assert_same(decoding.feed(tokens[:, 5:7]), expected[:, 6])
    decoding.enter("image")
    assert_same(decoding.feed(tokens[:, 7:10]), expected[:, 9])
    with pytest.raises(pg.BindError, match="must come in one step"):
        decoding.feed(tokens[:, 10])
    decoding.enter("text")
    assert_same(decoding.feed(tokens[:, 10:]), expected[:, 11])


def test_attrs_of_new_tokens_are_fed_or_else_asked_for():
    spec = pg.loads("""
        layout: [text: {generated: true, attrs: [topic]}]
        rules: [text sees text causally where key.topic == query.topic]
    """)
    masked, tokens = MaskedModel(tiny("llama"), spec), torch.tensor(ids(6))
    topic = torch.tensor([[1, 2, 2, 3, 3, 1]])
    inputs = masked.collate(text=tokens[:, :4], topic=topic[:, :4])
    expected = masked(**masked.collate(text=tokens, topic=topic)).logits[:, -1]
    assert_same(masked.start(**inputs).feed(tokens[:, 4:], topic=topic[:, 4:]), expected)
    with pytest.raises(pg.BindError, match="needs its 'topic'"):
        masked.generate(**inputs, max_new_tokens=2)


@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": list(range(20, 32))},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "suppress_tokens": [0]},
        {"do_sample": True, "top_k": 9, "temperature": 0.7, "num_return_sequences": 3},
    ],
)
@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3-vl"])
def test_the_causal_spec_generates_what_transformers_does(kind, options):
    model = tiny(kind)
    text = pictures() if "vl" in kind else padded([1] * 7, [0] * 3 + [1] * 4)
    masked = MaskedModel(model, pg.load("causal"))
    options = options | {"max_new_tokens": 12, "suppress_tokens": [0, 60, 61, 62]}
    torch.manual_seed(1)
    ours = masked.generate(**masked.collate(text=text), **options)
    assert getattr(model.model, "rope_deltas", None) is None
    torch.manual_seed(1)
    assert ours.equal(model.generate(**text, **options))


def test_smollm2_with_a_streamer_and_stop_strings():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    masked = MaskedModel(model, pg.load("attention_sinks", window=8, sinks=2))
    text = tokenizer(["one, two, three, four, five, six,"], return_tensors="pt")
    streamer = hf.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=1)
    options = {"streamer": streamer, "stop_strings": ["nine"], "tokenizer": tokenizer}
    tokens, logits = generated(masked, masked.collate(text=text), 12, **options)
    assert "".join(streamer) == tokenizer.decode(tokens[0]) == " seven, eight, nine"
    whole = masked.collate(text=torch.cat([text["input_ids"], tokens], dim=1))
    assert_close(logits, predictions(masked, whole, 5), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"prompt_lookup_num_tokens": 2}, "prompt_lookup_num_tokens"),
        ({"guidance_scale": 2.0}, "without the mask"),
        ({"max_new_token": 2}, "max_new_token"),
        ({"segment": "prompt"}, "does not admit 'prompt'"),
        ({"starts_after": {"thought": 3}}, "thought"),
    ],
)
def test_refused_options(options, reason):
    masked = MaskedModel(tiny("llama"), LOOK_THINK, LATENTS)
    inputs = masked.collate(prompt=ids(2), question=ids(2))
    with pytest.raises(ValueError, match=reason):
        masked.generate(**inputs, max_new_tokens=2, **options)


def test_refused_specs_and_inputs():
    masked = MaskedModel(tiny("llama"), pg.loads("layout: [text]\nrules: [text sees text]"))
    with pytest.raises(pg.BindError, match="cannot be decoded"):
        masked.generate(**masked.collate(text=ids(2)), max_new_tokens=2)
    masked = MaskedModel(tiny("llama"), LOOK_THINK)
    with pytest.raises(pg.BindError, match="no generated span can follow"):
        masked.generate(**masked.collate(prompt=ids(2), question=ids(2)), max_new_tokens=2)
    masked = MaskedModel(tiny("llama"), pg.load("causal"))
    with pytest.raises(pg.BindError, match="item 1 has no valid token"):
        masked.start(**masked.collate(text=ids(2, 0)))


def test_items_that_rest_and_resume_between_long_stretches():
    masked = MaskedModel(tiny("llama"), pg.load("attention_sinks", window=20, sinks=2))
    texts = ids(110, 110)
    expected = masked(**masked.collate(text=texts)).logits
    decoding, done = masked.start(**masked.collate(text=[texts[0][:3], texts[1][:5]])), [3, 5]
    for running in [(1, 1)] * 5 + [(0, 1)] * 7 + [(1, 0)] * 2 + [(2, 1)] + [(1, 1)] * 80:
        logits = decoding.feed([t[at:][:n] for t, at, n in zip(texts, done, running, strict=True)])
        done = [at + n for at, n in zip(done, running, strict=True)]
        assert_same(logits, expected[[0, 1], [at - 1 for at in done]])
        assert decoding.batch.valid.sum(dim=1).tolist() == done


SECRET = """
layout: [secret, question: {min: 1}, answer: {generated: true}]
rules: ['question, answer sees question, answer causally']
"""


def test_a_repetition_penalty_falls_only_on_what_the_token_sees():
    model, question = tiny("llama"), ids(3, 5)
    guarded = MaskedModel(model, pg.loads(SECRET + "checks: {c: answer never reaches secret}"))

    def answers(masked, secret):
        inputs = masked.collate(secret=secret, question=question)
        return generated(masked, inputs, 20, repetition_penalty=3.0)[0].tolist()

    plain = answers(guarded, [[1] * 20] * 2)
    assert answers(guarded, plain) == plain
    with pytest.raises(pg.BindError, match="read the whole prompt"):
        generated(
            guarded,
            guarded.collate(secret=plain, question=question),
            2,
            encoder_repetition_penalty=2.0,
        )
    # With no claim at stake, processors read all the text, as they do in transformers.
    assert answers(MaskedModel(model, pg.loads(SECRET)), plain) != plain


def test_processors_are_shown_the_visible_tokens_in_order():
    masked = MaskedModel(tiny("llama"), pg.load("compressed_thoughts"), {"summary": 2})
    shown, script = [], Script([[5, 62, 6, 7], [8, 9, 0, 0]])

    def note(input_ids, scores):
        shown.append([list(dict.fromkeys(row)) for row in input_ids.tolist()])
        return script(input_ids, scores)

    options = {"starts_after": {"summary": 62}, "logits_processor": [note], "eos_token_id": 9}
    masked.generate(**masked.collate(question=[[1, 2], [3]]), max_new_tokens=4, **options)
    assert [step[0] for step in shown] == [[1, 2], [1, 2, 5], [1, 2], [1, 2, 6]]
    assert [step[1] for step in shown[:2]] == [[3], [3, 8]]
