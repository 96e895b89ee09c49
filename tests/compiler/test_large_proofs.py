"""Long chains, large witnesses, and checks that run out of steps."""

import pytest

import perceive_graph as pg
from perceive_graph.compiler.checks import never
from perceive_graph.compiler.proof import flow
from perceive_graph.compiler.solver.solver import Solver, Undecided
from tests.support.soundness import trial


def test_a_chain_through_many_nested_segments_is_found():
    names = [f"s{number}" for number in range(60)]
    rules = [f"s{number + 1}[t] sees s{number}[t]" for number in range(59)]
    spec = pg.loads(str({"layout": [{"repeat": "any", "of": names}], "rules": rules}))
    (result,) = spec.check("s59 never reaches s0").values()
    assert [token.segment for token in result.witness.chain] == names[::-1]
    assert result.witness.replayed
    assert result.witness.is_shortest


def test_chains_from_examples_agree_with_the_oracle(monkeypatch):
    monkeypatch.setattr(never, "_LONG_CHAIN", 0)
    assert [false for seed in range(8) for false in trial(seed)[1]] == []


def test_a_witness_of_countless_empty_rounds_is_not_laid_out():
    inner = {"repeat": "any", "of": ["a"]}
    layout = [{"repeat": "any", "of": [inner]}]
    spec = pg.loads(str({"layout": layout, "rules": ["a[1000000000] sees a[0]"]}))
    (result,) = spec.check("a never sees a").values()
    assert [token.index for token in result.witness.chain] == [1_000_000_000, 0]
    assert not result.witness.replayed


def test_a_solver_that_has_spent_its_steps_rules_nothing_out():
    solver = Solver(most_steps=1)
    unknown = solver.fresh()
    assert not solver.maybe(f"(< 0 {unknown} 1)")
    assert solver.maybe(f"(< 0 {unknown} 1)")
    with pytest.raises(Undecided):
        solver.possible(f"(< 0 {unknown} 1)")


@pytest.mark.parametrize("steps", [0, 3_000])
def test_running_out_of_steps_gives_no_false_verdict(steps, monkeypatch):
    monkeypatch.setattr(flow, "_STEPS_PER_SOLVER", steps)
    trials = [trial(seed) for seed in range(4)]
    assert [each for _, false in trials for each in false] == []
    assert any("bounded" in verdicts for verdicts, _ in trials)
