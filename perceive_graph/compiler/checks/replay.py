"""Confirms a chain that the solver found, without the solver."""

from collections.abc import Sequence
from itertools import pairwise

from perceive_graph.compiler.checks.search import Search
from perceive_graph.compiler.checks.verdicts import Hop, Witness
from perceive_graph.compiler.ir.definition import Check, Selection
from perceive_graph.compiler.proof.places import TokenAt, clause_between, value_between
from perceive_graph.compiler.proof.samples import Solution
from perceive_graph.compiler.solver.solver import Undecided
from perceive_graph.compiler.support.errors import BindError

_MOST_LISTED_SPANS = 2**16


def confirm(check: Check, found: Solution, chain: Sequence[TokenAt]) -> Witness | None:
    """A witness against a `never` check, if the chain is real."""
    try:
        return Search(found.document, check, found.i).replay([token.pos for token in chain])
    except (Undecided, BindError):  # too many tokens for a mask, or numbers too large for one
        return _by_rules(check, found, chain)


def _by_rules(check: Check, found: Solution, chain: Sequence[TokenAt]) -> Witness | None:
    definition, values = found.instance.definition, found.values
    source, *inner, target = chain

    def selects(selection: Selection, token: TokenAt) -> bool:
        return bool(value_between(selection.get(token.segment, False), values, token, token))

    hops = []
    for query, key in pairwise(chain):
        is_sampled = definition.segments[query.segment].generated and query.pos == key.pos + 1
        if clause := clause_between(definition, values, query, key):
            hops.append(Hop(query, key, "attention", clause.rule))
        elif check.sampling and is_sampled:
            hops.append(Hop(query, key, "sampling", None))
        else:
            return None
    is_forbidden = (
        source.pos != target.pos
        and selects(check.sources, source)
        and selects(check.targets, target)
        and not any(selects(check.via or {}, token) for token in inner)
        and value_between(check.condition, values, source, target)
        and value_between(check.where, values, source, target)
    )
    if not is_forbidden:
        return None
    spans = found.spans() if found.span_count <= _MOST_LISTED_SPANS else found.pinned_spans()
    return Witness(
        dict(found.instance.params),
        tuple(spans),
        found.fields,
        source,
        target,
        tuple(hops),
        found.i if check.uses_index else None,
        replayed=False,
        unlisted_spans=found.span_count - len(spans),
    )
