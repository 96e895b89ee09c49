"""Confirms a chain that the solver found, without the solver."""

from collections.abc import Sequence

from perceive_graph.compiler.checks.search import Search
from perceive_graph.compiler.checks.stack import depth_of, fitted_hops
from perceive_graph.compiler.checks.verdicts import Witness
from perceive_graph.compiler.ir.definition import Check, Rule, Selection
from perceive_graph.compiler.proof.filling import has_facts, without_zeros
from perceive_graph.compiler.proof.places import TokenAt, clause_between, value_between
from perceive_graph.compiler.proof.solution import Solution
from perceive_graph.compiler.solver.solver import Undecided
from perceive_graph.compiler.support.errors import BindError

_MOST_LISTED_SPANS = 2**16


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

    def rule_between(query: TokenAt, key: TokenAt, kind: str | None) -> Rule | None:
        clause = clause_between(definition, values, query, key, kind)
        return clause.rule if clause else None

    def sees(query: TokenAt, key: TokenAt, kind: str | None) -> bool:
        return rule_between(query, key, kind) is not None

    limit = depth_of(definition, check)
    depth = None if limit is None else value_between(limit, values, source, target)
    hops = fitted_hops(definition, check, depth, chain, sees, rule_between)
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
    spans = found.spans() if found.span_count <= _MOST_LISTED_SPANS else found.pinned_spans()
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
