"""Finds back ends by name. Each is imported only when it is first used."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any

from perceive_graph.errors import BindError, unknown

if TYPE_CHECKING:
    from perceive_graph.binding.batch import Batch, Columns

GROUP = "perceive_graph.backends"


def backend_names() -> list[str]:
    """The names of the installed back ends."""
    return sorted(_installed())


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
    return load_backend(backend)(batch.layer(layer).select(queries, keys), **options)


@cache
def load_backend(name: str) -> Callable[..., Any]:
    if name not in _installed():
        raise BindError(unknown("back end", name, backend_names()))
    entry = _installed()[name]
    try:
        backend: Callable[..., Any] = entry.load()
    except Exception as error:
        raise BindError(f"the back end '{name}' ({entry.value}) failed to load: {error}") from error
    return backend


@cache
def _installed() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=GROUP)}
