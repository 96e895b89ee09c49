"""Gives each check its verdict."""

from dataclasses import replace

from perceive_graph.compiler.checks.never import Never
from perceive_graph.compiler.checks.reaches import Reaches
from perceive_graph.compiler.checks.verdicts import Result
from perceive_graph.compiler.ir.definition import Check, param_values, select_given
from perceive_graph.compiler.proof.flow import Flow
from perceive_graph.compiler.solver.threads import in_worker

_SMALL_PARAM = 32


def decide(flow: Flow, check: Check, wants_witness: bool = True) -> Result:
    """The verdict for every sequence, and every value of the params that the flow leaves open."""
    return in_worker(lambda: _at_any_params(flow, check, wants_witness))


def _at_any_params(flow: Flow, check: Check, wants_witness: bool) -> Result:
    definition = flow.definition
    result = _at_params(flow, check, wants_witness)
    if result.verdict != "bounded":
        return result
    if flow.fixed:
        # A constant can hide the pattern that a proof for all values finds.
        general = _at_params(Flow(definition, {}), check, wants_witness=False)
        if general.verdict == "proved":
            return general
    defaults = {name: param.default for name, param in definition.params.items()}
    if defaults.keys() - flow.fixed.keys():
        # Products of open params can hide a failure that is plain at the params that masks use.
        usual = _at_params(Flow(definition, {**defaults, **flow.fixed}), check, wants_witness)
        if usual.verdict == "refuted":
            if usual.witness is None:
                return usual
            # Other params may have a shorter chain.
            return replace(usual, witness=replace(usual.witness, is_shortest=False))
    return result


def _at_params(flow: Flow, check: Check, wants_witness: bool) -> Result:
    small = {name: value for name, value in flow.fixed.items() if abs(value) <= _SMALL_PARAM}
    if check.claim == "reaches" and len(small) < len(flow.fixed):
        # This proof learns from example sequences, which open params let it keep short.
        general = _at_params(Flow(flow.definition, small), check, wants_witness=False)
        if general.verdict == "proved":
            return general
    values = param_values(flow.fixed)
    known = replace(
        check,
        sources=select_given(check.sources, values),
        targets=select_given(check.targets, values),
        via=None if check.via is None else select_given(check.via, values),
    )
    prover = Reaches(flow, known) if check.claim == "reaches" else Never(flow, known, wants_witness)
    return replace(prover.decide(), check=check)
