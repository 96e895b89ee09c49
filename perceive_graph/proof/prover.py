"""Gives each check its verdict."""

from dataclasses import replace

from perceive_graph.model import Check, param_values, select_given
from perceive_graph.proof.flow import Flow
from perceive_graph.proof.never import Never
from perceive_graph.proof.reach import Reach
from perceive_graph.proof.verdicts import Result


def decide(flow: Flow, check: Check, wants_witness: bool = True) -> Result:
    """The verdict for every sequence, and every value of the params that the flow leaves open."""
    values = param_values(flow.fixed)
    known = replace(
        check,
        sources=select_given(check.sources, values),
        targets=select_given(check.targets, values),
        via=check.via and select_given(check.via, values),
    )
    is_positive = check.claim == "reaches"
    result = (Reach(flow, known) if is_positive else Never(flow, known, wants_witness)).decide()
    return replace(result, check=check)
