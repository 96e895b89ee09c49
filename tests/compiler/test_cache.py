import copy
from collections import Counter
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import perceive_graph as pg
from perceive_graph import KeyCache
from tests.compiler.test_liveness import bind, random_case, random_item


def oracle_mask(oracle, items, kind):
    width = max(map(len, items))
    mask = torch.zeros(len(items), 1, width, width, dtype=torch.bool)
    for own, item in zip(mask, items, strict=True):
        valid = torch.tensor([token.valid for token in item])
        own[0, : len(item), : len(item)] = torch.tensor(oracle.mask(item, kind)) & valid[:, None]
    return mask


@pytest.mark.parametrize("bound_ahead", [False, True])
def test_the_cache_gives_the_rows_of_a_full_pass_for_random_specs(bound_ahead):
    compared = refused = 0
    for seed in range(90):
        spec, oracle, rng = random_case(f"cache {seed}")
        items = [random_item(oracle, rng, documents=3) for _ in range(2)]
        if not all(any(t.valid for t in item) for item in items):
            continue
        width, layer = max(map(len, items)), rng.randrange(3)
        masks = [oracle_mask(oracle, items, kind) for kind in oracle.layers or [None]]
        mask, in_any_layer = masks[layer % len(masks)], torch.stack(masks).any(dim=0)
        q, k, v = torch.randn(3, 2, 1, width, 4, dtype=torch.float64)
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
        cache, start, whole = KeyCache(), 0, bind(spec, items)
        for stop in range(1, width + 1):
            if stop < width and rng.random() > (0.9 if bound_ahead else 0.5):
                continue
            new = slice(start, stop)
            step = partial(
                cache.attend, *(x[:, :, new] for x in (q, k, v)), layer=layer, queries=new
            )
            if in_any_layer[..., :stop, stop:].any():
                with pytest.raises(pg.BindError, match="sees a token of a later step"):
                    step(whole)
                refused += 1
            else:
                out = step(whole if bound_ahead else bind(spec, [item[:stop] for item in items]))
                assert_close(out, expected[:, :, new])
                start, compared = stop, compared + 1
    assert refused > 100
    assert compared > 300


@pytest.mark.parametrize("bound_ahead", [False, True])
def test_the_cache_of_a_window_stays_small(bound_ahead):
    spec, cache = pg.load("attention_sinks", window=8, sinks=2), KeyCache()
    q, k, v = torch.randn(3, 1, 1, 150, 4)
    expected = pg.attend(q, k, v, whole := spec.bind(text=150))
    for at in range(150):
        batch, new = whole if bound_ahead else spec.bind(text=at + 1), slice(at, at + 1)
        out = cache.attend(*(x[:, :, new] for x in (q, k, v)), batch, layer=0, queries=new)
        assert_close(out, expected[:, :, at, None])
        assert cache.nbytes <= 2 * (10 + 32) * 4 * 4


def test_later_tokens_in_the_batch_may_turn_out_otherwise():
    """The first guess would make the thought dead, and the steps that come true need it."""
    spec, cache = pg.load("compressed_thoughts"), KeyCache()
    guess = spec.bind(question=1, thought=[45], summary=[1], answer=20)
    true = spec.bind(question=1, thought=[66], summary=[1], answer=0)
    q, k, v = torch.randn(3, 1, 1, 68, 4)
    expected = pg.attend(q, k, v, true)
    for at in range(68):
        new, batch = slice(at, at + 1), guess if at < 43 else true
        out = cache.attend(*(x[:, :, new] for x in (q, k, v)), batch, layer=0, queries=new)
        assert_close(out, expected[:, :, new])


def test_the_cache_refuses_steps_that_would_be_wrong():
    spec, cache, x = pg.load("prefix_lm"), KeyCache(), torch.randn(1, 1, 2, 4)
    cache.attend(x, x, x, spec.bind(prefix=2, suffix=0), layer=0)
    with pytest.raises(pg.BindError, match="token 0 sees a token of a later step"):
        cache.attend(x, x, x, spec.bind(prefix=4, suffix=0), layer=0)
    for suffix in 1, 3:
        with pytest.raises(pg.BindError, match="a step must hold those that come next"):
            cache.attend(x, x, x, spec.bind(prefix=2, suffix=suffix), layer=0)
    with pytest.raises(pg.BindError, match="token 0 sees a token of a later step"):
        KeyCache().attend(x, x, x, spec.bind(prefix=4, suffix=1), layer=0, queries=slice(2))


def test_a_spec_whose_blocks_see_ahead_runs_block_by_block():
    spec = pg.loads(
        "layout: [{repeat: any, of: [frame: 20]}]\nrules: ['frame[i] sees frame[i-1], frame[i]']"
    )
    q, k, v = torch.randn(3, 1, 2, 100, 4)
    frame = torch.arange(100) // 20
    mask = (frame[:, None] == frame) | (frame[:, None] == frame + 1)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
    cache = KeyCache()
    for count in range(1, 6):
        new = slice(20 * count - 20, 20 * count)
        out = cache.attend(
            *(x[:, :, new] for x in (q, k, v)), spec.bind(frame=[20] * count), layer=0
        )
        assert_close(out, expected[:, :, new])
        assert cache.columns(0) == [list(range(100)[new])]


