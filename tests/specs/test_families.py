"""Each family against its authors' builder, or against a direct predicate where there is none.

A peer gives the mask of one document without padding. Ours must equal it on every document of
padded and packed rows.
"""

import itertools
import random
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from attn_gym.masks import block_diffusion, flamingo, jetspec, natten, prefix_lm, shared_prefix
from attn_gym.masks.sliding_window import generate_sliding_window
from torch.nn.attention.flex_attention import create_mask
from transformers import PreTrainedConfig, masking_utils
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.rt_detr.modeling_rt_detr import get_contrastive_denoising_training_group

import perceive_graph as pg
from perceive_graph.compiler.language.inheritance import bundled as library
from tests.support.labelled import labels_of, packed_items
from tests.support.oracle import Oracle, bundled

load = cache(pg.load)
CONFIG = PreTrainedConfig(sliding_window=3, attention_chunk_size=3, attn_implementation="eager")


def built(create, length, valid=None, **options):
    """One of transformers' builders, as a boolean mask."""
    embeds = torch.zeros(1 if valid is None else len(valid), length, 1)
    return create(CONFIG, embeds, valid, None, **options)[:, 0] == 0


def from_mask_mod(mask_mod, queries, keys=None):
    return create_mask(mask_mod, 1, 1, queries, queries if keys is None else keys, "cpu")[0, 0]


def direct(sees):
    return lambda doc: torch.tensor([[bool(sees(q, k)) for k in doc] for q in doc])


def count(doc, segment):
    return sum(token.segment == segment for token in doc)


def spans(doc):
    return [list(span) for _, span in itertools.groupby(doc, lambda t: (t.segment, t.index))]


def same_span(q, k):
    return (q.segment, q.index) == (k.segment, k.index)


def by_blocks(block_of):
    def peer(doc):
        blocks = torch.tensor([[block_of(token) for token in doc]])
        return built(masking_utils.create_causal_mask, len(doc), block_sequence_ids=blocks)[0]

    return peer


def gemma(kind):
    def peer(doc):
        blocks = torch.tensor([[t.indices[0] if t.segment == "image" else -1 for t in doc]])
        arguments = CONFIG, torch.zeros(1, len(doc), 1), None, None, None, blocks
        return modeling_gemma3.create_masks_for_vision_model(*arguments)[kind][0, 0] == 0

    return peer


def branches(doc):
    lengths = [0, count(doc, "prompt"), *(len(s) for s in spans(doc) if s[0].segment == "branch")]
    offsets = torch.tensor(lengths).cumsum(0)
    mask_mod = shared_prefix.generate_shared_prefix_mask_mod(offsets, offsets[1:] * 0)
    return from_mask_mod(mask_mod, len(doc))


def sinks(q, k):
    return k.pos <= q.pos and (q.pos - k.pos < 3 or k.pos < 2)


def bagel(q, k):
    if same_span(q, k):
        return q.segment != "text" or k.pos <= q.pos
    return k.pos < q.pos and k.segment != "noised"


def octo(q, k):
    if k.segment == "task" or q.segment == "task":
        return k.segment == "task"
    return k.index <= q.index and (k.segment == "observation" or q.segment == "readout")


def dflash(q, k):
    if q.segment == "context":
        return q is k
    return same_span(q, k) or (k.segment == "context" and k.pos < q.anchor)


def gist(q, k):
    return k.pos <= q.pos and (q.segment, k.segment) != ("output", "prompt")


def private(segment, reader):
    def sees(q, k):
        may = k.segment != segment or (q.segment in (segment, reader) and q.index == k.index)
        return may and k.pos <= q.pos

    return direct(sees)


def dialogue(q, k):
    turn, pair = q.indices[:2]
    key = k.segment, *k.indices[:2]
    if q.segment == "look":
        return q is k or key in [
            ("image", turn, 0),
            ("question", turn, 0),
            ("think", turn, pair - 1),
        ]
    if q.segment == "think":
        return q is k or key in [("question", turn, 0), ("look", turn, pair)]
    if q.segment == "image":
        return k.pos <= q.pos and key == ("image", turn, 0)
    is_read = k.segment in ("question", "answer") or (q.segment, k.segment) == ("answer", "think")
    return k.pos <= q.pos and is_read


def tool_chat(doc):
    """A user's message hides all the results before it."""
    mask = torch.ones(len(doc), len(doc), dtype=torch.bool).tril()
    for message in (token for token in doc if token.segment == "user"):
        mask[message.pos :, [t.pos for t in doc[: message.pos] if t.segment == "tool"]] = False
    return mask


def cameras(q, k):
    return k.segment == "task" or (q.segment != "task" and q.index - k.index in (0, 1))


