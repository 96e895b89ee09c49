"""Masks, positions and attention, from labelled tensors, in Python and in generated modules.

Our time includes binding, and the peers start from the same tensors.
"""

import py_compile
from functools import cache, partial
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import perceive_graph as pg
from benchmarks.variants import FLAT, GENERATING, NESTED_OR_HEADS, TAIL, VARIANTS
from benchmarks.workloads import Task, Workload

LAYERS, HEADS, HEAD_SIZE = 8, 8, 64
_LONGEST_EAGER = 1000  # past this, a peer that is not compiled stands no chance


def draw(variant, length, count=4, size=2):
    rng = np.random.default_rng(length)
    return [VARIANTS[variant].draw(size, length, rng) for _ in range(count)]


def hand_written(variant, data, rows=slice(None), heads=None):
    size, length = data["valid"].shape
    head = torch.arange(heads or VARIANTS[variant].heads or 1)[:, None, None]
    items, columns = torch.arange(size)[:, None, None, None], torch.arange(length)
    return VARIANTS[variant].mask_mod(data)(items, head, columns[rows, None], columns)


def same_rows(data, ours, theirs):
    """Peers take no care of padding rows."""
    valid = data["valid"][:, None, -ours.shape[2] :, None]
    if not torch.equal(ours & valid, theirs & valid):
        raise AssertionError("the peer builds another mask")


def _compiled(function):
    """Compiled on first use, which a first call pays for."""

    @cache
    def made():
        torch.compiler.reset()
        return torch.compile(function, dynamic=False)

    return lambda data: made()(data)


def _python(variant, options):
    return lambda: SimpleNamespace(module=pg, bind=VARIANTS[variant].bind)


def _generated(variant, options):
    """The module is written and byte-compiled beforehand, as a committed one would be."""
    path = Path(options.scratch, f"{variant}.py")
    if not path.exists():
        pg.write_module(pg.load(VARIANTS[variant].source), path, labels=True, attention=True)
        py_compile.compile(str(path))

    return partial(_imported, variant, path)


@cache
def _imported(variant, path):
    found = spec_from_file_location(variant, path)
    module = module_from_spec(found)
    found.loader.exec_module(module)
    layer = VARIANTS[variant].layer
    names = "dense", "block_mask", "decode_mask", "attend"
    in_layer = {name: partial(getattr(module, name), layer=layer) for name in names}
    functions = SimpleNamespace(**in_layer, positions=module.positions)
    return SimpleNamespace(module=functions, bind=lambda data: module.bind(**data))


def _call(interface, function, heads=None):
    axis = {"heads": heads} if heads else {}
    return lambda data: getattr(interface().module, function)(interface().bind(data), **axis)


def dense(interface, variant, length, options):
    by_hand = partial(hand_written, variant)
    peers = {"broadcast torch": by_hand} if length <= _LONGEST_EAGER else {}
    peers["compiled torch"] = _compiled(by_hand)
    ours = _call(interface(variant, options), "dense", VARIANTS[variant].heads)
    return Task(ours, draw(variant, length), peers, same_rows, lambda: length**2)


def blocks(function, interface, variant, length, options):
    case = VARIANTS[variant]

    def by_hand(data):
        from torch.nn.attention.flex_attention import create_block_mask

        return create_block_mask(case.mask_mod(data), 2, case.heads, length, length, "cpu")

    def covers(data, ours, theirs):
        if function == "block_mask" and (theirs.to_dense() > ours.to_dense())[0].any():
            raise AssertionError("the peer lists a block that we do not")

    peers = {"create_block_mask": by_hand} if length <= _LONGEST_EAGER else {}
    peers["compiled create_block_mask"] = _compiled(by_hand)
    ours = _call(interface(variant, options), function, case.heads)
    return Task(ours, draw(variant, length), peers, covers, lambda: length**2)


def positions(interface, variant, length, options):
    def agree(data, ours, theirs):
        torch.testing.assert_close(ours[data["valid"]], theirs[data["valid"]])

    peers = {"cumsum": lambda data: data["valid"].cumsum(1) - 1}
    ours = _call(interface(variant, options), "positions")
    return Task(ours, draw(variant, length), peers, agree)