TEXT = """
params: {window: 4}
layers: [near, far]
layout: [{mix: [user: {tags: [shared]}, bot]}]
rules:
  - all sees user.shared causally if far
  - all sees all causally where key.pos > query.pos - window
"""


def conversation(text=TEXT, length=7, params=(), **changes):
    labels = {
        "segment": [0, 0, 0, 1, 1, 1, 1],
        "index": [0, 0, 0, 0, 0, 0, 0],
        "valid": [0, 1, 1, 1, 1, 1, 1],
        "document": [0] * 7,
        "shared": [0, 1, 0, 0, 0, 0, 0],
    }
    columns = {name: torch.tensor([each])[:, :length] for name, each in (labels | changes).items()}
    return pg.loads(text, **dict(params)).bind_tokens(**columns)


def token(heads=2, width=4, **options):
    return torch.full((1, heads, 1, width), torch.nan, **options)


DISAGREEMENTS = {
    "another spec": lambda: {"batch": conversation(TEXT.replace("user.shared", "user"))},
    "the params": lambda: {"batch": conversation(params={"window": 9})},
    "padding of column 0": lambda: {"batch": conversation(valid=[1, 1, 0, 1, 1, 1, 1])},
    "segment of column 3": lambda: {"batch": conversation(segment=[0, 0, 0, 0, 1, 1, 1])},
    "span index of column 5": lambda: {"batch": conversation(index=[0, 0, 0, 0, 0, 1, 1])},
    "document of column 3": lambda: {"batch": conversation(document=[0, 0, 0, 1, 1, 1, 1])},
    "'shared' of column 2": lambda: {"batch": conversation(shared=[0, 1, 1, 0, 0, 0, 0])},
    "has only 5": lambda: {"batch": conversation(length=5)},
    "not a rectangle": lambda: {"batch": conversation().select(keys=slice(3, None))},
    "those that come next": lambda: {"queries": slice(5, 6)},
    "the layer's number": lambda: {"layer": "far"},
    "'k' has 1 head": lambda: {"k": token(heads=1), "v": token(heads=1)},
    "'v' has 2 head.s. of size 1": lambda: {"v": token(width=1)},
    "'k' has .*float64": lambda: {name: token(dtype=torch.float64) for name in "qkv"},
    "'k' has .*on meta": lambda: {name: token(device="meta") for name in "qkv"},
    "'k' must be a tensor": lambda: {"k": None},
    "head sizes differ": lambda: {"q": token(width=8)},
    "unknown attention path": lambda: {"backend": "spda"},
    "'scale' must be": lambda: {"scale": torch.inf},
    "'bias' must broadcast": lambda: {"bias": torch.zeros(3)},
}


@pytest.mark.parametrize("message", DISAGREEMENTS)
def test_a_step_that_disagrees_is_refused_and_changes_nothing(message):
    cache, x = KeyCache(), torch.randn(1, 2, 7, 4)
    cache.attend(*[x[:, :, :6]] * 3, conversation(length=6), layer=1)
    before = cache.columns(1)
    step = {"q": token(), "k": token(), "v": token(), "batch": conversation(), "layer": 1}
    with pytest.raises(pg.BindError, match=message):
        cache.attend(**step | DISAGREEMENTS[message]())
    assert cache.columns(1) == before
    out = cache.attend(*[x[:, :, 6:]] * 3, conversation(), layer=1)  # the spec is loaded again
    assert_close(out, pg.attend(x, x, x, conversation(), layer=1)[:, :, 6:])


def test_an_edge_that_is_cut_in_a_later_layer_is_refused_in_the_first():
    spec = pg.loads("layout: [text]\nlayers: [one, two]\nrules: [text sees text if two]")
    cache, x = KeyCache(), torch.randn(1, 1, 2, 4)
    with pytest.raises(pg.BindError, match="sees a token of a later step"):
        cache.attend(x, x, x, spec.bind(text=4), layer=0, queries=slice(2))
    assert cache.nbytes == 0


def test_labels_that_were_changed_in_place_are_refused():
    spec, cache, x = pg.load("causal"), KeyCache(), torch.randn(1, 1, 3, 4)
    valid = torch.tensor([[False, True, True, True]])
    cache.attend(x, x, x, spec.bind(text=valid), layer=0, queries=slice(3))
    valid[0, :2] = torch.tensor([True, False])
    with pytest.raises(pg.BindError, match="padding of column 0"):
        cache.attend(*[x[:, :, :1]] * 3, spec.bind(text=valid), layer=0)


