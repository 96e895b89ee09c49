"""Warnings: parts of a spec that are legal, but probably not what was meant."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

import networkx as nx

from perceive_graph.compiler.checks.decide import decide
from perceive_graph.compiler.checks.verdicts import (
    Result,
    abridged,
    describe_params,
    describe_spans,
)
from perceive_graph.compiler.ir.definition import Clause, Definition, Rule
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.language.loader import read_claim
from perceive_graph.compiler.proof.document import Document
from perceive_graph.compiler.proof.flow import Flow
from perceive_graph.compiler.proof.geometry import TOTAL
from perceive_graph.compiler.proof.graph import attention_graph, clauses_by_rule
from perceive_graph.compiler.proof.samples import padded_out, smallest
from perceive_graph.compiler.proof.symbolic import SymbolicSequence
from perceive_graph.compiler.solver.solver import Undecided, any_of, negated
from perceive_graph.compiler.solver.threads import in_threads
from perceive_graph.compiler.support.errors import BindError, Problem, SpecError

_MOST_SPANS = 256  # with more, warnings speak of whole segments
_MOST_TOKENS = 4_096
_COMPARED_CLAUSES = 20_000  # pairs of clauses, in the search for rules that add nothing


def warnings_for(flow: Flow, instance: Instance, results: Sequence[Result]) -> tuple[Problem, ...]:
    return (
        *_idle_rules(flow.definition),
        *_idle_spans(flow, instance),
        *_blind_rows(instance),
        *_idle_guards(flow, results),
        *_missing_vias(flow, results),
    )


def _idle_rules(definition: Definition) -> Iterator[Problem]:
    """Rules are judged over all params, since a flag that is off today is no mistake."""
    sequence = SymbolicSequence(definition, {})
    query, key = sequence.some_token(), sequence.some_token()
    not_own = negated(query.same(key)) if definition.self_edges else "true"
    masks = [definition.clauses_given({}, *kind) for kind in definition.kinds]
    kept = [clauses_by_rule(clauses) for clauses in masks]
    most = max(1, _COMPARED_CLAUSES // max(1, sum(map(len, masks))))
    problems = []
    # From the last rule back, so that of two rules that say the same, only the later is named.
    for rule in reversed(definition.rules):
        own = [by_rule.pop(rule, []) for by_rule in kept]
        matches = [sequence.sees(clauses, query, key) for clauses in own]
        others = [
            sequence.sees(islice(_overlapping(clauses, by_rule), most), query, key)
            for clauses, by_rule in zip(own, kept, strict=True)
        ]
        adds = any_of(f"(and {a} (not {b}))" for a, b in zip(matches, others, strict=True))
        if sequence.solver.maybe(adds, not_own):
            for by_rule, clauses in zip(kept, own, strict=True):
                by_rule[rule] = clauses
        elif sequence.solver.maybe(any_of(matches)):
            message = "this rule adds nothing: other rules or the self edges give all of its edges"
            problems.append(Problem(message, rule.place))
        else:
            problems.append(Problem("this rule never matches a pair of tokens", rule.place))
    return reversed(problems)


def _overlapping(own: Sequence[Clause], others: dict[Rule, list[Clause]]) -> Iterator[Clause]:
    queries = {name for clause in own for name in clause.queries}
    keys = {name for clause in own for name in clause.keys}
    return (c for clauses in others.values() for c in clauses if c.joins(queries, keys))


def _idle_spans(flow: Flow, instance: Instance) -> Iterator[Problem]:
    """The outputs are the generated tokens. Without any, every row may be one."""
    segments = instance.segments
    if not instance.definition.generated:
        return
    graph = flow.attention
    rounds = sum(max(instance.fixed_rounds[s.name] for s in b.segments) for b in instance.layout)
    if rounds <= _MOST_SPANS:
        graph = attention_graph(instance.definition, instance.params, exact=False)
    spans = {s: [n for n in graph if graph.nodes[n]["segment"] == s] for s in segments}
    outputs = [span for name in instance.definition.generated for span in spans[name]]
    block_of = instance.definition.block_of
    for generated, before in flow.sampling:
        # Of an earlier block's spans that cannot be empty, only the last is sampled from.
        only_last = instance.lengths[before][0] > 0 and block_of[before] is not block_of[generated]
        outputs += spans[before][-1:] if only_last else spans[before]
    needed = {
        span for layer in nx.bfs_layers(graph, list(dict.fromkeys(outputs))) for span in layer
    }
    at = f" with {describe_params(instance.params)}" if instance.params else ""
    for name, segment in segments.items():
        if idle := [span for span in spans[name] if span not in needed]:
            message = f"no generated token depends on {', '.join(abridged(idle))}{at}"
            yield Problem(message, segment.place)


def _blind_rows(instance: Instance) -> Iterator[Problem]:
    definition = instance.definition
    queries = {name for clause in definition.clauses for name in clause.queries}
    for name, segment in definition.segments.items():
        opens_alone = name == next(iter(definition.segments)) and instance.lengths[name][1] == 1
        if name not in queries and definition.self_edges and not opens_alone:
            yield Problem(f"no rule lets '{name}' see anything but itself", segment.place)
        elif name not in queries and not definition.self_edges:
            yield Problem(f"rows of '{name}' see nothing, and give zeros", segment.place)
        elif not definition.self_edges and (document := _blind_in(instance, name)):
            spans = ", ".join(abridged(describe_spans(document.spans)))
            message = f"a row of '{name}' sees nothing, and gives zeros, in the sequence {spans}"
            yield Problem(message, segment.place)


def _blind_in(instance: Instance, segment: str) -> Document | None:
    """Tries the shortest sequence with a token of the segment, and a fuller one."""
    sequence = SymbolicSequence(instance.definition, instance.params)
    sequence.some_token([segment])
    kinds = instance.definition.kinds
    with suppress(Undecided, BindError):
        if found := smallest(sequence, [f"(<= {TOTAL} {_MOST_TOKENS})"]):
            for document in found.document, padded_out(found.document, False):
                rows = [
                    pos for pos in range(document.length) if document.at(pos).segment == segment
                ]
                if not all(document.row(row, *kind) for row in rows for kind in kinds):
                    return document
    return None


def _idle_guards(flow: Flow, results: Sequence[Result]) -> Iterator[Problem]:
    proved = (result.check for result in results if result.verdict == "proved")
    unguarded = [replace(check, via=None) for check in proved if check.via is not None]
    for result in in_threads(partial(decide, flow, wants_witness=False), unguarded):
        if result.verdict == "proved":
            message = f"'{result.name}' holds without its 'except via': it has no chain to guard"
            yield Problem(message, result.check.place)


def _missing_vias(flow: Flow, results: Sequence[Result]) -> Iterator[Problem]:
    """A plain `except` takes tokens out of the targets, and guards no chain."""
    for check in (each.check for each in results if each.verdict == "refuted" and each.fails()):
        head, found, tail = check.text.rpartition(" except ")
        if found and check.claim == "never reaches" and check.via is None and " never " in head:
            with suppress(SpecError):
                guarded = read_claim(flow.definition, f"{head} except via {tail}")
                if decide(flow, guarded, wants_witness=False).verdict == "proved":
                    message = f"'{check.name}' would hold with 'except via' in place of 'except'"
                    yield Problem(message, check.place)
