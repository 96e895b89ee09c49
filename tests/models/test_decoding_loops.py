"""Loops of one's own with the cache, each against uncached runs with a dense mask."""

import copy
import random

import pytest
import torch
import yaml

import perceive_graph as pg
from perceive_graph.models import MaskedModel
from tests.models.tiny import IMAGE, VISION_START, ids, tiny
from tests.models.uncached import assert_same, uncached

COCONUT = """
layout: [secret, question: {min: 1}, thought: {generated: GENERATED}, answer: {generated: true}]
rules:
  - secret, question sees secret, question causally
  - thought sees question, thought causally
  - answer sees thought, answer causally
checks: {no_future: all never reaches later all}
"""


def thinking(masked, questions, answer, **options):
    """The logits after three continuous thoughts and an answer."""
    inputs = masked.collate(secret=[[1]] * len(questions), question=questions)
    decoding = masked.start(**inputs, segment="thought", output_hidden_states=True, **options)
    for _ in range(3):
        decoding.feed(inputs_embeds=decoding.hidden_state)
    decoding.enter("answer")
    return decoding.feed([answer] * len(questions))


def thinking_uncached(model, spec, question, answer):
    spans = [("secret", [1]), ("question", question)]
    for _ in range(3):
        spans.append(("thought", uncached(model, spec, spans).hidden_states[-1][0, -1:]))
    return uncached(model, spec, [*spans, ("answer", answer)]).logits[0, -1]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_continuous_thoughts_and_their_gradients(checkpointing):
    text, model, questions = COCONUT.replace("GENERATED", "true"), tiny("llama"), ids(5, 2)
    masked = MaskedModel(model, pg.loads(text)).train()
    if checkpointing:
        masked.gradient_checkpointing_enable()
    expected = [thinking_uncached(model, yaml.safe_load(text), each, [7, 8]) for each in questions]
    plain = thinking(masked, questions, [7, 8])
    assert not plain.requires_grad
    assert_same(plain, torch.stack(expected))
    ours, theirs = (
        torch.autograd.grad(logits.log_softmax(dim=1)[:, 9].sum(), list(model.parameters()))
        for logits in (thinking(masked, questions, [7, 8], gradients=True), torch.stack(expected))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpointing_would_lose_gradients_and_is_refused():
    masked = MaskedModel(tiny("llama"), pg.loads(COCONUT.replace("GENERATED", "true"))).train()
    masked.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(pg.BindError, match="use_reentrant"):
        thinking(masked, ids(2), [7], gradients=True)


def test_a_state_that_is_fed_back_counts_as_flow():
    text = """
        layout: [secret: {min: 1}, thought]
        rules: [secret sees secret causally, thought sees thought causally]
        checks: {clean: thought never reaches secret}
    """
    masked = MaskedModel(tiny("llama"), pg.loads(text))
    decoding = masked.start(
        **masked.collate(secret=ids(3)), segment="thought", output_hidden_states=True
    )
    for step in decoding.feed, decoding.draft:
        with pytest.raises(pg.BindError, match=r"(?s)feeding states into it would break.*clean"):
            step(inputs_embeds=decoding.hidden_state)
    assert decoding.batch.shape == (1, 3)
    assert thinking(
        MaskedModel(tiny("llama"), pg.loads(COCONUT.replace("GENERATED", "false"))), ids(2), [7]
    ).shape == (1, 64)


def test_fed_states_take_the_place_of_learned_latents():
    model, spec = tiny("llama"), pg.load("perceive_deliberate", pairs=2)
    masked, (prompt, question) = MaskedModel(model, spec, ["look", "think"]), ids(4, 2)
    batch = spec.bind_tokens(torch.tensor([[0] * 4 + [1] * 2]), unfinished=True)
    decoding = masked.start(
        torch.tensor([prompt + question]), batch, segment="question", output_hidden_states=True
    )
    spans = [("prompt", prompt), ("question", question)]
    for pair in range(2):
        decoding.enter("think", learned=False)
        decoding.feed(inputs_embeds=decoding.hidden_state)
        spans.append(("look", masked.latents["look"][pair], pair))
        state = uncached(model, "perceive_deliberate", spans, {"pairs": 2}).hidden_states[-1]
        spans.append(("think", state[0, -1:], pair))
    decoding.enter("answer")
    expected = uncached(model, "perceive_deliberate", [*spans, ("answer", [5])], {"pairs": 2})
    assert_same(decoding.feed([5]), expected.logits[:, -1])


def test_block_diffusion_drafts_a_block_until_it_is_clean():
    model, spec = tiny("llama"), pg.load("block_diffusion", block=4)
    masked, blocks = MaskedModel(model, spec), ids(4, 4)
    decoding = masked.start(
        torch.tensor([blocks[0] + blocks[1]]), spec.bind(noisy=[], clean=[4, 4])
    )
    for _ in range(2):
        block = [63] * 4
        for place in 2, 0, 3, 1:
            # As in training: a noisy copy of each block, and then the clean ones.
            noisy = [("noisy", each, n) for n, each in enumerate([*blocks, block])]
            clean = [("clean", each, n) for n, each in enumerate(blocks)]
            count = 4 * len(blocks)
            positions = [[*range(count + 4), *range(count)]]
            expected = uncached(model, "block_diffusion", noisy + clean, positions=positions)
            logits = decoding.draft([block])
            assert_same(logits, expected.logits[:, count : count + 4])
            block[place] = int(logits[0, place, :60].argmax())
        decoding.feed([block])
        blocks.append(block)
    decoding.draft([block])
    with pytest.raises(pg.BindError, match="must come in one step"):
        decoding.accept(last=1)
    assert decoding.batch.shape == (1, 16)


@pytest.mark.parametrize("is_tree", [False, True])
@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("attention_sinks", {"window": 3, "sinks": 1}),
        ("streaming_heads", {"window": 3, "sinks": 1}),
    ],
)
def test_drafts_roll_back_to_the_accepted_path(name, params, is_tree):
    model = tiny("llama", num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=2)
    masked, texts, rng = MaskedModel(model, pg.load(name, **params)), ids(3, 6), random.Random(0)
    decoding = masked.start(**masked.collate(text=texts))
    parents = [-1, -1, 0, 2, 2, 3, 5] if is_tree else list(range(-1, 6))

    def path(tokens, node):
        return [*path(tokens, parents[node]), tokens[node]] if node >= 0 else []

    def expected(text):
        return uncached(model, name, [("text", text)], params).logits[0, -1]

    for step in range(9):
        drafts = ids(7, 7)
        logits = decoding.draft(drafts, parents if is_tree else None)
        node = step % 7
        assert_same(logits[1, node], expected(texts[1] + path(drafts[1], node)))
        last = [rng.choice([-1, 1, 4]), rng.choice([4, 5, 6])]
        texts = [text + path(own, at) for text, own, at in zip(texts, drafts, last, strict=True)]
        assert_same(decoding.accept(last), torch.stack([*map(expected, texts)]))
    assert len(decoding.cache.columns(0, head=1)[1]) < len(texts[1])


