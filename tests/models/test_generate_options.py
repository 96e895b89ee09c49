"""`generate` as frameworks call it, against the model's own."""

import pytest
import torch
import transformers as hf

import perceive_graph as pg
from perceive_graph.models import MaskedModel
from tests.models.tiny import ids, padded, tiny
from tests.models.uncached import assert_same, uncached

CAUSAL = pg.load("causal")
RECORD = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


def ragged():
    return padded([1] * 7, [0] * 3 + [1] * 4)


def assert_as_native(model, *arguments, **options):
    outputs = []
    for each in MaskedModel(model, CAUSAL), model:
        torch.manual_seed(1)
        outputs.append(each.generate(*arguments, **RECORD, **options))
    ours, theirs = outputs
    assert ours.sequences.equal(theirs.sequences)
    assert_same(ours.logits, theirs.logits)
    assert_same(ours.scores, theirs.scores)
    return outputs


@pytest.mark.parametrize(
    "options",
    [
        {"max_length": 12, "use_cache": True, "pad_token_id": 5, "eos_token_id": [*range(20, 40)]},
        {"max_new_tokens": 5, "repetition_penalty": 1.5, "use_cache": False},
        {"max_new_tokens": 5, "do_sample": True, "num_return_sequences": 3},
        {"generation_config": hf.GenerationConfig(max_new_tokens=4, do_sample=True, top_p=0.9)},
        {"max_new_tokens": 6, "num_beams": 3, "num_return_sequences": 2, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 6, "num_beams": 2, "eos_token_id": [*range(20, 30)], "use_cache": False},
        {"max_new_tokens": 4, "num_beams": 2, "do_sample": True},
        {"max_new_tokens": 4, "prefix_allowed_tokens_fn": lambda item, ids: [item + 1, len(ids)]},
    ],
)
def test_options_mean_what_they_do_in_transformers(options):
    assert_as_native(tiny("gemma3_text"), **ragged(), **options)


def test_each_way_to_give_the_prompt():
    model, text, steps = tiny("llama", bos_token_id=3), ragged(), {"max_new_tokens": 3}
    assert_as_native(model, text["input_ids"], **steps)  # the padding id marks the padding
    assert_as_native(model, inputs=text["input_ids"], eos_token_id=0, **steps)  # but not here
    assert_as_native(model, **steps)
    embeddings = model.get_input_embeddings()(text["input_ids"]).flip(2)
    assert_as_native(model, inputs_embeds=embeddings, **text, **steps)
    del text["input_ids"]
    assert_as_native(model, inputs_embeds=embeddings, **text, max_length=10, num_beams=2)


@pytest.mark.parametrize("kind", ["gpt2", "ctrl"])
def test_token_types_go_on_as_the_model_has_them(kind):
    types = torch.tensor([[1] * 4 + [2] * 3, [0] * 3 + [3, 3, 4, 4]])
    options = {"max_new_tokens": 3, "num_beams": 2}
    assert_as_native(tiny(kind, dff=32), **ragged(), token_type_ids=types, **options)


def test_hidden_states_of_each_step_after_one_prefill():
    model, prefills = tiny("llama"), []
    model.model.layers[0].register_forward_pre_hook(lambda _, x: prefills.append(x[0].shape[:2]))
    options = {"do_sample": True, "num_return_sequences": 4, "output_hidden_states": True}
    ours, theirs = assert_as_native(model, torch.tensor(ids(30)), max_new_tokens=2, **options)
    assert_same(ours.hidden_states, theirs.hidden_states)
    assert prefills[-4:] == [(1, 30), (4, 1), (4, 30), (4, 1)]


def long_rope():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    sizes = {"max_position_embeddings": 64, "original_max_position_embeddings": 16}
    return tiny("phi3", rope_parameters=rope, **sizes)


def test_long_rope_computes_the_keys_again_when_an_item_grows_long():
    model, texts = long_rope(), ids(14, 11)
    masked = MaskedModel(model, CAUSAL)
    ours = masked.generate(**masked.collate(text=texts), max_new_tokens=9, **RECORD)
    for item, text in enumerate(texts):
        # Uncached, since transformers 5.17 loses the earlier tokens at the switch.
        alone = model.generate(torch.tensor([text]), max_new_tokens=9, use_cache=False, **RECORD)
        assert_same(torch.stack(ours.logits)[:, item], torch.cat(alone.logits))
    decoding = masked.start(torch.tensor(texts[:1]))
    with pytest.raises(pg.BindError, match="which a draft cannot"):
        decoding.draft(ids(3))
    with pytest.raises(pg.BindError, match="only for plain token ids"):
        decoding.feed(inputs_embeds=torch.zeros(1, 3, 32))


