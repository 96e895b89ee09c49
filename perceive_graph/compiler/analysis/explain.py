"""Whether and how one set of tokens reaches another."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from perceive_graph.compiler.checks.decide import decide
from perceive_graph.compiler.checks.verdicts import Witness, abridged, indented
from perceive_graph.compiler.ir.definition import Check, Definition, Selection, as_side, index_field
from perceive_graph.compiler.ir.expr import Var, make
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.language.loader import read_selector
from perceive_graph.compiler.proof.flow import Flow
from perceive_graph.compiler.proof.validity import require_subjects
from perceive_graph.compiler.support.errors import Place


@dataclass(frozen=True)
class Explanation:
    """It speaks of every sequence, at the params that the spec's masks use."""

    source: str
    target: str
    reaches: bool | None  # None: neither was established
    witness: Witness | None = None
    layers: int | None = None  # the hops of the shortest chain; None if it needs sampling
    is_fewest: bool = False  # whether it is proved that no chain is shorter
    crossings: tuple[str, ...] = ()  # spans, or else segments, inside every chain
    elsewhere: Witness | None = None  # if it does not reach: a chain at other params
    needs_sampling: bool = False  # whether it is proved that attention alone has no chain

    def __str__(self) -> str:
        if self.reaches is None:
            return f"whether {self.source} reaches {self.target} could not be decided"
        if not self.reaches:
            lines = [f"{self.source} never reaches {self.target} (proved)"]
            if self.elsewhere:
                lines += ["at other params it does:", *indented(self.elsewhere)]
            return "\n".join(lines)
        if self.layers is None:
            how = "only through sampling" if self.needs_sampling else "through sampling, at least"
        else:
            fewest = "at the fewest" if self.is_fewest else "on the shortest chain found"
            how = f"in {self.layers} layer{'s' if self.layers > 1 else ''} {fewest}"
        crossed = ", ".join(abridged(list(self.crossings)))
        closing = (
            f"every chain crosses {crossed}" if crossed else "no span was found on every chain"
        )
        return "\n".join(
            [f"{self.source} reaches {self.target} {how}", *indented(self.witness), closing]
        )


def _narrowest(
    segment: str, indices: tuple[int, ...], is_crossed: Callable[[Selection], bool]
) -> tuple[int, ...]:
    """The longest start of a span's indices that still picks tokens which each chain crosses."""
    tests = []
    for depth, index in enumerate(indices):
        tests.append(make("==", Var("key", index_field(depth)), index))
        if not is_crossed({segment: make("all", *tests)}):
            return indices[:depth]
    return indices


def never_reaches(definition: Definition, source: str, target: str) -> Check:
    """The claim that no chain joins two selectors which a caller passed as text."""
    text = f"{source} never reaches {target}"
    sources = as_side(read_selector(definition, source, "source"), "query")
    targets = read_selector(definition, target, "target")
    return Check(text, text, Place("<explain>"), "never reaches", sources, targets, sampling=True)


def explain(instance: Instance, fixed: dict[str, int], source: str, target: str) -> Explanation:
    definition = instance.definition
    check = never_reaches(definition, source, target)
    require_subjects(definition, [check])
    flow = Flow(definition, instance.params)

    result = by_attention = decide(flow, replace(check, sampling=False))
    if by_attention.verdict != "refuted":
        result = decide(flow, check)
    if result.verdict == "bounded":
        return Explanation(source, target, None)
    if result.witness is None:
        elsewhere = decide(Flow(definition, fixed), check).witness
        return Explanation(source, target, False, elsewhere=elsewhere)

    def is_crossed(via: Selection) -> bool:
        return decide(flow, replace(check, via=via), wants_witness=False).verdict == "proved"

    crossings = []
    inner = result.witness.chain[1:-1]
    for segment in dict.fromkeys(token.segment for token in inner):
        if is_crossed({segment: True}):
            on_chain = dict.fromkeys(token.indices for token in inner if token.segment == segment)
            spans = [_narrowest(segment, indices, is_crossed) for indices in on_chain]
            names = [definition.span_name(segment, indices) for indices in spans if indices]
            crossings += list(dict.fromkeys(names)) or [segment]
    hops = result.witness.hops
    return Explanation(
        source,
        target,
        reaches=True,
        witness=result.witness,
        layers=None if any(hop.kind == "sampling" for hop in hops) else len(hops),
        is_fewest=result.witness.is_shortest,
        crossings=tuple(crossings),
        needs_sampling=by_attention.verdict == "proved",
    )