def test_a_tree_under_a_models_own_window_equals_each_path_alone():
    model, (text, nodes) = tiny("gemma3_text"), ids(6, 9)
    masked = MaskedModel(model, pg.load("causal"))
    logits = masked.start(torch.tensor([text])).draft([nodes], parents=[-1, -1, *range(7)])
    for path in nodes[0::2], nodes[1::2]:
        start = 0 if len(path) == 5 else 1
        assert_same(logits[0, start::2], model(torch.tensor([text + path])).logits[0, 6:])


def test_an_accepted_draft_that_fills_its_span_leads_on():
    text = """
        layout: [ask, step: {generated: true, length: 2}, note: 1, answer: {generated: true}]
        rules: [all sees all causally]
    """
    model = tiny("llama")
    masked = MaskedModel(model, pg.loads(text), ["note"])
    decoding = masked.start(**masked.collate(ask=[[1, 2]]))
    with pytest.raises(pg.BindError, match="has room for 2 more"):
        decoding.draft([[3, 4, 5]])
    with pytest.raises(pg.BindError, match="no draft to accept"):
        decoding.accept()
    decoding.draft([[3, 4]])
    spans = [("ask", [1, 2]), ("step", [3, 4]), ("note", masked.latents["note"][0])]
    assert_same(decoding.accept(), uncached(model, yaml.safe_load(text), spans).logits[:, -1])
    assert decoding.segments == ["answer"]


