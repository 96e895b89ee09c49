"""A plain model's pass over a whole sequence, under a dense mask that the oracle gives."""

from typing import NamedTuple

import torch
from torch.testing import assert_close

from tests.support.oracle import Oracle, Token, bundled


class Span(NamedTuple):
    segment: str
    content: object  # a list of ids, or [n, width] embeddings
    index: object = 0


def uncached(model, spec, spans, params=None, positions=None, **inputs):
    """The output for one item. `spec` is a bundled name or a spec's parsed YAML."""
    oracle = Oracle(bundled(spec) if isinstance(spec, str) else spec, **params or {})
    spans = [Span(*span) for span in spans]
    tokens = [Token(span.segment, span.index) for span in spans for _ in span.content]
    heads = oracle.heads * model.config.get_text_config().num_attention_heads or [None]
    count = model.config.get_text_config().num_attention_heads if oracle.heads else 1
    mask = torch.tensor([oracle.mask(tokens, None, head) for head in heads[:count]])[None]
    inputs["attention_mask"] = torch.where(mask, 0.0, torch.finfo(torch.float32).min)
    if all(isinstance(span.content, list) for span in spans):
        inputs["input_ids"] = torch.tensor([[each for span in spans for each in span.content]])
    else:
        embed = model.get_input_embeddings()
        parts = [
            embed(torch.tensor(each, dtype=torch.int64)) if isinstance(each, list) else each
            for _, each, _ in spans
        ]
        inputs["inputs_embeds"] = torch.cat(parts)[None]
    ids = torch.arange(len(tokens))[None] if positions is None else torch.as_tensor(positions)
    return model(**inputs, position_ids=ids, use_cache=False, output_hidden_states=True)


def assert_same(ours, theirs):
    assert_close(ours, theirs, atol=2e-4, rtol=2e-4)