def multiverse(doc):
    """Branches with no merge between them are hidden from each other."""
    mask = torch.ones(len(doc), len(doc), dtype=torch.bool).tril()
    for segment, run in itertools.groupby(doc, lambda token: token.segment):
        for k, q in itertools.combinations(run, 2):
            mask[q.pos, k.pos] = segment != "branch" or q.indices == k.indices
    return mask


def transformers_builder(create):
    return lambda doc: built(create, len(doc))[0]


def gym(generate):
    return lambda doc: from_mask_mod(generate(doc), len(doc))


PI0_BLOCKS = {"images": 0, "language": 0, "state": 1, "actions": 2}
CAUSAL = transformers_builder(masking_utils.create_causal_mask)
PEERS = [
    ("causal", {}, None, CAUSAL),
    (
        "sliding_window",
        {"window": 3},
        None,
        transformers_builder(masking_utils.create_sliding_window_causal_mask),
    ),
    ("sliding_window", {"window": 2}, None, gym(lambda doc: generate_sliding_window(1))),
    ("attention_sinks", {"window": 3, "sinks": 2}, None, direct(sinks)),
    ("chunked", {"chunk": 3}, 2, transformers_builder(masking_utils.create_chunked_causal_mask)),
    ("chunked", {"chunk": 3}, 3, CAUSAL),
    ("prefix_lm", {}, None, by_blocks(lambda token: 0 if token.segment == "prefix" else -1)),
    (
        "prefix_lm",
        {},
        None,
        gym(lambda doc: prefix_lm.generate_prefix_lm_mask(count(doc, "prefix"))),
    ),
    ("block_causal", {}, None, by_blocks(lambda token: PI0_BLOCKS[token.segment])),
    ("bidirectional_images", {"window": 3}, 4, gemma("sliding_attention")),
    ("bidirectional_images", {"window": 3}, 5, gemma("full_attention")),
    ("noised_splits", {}, None, direct(bagel)),
    ("readouts", {}, None, direct(octo)),
    ("anchored_drafts", {"block": 2}, None, direct(dflash)),
    ("gist", {}, None, direct(gist)),
    ("compressed_thoughts", {}, None, private("thought", "summary")),
    ("helper_images", {}, None, private("helper", "latent")),
    ("shared_prefix", {}, None, branches),
    ("perceive_dialogue", {"pairs": 2}, None, direct(dialogue)),
    ("tool_chat", {}, None, tool_chat),
    ("multi_camera", {"window": 2}, None, direct(cameras)),
    ("parallel_paths", {}, None, multiverse),
]


@pytest.mark.parametrize("name", library())
def test_every_check_is_proved(name):
    spec = load(name)
    report = spec.check(warnings=False)
    assert spec.doc
    assert {result.verdict for result in report.results} == {"proved"}


@pytest.mark.parametrize(("name", "params", "layer", "peer"), PEERS, ids=[p[0] for p in PEERS])
def test_padded_and_packed_rows_equal_the_peer(name, params, layer, peer):
    oracle = Oracle(bundled(name), **params)
    items = packed_items(oracle, random.Random(name), size=8, longest=6)
    found = pg.dense(load(name, **params).bind_tokens(**labels_of(oracle, items)), layer=layer)
    for tokens, mask in zip(items, found[:, 0], strict=True):
        valid = [view for view in oracle.views(tokens) if view.valid]
        expected = torch.zeros_like(mask)
        for _, document in itertools.groupby(valid, lambda token: token.document):
            document = list(document)
            columns = torch.tensor([token.column for token in document])
            expected[columns[:, None], columns] = peer(document)
        rows = [token.column for token in valid]
        assert torch.equal(mask[rows], expected[rows])


@pytest.mark.parametrize(
    ("name", "params", "create"),
    [
        ("causal", {}, masking_utils.create_causal_mask),
        ("sliding_window", {"window": 3}, masking_utils.create_sliding_window_causal_mask),
        ("chunked", {"chunk": 3}, masking_utils.create_chunked_causal_mask),
    ],
)
@pytest.mark.parametrize("padding", ["left", "right"])
def test_equals_transformers_own_padding(name, params, create, padding):
    valid = pg.from_lengths([11, 7, 6, 1], padding=padding)
    found = pg.dense(load(name, **params).bind(text=valid), layer=0)[:, 0]
    assert torch.equal(found[valid], built(create, 11, valid)[valid])


