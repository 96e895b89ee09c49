import pytest
import torch
from torch.testing import assert_close

import perceive_graph as pg
from perceive_graph.compiler.analysis.example import example
from perceive_graph.compiler.language.inheritance import bundled
from perceive_graph.distributed import Shard, split_rows
from tests.support import ranks
from tests.support.processes import results_of_two_ranks

SMALL = {"window": 100, "chunk": 150, "height": 30, "width": 30, "block": 200}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """What each of two processes got from every job."""
    return results_of_two_ranks("tests.support.ranks", tmp_path_factory.mktemp("ranks"))


def of(results, *job):
    for own in results:
        assert not isinstance(own[job], str), own[job]
    return [own[job] for own in results]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_data_parallel_training_equals_one_process(results, wrapper):
    for found in of(results, wrapper):
        assert_close(found, ranks.alone("ragged")[1])


@pytest.mark.parametrize(
    ("wrapper", "name"), [*(("ddp", name) for name in ranks.BATCHES), ("fsdp", "ragged")]
)
def test_context_parallel_training_equals_one_process(results, wrapper, name):
    for found in of(results, wrapper, name):
        assert_close(found, ranks.alone(name))


@pytest.mark.parametrize(
    ("kind", "wrapper", "sharded"),
    [
        ("llama", "ddp", False),
        ("llama", "fsdp", False),
        ("gemma3_text", "fsdp", True),
        ("qwen2.5-vl", "ddp", True),
        ("qwen3-vl", "ddp", True),
    ],
)
def test_hugging_face_models_train_as_on_one_process(results, kind, wrapper, sharded):
    loss, gradients = ranks.pretrained_steps(kind)
    found = of(results, kind, wrapper, sharded)
    for own_loss, own_gradients in found:
        assert_close(own_loss if sharded else (found[0][0] + found[1][0]) / 2, loss)
        assert_close(own_gradients, gradients, atol=1e-4, rtol=1e-3)


def test_mixed_precision_under_fsdp(results):
    model, inputs = ranks.pretrained("llama")
    model(**inputs).loss.backward()
    expected = torch.cat([each.flatten() for each in ranks.gradients(model).values()])
    for own in of(results, "mixed precision"):
        found = torch.cat([each.flatten() for each in own.values()])
        assert (found - expected).norm() < 0.1 * expected.norm()


def test_each_rank_builds_only_its_own_rows(results):
    whole = pg.dense(ranks.look_think())
    for columns, mask, block_lengths in of(results, "own mask"):
        assert mask.shape[2:] == block_lengths == (17, 33)
        assert torch.equal(mask, whole[:, :, columns] & (columns >= 0)[:, None])


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (("different batches",), "rank 1 and rank 0 differ in their batch"),
        (("different tokens",), "differ in their input_ids"),
        (("wrong length",), "must hold this rank's rows, 17 tokens"),
    ],
)
def test_every_rank_refuses(results, job, message):
    for own in results:
        assert "BindError" in own[job]
        assert message in own[job]


def test_a_shard_needs_a_process_group():
    with pytest.raises(pg.BindError, match="init_process_group"):
        Shard(ranks.look_think())


def imbalance(batch, rows):
    pattern = batch.instance.definition.layers or [None]
    heads = len(batch.instance.definition.heads) or None
    seen = sum(pg.dense(batch, layer=kind, heads=heads).sum(dim=(1, 3)) for kind in pattern)
    work = ((seen * batch.valid).sum(dim=0)[rows] * (rows >= 0)).sum(dim=1)
    return work.max() / work.double().mean()


# In `feature_pool` one row does all the work.
@pytest.mark.parametrize("name", sorted(set(bundled()) - {"feature_pool"}))
def test_work_is_balanced_by_visible_pairs(name):
    spec = pg.load(name)
    spec = spec.with_params(**{param: SMALL[param] for param in spec.params if param in SMALL})
    # Lone roots. In a deeper tree the exits are out of order, and the work is only estimated.
    in_order = ",".join(map(str, range(333)))
    words = [f"enter={in_order}", f"exit={in_order}"] if name == "draft_tree" else []
    batch = spec.bind_tokens(**example(spec.instance, words, 333).labels())
    for count in 2, 3, 8:
        rows = split_rows(batch, count)
        assert rows.shape == (count, -(-batch.shape[1] // count))
        assert rows[rows >= 0].sort().values.tolist() == list(range(batch.shape[1]))
        assert imbalance(batch, rows) < 1.1


def test_a_few_heavy_rows_are_spread_and_padding_costs_nothing():
    spec = pg.loads("layout: [a, b: 16]\nrules: [b sees a]")
    batch = spec.bind(a=pg.from_lengths([1000, 700]))
    assert imbalance(batch, split_rows(batch, 4)) < 1.05
    batch = pg.load("causal").bind(text=pg.from_lengths([400], 1600))
    assert imbalance(batch, split_rows(batch, 4)) < 1.05


def test_the_work_of_every_kind_of_head_counts():
    spec = pg.loads("{layout: [a, b], heads: [x: 1, y: 3], rules: [a sees a if x, b sees b if y]}")
    batch = spec.bind(a=500, b=100)
    assert imbalance(batch, split_rows(batch, 4)) < 1.05


def test_keys_that_a_band_hides_are_no_work():
    spec = pg.loads(
        "{layout: [a: {attrs: [end]}], rules: [a sees a causally where key.end >= query.pos]}"
    )
    # A trunk of 200, a branch of 200, and then 400 leaves that see only the trunk.
    end = torch.cat([torch.tensor([799, 399]).repeat_interleave(200), torch.arange(400, 800)])
    batch = spec.bind(a=800, end=end[None])
    assert imbalance(batch, split_rows(batch, 3)) < 1.04


def test_causal_rows_go_in_two_runs_to_a_rank():
    rows = split_rows(pg.load("causal").bind(text=8), 2)
    assert rows.tolist() == [[0, 1, 6, 7], [2, 3, 4, 5]]
    assert split_rows(pg.load("causal").bind(text=0), 2).shape == (2, 0)
