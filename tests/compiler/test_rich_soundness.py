"""No false verdict on random specs with nesting, facts, heads and limited depth; and planted faults
in the parts of the prover that read those do not get past that test."""

from collections import Counter
from dataclasses import replace

import pytest

from perceive_graph.compiler.checks import reaches, stack
from perceive_graph.compiler.ir.definition import INDEX_FIELDS, Definition
from perceive_graph.compiler.ir.expr import Var, make
from perceive_graph.compiler.ir.facts import PairFact
from perceive_graph.compiler.proof import filling, geometry, symbolic
from perceive_graph.compiler.solver.solver import integer, sum_of
from tests.support.oracle import Oracle
from tests.support.rich_specs import RichSpec
from tests.support.soundness import outcomes, random_document, trial

SEEDS = [1, 2, 5, 6, 7, 10, 11, 12, 14, 15]
LAYOUTS = 30


class LinkedSpec(RichSpec):
    """With a broad rule and plain claims, so that more verdicts turn on long chains."""

    def __init__(self, seed):
        super().__init__(seed)
        links = ["query.pos - key.pos == 1", "0 < query.pos - key.pos <= 2", "key.pos < query.pos"]
        guard = f" if {self.rng.choice(self.layer_guards)}" if self.layer_guards else ""
        self.spec["rules"][2:] = [f"all sees all where {self.rng.choice(links)}{guard}"]

    def claim(self):
        rng = self.rng
        if rng.random() < 0.3:
            return super().claim()
        source, target = (rng.choice([*self.names, "all"]) for _ in range(2))
        if len(self.counts_around.get(source, ())) > 1 and rng.random() < 0.7:
            indices = rng.choice(["r, <j", "r, j-1", "j, r", "<r, j", "r, 1", "r, last"])
            source, target = f"{source}[r, j]", f"{rng.choice([source, 'all'])}[{indices}]"
        verb = rng.choice(["never reaches", "never reaches", "reaches", "reaches every"])
        within = rng.choice(["", *(f" within {count} layers" for count in (1, 2, 3))])
        apart = f"query.pos - key.pos {rng.choice(['>', '=='])} {rng.randint(0, 4)}"
        return f"{source} {verb} {target}{within} where {apart}"


def linked_outcomes(seed):
    return outcomes(LinkedSpec(seed))


def test_verdicts_agree_with_the_oracle():
    totals = Counter()
    for seed in SEEDS:
        verdicts, false = trial(seed, linked_outcomes)
        assert false == []
        totals.update(verdicts)
    assert min(totals["proved"], totals["refuted"]) > 15
    assert totals["bounded"] <= 0.05 * totals.total()


def solver_admits_real_sequences(seed):
    """Proofs rest on this: whatever is said of a real sequence's tokens has a solution."""
    generator = RichSpec(seed)
    definition = generator.load().definition
    sequence = symbolic.SymbolicSequence(definition, {})
    for params, tokens, spans in (random_document(generator) for _ in range(3)):
        lasts = Oracle(generator.spec, **params).lasts(spans)
        said = [(sequence.params[name], value) for name, value in params.items()]
        said += [(geometry.TOTAL, len(tokens))]
        said += [(sum_of(sequence.geometry.spans.values()), len(spans))]
        with sequence.assuming():
            for pos in generator.rng.sample(range(len(tokens)), min(4, len(tokens))):
                real, token = tokens[pos], sequence.some_token([tokens[pos].segment])
                labels = [(each.segment, each.index) for each in tokens]
                fields = {"pos": pos, "offset": labels[:pos].count(labels[pos]), **real.fields}
                fields |= zip(INDEX_FIELDS, real.indices, strict=False)
                said += [(sequence.field(name, token), value) for name, value in fields.items()]
                said += [(f"(len {token.span})", labels.count(labels[pos]))]
                for depth in range(len(definition.blocks_around[real.segment])):
                    last = lasts(real.segment, real.indices[:depth])
                    said += [(f"(last-{depth} {token.span})", last)]
            if not sequence.solver.maybe(*(f"(= {t} {integer(value)})" for t, value in said)):
                return False
    return True


def test_the_solver_admits_real_sequences():
    assert [seed for seed in range(LAYOUTS) if not solver_admits_real_sequences(seed)] == []


def give_inner_blocks_one_round(patch):
    count = geometry.Geometry.count
    patch(
        geometry.Geometry,
        "count",
        lambda self, unit, indices: "1" if unit.around else count(self, unit, indices),
    )


def take_fields_for_constant(patch):
    def constant(segments):
        return [
            PairFact((each.name,), make("==", Var("key", fact.field), Var("query", fact.field)))
            for each in segments
            for fact in each.facts
        ]

    patch(symbolic, "pair_facts", constant)


def leave_other_tokens_at_zero(patch):
    patch(filling, "has_facts", lambda _: False)


def follow_only_the_first_head(patch):
    clauses = Definition.clauses_given
    patch(
        Definition,
        "clauses_given",
        lambda self, params, layer, head=None: clauses(
            self, params, layer, head or next(iter(self.heads), None)
        ),
    )


def lose_a_layer(patch):
    takes_layer = stack.SymbolicStack._takes_layer

    def above_the_lowest(self, query, key, kind):
        above = f"(> {key.level} 0)" if self.is_limited else "true"
        return f"(and {takes_layer(self, query, key, kind)} {above})"

    patch(stack.SymbolicStack, "_takes_layer", above_the_lowest)


def weaken_reaches(patch, **changes):
    start = reaches.Reaches.__init__
    patch(
        reaches.Reaches,
        "__init__",
        lambda self, flow, check: start(self, flow, replace(check, **changes)),
    )


def take_one_target_for_every(patch):
    weaken_reaches(patch, every=False)


def let_reaches_ignore_the_depth(patch):
    weaken_reaches(patch, within=None)


@pytest.mark.parametrize("plant", [give_inner_blocks_one_round, take_fields_for_constant])
def test_a_fault_in_the_solvers_facts_loses_a_real_sequence(plant, monkeypatch):
    plant(monkeypatch.setattr)
    assert not all(map(solver_admits_real_sequences, range(LAYOUTS)))


@pytest.mark.parametrize(
    ("plant", "seed"),
    [
        (leave_other_tokens_at_zero, 5),
        (follow_only_the_first_head, 2),
        (lose_a_layer, 2),
        (take_one_target_for_every, 14),
        (let_reaches_ignore_the_depth, 5),
    ],
)
def test_a_planted_fault_is_caught(plant, seed, monkeypatch):
    plant(monkeypatch.setattr)
    assert trial(seed, linked_outcomes)[1]
