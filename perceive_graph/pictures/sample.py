"""An example sequence that is long enough to show what the rules do, and no longer."""

from collections.abc import Mapping, Sequence

from perceive_graph.compiler.analysis.example import example
from perceive_graph.compiler.ir.expr import Expr, Op, variables
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.proof.document import Document
from perceive_graph.compiler.support.errors import BindError

_FREE_TOKENS = 20  # shared by the spans whose length is open
_BLOCKS = 12.5  # to a side, where block lists are drawn
_LONGEST_MADE_UP = 100_000


def as_words(inputs: Sequence[object], lengths: Mapping[str, object]) -> list[str]:
    """A caller's words and keywords, all as NAME=VALUE."""
    for word in inputs:
        if not isinstance(word, str):
            raise BindError(
                f"expected a word such as 'prompt=900', not a {type(word).__name__}; "
                "several specs go in one list"
            )
    return [*map(str, inputs), *(f"{name}={value}" for name, value in lengths.items())]


def samples(
    instances: Sequence[Instance], words: Sequence[str], block: int | None = None
) -> list[Document]:
    """One for each spec, long enough for the windows of all. A word goes to those that know it."""
    least = max(_FREE_TOKENS, 3 * max(map(_reach, instances)), int(_BLOCKS * (block or 0)))
    known = {name for instance in instances for name in input_names(instance)}
    documents = []
    for instance in instances:
        foreign = known - input_names(instance)
        own = [word for word in words if word.partition("=")[0].strip() not in foreign]
        try:
            documents.append(_sample(instance, own, min(least, _LONGEST_MADE_UP)))
        except BindError as error:
            raise BindError(f"{instance.definition.name}: {error}") from None
    return documents


def input_names(instance: Instance) -> set[str]:
    return {*instance.segments, *instance.definition.tags, *instance.definition.attrs}


def _sample(instance: Instance, words: Sequence[str], total: int) -> Document:
    spans = example(instance, words, usual_length=1).spans
    bounds = (instance.lengths[name] for name, _ in spans)
    free = max(1, len([shortest for shortest, longest in bounds if shortest != longest]))
    return example(instance, words, usual_length=max(3, total // free)).document()


def _reach(instance: Instance) -> int:
    """About the largest distance that a rule speaks of, such as a window or a chunk."""
    distances = (
        max(_largest_constant(key), _largest_constant(query))
        for clause in instance.definition.clauses_in_any_layer(instance.params)
        for key, _, query in clause.comparisons
        if {var.name for var in variables(key, query)} & {"pos", "offset"}
    )
    return max(distances, default=0)


def _largest_constant(expr: Expr) -> int:
    if isinstance(expr, Op):
        return max(map(_largest_constant, expr.args))
    return abs(expr) if isinstance(expr, int) else 0
