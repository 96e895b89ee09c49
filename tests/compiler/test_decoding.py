import random
import tracemalloc

import pytest
import torch

import perceive_graph as pg
from tests.support.labelled import labels_of, packed_items
from tests.support.oracle import Oracle, bundled

DECODED = {
    "causal": {},
    "attention_sinks": {"window": 2, "sinks": 1},
    "chunked": {"chunk": 2},
    "prefix_lm": {},
    "bidirectional_images": {"window": 3},
    "gist": {},
    "compressed_thoughts": {},
    "helper_images": {},
    "transition_conditioned": {"pairs": 2},
}


@pytest.mark.parametrize("name", DECODED)
@pytest.mark.parametrize("seed", range(4))
def test_each_step_is_a_corner_of_the_final_mask(name, seed):
    spec, oracle = pg.load(name, **DECODED[name]), Oracle(bundled(name), **DECODED[name])
    (tokens,) = packed_items(oracle, random.Random(seed), size=1)
    labels, layer = labels_of(oracle, [tokens]), next(iter(oracle.layers), None)
    given = {}
    if "visual" in labels:
        given = {"prompt": torch.arange(3).view(3, 1, 1).expand(3, 1, len(tokens))}
    final, ids = oracle.mask(tokens, layer), pg.positions(spec.bind_tokens(**labels), **given)
    for row, token in enumerate(tokens):
        so_far = {label: column[:, : row + 1] for label, column in labels.items()}
        batch = spec.bind_tokens(**so_far, unfinished=True)
        if token.valid and oracle.options[token.segment].get("generated"):
            assert pg.decode_mask(batch, layer=layer).tolist() == [[[final[row][: row + 1]]]]
            assert not any(final[row][row + 1 :])
            its_ids = {segment: each[..., : row + 1] for segment, each in given.items()}
            assert torch.equal(pg.decode_positions(batch, **its_ids), ids[..., row : row + 1])


def test_several_steps_and_additive_masks():
    spec = pg.load("compressed_thoughts")
    question = torch.tensor([[0, 1, 1], [1, 1, 1]])
    final = spec.bind(question=question, thought=[2, 5], summary=[1, 1], answer=2)
    batch = spec.bind(question=question, thought=[2, 3], summary=[1], unfinished=True)
    assert torch.equal(pg.decode_mask(batch, 3), pg.dense(final)[:, :, 6:9, :9])
    additive = pg.dense(final, dtype=torch.float16)[:, :, 7:9, :9]
    assert torch.equal(pg.decode_mask(batch, 2, torch.float16), additive)
    assert pg.decode_positions(batch, 3).tolist() == [[5, 6, 7], [6, 7, 8]]


def test_memory_is_linear_in_the_length():
    spec, length = pg.load("attention_sinks"), 200_000
    pg.decode_mask(spec.bind(text=1))
    tracemalloc.start()
    batch = spec.bind(text=length)
    row, ids = pg.decode_mask(batch), pg.decode_positions(batch)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (row.sum(), ids.item()) == (4096 + 4, length - 1)
    assert peak < 300 * length


@pytest.mark.parametrize("decode", [pg.decode_mask, pg.decode_positions])
def test_refusals(decode):
    with pytest.raises(pg.BindError, match="cannot be decoded step by step"):
        decode(pg.loads("layout: [a: {generated: true}]\nrules: [a sees a]").bind(a=2))
    for steps in 0, 3, 1.0, True:
        with pytest.raises(pg.BindError, match="steps must lie between 1 and the 2 tokens"):
            decode(pg.load("causal").bind(text=2), steps)


def test_the_refusal_says_when_no_segment_is_marked_generated():
    text = "layout: [a, b]\nrules: [a sees a, b sees all causally]"
    with pytest.raises(pg.BindError, match="no segment is marked `generated`"):
        pg.decode_mask(pg.loads(text).bind(a=2, b=1))
    marked = pg.loads(text.replace("b]", "b: {generated: true}]"))
    assert pg.decode_mask(marked.bind(a=2, b=1)).flatten().tolist() == [True] * 3
