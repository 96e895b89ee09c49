"""Tests that any back end or attention path can run against the dense mask."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.binding.lower import lower
from perceive_graph.compiler.registry import BACKENDS, load_entry
from perceive_graph.compiler.spec import Spec, loads
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.plugins import AttentionPath, Scores, attention_path
from perceive_graph.runtime.dispatch.self_check import Case, compare

Reader = Callable[[Any, Batch], Any]
"""Turns a back end's result into the mask that it stands for: bool [B, queries, keys]."""

_HEAD = "layout: [head: {tags: [marked]}, {repeat: any, of: [part: {attrs: [rank]}]}, tail]\n"
_MANY_SETS = [f"'tail sees part[{index}] where key.rank >= {index % 3}'" for index in range(34)]
# Between them, these use every part of a `Visibility`.
_SPECS = {
    "causal": "rules: [all sees all causally]",
    "spans": "rules: [all sees head, 'part[i] sees part[i], part[i-2]', tail sees tail causally]",
    "tags": "rules: [head.marked sees head, part sees head.!marked, tail sees head.marked]",
    "window": "rules: [all sees all where key.pos > query.pos - 5 and key.pos <= query.pos + 2]",
    "bands": "rules: [part sees part where key.rank < query.rank and key.pos % 3 == query.pos % 3]",
    "blind rows": "self_edges: false\nrules: ['part[i] sees part[<i]', tail sees head causally]",
    "no rules": "rules: []",
    "many key sets": f"rules: [{', '.join(_MANY_SETS)}]",
    "layers": "layers: [near: 2, far: 1]\nrules: [tail sees all if far, all sees head if near]",
    "heads": "heads: [few: 1, many: 2]\nrules: [tail sees all if many, all sees head causally, "
    "part sees part where key.rank < query.rank if few]",
}
_LONG = 150  # tokens to a span: more than a block of the usual size
_DROPOUT_CASE = "causal, long"  # it has enough weights to show what share is dropped
_DROPOUT_P = 0.25


def check_backend(
    backend: str | Callable[..., Any],
    read: Reader = lambda result, batch: result,
    /,
    *,
    blind_padding: bool = False,
    heads: int | None = None,
    **options: Any,
) -> int:
    """Raise an `AssertionError` at the first wrong cell, or return the number of cases passed.

    Args:
        backend: A function of a batch, or its registered name.
        read: Turns the back end's result and the batch into bool [B, queries, keys].
        blind_padding: Whether a padding query must see nothing, as in `attend`. Otherwise it keeps
            its segment's edges, as in `dense`.
        heads: For a back end with such an argument, a number of query heads from 2 on. Where kinds
            of head differ, `read` must then give [B, heads, queries, keys].
        options: They go to the back end.

    >>> from perceive_graph.conformance import check_backend
    >>> check_backend(lambda batch: batch.visibility.tile(slice(None), slice(None)))
    96
    """
    build = load_entry(BACKENDS, backend) if isinstance(backend, str) else backend
    if heads is not None:
        options["heads"] = heads
    passed = 0
    for name, batch in cases(whole_heads=heads is not None):
        before = lower(batch, "dense", heads=heads).numpy()
        valid = batch.heads(heads)[0].visibility.valid[:, None, :, None]
        expected = before & valid if blind_padding else before
        with _failing_case(name):
            found = _as_mask(read(build(batch, **options), batch), expected.shape)
        if (found != expected).any():
            item, head, row, column = cell = tuple(np.argwhere(found != expected)[0])
            fault = "sees a hidden key" if found[cell] else "misses a visible key"
            place = f"item {item}, head {head}" if found.shape[1] > 1 else f"item {item}"
            raise AssertionError(
                f"{name}: {place}, row {row} {fault} in column {column}; "
                f"{np.count_nonzero(found != expected):,} cell(s) differ from the dense mask"
            )
        if not np.array_equal(lower(batch, "dense", heads=heads).numpy(), before):
            raise AssertionError(f"{name}: the back end changed the batch, which others share")
        passed += 1
    return passed


def check_attention(
    path: str | AttentionPath,
    /,
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    softcap: bool = False,
    bias: bool = False,
    sinks: bool = False,
    dropout: bool = False,
) -> int:
    """Raise an `AssertionError` at the first wrong case, or return the number of cases passed.

    It tests just which keys get weight, and then the output and gradients, with NaN in padding.
    It also tests the scale, the result's dtype, dropout, and on the CPU NaN in a hidden key.

    Args:
        path: A function `attend(q, k, v, batch, scores)`, or its registered name.
        device, dtype: Those of the tensors.
        softcap, bias, sinks, dropout: Whether to set that field of `Scores`.

    >>> from perceive_graph.conformance import check_attention
    >>> check_attention("dense", dtype=torch.bfloat16, sinks=True)
    96
    """
    attend = attention_path(path) if isinstance(path, str) else path
    features = {"softcap": softcap, "bias": bias, "sinks": sinks, "dropout": dropout}
    case = Case(torch.device(device), dtype, bias_gradient=bias, **features)

    def read(_: None, batch: Batch) -> Array:
        if not all(batch.visibility.shape):  # `attend` hands no such call to a path
            return np.zeros(batch.visibility.shape, bool)
        return attended_keys(partial(_by_slices, attend, batch, case, Scores(1.0)), batch)

    passed = check_backend(lambda batch: None, read, blind_padding=True)
    for name, batch in cases():
        if not all(batch.visibility.shape):
            continue
        with _failing_case(name):
            _check_scale_and_dtype(attend, batch, case)
            compare(attend, batch, case)
            if case.device.type == "cpu":
                _check_hidden_key(attend, batch, case)
            if dropout and name == _DROPOUT_CASE:
                _check_dropout(attend, batch, case)
    return passed


