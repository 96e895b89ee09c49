"""Which values of its params a generated module may accept, since it has no prover of its own."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from perceive_graph.compiler.checks.decide import decide
from perceive_graph.compiler.checks.verdicts import Result
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.proof.decoding import forward_rule
from perceive_graph.compiler.proof.flow import Flow
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.errors import SpecError

Pins = Mapping[str, int]


class FailedCheckError(SpecError):
    """A check fails, so nothing is generated."""


class Coverage(NamedTuple):
    pinned: Pins  # the params that take one value only
    results: list[Result]  # true for all values of the others; none is of a check under `breaks`
    decodable: Pins | None  # the values that decoding needs beyond those; None if none will do
    not_decodable: str


def cover(spec: Spec) -> Coverage:
    """Flags that the caller fixed stay fixed. Any other param is free if all proofs survive that.

    The library decides an unproved check again for each set of values that it binds. So while
    one is unproved all params are pinned, and that decision is made here.
    """
    definition = spec.definition
    report = spec.check(warnings=False).values()
    as_loaded = [result for result in report if not result.check.broken_on_purpose]
    _refuse(spec, [each for each in report if each.check.broken_on_purpose and each.fails()])
    _refuse(spec, [result for result in as_loaded if result.verdict == "refuted"])
    decided = {frozenset(spec.fixed): as_loaded}

    def results(pinned: Pins) -> list[Result]:
        if frozenset(pinned) not in decided:
            flow = Flow(definition, pinned)
            decided[frozenset(pinned)] = [decide(flow, each.check) for each in as_loaded]
        return decided[frozenset(pinned)]

    def is_proved(pinned: Pins) -> bool:
        return all(result.verdict == "proved" for result in results(pinned))

    flags = {
        name: spec.params[name] for name in spec.params if isinstance(spec.fixed.get(name), bool)
    }
    pinned = _fewest_pins(flags, spec.params, is_proved)
    _refuse(spec, [result for result in results(pinned) if result.fails()])

    if rule := forward_rule(spec.instance):
        reason = f"Under '{rule.text}' a row may see a token that is generated after it."
        return Coverage(pinned, results(pinned), None, reason)
    needed = _fewest_pins(
        pinned, spec.params, lambda pins: not forward_rule(Instance(definition, pins))
    )
    further = {name: value for name, value in needed.items() if name not in pinned}
    return Coverage(pinned, results(pinned), further, "")


def _fewest_pins(least: Pins, values: Pins, holds: Callable[[Pins], bool]) -> Pins:
    """`least` if that is enough. Otherwise all of `values`, less each that can be spared."""
    if holds(least):
        return least
    pinned = values
    if holds(pinned):
        for name in [each for each in values if each not in least]:
            fewer = {other: value for other, value in pinned.items() if other != name}
            if holds(fewer):
                pinned = fewer
    return pinned


def _refuse(spec: Spec, failed: list[Result]) -> None:
    if failed:
        heading = f"{spec.name} generates nothing, since a check fails:"
        raise FailedCheckError("\n".join([heading, *map(str, failed)]))
