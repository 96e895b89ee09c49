"""Random packed rows as token lists, and token lists as the keywords of `bind_tokens`."""

import torch

from tests.support.oracle import Token


def packed_items(oracle, rng, size=2, most_documents=3, longest=3, padding=2):
    """Items of one length. Padding stands anywhere, with the labels of the span that it is in."""
    items = []
    for _ in range(size):
        items.append([])
        for document in range(rng.randint(1, most_documents)):
            for segment, index in oracle.random_spans(rng):
                span = oracle.random_span(rng, segment, index, longest, None, document)
                for _ in range(rng.randint(0, padding)):
                    span.insert(rng.randint(0, len(span)), Token(segment, index, False, document))
                items[-1] += span
    length = max(1, *map(len, items))
    for item in items:
        last = item[-1] if item else Token(next(iter(oracle.options)))
        item += [Token(last.segment, last.index, False, last.document)] * (length - len(item))
    return items


def labels_of(oracle, items):
    def column(read):
        return torch.tensor([[int(read(token)) for token in item] for item in items])

    names = list(oracle.options)
    labels = {"segment": column(lambda token: names.index(token.segment))}
    for name in "index", "valid", "document":
        labels[name] = column(lambda token, name=name: getattr(token, name))
    for options in oracle.options.values():
        for name in options.get("tags", []) + options.get("attrs", []):
            labels[name] = column(lambda token, name=name: token.fields.get(name, 0))
    return labels