def test_after_reordering_the_batch_must_follow():
    spec, cache, x = pg.load("causal"), KeyCache(), torch.randn(2, 1, 4, 4)
    valid = pg.from_lengths([4, 2], padding="left")
    cache.attend(*[x[:, :, :3]] * 3, spec.bind(text=valid[:, :3]), layer=0)
    for items in torch.tensor([0, 2]), torch.tensor([True, False]), [1, 0]:
        with pytest.raises(pg.BindError, match="'items'"):
            cache.reorder(items)
    cache.reorder(torch.tensor([1, 0]))
    x, swapped = x.flip(0), spec.bind(text=valid.flip(0))
    with pytest.raises(pg.BindError, match="disagree on the padding"):
        cache.attend(*[x[:, :, 3:]] * 3, spec.bind(text=valid), layer=0)
    out = cache.attend(*[x[:, :, 3:]] * 3, swapped, layer=0)
    assert_close(out, pg.attend(x, x, x, swapped)[:, :, 3:])


@pytest.mark.parametrize("compiled", [False, True])
def test_softcap_bias_and_sinks_follow_the_keys_that_are_held(compiled):
    valid = pg.from_lengths([60, 45], padding="left")
    batch, cache = pg.load("attention_sinks", window=5, sinks=2).bind(text=valid), KeyCache()
    q, (k, v) = torch.randn(2, 4, 60, 8), torch.randn(2, 2, 2, 60, 8)
    bias, options = torch.randn(4, 60, 60), {"softcap": 1.5, "sinks": torch.randn(4)}
    expected = pg.attend(q, k, v, batch, bias=bias, **options)

    def step(q, k, v, bias, new):
        return cache.attend(
            q * 2, k, v, batch, layer=0, queries=new, bias=bias, scale=32**-0.5, **options
        )

    if compiled:
        step = torch.compile(step, backend="aot_eager")
    for new in torch.arange(60).split([30, *[1] * 30]):
        out = step(q[:, :, new], k[:, :, new], v[:, :, new], bias[:, new], new)
        assert_close(out, expected[:, :, new])
    assert len(cache.columns(0)[0]) < 30


def test_a_prefill_in_inference_mode_goes_on_outside_it_under_autocast():
    spec, cache, x = pg.load("causal"), KeyCache(), torch.randn(1, 1, 4, 8)
    with torch.autocast("cpu", torch.bfloat16):
        with torch.inference_mode():
            cache.attend(*[x[:, :, :3]] * 3, spec.bind(text=3), layer=0)
        out = cache.attend(*[x[:, :, 3:]] * 3, spec.bind(text=4), layer=0)
        assert_close(out, pg.attend(x, x, x, spec.bind(text=4))[:, :, 3:])
    assert cache._layers[0].stores[0].keys.dtype == torch.bfloat16


class Traffic(TorchDispatchMode):
    """Counts uploads, and notes the largest new tensor. A read back from `meta` would raise."""

    def __init__(self):
        super().__init__()
        self.uploads, self.largest = Counter(), 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        given = [each for each in tree_leaves((arguments, options)) if torch.is_tensor(each)]
        made = [each for each in tree_leaves(result) if torch.is_tensor(each) and each.is_meta]
        if made and any(each.is_cpu and each.ndim for each in given):
            self.uploads[operator] += 1
        known = {each.untyped_storage()._cdata for each in given}
        fresh = [each.numel() for each in made if each.untyped_storage()._cdata not in known]
        self.largest = max(self.largest, *fresh, 0)
        return result


def test_a_ragged_step_on_an_accelerator_uploads_once_and_copies_no_keys():
    valid = pg.from_lengths([1010, 700, 300], padding="left")
    valid[2, 1001:] = False  # this item has finished
    spec, cache = pg.load("causal"), KeyCache()

    def step(new):
        q, k = (torch.empty(3, n, new.stop - new.start, 64, device="meta").half() for n in (8, 2))
        batch = spec.bind(text=valid[:, : new.stop])
        with Traffic() as traffic:
            for layer in range(4):
                cache.attend(q, k, k, batch, layer=layer)
        return traffic

    step(slice(0, 1000))
    steps = [step(slice(at, at + 1)) for at in range(1000, 1005)]
    # The places to write to travel only when the items that take part change.
    assert [traffic.uploads.total() for traffic in steps] == [2, 2, 1, 1, 1]
    assert max(traffic.largest for traffic in steps) < cache._layers[0].stores[0].keys.numel() / 10


def test_a_deep_copy_goes_its_own_way():
    spec, cache, x = pg.load("causal"), KeyCache(), torch.randn(1, 1, 5, 4)
    for new in slice(0, 3), slice(3, 4):
        cache.attend(*[x[:, :, new]] * 3, spec.bind(text=new.stop), layer=0)
    for fork in copy.deepcopy(cache), cache:
        x[:, :, 4] = torch.randn(4)
        out = fork.attend(*[x[:, :, 4:]] * 3, spec.bind(text=5), layer=0)
        assert_close(out, pg.attend(x, x, x, spec.bind(text=5))[:, :, 4:])
