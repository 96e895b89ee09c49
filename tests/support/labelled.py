"""Random packed rows as token lists, and token lists as the keywords of `bind_tokens`."""

import torch

from tests.support.oracle import Token
from tests.support.oracle_facts import fit_facts
from tests.support.oracle_layout import indices_of


def packed_items(oracle, rng, size=2, most_documents=3, longest=3, padding=2):
    """Items of one length. Padding stands anywhere, with the labels of the span that it is in."""
    items = []
    for _ in range(size):
        items.append([])
        for document in range(rng.randint(1, most_documents)):
            start = len(items[-1])
            for segment, index in oracle.random_spans(rng):
                span = oracle.random_span(rng, segment, index, longest, None, document)
                for _ in range(rng.randint(0, padding)):
                    span.insert(rng.randint(0, len(span)), Token(segment, index, False, document))
                items[-1] += span
            fit_facts(oracle, rng, items[-1][start:])
    length = max(1, *map(len, items))
    for item in items:
        last = item[-1] if item else Token(next(iter(oracle.options)))
        item += [Token(last.segment, last.index, False, last.document)] * (length - len(item))
    return items


def labels_of(oracle, items):
    def column(read):
        return torch.tensor([[int(read(token)) for token in item] for item in items])

    names = list(oracle.options)
    indices = [column(lambda token, at=at: token.indices[at]) for at in range(oracle.nesting)]
    labels = {
        "segment": column(lambda token: names.index(token.segment)),
        "index": torch.stack(indices, dim=2) if oracle.nesting > 1 else indices[0],
        "valid": column(lambda token: token.valid),
        "document": column(lambda token: token.document),
    }
    for segment in names:
        for name in oracle.fields(segment):
            labels[name] = column(lambda token, name=name: token.fields.get(name, 0))
    return labels


def inputs_of(oracle, spans, parts, as_input=lambda valid: valid):
    """The keywords of `bind`. `parts` has, for each span, its tokens in each item."""
    inputs, masks = {}, {segment: {} for segment in oracle.options}
    for (segment, index), part in zip(spans, parts, strict=True):
        valid = torch.tensor([[token.valid for token in span] for span in part])
        masks[segment][indices_of(index)] = as_input(valid)
        for name in oracle.fields(segment):
            values = [[int(token.fields.get(name, 0)) for token in span] for span in part]
            inputs.setdefault(name, []).append(torch.tensor(values, dtype=torch.int64))
    return {segment: oracle.nested(segment, spans, masks[segment]) for segment in masks} | inputs
