import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import perceive_graph as pg
from tests.support.oracle import Oracle
from tests.support.random_specs import RandomSpec
from tests.support.soundness import load_with_claims, witness_document

PROMPT = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]])
VISUAL = torch.tensor([[0, 1, 1, 0], [1, 1, 0, 0]])
LOOK, THINK, ANSWER = 6, 7, 10


@pytest.fixture(scope="module")
def batch():
    spec = pg.load("perceive_deliberate", pairs=2)
    return spec.bind(prompt=PROMPT, visual=VISUAL, question=2, answer=2)


def named(audit):
    return [(m.kind, m.query, m.key, m.count) for m in audit.mismatches]


def test_the_right_mask_passes_in_every_form(batch):
    mask = pg.dense(batch)
    forms = [mask, mask[:, 0], mask.long(), mask.expand(-1, 3, -1, -1), mask.numpy()]
    forms += [
        pg.dense(batch, dtype=torch.float16),
        mask.float().log(),
        pg.block_mask(batch, block_size=4),
    ]
    assert all(pg.audit(batch, form).ok for form in [*forms, lambda b, h, q, k: mask[b, 0, q, k]])


def test_an_extra_edge_is_named_with_the_check_that_it_breaks(batch):
    mask = pg.dense(batch)
    mask[1, 0, ANSWER:, LOOK] = True
    audit = pg.audit(batch, mask)
    assert named(audit) == [("extra", "answer", "look", 2)]
    assert audit.mismatches[0].example == (1, ANSWER, LOOK)
    assert list(audit.broken) == ["bottleneck"]
    rules = [hop.rule and hop.rule.text for hop in audit.broken["bottleneck"].witness.hops]
    assert rules == [None, "look[0] sees prompt"]


def test_a_missing_edge_breaks_a_positive_check(batch):
    mask = pg.dense(batch)
    mask[..., ANSWER:, THINK:ANSWER:2] = False
    audit = pg.audit(batch, mask)
    assert (named(audit), list(audit.broken)) == ([("missing", "answer", "think", 8)], ["grounded"])


def test_a_leak_through_visible_padding_is_followed(batch):
    mask = pg.dense(batch)
    mask[1, 0, ANSWER, 3] = True
    audit = pg.audit(batch, mask)
    assert (named(audit), list(audit.broken)) == (
        [("extra", "answer", "padding", 1)],
        ["bottleneck"],
    )


def test_one_leaking_head_is_enough(batch):
    mask = pg.dense(batch).repeat(1, 4, 1, 1)
    mask[0, 2, 0, 1] = True
    assert list(pg.audit(batch, mask).broken) == ["no_future"]


def test_block_lists_count_even_where_the_mask_mod_is_right(batch):
    block_mask = create_block_mask(lambda b, h, q, k: q >= 0, 2, 1, 12, 12, "cpu", BLOCK_SIZE=4)
    block_mask.mask_mod = pg.block_mask(batch).mask_mod
    assert "no_future" in pg.audit(batch, block_mask).broken


def test_packed_documents_that_see_each_other():
    zeros = torch.zeros(1, 5, dtype=torch.long)
    batch = pg.load("causal").bind_tokens(zeros, document=torch.tensor([[0, 0, 0, 1, 1]]))
    audit = pg.audit(batch, lambda b, h, q, k: q >= k)
    assert named(audit) == [("extra", "text", "another document", 6)]


def test_masks_that_cannot_be_read(batch):
    mask = pg.dense(batch)
    for bad, message in (
        (mask.float(), "hides nothing"),
        (mask[..., 1:], "shape"),
        (mask * 2, "0 and 1"),
    ):
        with pytest.raises(pg.BindError, match=message):
            pg.audit(batch, bad)


@pytest.mark.parametrize("seed", range(200, 212))
def test_broken_checks_agree_with_the_oracle(seed):
    """The mask of a spec with more rules is audited against the claims that hold with none."""
    generator = RandomSpec(seed, kinds=("single", "repeat"))
    loose, claims = load_with_claims(generator)
    claims = {name: text for name, text in claims.items() if " never " in text}
    rules, generator.spec["rules"] = generator.spec["rules"], []
    claims = {n: claims[n] for n, r in generator.load(claims).check().items() if not r.witness}
    for name, result in loose.check(warnings=False).items():
        if name in claims and result.witness:
            params, tokens, spans = witness_document(result.witness)
            oracle = Oracle({**generator.spec, "rules": rules}, **params)
            spec = generator.load(claims, **params)
            batch = spec.bind_tokens(
                torch.tensor([[spec.segments.index(token.segment) for token in tokens]]),
                torch.tensor([[token.index for token in tokens]]),
                **{
                    field: torch.tensor([[int(token.fields.get(field, 0)) for token in tokens]])
                    for field in (*spec.definition.tags, *spec.definition.attrs)
                },
            )
            audit = pg.audit(batch, torch.tensor(oracle.mask(tokens)))
            assert name in audit.broken
            assert set(audit.broken) == oracle.violations(claims, tokens, spans)


def test_the_last_round_counts_even_where_its_span_is_empty():
    spec = pg.loads("""
    layout: [{repeat: any, of: [a: 1, b]}]
    rules: [all sees all causally]
    checks: {last: "a never sees b[last]"}
    """)
    batch = spec.bind_tokens(torch.tensor([[0, 1, 0]]))
    assert not pg.audit(batch, torch.ones(3, 3, dtype=torch.bool)).broken
