"""What samples ask of a tree beyond the facts on pairs, which are all that proofs assume."""

from collections.abc import Iterator, Sequence
from itertools import combinations, permutations

from perceive_graph.compiler.ir.definition import Tree
from perceive_graph.compiler.ir.facts import forests
from perceive_graph.compiler.proof.symbolic import SymbolicSequence, SymbolicToken
from perceive_graph.compiler.solver.solver import Term, all_of


def numbered_as_usual(sequence: SymbolicSequence) -> Iterator[Term]:
    """For each forest, that its nodes are intervals which nest or lie apart.

    Such numbers are the easiest to read, and leave room for a leaf anywhere between them.
    """
    for tree, segments in forests(sequence.nesting.segments).items():
        nodes = [_Node(sequence, tree, segments, token) for token in sequence.tokens]
        tests = [f"(=> {node.exists} (<= 0 {node.enter} {node.exit}))" for node in nodes]
        for one, other in permutations(nodes, 2):
            overlap = f"(<= {one.enter} {other.enter} {one.exit})"
            tests.append(f"(=> (and {one.exists} {other.exists} {overlap}) {one.in_path(other)})")
        yield all_of(tests)


def in_one_path(sequence: SymbolicSequence, tokens: Sequence[SymbolicToken]) -> Iterator[Term]:
    """Of any two of the tokens that are above the last, one is above the other."""
    for tree, segments in forests(sequence.nesting.segments).items():
        *earlier, last = (_Node(sequence, tree, segments, token) for token in tokens)
        for one, other in combinations(earlier, 2):
            yield f"(=> (and {one.is_above(last)} {other.is_above(last)}) {one.in_path(other)})"


class _Node:
    def __init__(
        self, sequence: SymbolicSequence, tree: Tree, segments: Sequence[str], token: SymbolicToken
    ) -> None:
        self.exists = all_of([token.exists, sequence.within(segments, token)])
        self.enter, self.exit = sequence.field(tree.enter, token), sequence.field(tree.exit, token)

    def is_above(self, other: "_Node") -> Term:
        holds = f"(<= {self.enter} {other.enter})", f"(>= {self.exit} {other.exit})"
        return all_of([self.exists, other.exists, *holds])

    def in_path(self, other: "_Node") -> Term:
        return f"(or {self.is_above(other)} {other.is_above(self)})"
