"""Random items for a spec, as the oracle's tokens and as the keywords that bind them."""

from itertools import groupby

from tests.support.labelled import inputs_of, labels_of
from tests.support.oracle import Token
from tests.support.oracle_facts import fit_facts
from tests.support.oracle_layout import index_of

_HUGE = 2**61 - 1
_ATTR_POOLS = [
    range(-2, 7),
    range(-2, 7),
    range(-40, 200),
    [2**31 + step for step in range(-3, 3)],
    [-(2**31) - 1, -(2**31), -1, 0, 1, 2**31 - 2, 2**31 - 1, 2**31, 2**32],
    [-1, 0, 1, 2**31 - 3, 2**31 - 2],  # a range that just fits 32 bits, or just does not
    [-_HUGE, 1 - _HUGE, -(2**32), 0, 3, 2**40, _HUGE - 1, _HUGE],
    [-_HUGE, -(2**60), -1, 0, 2],
]


class Data:
    """`items` are lists of tokens. `inputs` are for `bind_tokens` if `labelled`, else `bind`."""

    def __init__(self, oracle, rng, size, length):
        self._oracle, self._rng, self._length = oracle, rng, length
        self._padding = rng.choice(["none", "left", "right", "anywhere", "anywhere"])
        self._attr_pool, self._attrs_rise = rng.choice(_ATTR_POOLS), rng.random() < 0.5
        self.unlabelled = set()  # the item and column of padding that names no segment
        self.labelled = oracle.has_mix or rng.random() < 0.5
        self.items, self.inputs = self._labelled(size) if self.labelled else self._in_spans(size)

    def _in_spans(self, size):
        oracle, rng = self._oracle, self._rng
        spans = oracle.random_spans(rng)
        if not spans:  # then no input shows the number of items
            size = 1
        parts = []  # for each span, its tokens in each item
        for segment, index in spans:
            drawn = [self._span(segment, index, self._length / len(spans)) for _ in range(size)]
            width = max(map(len, drawn))
            if self._padding == "none":
                drawn = [self._span(segment, index, width, exact=True) for _ in range(size)]
            else:
                width += rng.choice([0, 0, 1, 2])
            parts.append([self._padded(span, width, Token(segment, index)) for span in drawn])
        items = [[token for part in parts for token in part[item]] for item in range(size)]
        self._draw_attrs(items)
        self.spans, self.parts = spans, parts

        def as_input(valid):
            is_length = size == 1 and valid.all() and rng.random() < 0.5
            return valid.shape[1] if is_length else valid

        return items, inputs_of(oracle, spans, parts, as_input)

    def _labelled(self, size):
        most_documents = self._rng.choice([1, 1, 2, 4])
        items = [self._packed(self._rng.randint(1, most_documents)) for _ in range(size)]
        length = max(1, *map(len, items))
        first_segment = next(iter(self._oracle.options))
        for number, item in enumerate(items):
            count, on_left = length - len(item), self._padding == "left"
            edge = item[0 if on_left else -1] if item else Token(first_segment)
            at = 0 if on_left else len(item)
            item[at:at] = [
                Token(edge.segment, edge.index, False, edge.document) for _ in range(count)
            ]
            if self._rng.random() < 0.4:
                self.unlabelled |= {(number, column) for column in range(at, at + count)}
            elif self._rng.random() < 0.6:
                self._mislabel(item[at : at + count], item)
            # A document of padding alone is none, so a selector could not find its tokens.
            real = {token.document for token in item if token.valid}
            self.unlabelled |= {(number, n) for n, t in enumerate(item) if t.document not in real}
        self._draw_attrs(items)

        labels = labels_of(self._oracle, items)
        for place in self.unlabelled:
            labels["segment"][place] = -1
        labels["document"] = labels["document"] * self._rng.choice([1, -3]) + 2
        if most_documents == 1:
            del labels["document"]
        if labels["valid"].all():
            del labels["valid"]
        return items, labels

    def _mislabel(self, padding, item):
        """Labels padding as a span that the item lacks, and that is seldom in its turn there."""
        open_ended = [
            name
            for name, around in self._oracle.around.items()
            if around and around[0][0].count is None
        ]
        if open_ended:
            segment = self._rng.choice(open_ended)
            inner = [0] * (len(self._oracle.around[segment]) - 1)
            index = index_of([max(each.indices[0] for each in item) + 1, *inner])
            for token in padding:
                token.segment, token.index = segment, index

    def _packed(self, documents):
        item = []
        for document in range(documents):
            spans = self._oracle.random_spans(self._rng)
            for segment, index in spans:
                span = self._span(segment, index, self._length / documents / len(spans), document)
                spare = self._rng.choice([0, 0, 1, 2]) if self._padding == "anywhere" else 0
                item += self._padded(span, len(span) + spare, Token(segment, index, True, document))
        return item

    def _span(self, segment, index, length, document=0, exact=False):
        """Valid tokens, about `length` of them if the layout allows. Tags come in runs or not."""
        rng, (least, most) = self._rng, self._oracle.length_range(segment)
        count = length if exact else least + rng.randint(0, round(1.5 * length) + 1)
        tags = {tag: rng.random() < 0.5 for tag in self._oracle.options[segment].get("tags", [])}
        flips, tokens = rng.choice([0.05, 0.5]), []
        for _ in range(count if most is None else min(count, most)):
            tags = {tag: value != (rng.random() < flips) for tag, value in tags.items()}
            tokens.append(Token(segment, index, True, document, dict(tags)))
        return tokens

    def _padded(self, span, width, like):
        while len(span) < width:
            places = {"left": 0, "right": len(span), "anywhere": self._rng.randint(0, len(span))}
            span.insert(
                places[self._padding], Token(like.segment, like.index, False, like.document)
            )
        return span

    def _draw_attrs(self, items):
        """Rising values let lowering search them, unless a single item or pair is out of order."""
        rng = self._rng
        for item in items:
            values = rng.choices(self._attr_pool, k=len(item))
            if self._attrs_rise:
                values.sort()
            if self._attrs_rise and len(item) > 1 and rng.random() < 0.1:
                at = rng.randrange(len(item) - 1)
                values[at], values[at + 1] = values[at + 1], values[at]
            for token, value in zip(item, values, strict=True):
                for name in self._oracle.options[token.segment].get("attrs", []):
                    token.fields[name] = value
                    value = rng.choice(self._attr_pool)
            for _, document in groupby(item, lambda token: token.document):
                fit_facts(self._oracle, rng, document)
