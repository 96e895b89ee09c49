"""Hands a batch to a back end."""

from typing import TYPE_CHECKING, Any

from perceive_graph.compiler.registry import BACKENDS, load_entry, names_in
from perceive_graph.compiler.support.arguments import require_batch

if TYPE_CHECKING:  # importing a batch imports torch, which checking and drawing do without
    from perceive_graph.compiler.binding.batch import Batch, Columns


def backend_names() -> list[str]:
    """The names of the installed back ends."""
    return names_in(BACKENDS)


def lower(
    batch: "Batch",
    backend: str,
    /,
    *,
    layer: int | str | None = None,
    queries: "Columns | None" = None,
    keys: "Columns | None" = None,
    **options: Any,
) -> Any:
    """Lower a batch, or one layer or rectangle of it, with any registered back end."""
    require_batch(batch)
    view = batch.layer(layer).select(queries, keys)
    return load_entry(BACKENDS, backend)(view, **options)
