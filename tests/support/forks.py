"""Batches of random specs whose documents have prefixes in common."""

from dataclasses import replace

import torch

from tests.support.labelled import labels_of, packed_items
from tests.support.oracle import Oracle, Token
from tests.support.random_specs import random_params
from tests.support.rich_specs import RichSpec


def forked_batch(seed):
    """The spec, its oracle, the batch, its ids, and its items as token lists."""
    generator = RichSpec(seed)
    rng, params = generator.rng, random_params(generator.rng)
    oracle = Oracle(generator.spec, **params)
    originals = packed_items(oracle, rng, size=2, most_documents=2, padding=0)
    items = [_padded(rng, _varied(oracle, rng, rng.choice(originals))) for _ in range(5)]
    if not any(token.valid for item in items for token in item):
        return forked_batch(f"{seed}+")
    length = max(map(len, items))
    for item in items:
        item += [_padding(item[-1])] * (length - len(item))
    ids = torch.tensor([[1 + (rng.random() < 0.1) for _ in item] for item in items])
    spec = generator.load(**params)
    return spec, oracle, spec.bind_tokens(**labels_of(oracle, items)), ids, items


def _varied(oracle, rng, item):
    """Perhaps without one token, so that a span ends earlier than in the other items."""
    at = rng.randrange(len(item))
    span = [t for t in item if t.valid and _span(t) == _span(item[at])]
    if rng.random() < 0.5 and len(span) > max(1, oracle.length_range(item[at].segment)[0]):
        return item[:at] + item[at + 1 :]
    return item


def _padded(rng, item):
    padded = []
    for token in item:
        if rng.random() < 0.15:
            padded.append(_padding(token))
        padded.append(replace(token))
    return padded


def _span(token):
    return token.document, token.segment, token.index


def _padding(token):
    return Token(token.segment, token.index, False, token.document)
