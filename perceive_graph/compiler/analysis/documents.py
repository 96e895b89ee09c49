"""The documents of a bound batch, in the form in which chains are searched."""

from collections.abc import Iterator

import numpy as np

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.proof.document import Document, by_position
from perceive_graph.compiler.proof.places import Span
from perceive_graph.compiler.support.arrays import Array


def documents_with(batch: Batch, marked: Array) -> Iterator[tuple[int, slice]]:
    """The item and columns of each document that has a marked token."""
    documents = np.broadcast_to(batch.tokens.document, batch.shape)
    for item, (own, rows) in enumerate(zip(documents, marked, strict=True)):
        for document in np.unique(own[rows]):
            yield item, slice(*own.searchsorted([document, document + 1]).tolist())


def document_at(
    batch: Batch, item: int, columns: slice, mask: dict[str | None, Array] | None = None
) -> Document:
    tokens, definition = batch.tokens, batch.instance.definition
    names = list(definition.segments)
    number = np.broadcast_to(tokens.document, tokens.shape)[item, columns.start]
    before = tokens.valid_before[item]
    spans = []
    for at in (tokens.spans.real & (tokens.spans.document == number)).nonzero()[0]:
        segment, indices = names[tokens.spans.segment[at]], tokens.spans.indices[:, at].tolist()
        length = int(before[tokens.stops[at]] - before[tokens.starts[at]])
        spans.append(Span.of(definition, segment, indices, length))
    valid = tokens.valid[item, columns]
    fields = {name: by_position(each[item, columns][valid]) for name, each in tokens.fields.items()}
    return Document(batch.instance, spans, fields, mask)
