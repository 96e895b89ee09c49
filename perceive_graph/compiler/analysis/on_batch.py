"""Whether a spec's checks let a batch be bound: each has a proof, or holds on that very batch."""

from perceive_graph.compiler.analysis.documents import document_at, documents_with
from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.checks.search import searches
from perceive_graph.compiler.checks.verdicts import FailedCheck, Result, Witness
from perceive_graph.compiler.ir.definition import Check
from perceive_graph.compiler.solver.solver import Undecided
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import BindError


def require_holds(check: Check, batch: Batch) -> None:
    """Follows every chain of a `never` check through every document, for every index."""
    name = batch.instance.definition.name
    try:
        witness = _first_failure(check, batch)
    except (Undecided, BindError) as reason:
        raise FailedCheck(
            f"{name} cannot be bound: the check '{check.name}' has no proof at these params, and "
            f"cannot be tried on this batch, since {reason}. To accept the risk, list it under "
            "'unproved' in the spec"
        ) from None
    if witness:
        failure = Result(check, "refuted", witness)
        raise FailedCheck(f"{name} cannot be bound, since a check fails on this batch:\n{failure}")


def _first_failure(check: Check, batch: Batch) -> Witness | None:
    if check.reads_open_last:
        raise Undecided("it speaks of the 'last' span, which may be empty or still to come")
    too_large = Undecided("the batch is too large to search")
    places = list(documents_with(batch, batch.tokens.valid))
    lengths = [int(batch.tokens.valid[item, columns].sum()) for item, columns in places]
    if sum(length**2 for length in lengths) > limits.SEARCHED_CELLS:
        raise too_large
    sources = 0
    for item, columns in places:
        for search in searches(document_at(batch, item, columns), check):
            sources += 1 + search.sources.bit_count()
            if sources > limits.SEARCHED_SOURCES:
                raise too_large
            if witness := search.first_failure():
                return witness
    return None
