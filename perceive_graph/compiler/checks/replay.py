"""Confirms a chain that the solver found, without the solver."""

from collections.abc import Sequence
from functools import partial

from perceive_graph.compiler.checks.search import Search
from perceive_graph.compiler.checks.stack import fitted_hops
from perceive_graph.compiler.checks.verdicts import Witness
from perceive_graph.compiler.ir.definition import Check, Selection
from perceive_graph.compiler.proof.filling import has_facts, without_zeros
from perceive_graph.compiler.proof.places import TokenAt, clause_between, value_between
from perceive_graph.compiler.proof.solution import Solution
from perceive_graph.compiler.solver.solver import Undecided
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import BindError


def confirm(check: Check, found: Solution, chain: Sequence[TokenAt]) -> Witness | None:
    """A witness against a `never` check, if the chain is real."""
    try:
        return Search(found.document, check, found.indices).replay([token.pos for token in chain])
    except (Undecided, BindError):  # too many tokens for a mask, or numbers too large for one
        return _by_rules(check, found, chain)


def _by_rules(check: Check, found: Solution, chain: Sequence[TokenAt]) -> Witness | None:
    definition, values = found.instance.definition, found.values
    source, *inner, target = chain
    # Only a whole document shows that the tokens off the chain can meet the facts.
    fields = found.document.fields if has_facts(definition) else without_zeros(found.fields)

    def selects(selection: Selection, token: TokenAt) -> bool:
        return bool(value_between(selection.get(token.segment, False), values, token, token))

    sees = partial(clause_between, definition, values)
    hops = fitted_hops(definition, check, values, chain, sees)
    is_forbidden = (
        source.pos != target.pos
        and selects(check.sources, source)
        and selects(check.targets, target)
        and not any(selects(check.via or {}, token) for token in inner)
        and value_between(check.condition, values, source, target)
        and value_between(check.where, values, source, target)
    )
    if not (hops and is_forbidden):
        return None
    spans = found.spans() if found.size <= limits.WITNESS_SPANS else found.pinned_spans()
    return Witness(
        dict(found.instance.params),
        tuple(spans),
        fields,
        source,
        target,
        hops,
        {var.name: found.indices[var] for var in check.indices},
        replayed=False,
        unlisted_spans=found.span_count - len(spans),
    )
