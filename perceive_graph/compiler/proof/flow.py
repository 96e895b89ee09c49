"""How information can flow under a spec, by attention and by sampling."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice

from perceive_graph.compiler.ir.definition import LATER, Clause, Definition
from perceive_graph.compiler.proof.graph import Graph, attention_graph
from perceive_graph.compiler.proof.samples import by_segments
from perceive_graph.compiler.proof.symbolic import SymbolicSequence
from perceive_graph.compiler.solver.solver import Undecided

_STEPS_PER_SOLVER = 20_000_000  # so that a check ends, however many questions it has left
_SOLVED_PAIRS = 256  # from this many on, a generated segment counts as sampled from every segment


class Flow:
    """Covers every sequence, and all values of the params that are not fixed."""

    def __init__(self, definition: Definition, fixed: Mapping[str, int]) -> None:
        self.definition, self.fixed = definition, fixed
        self.clauses = definition.clauses_in_any_layer(fixed)

    def symbolic_sequence(self) -> SymbolicSequence:
        """Each check gets solvers of its own, so that no verdict depends on the ones before it."""
        return SymbolicSequence(self.definition, self.fixed, _STEPS_PER_SOLVER)

    def clauses_by_layer(self, kinds_matter: bool) -> Mapping[str | None, list[Clause]]:
        """The clauses of each kind of layer, in all of its heads. None stands for any layer."""
        return self._by_kind if kinds_matter else {None: self.clauses}

    @cached_property
    def _by_kind(self) -> dict[str | None, list[Clause]]:
        kinds = self.definition.layer_kinds_or_none
        return {kind: self.definition.clauses_given(self.fixed, kind) for kind in kinds}

    @cached_property
    def attention(self) -> Graph:
        """The graph with a node for each segment."""
        return attention_graph(self.definition, self.fixed, spans_below=0, exact=False)

    @cached_property
    def looks_only_back(self) -> bool:
        """Whether it is certain that no token sees a later one."""
        doubtful = [clause for clause in self.clauses if not clause.causal]
        if not doubtful:
            return True
        sequence = SymbolicSequence(self.definition, self.fixed)
        query, key = sequence.some_token(), sequence.some_token()
        sequence.solver.assume(sequence.test(LATER, query, key))
        return not any(sequence.solver.maybe(sequence.sees([c], query, key)) for c in doubtful)

    @cached_property
    def sampling(self) -> list[tuple[str, str]]:
        """Each generated segment, with each segment that may stand right before its tokens."""
        names = list(self.definition.segments)
        generated = self.definition.generated
        if not generated:
            return []
        sequence = self.symbolic_sequence()
        query, key = sequence.some_token(generated), sequence.some_token()
        sequence.solver.assume(sequence.sampled_from(query, key))
        with suppress(Undecided):
            found = list(islice(by_segments(sequence, query, key), _SOLVED_PAIRS))
            if len(found) < _SOLVED_PAIRS:
                return [(each.tokens[query].segment, each.tokens[key].segment) for each in found]
        return [(name, other) for name in generated for other in names]

    @cached_property
    def with_sampling(self) -> Graph:
        graph = self.attention.copy()
        graph.add_edges_from(self.sampling)
        return graph
