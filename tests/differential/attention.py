"""Holds an attention path, with its gradients, to the definition under the oracle's mask."""

from functools import partial
from typing import NamedTuple

import torch

import perceive_graph as pg
from perceive_graph.backends.triton import attention as triton
from tests.differential.tensors import assert_close, in_float64, normal, results, some_of
from tests.support.accelerator import FLASH_FORWARD, Computing, on_accelerator

NARROW = torch.float32, torch.float32, torch.float32, torch.float16, torch.bfloat16
_MOST_REVEALED_KEYS = 48


class Takes(NamedTuple):
    """What a path is documented to take. A refusal of any of it is a failure."""

    dtypes: tuple = (torch.float64, torch.float64, *NARROW)
    options: tuple = ("scale", "softcap", "bias", "sinks", "dropout_p", "wild key")
    heads: tuple = ((1, 1), (2, 2), (2, 1), (4, 2), (3, 1), (6, 2))  # of q, and of k and v
    head_sizes: tuple = ((4, 4), (8, 8), (16, 16), (5, 3), (16, 24), (40, 16), (64, 64))
    strides: tuple = ("plain", "plain", "heads inside", "heads inside", "by feature", "wider")
    chance: float = 0.3  # of each option; a path with few cases needs them to meet more often


def by_definition(q, k, v, mask, scale=None, softcap=None, bias=None, sinks=None, kept=1):
    """`mask` is bool [B, heads or 1, queries, keys]. `kept` multiplies weights, as dropout does."""
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    weights = scores.exp() * mask  # no score here comes near the 709 that would overflow
    total = weights.sum(dim=3, keepdim=True)
    if sinks is not None:
        total = total + sinks.exp()[:, None, None]
    return (weights / total.where(total > 0, 1) * kept) @ v


def head_counts(case, choices):
    """Those counts of query heads and key heads that give each of the spec's kinds a head."""
    if not case.has_all_heads:
        return choices
    kinds = set(case.oracle.heads)
    return [pair for pair in (*choices, (4, 2)) if set(case.kinds_of_heads(pair[0])) == kinds]


def random_call(rng, case, shape, takes):
    """The tensors and the other options of a call, for a mask of this shape."""
    size, queries, keys = shape
    dtype = rng.choice(takes.dtypes)
    heads, key_heads = rng.choice(head_counts(case, takes.heads))
    width, value_width = rng.choice(takes.head_sizes)
    chosen = [name for name in takes.options if rng.random() < takes.chance]
    tensors = {
        "q": normal((size, heads, queries, width), dtype),
        "k": normal((size, key_heads, keys, width), dtype),
        "v": normal((size, key_heads, keys, value_width), dtype),
    }
    if "bias" in chosen:
        sizes = [rng.choice([1, full, full]) for full in (size, heads, queries, keys)]
        tensors["bias"] = normal(sizes, rng.choice([dtype, torch.float32]))
        if rng.random() < 0.3:  # as when a model's own mask comes as a bias
            tensors["bias"][torch.rand(sizes) < 0.3] = -torch.inf
    if "sinks" in chosen:
        tensors["sinks"] = normal((heads,), rng.choice([dtype, torch.float32]))
    options = {}
    if "scale" in chosen:
        options["scale"] = rng.choice([2, 0.5, -1, 0]) * width**-0.5
    if "softcap" in chosen:
        options["softcap"] = rng.choice([0.5, 2.0, 50.0])
    return tensors, options


def _mostly_with_all_heads(case, rng):
    return case.with_all_heads() if case.oracle.heads and rng.random() < 0.85 else case


def check_path(name, takes, case, rng):
    case = _mostly_with_all_heads(case, rng)
    if rng.random() < 0.5:
        attend = partial(pg.attend, batch=case.batch, backend=name, **case.view)
    else:
        attend = partial(pg.lower(case.batch, "attention", **case.view), backend=name)
    check_attend(attend, takes, case, rng)
    if rng.random() < 0.15:  # what the batch keeps from one call must not mislead the next
        check_attend(attend, takes, case, rng)


def check_on_a_map(name, takes, case, rng):
    """The Triton kernel's own function, on a map of the caller's."""
    block = tuple(rng.choices([16, 32, 48], k=2))
    case = _mostly_with_all_heads(case, rng)

    def attend(q, k, v, **options):
        sparsity = pg.sparsity_map(case.cut, block, heads=q.shape[1])
        return triton.attention(q, k, v, sparsity=sparsity, **options)

    check_attend(attend, takes._replace(options=("scale",)), case, rng)