@contextmanager
def _failing_case(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{name}: {type(error).__name__}: {error}") from error


def _check_scale_and_dtype(attend: AttentionPath, batch: Batch, case: Case) -> None:
    q, k, v = _random_inputs(batch, case)
    batch = batch.to(q.device)
    out = attend(q, k, v, batch, Scores(0.125))
    if out.dtype != q.dtype:
        raise AssertionError(f"the output has the dtype {out.dtype}, not {q.dtype} as q has")
    if not _close(attend(q * 4, k, v, batch, Scores(0.125 / 4)), out):
        raise AssertionError("the scores are not multiplied by `scores.scale`")


def _check_hidden_key(attend: AttentionPath, batch: Batch, case: Case) -> None:
    """Spoils each item's middle valid key, and compares the rows that do not see it."""
    valid = torch.tensor(batch.visibility.valid_keys)
    spoilt = valid & (valid.cumsum(1) == valid.sum(1, keepdim=True) // 2 + 1)
    sees_it = (lower(batch, "dense") & spoilt[:, None, None]).any(3, keepdim=True)
    q, k, v = _random_inputs(batch, case)
    expected = attend(q, k, v, batch, Scores(0.125)).masked_fill(sees_it, 0)
    for value in torch.nan, torch.inf:
        k, v = (each.masked_fill(spoilt[:, None, :, None], value) for each in (k, v))
        if not _close(attend(q, k, v, batch, Scores(0.125)).masked_fill(sees_it, 0), expected):
            raise AssertionError(f"{value} in a valid key reaches a row that does not see it")


def _check_dropout(attend: AttentionPath, batch: Batch, case: Case) -> None:
    def weights(dropout_p: float, seed: int) -> Array:
        scores = Scores(1.0, dropout_p=dropout_p, seed=seed)
        return _even_weights(partial(_by_slices, attend, batch, case, scores), batch)

    def global_state() -> torch.Tensor:
        states = [torch.get_rng_state()]
        if case.device.type != "cpu":
            states.append(torch.get_device_module(case.device).get_rng_state(case.device))
        return torch.cat(states)

    with torch.random.fork_rng(devices=[]):
        torch.rand(1, device="cpu")  # moves on from any state that the path itself has set
        before = global_state()
        found = weights(_DROPOUT_P, seed=1)
        if not torch.equal(global_state(), before):
            raise AssertionError("dropout touches the global generator")
    whole, kept = weights(0.0, seed=1), found != 0
    share = 1 - kept[whole != 0].mean()
    if abs(share - _DROPOUT_P) > 0.02:
        raise AssertionError(f"dropout_p={_DROPOUT_P} drops {share:.0%} of the weights")
    if not np.allclose(found, whole * kept / (1 - _DROPOUT_P), rtol=0.03, atol=0):
        raise AssertionError("dropout does not divide the other weights by 1 - dropout_p")
    if not np.array_equal(weights(_DROPOUT_P, seed=1) != 0, kept):
        raise AssertionError("the same seed drops other weights in a second call")
    if np.array_equal(weights(_DROPOUT_P, seed=2) != 0, kept):
        raise AssertionError("another seed drops the same weights")


def _random_inputs(batch: Batch, case: Case) -> list[torch.Tensor]:
    size, queries, keys = batch.visibility.shape
    random = np.random.default_rng(0)
    drawn = (random.normal(size=(size, 1, n, case.head_size)) for n in (queries, keys, keys))
    return [torch.from_numpy(each).to(case.device, case.dtype) for each in drawn]


def _close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return torch.allclose(found, expected, rtol=0.03, atol=0.03)  # as bfloat16 needs


def _by_slices(
    attend: AttentionPath, batch: Batch, case: Case, scores: Scores, *qkv: torch.Tensor
) -> torch.Tensor:
    """Takes one-hot values a usual head size at a time, since a kernel may limit that."""
    width = case.head_size
    q, k, v = (pad(each, (0, -each.shape[3] % width)).to(case.device, case.dtype) for each in qkv)
    q, k, batch = q[..., :width], k[..., :width], batch.to(q.device)
    parts = [attend(q, k, part, batch, scores) for part in torch.split(v, width, dim=3)]
    return torch.cat(parts, dim=3).float()


def _even_weights(attention: Callable[..., Any], batch: Batch) -> Array:
    """With equal scores and one-hot values, the output is the weights: [B, queries, keys]."""
    size, queries, keys = batch.visibility.shape
    width = max(1, keys)
    q, k = (torch.zeros(size, 1, length, width) for length in (queries, keys))
    v = torch.eye(keys, width).repeat(size, 1, 1, 1)
    return _on_host(attention(q, k, v))[:, 0, :, :keys]


def attended_keys(attention: Callable[..., Any], batch: Batch) -> Array:
    """The keys that get weight, as bool [B, queries, keys]: a `read` for `check_backend`.

    With equal scores and one-hot values, the output is the weights themselves.

    Args:
        attention: It is called as `attention(q, k, v)`, on torch's [B, H, L, D].
        batch: The batch that it was made for.

    >>> from perceive_graph.conformance import attended_keys
    >>> batch = pg.load("causal").bind(text=2)
    >>> attended_keys(pg.lower(batch, "attention"), batch).tolist()
    [[[True, False], [True, True]]]
    """
    weights = _even_weights(attention, batch)
    seen: Array = weights != 0
    even = seen / np.maximum(1, seen.sum(axis=2, keepdims=True))
    if not np.allclose(weights, even, rtol=0.02, atol=0):
        raise ValueError("equal scores did not give each visible key an equal share of the weight")
    return seen


def cases(whole_heads: bool = False) -> Iterator[tuple[str, Batch]]:
    """Fresh batches, the same ones each time, with a name that says what each is about.

    Each is narrowed to one kind of layer, and to one kind of head unless `whole_heads` is set.
    """
    for name in _SPECS:
        spec, random = _spec(name), np.random.default_rng(0)
        parts = 36 if name == "many key sets" else 4
        packed = _packed(spec, random, parts)
        batches = {
            "one item": _side_by_side(spec, random, 1, parts, 3, 1),
            "equal items": _side_by_side(spec, random, 2, parts, 3, 1),
            "padding": _side_by_side(spec, random, 3, parts, 5, 0.7),
            "packed": packed,
            "long": _side_by_side(spec, random, 2, 1, _LONG, 0.999),
            "rectangle": packed.select(*_rectangle(random, *packed.shape)),
            "last row": packed.select(slice(-1, None)),
            "no keys": packed.select(keys=slice(0, 0)),
        }
        kinds = [(layer, None if whole_heads else head) for layer, head in spec.definition.kinds]
        for shape, batch in batches.items():
            for layer, head in dict.fromkeys(kinds):
                label = ", ".join(filter(None, [name, shape, layer, head]))
                yield label, batch.layer(layer).head(head)


@cache
def _spec(name: str) -> Spec:
    return loads(_HEAD + _SPECS[name])


def _side_by_side(
    spec: Spec, random: np.random.Generator, size: int, parts: int, width: int, share: float
) -> Batch:
    head, tail, *middle = torch.from_numpy(random.random((parts + 2, size, width)) < share)
    marked = head & torch.from_numpy(random.random((size, width)) < 0.5)
    rank = list(torch.from_numpy(random.integers(-3, 4, (parts, size, width))))
    return spec.bind(head=head, part=middle, tail=tail, marked=marked, rank=rank)


def _packed(spec: Spec, random: np.random.Generator, parts: int) -> Batch:
    """Two documents to an item, with other boundaries in each item."""
    spans = [(0, 0), *((1, index) for index in range(parts)), (2, 0)]
    table = np.array([(*span, document) for document in range(2) for span in spans])
    picks = np.sort(random.integers(len(table), size=(3, 3 * len(table))))
    segment, index, document = torch.from_numpy(table[picks]).unbind(2)
    valid, marked = torch.from_numpy(random.random((2, *picks.shape)) < [[[0.85]], [[0.5]]])
    rank = torch.from_numpy(random.integers(-3, 4, picks.shape))
    marked = marked & valid & (segment == 0)
    return spec.bind_tokens(segment, index, valid, document, marked=marked, rank=rank)


def _rectangle(random: np.random.Generator, size: int, length: int) -> list[torch.Tensor]:
    """Rows in any order and some of the keys, with fillers on both sides."""
    rows = random.integers(-1, length, (size, length // 2))
    keys = np.sort(random.random((size, length)).argsort()[:, : 2 * length // 3])
    rows[0, 1] = keys[0, -2:] = -1
    return [torch.from_numpy(rows), torch.from_numpy(keys)]


def _on_host(array: Any) -> Array:
    return array.numpy(force=True) if isinstance(array, torch.Tensor) else np.asarray(array)


def _as_mask(result: Any, shape: tuple[int, ...]) -> Array:
    mask = _on_host(result)
    size, heads, queries, keys = shape
    plainest = (size, queries, keys) if heads == 1 else shape
    if mask.dtype != bool or mask.shape not in (shape, plainest):
        raise TypeError(f"expected bool {list(plainest)}, not {mask.dtype} {list(mask.shape)}")
    return mask.reshape(shape)
