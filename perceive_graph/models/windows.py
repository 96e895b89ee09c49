"""Narrows a batch to a model's own sliding window. That only removes edges, so `never` holds."""

from dataclasses import replace
from functools import lru_cache

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.ir.definition import Comparison
from perceive_graph.compiler.ir.expr import Var, make
from perceive_graph.compiler.ir.instance import Instance


def within(batch: Batch, window: int | None) -> Batch:
    if window is None:
        return batch
    narrowed = _narrowed(batch.instance, window)
    return batch.kept(("window", window), lambda: Batch(narrowed, batch.tokens, batch.device))


@lru_cache(maxsize=256)
def _narrowed(instance: Instance, window: int) -> Instance:
    near = Comparison(Var("key", "pos"), ">", make("-", Var("query", "pos"), window))
    definition = instance.definition
    clauses = tuple(replace(c, comparisons=(*c.comparisons, near)) for c in definition.clauses)
    return Instance(replace(definition, clauses=clauses), instance.params)