def picture(rows, columns):
    tokens = torch.tensor([[VISION_START, *[IMAGE] * (rows * columns), 7]])
    return {
        "input_ids": tokens,
        "mm_token_type_ids": (tokens == IMAGE).int(),
        "image_grid_thw": torch.tensor([[1, 2 * rows, 2 * columns]]),
        "pixel_values": torch.randn(4 * rows * columns, 12),
    }


@pytest.mark.parametrize("kind", ["qwen2.5-vl", "qwen3-vl"])
def test_turns_that_hold_a_picture(kind):
    model, turns = tiny(kind), [picture(2, 3), picture(3, 1)]
    masked = MaskedModel(model, pg.load("tool_chat"))
    decoding = masked.start(**masked.collate([[("system", [1]), ("user", [2, 3])]]), segment="user")
    spans = [("system", [1], (0, 0)), ("user", [2, 3], (0, 0))]
    for number, turn in enumerate(turns):
        if number:
            decoding.enter("user")
            decoding.feed([4])
            spans.append(("user", [4], (1, 0)))
            with pytest.raises(pg.BindError, match="mm_token_type_ids"):
                decoding.feed(turn | {"mm_token_type_ids": None})
        decoding.enter("tool")
        decoding.feed(turn)
        decoding.enter("header")
        logits = decoding.feed([[5, 6]])
        spans += [
            ("tool", turn["input_ids"][0].tolist(), (number, 0)),
            ("header", [5, 6], (number, 0)),
        ]
    whole = torch.tensor([[each for _, own, _ in spans for each in own]])
    inputs = {name: torch.cat([each[name] for each in turns]) for name in [*turns[0]][2:]}
    inputs["mm_token_type_ids"] = (whole == IMAGE).int()
    positions, _ = model.model.get_rope_index(
        whole,
        mm_token_type_ids=inputs["mm_token_type_ids"],
        image_grid_thw=inputs["image_grid_thw"],
    )
    assert_same(
        logits, uncached(model, "tool_chat", spans, None, positions, **inputs).logits[:, -1]
    )


def test_forks_share_the_model_and_go_their_own_ways():
    model, params = tiny("llama"), {"window": 3}
    masked, [text] = MaskedModel(model, pg.load("sliding_window", **params)), ids(5)
    first = masked.start(torch.tensor([text]))
    ways = [(each, list(text)) for each in (first.fork(), copy.deepcopy(first), first)]
    assert ways[1][0]._run.masked is masked
    for _ in range(20):
        for decoding, own in ways:
            own += ids(1)[0]
            decoding.feed(own[-1:])
    for decoding, own in ways:
        expected = uncached(model, "sliding_window", [("text", own)], params)
        assert_same(decoding.logits, expected.logits[:, -1])


