"""Holds binding to the oracle: what it admits, the indices that it works out, and positions."""

from copy import deepcopy
from dataclasses import replace
from itertools import groupby

import pytest

import perceive_graph as pg
from tests.support.labelled import inputs_of, labels_of

_MOST_TOKENS = 40  # the oracle judges a forest in cubic time


def _documents(item):
    valid = [token for token in item if token.valid]
    return [list(document) for _, document in groupby(valid, lambda token: token.document)]


def check_positions(case, rng):
    return assert_positions(pg.positions, case.batch, case)


def assert_positions(positions, batch, case):
    """At valid tokens. Given ids, `slots` and the ids of padding have tests of their own."""
    modes = [options.get("positions") for options in case.oracle.options.values()]
    largest = max(
        (abs(x) for item in case.items for t in item for x in t.fields.values()), default=0
    )
    if "given" in modes or "slots" in modes or largest > 2**40:
        return False
    expected = [
        [ids for document in _documents(item) for ids in case.oracle.position_ids(document)]
        for item in case.items
    ]
    if any(abs(x) > 2**40 for item in expected for ids in item for x in ids):
        return False
    found = positions(batch)
    found = found if found.dim() == 3 else found[None]
    for item, its_ids in enumerate(expected):
        on_each_axis = [ids * (len(found) // len(ids)) for ids in its_ids]
        assert found[:, item, case.valid[item]].T.tolist() == on_each_axis, (
            f"the ids of item {item}"
        )
    return True


def check_without_index(case, rng):
    """Binding may ask for `index`. Otherwise it must have found a reading that is admitted."""
    oracle = case.oracle
    if not case.valid.any() or case.length > _MOST_TOKENS:
        return False
    labels = labels_of(oracle, case.items)
    del labels["index"]
    try:
        batch = case.subject.spec.bind_tokens(**labels)
    except pg.BindError as error:
        # Two spans that touch read as one, which may break a fact.
        if "index" in str(error) or any(oracle.facts.values()) or "tree" in case.subject.text:
            return False
        raise
    mask = pg.dense(batch.head(case.head), layer=case.kind)[:, 0].numpy()
    for item, tokens in enumerate(case.items):
        indices = batch.tokens.indices[:, item % batch.tokens.indices.shape[1]].T.tolist()
        read = [replace(token, index=tuple(at)) for token, at in zip(tokens, indices, strict=True)]
        assert all(map(oracle.admits, _documents(read))), f"item {item} is read as {read}"
        valid, read = case.valid[item], [token for token in read if token.valid]
        if read:
            expected = oracle.mask(read, case.kind, case.head)
            assert mask[item, valid][:, valid].tolist() == expected, f"the mask of item {item}"
    return True


def check_admission(case, rng):
    spec = case.subject.spec
    if not case.data.labelled and any(map(case.oracle.fields, case.oracle.options)):
        return _check_fields_side_by_side(case, rng)
    return assert_admits_as_the_oracle(spec.bind_tokens, pg.BindError, case, rng)


def assert_admits_as_the_oracle(bind, error, case, rng):
    """A document is changed a little, and must then be refused just if the oracle refuses it."""
    oracle = case.oracle
    documents = [each for each in _documents(rng.choice(case.items)) if len(each) <= _MOST_TOKENS]
    if not documents:
        return False
    for _ in range(3):
        document = deepcopy(rng.choice(documents))
        for _ in range(rng.choice([1, 1, 2])):
            rng.choice(_CHANGES)(oracle, document, rng)
        neighbour = [replace(token, document=-1) for token in rng.choice([[], documents[0]])]
        labels = labels_of(oracle, [rng.choice([neighbour + document, document + neighbour])])
        _assert_judged(oracle.admits(document), bind, labels, error, document)
    return True


def _check_fields_side_by_side(case, rng):
    parts, item = deepcopy(case.data.parts), rng.randrange(case.size)
    document = [token for part in parts for token in part[item] if token.valid]
    if not 0 < len(document) <= _MOST_TOKENS:
        return False
    _change_a_field(case.oracle, document, rng)
    inputs = inputs_of(case.oracle, case.data.spans, parts)
    _assert_judged(
        case.oracle.admits(document), case.subject.spec.bind, inputs, pg.BindError, document
    )
    return True


def _assert_judged(admitted, bind, inputs, error, document):
    try:
        bind(**inputs)
    except error as refusal:
        if admitted:
            pytest.fail(f"this is refused, since {refusal}: {document}")
    else:
        assert admitted, f"this binds, though the spec does not admit it: {document}"


def _drop_some(oracle, document, rng):
    at = rng.randrange(len(document))
    document[:] = document[:at] + document[at + rng.choice([1, 1, 2, 5]) :] or document


def _repeat_a_token(oracle, document, rng):
    at = rng.randrange(len(document))
    document.insert(at, deepcopy(document[at]))


def _move_a_token(oracle, document, rng):
    token = document.pop(rng.randrange(len(document)))
    document.insert(rng.randint(0, len(document)), token)


def _change_a_segment(oracle, document, rng):
    token = rng.choice(document)
    token.segment = rng.choice(list(oracle.options))
    token.fields = {name: token.fields.get(name, 1) for name in oracle.fields(token.segment)}


def _shift_indices(oracle, document, rng):
    """Of one token, of its span, or of all from it on."""
    at, depth = rng.randrange(len(document)), rng.randrange(oracle.nesting)
    span = [
        t for t in document if (t.segment, t.index) == (document[at].segment, document[at].index)
    ]
    step = rng.choice([-1, 1, 1, 2])
    for token in rng.choice([[document[at]], span, document[at:]]):
        token.index = tuple(each + step * (n == depth) for n, each in enumerate(token.indices))


def _change_a_field(oracle, document, rng):
    token = rng.choice(document)
    if names := oracle.fields(token.segment):
        name = rng.choice(names)
        if name in oracle.options[token.segment].get("tags", []):
            token.fields[name] = not token.fields[name]
        elif abs(token.fields[name]) < 2**40:
            token.fields[name] += rng.choice([-3, -1, 1, 3])


_CHANGES = [
    *[_drop_some, _repeat_a_token, _move_a_token, _change_a_segment],
    *[_shift_indices, _change_a_field] * 2,
]