def check_on_accelerator(name, takes, case, rng):
    """The branches that a GPU takes, on a device that only pretends to be one.

    A case counts for "hybrid" only if FlashAttention's stand-in ran.
    """
    device, case = Computing(), _mostly_with_all_heads(case, rng)

    def attend(**arguments):
        tensors = {key: each for key, each in arguments.items() if torch.is_tensor(each)}

        def on_device(*moved):
            given = arguments | dict(zip(tensors, moved, strict=True))
            return pg.attend(**given, batch=case.cut, backend=name)

        return on_accelerator(on_device, device)(*tensors.values())

    # There only padding is sure to stay hidden, and the device has no generator for dropout.
    options = tuple(each for each in takes.options if each not in ("wild key", "dropout_p"))
    check_attend(attend, takes._replace(options=options), case, rng)
    return name != "hybrid" or device.done[FLASH_FORWARD] > 0


def check_attend(attend, takes, case, rng):
    tensors, options = random_call(rng, case, case.mask.shape, takes)
    by_head, dtype = case.masks_by_head(tensors["q"].shape[1]), tensors["q"].dtype
    mask = torch.from_numpy(by_head & case.valid_rows[:, None, :, None])
    attend, define = partial(attend, **options), partial(by_definition, mask=mask, **options)
    rows, keys = (torch.from_numpy(v)[:, None, :, None] for v in (case.valid_rows, case.valid_keys))
    twist = rng.choice(["dropout_p", "wild key"]) if rng.random() < takes.chance + 0.1 else None
    can_reveal = dtype.itemsize >= 4 and 0 < mask.shape[3] <= _MOST_REVEALED_KEYS
    if twist == "dropout_p" and twist in takes.options and can_reveal:
        attend, kept = _with_dropout(attend, tensors, mask, rng)
        define = partial(define, kept=kept)
    grad = normal((*tensors["q"].shape[:3], tensors["v"].shape[3]), dtype)
    learned = some_of(tensors, rng)
    expected = results(define, in_float64(tensors), grad, learned)

    in_padding = rng.choice([1.0, torch.nan, torch.nan, torch.inf])
    for name, valid in ("q", rows), ("k", keys), ("v", keys):
        tensors[name] = _strided(tensors[name].where(valid, in_padding), rng.choice(takes.strides))
    compared = torch.tensor(True)
    if twist == "wild key" and twist in takes.options and mask.numel():
        compared = ~_spoil_a_key(tensors, mask, rng)[..., None]
        expected = {
            name: expected[name].where(compared, 0) for name in expected.keys() & {"out", "q"}
        }
    grad = _strided(grad.where(rows, in_padding), rng.choice(takes.strides))
    found = results(attend, tensors, grad, learned)
    assert found["out"].dtype == dtype
    assert not found["out"].masked_select(~mask.any(3, keepdim=True)).any(), "a row is not 0"
    found |= {name: found[name].where(compared, 0) for name in found.keys() & {"out", "q"}}
    assert_close(found, expected, dtype)


def _with_dropout(attend, tensors, mask, rng):
    """Gives v a feature for each key, so that the output shows which weights were dropped."""
    share, seed, v = rng.choice([0.2, 0.7]), rng.randrange(2**32), tensors["v"]
    keys = v.shape[2]
    tensors["v"] = torch.cat([v, torch.eye(keys).to(v).expand(*v.shape[:2], -1, -1)], dim=3)

    def with_dropout(**inputs):
        torch.default_generator.manual_seed(seed)
        return attend(**inputs, dropout_p=share)

    is_kept = with_dropout(**tensors)[..., -keys:] != 0
    has_weight = mask & (tensors.get("bias", torch.tensor(0)) > -torch.inf)
    pairs = int(has_weight.expand_as(is_kept).sum())
    assert abs(is_kept.sum() - pairs * (1 - share)) <= 4 * pairs**0.5, "another share is dropped"
    return with_dropout, is_kept.double() / (1 - share)


def _spoil_a_key(tensors, mask, rng):
    """Puts a wild number into one token of k or v. Gives the rows that see it, by head."""
    item, key, name = rng.randrange(len(mask)), rng.randrange(mask.shape[3]), rng.choice("kv")
    largest = torch.finfo(tensors[name].dtype).max
    tensors[name][item, -1, key] = rng.choice([torch.nan, torch.inf, -torch.inf, largest])
    return mask[..., key] & (torch.arange(len(mask)) == item)[:, None, None]


def _strided(tensor, form):
    """The same values, stored as models do, by feature, or within a wider tensor."""
    if form == "heads inside":
        return tensor.transpose(1, 2).contiguous().transpose(1, 2)
    if form == "by feature":
        return tensor.mT.contiguous().mT
    if form == "wider":
        return torch.nn.functional.pad(tensor, (1, 2), value=torch.nan)[..., 1:-2]
    return tensor