def scattered(name, documents, rng, **params):
    """Documents, each a dict of label lists, packed into one row with padding anywhere."""
    labels = {
        key: torch.tensor([[v for doc in documents for v in doc[key]]]) for key in documents[0]
    }
    lengths = [len(doc["segment"]) for doc in documents]
    labels["document"] = pg.documents(cu_seqlens=[0, *itertools.accumulate(lengths)])
    columns = sorted(rng.sample(range(sum(lengths) + 5), sum(lengths)))
    labels["valid"] = torch.ones(1, len(columns), dtype=torch.long)
    for key, values in labels.items():
        labels[key] = torch.full(
            (1, len(columns) + 5, *values.shape[2:]), 0 if key == "valid" else -1
        )
        labels[key][:, columns] = values
    batch = load(name, **params).bind_tokens(**labels)
    rows = pg.dense(batch)[0, 0, columns]
    assert rows.sum() == rows[:, columns].sum(), "a valid row sees padding"
    return SimpleNamespace(mask=rows[:, columns], ids=pg.positions(batch)[..., 0, columns].tolist())


@pytest.mark.parametrize("block", [1, 2, 4])
def test_block_diffusion_equals_attn_gym(block):
    lengths = [3 * block, block, 2 * block]
    documents = [{"segment": [0] * n + [1] * n} for n in lengths]
    found = scattered("block_diffusion", documents, random.Random(block), block=block)
    generate = block_diffusion.generate_block_diffusion_mask
    expected = [from_mask_mod(generate(n, block), 2 * n) for n in lengths]
    assert torch.equal(found.mask, torch.block_diag(*expected))
    assert found.ids == [at for n in lengths for at in [*range(n)] * 2]


@pytest.mark.parametrize("seed", range(4))
def test_media_cross_attention_equals_attn_gym(seed):
    rng = random.Random(seed)
    texts = [[rng.randint(1, 3) for _ in range(rng.randint(2, 4))] for _ in range(2)]
    documents, expected = [], []
    for lengths in texts:
        documents.append({"segment": [s for n in lengths for s in [0, 0] + [1] * n][2:]})
        ends = torch.tensor(lengths).cumsum(0)
        mask_mod = flamingo.generate_vision_cross_attention_mask_mod(ends.unfold(0, 2, 1), 2)
        expected.append(from_mask_mod(mask_mod, sum(lengths), 2 * len(lengths) - 2))
    mask = scattered("media_cross_attention", documents, rng).mask
    is_text = torch.tensor([s for document in documents for s in document["segment"]]) == 1
    assert torch.equal(mask[is_text][:, ~is_text], torch.block_diag(*expected))
    assert mask.sum() == sum(each.sum() for each in expected)


def test_streaming_heads_equal_causal_heads_and_heads_with_sinks():
    valid = pg.from_lengths([11, 7], padding="left")
    found = pg.dense(load("streaming_heads", window=3, sinks=2).bind(text=valid), heads=8)
    for masks, keep in zip(found, valid, strict=True):
        doc = [SimpleNamespace(pos=pos) for pos in range(keep.sum())]
        expected = [CAUSAL(doc), *[direct(sinks)(doc)] * 3] * 2
        assert torch.equal(masks[:, keep][:, :, keep], torch.stack(expected))
        assert not masks[:, keep][:, :, ~keep].any()


@pytest.mark.parametrize("seed", range(4))
def test_a_prefix_tree_equals_a_run_for_each_rollout(seed):
    rng = random.Random(seed)
    documents, expected, ids = [], [], []
    for _ in range(2):
        rollouts = [tuple(rng.choices("aab", k=rng.randint(1, 6))) for _ in range(6)]
        nodes = sorted({each[: n + 1] for each in rollouts for n in range(len(each))})
        is_prefix = torch.tensor([[q[: len(k)] == k for k in nodes] for q in nodes])
        depth = [len(node) - 1 for node in nodes]
        end = [int(below.nonzero().max()) for below in is_prefix.T]
        documents.append({"segment": [0] * len(nodes), "end": end, "depth": depth})
        expected.append(is_prefix)
        ids += depth
    found = scattered("prefix_tree", documents, rng)
    assert torch.equal(found.mask, torch.block_diag(*expected))
    assert found.ids == ids


@pytest.mark.parametrize(
    ("enter", "leave"),
    [
        pytest.param([0, 1, 5, 2], [7, 4, 6, 3], id="one clock"),
        pytest.param([0, 1, 3, 2], [3, 1, 2, 0], id="preorder and postorder"),
        pytest.param([0, 1, 3, 2], [3, 2, 3, 2], id="closed"),
        pytest.param([0, 1, 3, 2], [4, 3, 4, 3], id="half-open"),
    ],
)
def test_a_draft_tree_takes_any_depth_first_numbering(enter, leave):
    labels = {"segment": [1] * 4, "enter": enter, "exit": leave, "depth": [0, 1, 1, 2]}
    found = scattered("draft_tree", [labels], random.Random(0))
    assert torch.equal(found.mask, jetspec.build_tree_ancestor_matrix([-1, 0, 0, 1], "cpu").bool())
    with pytest.raises(pg.BindError, match="tree"):
        scattered(
            "draft_tree", [{key: each[::-1] for key, each in labels.items()}], random.Random(0)
        )


