"""Finds back ends by name. Each is imported only when it is first used."""

import re
from collections.abc import Callable
from functools import cache
from importlib.metadata import Distribution, EntryPoint, distributions
from typing import TYPE_CHECKING, Any
from warnings import warn

from perceive_graph.arguments import require_batch
from perceive_graph.errors import BindError, unknown

if TYPE_CHECKING:
    from perceive_graph.binding.batch import Batch, Columns

GROUP = "perceive_graph.backends"
_OWN_PACKAGE = "perceive-graph"


def backend_names() -> list[str]:
    """The names of the installed back ends."""
    return sorted(_installed()[0])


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
    return load_backend(backend)(view, **options)


@cache
def load_backend(name: str) -> Callable[..., Any]:
    entry = _entry(name)
    try:
        backend: Callable[..., Any] = entry.load()
    except (Exception, SystemExit) as error:
        raise BindError(
            f"the back end '{name}' ({_origin(entry)}) failed to load: "
            f"{type(error).__name__}: {error}"
        ) from error
    if not callable(backend):
        raise BindError(f"the back end '{name}' ({_origin(entry)}) is not a function")
    return backend


def _entry(name: str) -> EntryPoint:
    """A built-in keeps its name, and two plug-ins cannot share one: order decides nothing."""
    entries, unreadable = _installed()
    if name not in entries:
        raise BindError("; ".join([unknown("back end", name, sorted(entries)), *unreadable]))
    if len(entries[name]) == 1:
        return entries[name][0]
    own = [entry for entry in entries[name] if _package(entry.dist) == _OWN_PACKAGE]
    others = sorted(_origin(e) for e in entries[name] if _package(e.dist) != _OWN_PACKAGE)
    if not own:
        raise BindError(f"the back end '{name}' is ambiguous: {' or '.join(others)}")
    warn(f"'{name}' is a built-in back end; ignoring {' and '.join(others)}", stacklevel=2)
    return own[0]


@cache
def _installed() -> tuple[dict[str, list[EntryPoint]], list[str]]:
    """The entry points by name, and what is wrong with each package whose own cannot be read."""
    entries: dict[str, list[EntryPoint]] = {}
    unreadable = []
    seen = set()
    # `entry_points()` would raise for all packages if one of them had a malformed list.
    for package in distributions():
        try:
            if GROUP not in (package.read_text("entry_points.txt") or ""):
                continue
            if _package(package) not in seen:  # a later copy on the path is never imported
                seen.add(_package(package))
                for entry in package.entry_points.select(group=GROUP):
                    entries.setdefault(entry.name, []).append(entry)
        except Exception as error:
            unreadable.append(f"the entry points of {_package(package)} are unreadable: {error}")
    return entries, unreadable


def _package(package: Distribution | None) -> str:
    try:
        name = package.metadata["Name"] if package else None
    except Exception:
        name = None
    return re.sub(r"[-_.]+", "-", name).lower() if name else "an unnamed package"


def _origin(entry: EntryPoint) -> str:
    return f"{entry.value}, from {_package(entry.dist)}"
