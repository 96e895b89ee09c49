"""Gives each check its verdict."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from perceive_graph.compiler.checks.never import Never
from perceive_graph.compiler.checks.reaches import Reach
from perceive_graph.compiler.checks.verdicts import Result
from perceive_graph.compiler.ir.definition import Check, param_values, select_given
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.proof.flow import Flow

_SMALL_PARAM = 32
_MOST_THREADS = 4
_Task = TypeVar("_Task")
_Answer = TypeVar("_Answer")


def in_threads(solve: Callable[[_Task], _Answer], tasks: Sequence[_Task]) -> list[_Answer]:
    """z3 works without the interpreter's lock, and each question has a solver of its own."""
    threads = min(len(tasks), os.cpu_count() or 1, _MOST_THREADS)
    if threads < 2:
        return list(map(solve, tasks))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(solve, tasks))


def first_refuted(instance: Instance, checks: Sequence[Check]) -> Result | None:
    """A check that fails at the instance's params."""
    flow = Flow(instance.definition, instance.params)
    results = (_at_params(flow, check, True) for check in checks)
    return next((result for result in results if result.verdict == "refuted"), None)


def decide(flow: Flow, check: Check, wants_witness: bool = True) -> Result:
    """The verdict for every sequence, and every value of the params that the flow leaves open."""
    result = _at_params(flow, check, wants_witness)
    if result.verdict == "bounded" and flow.fixed:
        # A constant can hide the pattern that a proof for all values finds.
        general = _at_params(Flow(flow.definition, {}), check, False)
        return general if general.verdict == "proved" else result
    return result


def _at_params(flow: Flow, check: Check, wants_witness: bool) -> Result:
    small = {name: value for name, value in flow.fixed.items() if abs(value) <= _SMALL_PARAM}
    if check.claim == "reaches" and len(small) < len(flow.fixed):
        # This proof learns from example sequences, which open params let it keep short.
        general = _at_params(Flow(flow.definition, small), check, False)
        if general.verdict == "proved":
            return general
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