def tree_labels(prefix, parents):
    clock, fields = itertools.count(), {}

    def visit(node, depth):
        enter = next(clock)
        for child in [child for child, parent in enumerate(parents) if parent == node]:
            visit(child, depth + 1)
        fields[node] = 1, enter, next(clock), depth

    visit(0, 0)
    rows = [(0, 0, 0, 0)] * prefix + [fields[node] for node in range(len(parents))]
    return dict(zip(["segment", "enter", "exit", "depth"], zip(*rows, strict=True), strict=True))


@pytest.mark.parametrize("seed", range(4))
def test_draft_trees_equal_attn_gym(seed):
    rng = random.Random(seed)
    documents, expected = [], []
    for prefix, nodes in (rng.randint(0, 4), 9), (3, rng.randint(1, 6)):
        parents = [-1, *(rng.randrange(node) for node in range(1, nodes))]
        documents.append(tree_labels(prefix, parents))
        ancestors = jetspec.build_tree_ancestor_matrix(parents, "cpu")
        mask_mod = jetspec.generate_jetspec_tree_causal_mask_mod(prefix, ancestors)
        expected.append(torch.ones(prefix + nodes, prefix + nodes).tril().bool())
        expected[-1][prefix:] = from_mask_mod(mask_mod, nodes, prefix + nodes)
    found = scattered("draft_tree", documents, rng)
    assert torch.equal(found.mask, torch.block_diag(*expected))
    assert found.ids == (found.mask.sum(dim=1) - 1).tolist(), "each path is a plain causal run"


def test_denoising_groups_equal_rt_detr():
    documents, expected = [], []
    for boxes, matching in (1, 3), (2, 4), (3, 1):
        targets = [{"class_labels": torch.zeros(boxes).long(), "boxes": torch.rand(boxes, 4)}]
        embed = torch.nn.Embedding(3, 2)
        *_, mask, meta = get_contrastive_denoising_training_group(targets, 2, matching, embed, 6)
        index = [group for group in range(meta["dn_num_group"]) for _ in range(2 * boxes)]
        documents.append(
            {"segment": [0] * len(index) + [1] * matching, "index": index + [0] * matching}
        )
        expected.append(mask == 0)
    found = scattered("denoising_groups", documents, random.Random(0))
    assert torch.equal(found.mask, torch.block_diag(*expected))


@pytest.mark.parametrize(("side", "kernel"), [(3, 3), (6, 3), (7, 5), (4, 1)])
def test_neighbourhoods_equal_attn_gym(side, kernel):
    grid = {"height": side, "width": side, "kernel": kernel}
    found = scattered(
        "neighbourhood", [{"segment": [0] * side**2}] * 2, random.Random(side), **grid
    )
    expected = from_mask_mod(natten.generate_natten(side, side, kernel, kernel), side**2)
    assert torch.equal(found.mask, torch.block_diag(expected, expected))


@pytest.mark.parametrize(("height", "width", "kernel"), [(3, 7, 3), (6, 4, 3), (5, 4, 2)])
def test_every_patch_has_as_many_neighbours(height, width, kernel):
    batch = load("neighbourhood", height=height, width=width, kernel=kernel).bind()
    assert pg.dense(batch).sum(dim=-1).unique().tolist() == [kernel**2]
    grid = torch.cartesian_prod(torch.arange(height), torch.arange(width))
    assert torch.equal(pg.positions(batch)[:, 0].T, grid)


@pytest.mark.parametrize(
    ("name", "labels", "expected"),
    [
        ("prefix_lm", {"segment": [0, 0, 1, 1]}, [1, 2, 3, 4]),
        ("prefix_lm", {"segment": [1, 1]}, [1, 2]),
        ("block_causal", {"segment": [0, 0, 1, 2, 3]}, [0, 1, 2, 3, 4]),
        ("noised_splits", {"segment": [0, 0, 2, 2, 1, 1, 0]}, [0, 1, 2, 2, 2, 2, 3]),
        ("shared_prefix", {"segment": [0, 0, 1, 1, 1], "index": [0, 0, 0, 0, 1]}, [0, 1, 2, 3, 2]),
        (
            "parallel_paths",
            {
                "segment": [0, 1, 1, 1, 1, 2, 1, 1, 1, 2],
                "index": [[0, 0]] * 4 + [[0, 1], [0, 0], [1, 0], [1, 1], [1, 1], [1, 0]],
            },
            [0, 1, 2, 3, 1, 4, 5, 5, 6, 7],
        ),
        (
            "anchored_drafts",
            {"segment": [0] + [1] * 16, "anchor": [0] + [5] * 16},
            [0, *range(5, 21)],
        ),
    ],
)
def test_positions(name, labels, expected):
    assert scattered(name, [labels] * 2, random.Random(0)).ids == expected * 2
