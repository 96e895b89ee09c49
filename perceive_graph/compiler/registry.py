"""Finds by name what is built on the compiler. Each is imported only when it is first used."""

import re
from collections.abc import Callable
from functools import cache
from importlib.metadata import Distribution, EntryPoint, distributions
from typing import Any, NamedTuple
from warnings import warn

from perceive_graph.compiler.support.errors import BindError, unknown

_OWN_PACKAGE = "perceive-graph"


class Group(NamedTuple):
    """A group of entry points, and what messages call one of them."""

    name: str
    noun: str


BACKENDS = Group("perceive_graph.backends", "back end")
ATTENTION_PATHS = Group("perceive_graph.attention", "attention path")
DISPLAYS = Group("perceive_graph.displays", "display")  # what a notebook shows for an object


def names_in(group: Group) -> list[str]:
    return sorted(_installed(group)[0])


@cache
def load_entry(group: Group, name: str) -> Callable[..., Any]:
    entry = _entry(group, name)
    subject = f"the {group.noun} '{name}' ({_origin(entry)})"
    try:
        function: Callable[..., Any] = entry.load()
    except (Exception, SystemExit) as error:
        raise BindError(f"{subject} failed to load: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise BindError(f"{subject} is not a function")
    return function


def _entry(group: Group, name: str) -> EntryPoint:
    """A built-in keeps its name, and two plug-ins cannot share one: order decides nothing."""
    entries, unreadable = _installed(group)
    if name not in entries:
        raise BindError("; ".join([unknown(group.noun, name, sorted(entries)), *unreadable]))
    if len(entries[name]) == 1:
        return entries[name][0]
    own = [entry for entry in entries[name] if _package(entry.dist) == _OWN_PACKAGE]
    others = sorted(_origin(e) for e in entries[name] if _package(e.dist) != _OWN_PACKAGE)
    if not own:
        raise BindError(f"the {group.noun} '{name}' is ambiguous: {' or '.join(others)}")
    warn(f"'{name}' is a built-in {group.noun}; ignoring {' and '.join(others)}", stacklevel=2)
    return own[0]


@cache
def _installed(group: Group) -> tuple[dict[str, list[EntryPoint]], list[str]]:
    """The entry points by name, and what is wrong with each package whose own cannot be read."""
    entries: dict[str, list[EntryPoint]] = {}
    unreadable = []
    seen = set()
    # `entry_points()` would raise for all packages if one of them had a malformed list.
    for package in distributions():
        try:
            if group.name not in (package.read_text("entry_points.txt") or ""):
                continue
            if _package(package) not in seen:  # a later copy on the path is never imported
                seen.add(_package(package))
                for entry in package.entry_points.select(group=group.name):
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
