"""Narrows a batch to a model's own sliding window. That only removes edges, so `never` holds."""

from dataclasses import replace
from functools import lru_cache

from perceive_graph.binding.batch import Batch
from perceive_graph.expr import Var, make
from perceive_graph.instance import Instance
from perceive_graph.model import Comparison


def within(batch: Batch, window: int | None) -> Batch:
    if window is None:
        return batch
    if ("window", window) not in batch.memo:
        narrow = Batch(_narrowed(batch.instance, window), batch.tokens, batch.device)
        batch.memo["window", window] = narrow
    view: Batch = batch.memo["window", window]
    return view


@lru_cache(maxsize=256)
def _narrowed(instance: Instance, window: int) -> Instance:
    near = Comparison(Var("key", "pos"), ">", make("-", Var("query", "pos"), window))
    definition = instance.definition
    clauses = tuple(replace(c, comparisons=(*c.comparisons, near)) for c in definition.clauses)
    return Instance(replace(definition, clauses=clauses), instance.params)
