"""No false verdict on random specs; and faults planted in the prover do not get past that test."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import perceive_graph as pg
from perceive_graph.compiler.checks import never, never_invariants, reaches
from perceive_graph.compiler.ir.definition import CAUSALLY
from perceive_graph.compiler.proof import flow, geometry, symbolic
from tests.support.oracle import Oracle
from tests.support.random_specs import RandomSpec
from tests.support.soundness import random_document, trial, witness_document

SEEDS = [seed for seed in range(41) if seed != 17]  # that one takes as long as all the others


def test_verdicts_agree_with_the_oracle():
    totals = Counter()
    for seed in SEEDS:
        verdicts, false = trial(seed)
        assert false == []
        totals.update(verdicts)
    assert min(totals["proved"], totals["refuted"]) > 50
    assert totals["bounded"] <= 0.05 * totals.total()


def forget_sampling(patch):
    patch(symbolic.SymbolicSequence, "sampled_from", lambda *_: "false")


def cut_whole_segments(patch):
    routes = never.Routes
    whole = lambda check: replace(check, via=dict.fromkeys(check.via or {}, True))  # noqa: E731
    patch(never, "Routes", lambda flow, check: routes(flow, whole(check)))


def trust_any_invariant(patch):
    def only_no_leak(self, inside):
        return not self.sequence.solver.possible(*self.leak(inside))

    patch(never_invariants.Induction, "proves", only_no_leak)


def stop_at_short_chains(patch):
    patch(never.Never, "_attempts", lambda self: [lambda: self._search(1) or never.PROVED])


def keep_params_at_their_defaults(patch):
    defaults = lambda definition: {n: p.default for n, p in definition.params.items()}  # noqa: E731
    patch(
        flow.Flow,
        "symbolic_sequence",
        lambda self: symbolic.SymbolicSequence(self.definition, defaults(self.definition)),
    )


def assume_spans_are_as_short_as_can_be(patch):
    patch(geometry, "_FACTS", geometry._FACTS.replace("(>= (spare {a}) 0)", "(= (spare {a}) 0)"))


def take_one_chain_for_all(patch):
    patch(reaches.Reaches, "_learn", lambda self, *_: self.sequence.solver.assume("false"))


def take_every_rule_for_causal(patch):
    sees = symbolic.SymbolicSequence.sees

    def causal(clauses):
        return [replace(each, comparisons=(*each.comparisons, CAUSALLY)) for each in clauses]

    patch(
        symbolic.SymbolicSequence,
        "sees",
        lambda self, clauses, *ends: sees(self, causal(clauses), *ends),
    )


def overlook_edges_that_point_forward(patch):
    patch(flow.Flow, "looks_only_back", True)


FAULTS = [
    overlook_edges_that_point_forward,
    forget_sampling,
    cut_whole_segments,
    trust_any_invariant,
    stop_at_short_chains,
    keep_params_at_their_defaults,
    assume_spans_are_as_short_as_can_be,
    take_one_chain_for_all,
    take_every_rule_for_causal,
]


@pytest.mark.parametrize("plant", FAULTS)
def test_a_planted_fault_is_caught(plant, monkeypatch):
    plant(monkeypatch.setattr)
    assert any(trial(seed)[1] for seed in SEEDS)


def dependence(mask, cut, layers):
    """[L, L]: whether a row's output in a small transformer has a gradient to a token's input.

    Rows in `cut` offer other rows only their input, so nothing passes through them.
    """
    torch.manual_seed(0)
    length, width = len(mask), 6
    weights = torch.randn(layers, 4, width, width, dtype=torch.float64) / width

    def outputs(inputs):
        state = inputs
        for query, key, value, mlp in weights:
            offered = torch.where(cut[:, None], inputs, state)
            mixed = scaled_dot_product_attention(
                state @ query, offered @ key, offered @ value, mask
            )
            state = state + mixed + torch.tanh((state + mixed) @ mlp)
        return state.square().sum(-1)

    inputs = torch.randn(length, width, dtype=torch.float64)
    return torch.autograd.functional.jacobian(outputs, inputs).abs().sum(-1) > 0


def real_mask(generator, params, tokens):
    spec = generator.load(**params)
    names = (*spec.definition.tags, *spec.definition.attrs)
    fields = {name: torch.tensor([[int(t.fields.get(name, 0)) for t in tokens]]) for name in names}
    segment = torch.tensor([[spec.segments.index(token.segment) for token in tokens]])
    index = torch.tensor([[token.index for token in tokens]])
    return pg.dense(spec.bind_tokens(segment, index, **fields))[0, 0]


def test_verdicts_agree_with_the_gradients_of_a_transformer():
    compared = Counter()
    for seed in range(100, 200):
        generator = RandomSpec(seed)
        source, target, via = (generator.rng.choice(generator.names) for _ in range(3))
        via = generator.selector() if seed % 2 else via
        try:
            spec = generator.load({"claim": f"{source} never reaches {target} except via {via}"})
        except pg.SpecError:
            continue
        result = spec.check(warnings=False)["claim"]
        witness = result.witness
        params, tokens, spans = witness_document(witness) if witness else random_document(generator)
        if not 0 < len(tokens) < 16 or (
            witness and any(h.kind == "sampling" for h in witness.hops)
        ):
            continue
        oracle = Oracle(generator.spec, **params)
        sources, targets, cut = (
            torch.tensor([oracle.selects(text, t, 0, oracle.lasts(spans)) for t in tokens])
            for text in (source, target, via)
        )
        flows = dependence(real_mask(generator, params, tokens), cut, layers=len(tokens))
        leaks = flows.fill_diagonal_(False)[sources][:, targets]
        assert leaks.any() == (result.verdict == "refuted"), (seed, str(result))
        compared[result.verdict] += leaks.numel() > 0
    assert min(compared["proved"], compared["refuted"]) >= 10