def test_dynamic_rope_goes_on_as_in_transformers():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = tiny("llama", max_position_embeddings=16, rope_parameters=rope)
    assert_as_native(model, torch.tensor(ids(13)), max_new_tokens=8)


def test_layers_that_share_keys_share_their_memory():
    def gemma(layers):
        sizes = {"head_dim": 16, "global_head_dim": 16, "hidden_size_per_layer_input": 8}
        sizes |= {"vocab_size_per_layer_input": 64, "sliding_window": 5}
        kinds = ["sliding_attention", "full_attention"] * (layers // 2)
        shared = {"num_hidden_layers": layers, "num_kv_shared_layers": layers - 2}
        return tiny("gemma4_text", layer_types=kinds, **shared, **sizes)

    text = ragged()
    small, large = (MaskedModel(gemma(n), CAUSAL).start(**text).cache.nbytes for n in (2, 6))
    assert small == large
    assert_as_native(gemma(6), **text, max_new_tokens=24)


def test_a_rank_that_is_done_keeps_step_with_the_others(monkeypatch):
    spec = pg.loads(
        "{layout: [ask, reply: {generated: true, length: 2}], rules: [all sees all causally]}"
    )
    masked, passes = MaskedModel(tiny("llama"), spec), []
    inputs = masked.collate(ask=ids(3))
    expected = masked.generate(**inputs, max_new_tokens=9)
    masked.register_forward_pre_hook(lambda *_: passes.append(1))
    monkeypatch.setattr(
        torch.distributed, "all_reduce", lambda flag, op: flag.add_(len(passes) < 6)
    )
    assert masked.generate(**inputs, max_new_tokens=9, synced_gpus=True).equal(expected)
    assert (expected.shape, len(passes)) == ((1, 5), 6)


@pytest.mark.parametrize(
    "options",
    [
        {"past_key_values": hf.DynamicCache()},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 2},
        {"assistant_model": object()},
        {"token_healing": True},
        {"custom_generate": print},
        {"pixel_values": torch.zeros(1)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_is_not_honoured_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        MaskedModel(tiny("llama"), CAUSAL).generate(**ragged(), max_new_tokens=2, **options)


def test_a_cache_that_the_checkpoint_asks_for_is_left_out():
    masked, inputs = MaskedModel(tiny("llama"), CAUSAL), ragged()
    expected = masked.generate(**inputs, max_new_tokens=2)
    masked.generation_config.cache_implementation = "hybrid"
    assert masked.generate(**inputs, max_new_tokens=2).equal(expected)
    config = hf.GenerationConfig(max_new_tokens=2)
    assert masked.generate(**inputs, generation_config=config).equal(expected)


def log_probabilities(logits, tokens):
    return logits.log_softmax(dim=2).gather(2, tokens[..., None])


@pytest.mark.parametrize(
    ("name", "latents", "markers"),
    [
        ("perceive_deliberate", ["look", "think"], {"question": 59, "answer": 60}),
        ("compressed_thoughts", {"summary": 2}, {"thought": 60, "summary": {*range(30, 45)}}),
    ],
)
def test_scoring_the_returned_ids_gives_what_they_were_sampled_from(name, latents, markers):
    masked = MaskedModel(tiny("llama"), pg.load(name), latents, markers={"starts_after": markers})
    prompt = torch.tensor([[1, 2, 3, 59, 4, 5, 60], [0, 0, 6, 7, 59, 8, 60]])
    options = {"do_sample": True, "suppress_tokens": [0, 59, 60], "num_return_sequences": 2}
    output = masked.generate(prompt, attention_mask=prompt != 0, max_length=19, **options, **RECORD)
    whole, new = output.sequences, output.sequences[:, 7:]
    assert whole.shape == (4, 19)
    assert whole[::2, :7].equal(prompt)
    scored = masked(whole, attention_mask=whole != 0).logits[:, 6:-1]
    assert_same(*(log_probabilities(each, new) for each in (scored, torch.stack(output.logits, 1))))


def test_beams_under_a_spec_have_the_scores_of_uncached_runs():
    model, (prompt, question) = tiny("llama"), ids(4, 2)
    masked = MaskedModel(model, pg.load("perceive_deliberate", pairs=1), ["look", "think"])
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0}
    inputs = masked.collate(prompt=[prompt], question=[question])
    output = masked.generate(**inputs, max_new_tokens=4, **options, **RECORD)
    spans = [("prompt", prompt), ("question", question)]
    spans += [(name, masked.latents[name][0]) for name in ("look", "think")]
    for new, score in zip(output.sequences[:, -4:], output.sequences_scores, strict=True):
        whole = [*spans, ("answer", new.tolist())]
        logits = uncached(model, "perceive_deliberate", whole, {"pairs": 1}).logits[:, -5:-1]
        assert_same(score, log_probabilities(logits, new[None]).sum())


def test_beams_end_with_the_layout_and_stay_in_a_span_where_checks_need_that():
    text = """
        layout: [ask, reply: {generated: true, length: {max: 3}}]
        rules: [all sees all causally]
    """
    model, prompt = tiny("llama"), torch.tensor(ids(4, 4))
    masked = MaskedModel(model, pg.loads(text))
    ours = masked.generate(**masked.collate(ask=prompt), num_beams=3, max_new_tokens=8)
    assert ours.equal(model.generate(prompt, num_beams=3, max_new_tokens=3))
    masked = MaskedModel(model, pg.load("compressed_thoughts"), {"summary": 1})
    options = {"starts_after": {"summary": {*range(64)}}, "num_beams": 2, "max_new_tokens": 3}
    with pytest.raises(pg.BindError, match="num_beams"):
        masked.generate(**masked.collate(question=prompt), **options)


def test_an_item_whose_layout_ends_is_padded():
    spec = pg.loads("{layout: [text: {length: {max: 6}}], rules: [text sees text causally]}")
    output = MaskedModel(tiny("llama"), spec).generate(
        **padded([1] * 5, [0, 0, 1, 1, 1]), max_new_tokens=9, pad_token_id=63, suppress_tokens=[63]
    )
    assert (output[:, 5:] == 63).tolist() == [[False, True, True], [False] * 3]


@pytest.mark.parametrize("header", ["given", "latent", "sampled"])
def test_tool_chat_generates_with_its_header(header):
    model, (user, tool) = tiny("llama"), ids(2, 40)
    masked = MaskedModel(model, pg.load("tool_chat"), {"header": 2} if header == "latent" else ())
    spans = [("system", [1], (0, 0)), ("user", user, (0, 0)), ("tool", tool, (0, 0))]
    spans += [("user", user, (1, 0)), ("tool", tool[:3], (1, 0))]
    options = {"max_new_tokens": 5, **RECORD}
    if header == "given":
        spans.append(("header", [2, 3], (1, 0)))
    if header == "sampled":
        options |= {"segment": "header", "starts_after": {"assistant": {*range(64)}}}
    inputs = masked.collate([[span[:2] for span in spans]])
    output = masked.generate(**inputs, **options)
    new = output.sequences[0, -5:].tolist()
    if header == "latent":
        spans.append(("header", masked.latents["header"][0], (1, 0)))
    if header == "sampled":
        spans.append(("header", [new.pop(0)], (1, 0)))
        # The marker then leads into another round, whose header would be empty, so it is plain.
    expected = uncached(model, "tool_chat", [*spans, ("assistant", new, (1, 0))]).logits[0, -6:-1]
    assert_same(torch.cat(output.logits), expected)
    assert masked.start(**inputs).cache.columns(0)[0][:5] == [0, 1, 2, 43, 44]


def test_with_shared_prefixes_equal_prompts_have_one_prefill():
    model, text, passes = tiny("llama"), ragged(), []
    text = {name: each[[0, 1, 0, 1, 1]] for name, each in text.items()}
    masked = MaskedModel(model, CAUSAL, share_prefixes=True)
    masked.base.model.layers[0].register_forward_pre_hook(lambda _, x: passes.append(len(x[0])))
    ours, theirs = (each.generate(**text, max_new_tokens=2, **RECORD) for each in (masked, model))
    assert_same(ours.logits, theirs.logits)
    assert passes == [2, 5]