def decode_mask(interface, variant, length, options):
    peers = {"broadcast torch": partial(hand_written, variant, rows=slice(-1, None))}
    ours = _call(interface(variant, options), "decode_mask")
    return Task(ours, draw(variant, length), peers, same_rows)


def attention(interface, variant, length, options):
    made, batches = interface(variant, options), draw(variant, length, 2)
    inputs = [torch.randn(2, HEADS, length, HEAD_SIZE, requires_grad=True) for _ in range(3)]
    weights = torch.randn(2, HEADS, length, HEAD_SIZE)

    def layers(attend, data):
        grad = weights * data["valid"][:, None, :, None]
        for _ in range(LAYERS):
            gradients = torch.autograd.grad(attend(*inputs), inputs, grad)
        return gradients

    def ours(data):
        batch = made().bind(data)
        return layers(lambda q, k, v: made().module.attend(q, k, v, batch), data)

    def by_hand(data):
        return layers(partial(sdpa, attn_mask=hand_written(variant, data, heads=HEADS)), data)

    def agree(data, ours, theirs):
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)

    def pairs():
        return sum(hand_written(variant, data).count_nonzero() for data in batches).item()

    return Task(ours, batches, {"SDPA, dense mask": by_hand}, agree, pairs)


def key_cache(variant, length, options):
    """A prefill and `TAIL` steps of one item, through all the layers."""
    q, k, v = torch.randn(3, 1, HEADS, length, HEAD_SIZE)
    steps = [slice(0, length - TAIL), *(slice(at, at + 1) for at in range(length - TAIL, length))]

    def ours(data):
        cache, batch = pg.KeyCache(), VARIANTS[variant].bind(data)
        for new in steps:
            for layer in range(LAYERS):
                parts = q[:, :, new], k[:, :, new], v[:, :, new]
                out = cache.attend(*parts, batch, layer=layer, queries=new)
        return out

    def by_hand(data):
        caches = torch.zeros(LAYERS, 2, *k.shape)
        for new in steps:
            mask = hand_written(variant, data, new)[..., : new.stop]
            for keys, values in caches:
                keys[:, :, new], values[:, :, new] = k[:, :, new], v[:, :, new]
                out = sdpa(q[:, :, new], keys[:, :, : new.stop], values[:, :, : new.stop], mask)
        return out

    def agree(data, ours, theirs):
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)

    peers = {"SDPA, static cache": by_hand}
    return Task(ours, draw(variant, length, 2, 1), peers, agree, lambda: length**2)


def export(backend, variant, length, options):
    case = VARIANTS[variant]
    return Task(
        lambda data: pg.lower(case.bind(data), backend, heads=case.heads), draw(variant, length)
    )


def _through(name, interface, variants):
    each = partial(Workload, name, variants=tuple(variants))
    generating = [variant for variant in variants if variant in GENERATING]
    yield each("dense", partial(dense, interface), memory_power=2)
    yield each("block_mask", partial(blocks, "block_mask", interface), memory_power=2)
    if interface is _python:
        yield each("sparsity_map", partial(blocks, "sparsity_map", interface), memory_power=2)
    yield each("positions", partial(positions, interface))
    yield each("decode_mask", partial(decode_mask, interface), variants=generating)
    yield each("attend", partial(attention, interface), (100, 250))
    each = partial(Workload, name, variants=NESTED_OR_HEADS)
    yield each("dense, nested or heads", partial(dense, interface), memory_power=2)
    blocks_of = partial(blocks, "block_mask", interface)
    yield each("block_mask, nested or heads", blocks_of, memory_power=2)
    usual = 250 if interface is _python else 150  # a dense mask for each head is slow
    yield each("attend, nested or heads", partial(attention, interface), (100, usual))


WORKLOADS = [
    *_through("Python", _python, FLAT),
    Workload("Python", "KeyCache", key_cache, (100, 300), "1 x {:,}", GENERATING),
    *(
        Workload("Python", name, partial(export, name), (100, 4000), variants=NESTED_OR_HEADS)
        for name in ("cudnn", "magi", "splash")
    ),
    *_through("generated", _generated, FLAT[:3]),
]