def test_a_step_can_be_tried_again_after_an_exception():
    model, params = tiny("llama"), {"window": 3}
    masked, texts = MaskedModel(model, pg.load("sliding_window", **params)), ids(30, 27)
    decoding = masked.start(**masked.collate(text=[each[:-24] for each in texts]))

    def fail(*_):
        raise torch.OutOfMemoryError

    for at in range(-24, 0):
        part = masked.base.model.layers[1].mlp if at % 2 else masked.base.lm_head
        with part.register_forward_hook(fail), pytest.raises(torch.OutOfMemoryError):
            decoding.feed([[9, 9, 9], [9]])
        decoding.feed([each[at] for each in texts])
    for logits, text in zip(decoding.logits, texts, strict=True):
        assert_same(
            logits, uncached(model, "sliding_window", [("text", text)], params).logits[0, -1]
        )


def test_attention_weights_cover_all_columns_though_keys_were_dropped():
    model, params = tiny("llama"), {"window": 3, "sinks": 1}
    masked, [text] = MaskedModel(model, pg.load("attention_sinks", **params)), ids(8)
    model.set_attn_implementation("eager")
    output = masked.generate(
        torch.tensor([text]), max_new_tokens=3, output_attentions=True, return_dict_in_generate=True
    )
    spans = [("text", output.sequences[0].tolist())]
    expected = uncached(model, "attention_sinks", spans, params, output_attentions=True).attentions
    for weights, rows in zip(output.attentions, [slice(8), slice(8, 9), slice(9, 10)], strict=True):
        assert_same(weights, tuple(each[:, :, rows, : rows.stop] for each in expected))


def test_the_forks_row_predicts_each_branch():
    model, (prompt, first) = tiny("llama"), ids(4, 3)
    masked = MaskedModel(model, pg.load("shared_prefix"))
    inputs = masked.collate([{"prompt": prompt, "branch": [first]}])
    decoding = masked.start(**inputs)
    assert_same(decoding.logits, model(torch.tensor([prompt + first])).logits[:, -1])
    for token in 5, 6:
        assert_same(decoding.enter("branch"), model(torch.tensor([prompt])).logits[:, -1])
        assert_same(decoding.feed([token]), model(torch.tensor([[*prompt, token]])).logits[:, -1])
    # The processor bans each token that it is shown, and is shown no other branch.
    options = {"no_repeat_ngram_size": 1, "max_new_tokens": 3}
    alone = model.generate(torch.tensor([prompt]), **options)[0, 4:].tolist()
    options |= {"segment": "branch", "starts_after": {"branch": alone[-1]}, "max_new_tokens": 6}
    new = masked.generate(**masked.collate(prompt=[prompt]), **options)[0, 4:]
    assert new.tolist() == alone * 2


def test_a_new_outer_round_is_entered_by_its_depth():
    text = """
        layout: [{repeat: any, of: [{mix: [left, right]}]}]
        rules: ['all[t] sees all[t], left[t-1] causally']
    """
    model = tiny("llama")
    masked = MaskedModel(model, spec := pg.loads(text))
    first = torch.zeros(1, 2, dtype=torch.int64)
    batch = spec.bind_tokens(first, torch.zeros(1, 2, 2, dtype=torch.int64))
    decoding, spans = masked.start(first + 1, batch), [("left", [1, 1], (0, 0))]
    for name, depth, index in ("right", None, (0, 0)), ("left", 0, (1, 0)), ("left", 1, (1, 1)):
        decoding.enter(name, depth)
        spans.append((name, [2, 3], index))
        expected = uncached(model, yaml.safe_load(text), spans).logits[:, -1]
        assert_same(decoding.feed([[2, 3]]), expected)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda each: each.feed(), "either tokens or inputs_embeds"),
        (lambda each: each.feed(inputs_embeds=torch.zeros(1, 3)), r"\[B, 32\]"),
        (lambda each: each.feed([1], pixel_value=torch.zeros(1)), "pixel_value"),
        (lambda each: each.feed([1], position_ids=torch.zeros(1, 1)), "position_ids"),
        (lambda each: each.feed([1], {1: "txt"}), "txt"),
        (lambda each: each.hidden_state, "output_hidden_states"),
        (lambda each: each.enter("text", depth=1), "'depth'"),
        (lambda each: each.draft([[]]), "one or more tokens"),
        (lambda each: each.draft([[1, 2]], [-1]), "'parents' must have shape"),
        (lambda each: (each.draft([[1, 2]], [-1, -1]), each.accept()), "last="),
        (lambda each: (each.draft([[1]]), each.accept(1)), "'last' must name"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(call, reason):
    model = tiny("llama", num_hidden_layers=1)
    decoding = MaskedModel(model, pg.load("causal")).start(torch.tensor([[1, 2]]))
    with pytest.raises(pg.BindError, match=reason):
        call(decoding)
    assert_same(decoding.feed([3]), model(torch.tensor([[1, 2, 3]])).logits[:, -1])


def test_parallel_branches_share_their_positions_and_merge():
    model, prompt = tiny("llama"), [1, 2, 3]
    masked = MaskedModel(model, pg.load("parallel_paths"))
    decoding = masked.start(**masked.collate([[("prompt", prompt)]]), segment="prompt")
    for branch in [4, 5, 6], [7]:
        assert_same(decoding.enter("branch"), model(torch.tensor([prompt])).logits[:, -1])
        decoding.feed([branch])
    decoding.enter("merge")
    spans = [("prompt", prompt, (0, 0)), ("branch", [4, 5, 6], (0, 0)), ("branch", [7], (0, 1))]
    spans.append(("merge", [8], (0, 0)))
    expected = uncached(model, "parallel_paths", spans, positions=[[0, 1, 2, 3, 4, 5, 3, 6]])
    assert_same(decoding.feed([8]), expected.logits[:, -1])


@pytest.mark.parametrize(
    "more",
    [
        "rules: [all sees prompt causally]",
        "rules: [all sees prompt causally, 'branch[i] sees branch[i] causally']\n"
        "layers: {once: [alike: 3]}",
    ],
)
def test_sampling_into_a_branch_needs_a_proof_where_attention_does_not_cover_it(more):
    spec = pg.loads(
        "layout: [prompt, {repeat: any, of: [branch: {advances: false}]}]\n"
        "checks: {apart: 'branch[i] never reaches branch[!=i]'}\n" + more
    )
    masked = MaskedModel(tiny("llama"), spec)
    with pytest.raises(pg.BindError, match="would break a check"):
        masked.generate(**masked.collate(prompt=[[1, 2]]), segment="branch", max_new_tokens=2)


@pytest.mark.parametrize(
    "markers",
    [
        {"starts_after": {"thought": 4, "summary": 5, "answer": 6}},
        {"starts_after": {"thought": 4, "summary": [[12, 5]]}, "starts_at": {"answer": 6}},
    ],
)
def test_fed_tokens_follow_the_markers_as_scored_ones_do(markers):
    spec, tokens = pg.load("compressed_thoughts"), [9, 10, 4, 11, 12, 5, 13, 12, 5, 14, 6, 15]
    masked = MaskedModel(tiny("llama"), spec, {"summary": 2}, markers=markers)
    decoding = masked.start(torch.tensor([tokens[:3]]))
    with pytest.raises(pg.BindError, match="token 2 is a marker"):
        decoding.draft([[12, 11, 5]], parents=[-1, -1, 0])
    decoding.draft([tokens[3:5]])
    decoding.accept()
    for end in range(6, len(tokens) + 1):
        decoding = decoding.fork()
        decoding.reorder([0])
        logits = decoding.feed([tokens[end - 1]])
        assert_same(logits, masked(torch.tensor([tokens[:end]])).logits[:, -1])


def test_logits_that_are_edited_in_place_reach_no_other_result():
    decoding = MaskedModel(tiny("llama"), pg.load("causal")).start(torch.tensor([[9, 10]]))
    fork, before = decoding.fork(), decoding.logits.clone()
    decoding.logits.zero_()
    assert fork.logits.equal(before)
    fork.draft([[4]]).zero_()
    assert_same(fork.accept(), decoding.feed([4]))
