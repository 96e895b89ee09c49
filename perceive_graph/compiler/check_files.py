"""Checks many specs in one run, as the command line and test suites do."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from perceive_graph.compiler.checks.verdicts import Report
from perceive_graph.compiler.ir.definition import Definition
from perceive_graph.compiler.language.inheritance import bundled, find
from perceive_graph.compiler.language.loader import read_file
from perceive_graph.compiler.solver.threads import in_threads
from perceive_graph.compiler.spec import Spec, validated
from perceive_graph.compiler.support.errors import Place, Problem, SpecError, unknown
from perceive_graph.compiler.support.files import SPEC_SUFFIXES

_Found = tuple[str, Path | SpecError]  # a label, and the file or why there is none to read


@dataclass(frozen=True)
class Entry:
    """One file: its spec, or the errors that kept it from loading."""

    label: str
    spec: Spec | None = None
    errors: tuple[Problem, ...] = ()


@dataclass(frozen=True)
class Outcome:
    label: str
    errors: tuple[Problem, ...]
    report: Report


def load_all(targets: Iterable[str | os.PathLike[str]], params: Mapping[str, int]) -> list[Entry]:
    """Files, folders and bundled names. Each param goes to the specs that declare it."""
    labels: dict[object, str] = {}
    found: dict[object, Entry | Definition] = {}
    for target in targets:
        for label, path in _files(target):
            if isinstance(path, SpecError):
                found[label] = Entry(label, errors=path.problems)
                continue
            # Links to one file from two folders are two specs, as `extends` looks beside the link.
            key = os.path.realpath(path.parent), os.path.realpath(path)
            if key not in found:
                labels[key], found[key] = label, _read(label, path)
    if not found:
        raise SpecError("name a file, a folder or a bundled spec to check")

    def load(key: object) -> Entry:
        if isinstance(definition := found[key], Entry):
            return definition
        own = {name: value for name, value in params.items() if name in definition.params}
        try:
            return Entry(labels[key], validated(definition, own))
        except SpecError as error:
            return Entry(labels[key], errors=error.problems)

    entries = in_threads(load, list(found))
    definitions = [each for each in found.values() if isinstance(each, Definition)]
    declared = dict.fromkeys(name for definition in definitions for name in definition.params)
    strays = [Problem(unknown("param", name, declared)) for name in params if name not in declared]
    if strays and definitions:
        entries.append(Entry("params", errors=tuple(strays)))
    return entries


def check_all(
    targets: Iterable[str | os.PathLike[str]], params: Mapping[str, int]
) -> list[Outcome]:
    def check(entry: Entry) -> Outcome:
        return Outcome(entry.label, entry.errors, entry.spec.check() if entry.spec else Report(()))

    return in_threads(check, load_all(targets, params))


def exit_code(outcomes: Iterable[Outcome], strict: bool) -> int:
    codes = (
        2 if each.errors else int(any(result.fails(strict) for result in each.report.values()))
        for each in outcomes
    )
    return max(codes, default=0)


def _read(label: str, path: Path) -> Entry | Definition:
    try:
        return read_file(path)
    except SpecError as error:
        return Entry(label, errors=error.problems)


def _files(target: str | os.PathLike[str]) -> Iterator[_Found]:
    """Every spec that the target may mean."""
    library = bundled()
    if isinstance(target, str) and target in library:
        # The user may mean something here of the same name, so that is checked too.
        yield target, library[target]
        for name in target, *(target + suffix for suffix in SPEC_SUFFIXES):
            if os.path.lexists(name):
                yield from _files(os.path.join(os.curdir, name))
        return
    try:
        path = find(target)
    except SpecError as error:
        yield str(target), error
        return
    if not os.path.isdir(path):
        yield (path.stem if path in library.values() else str(target)), path
    elif inside := list(_walk(path, set())):
        yield from inside
    else:
        yield _unreadable(path, "this folder holds no specs (.yaml or .yml files)")


def _walk(folder: Path, visited: set[Path]) -> Iterator[_Found]:
    """The specs below a folder, through links, and an error for all that could conceal one."""
    if folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        yield _unreadable(folder, f"cannot read the folder: {error.strerror}")
        return
    for path in paths:
        try:
            mode = path.stat().st_mode
        except OSError as error:
            action = "follow the link" if os.path.islink(path) else "read it"
            yield _unreadable(path, f"cannot {action}: {error.strerror}")
            continue
        if stat.S_ISDIR(mode):
            yield from _walk(path, visited)
        elif path.suffix.lower() not in SPEC_SUFFIXES:
            continue
        elif stat.S_ISREG(mode):
            yield str(path), path
        else:
            yield _unreadable(path, "this is not a regular file")


def _unreadable(path: Path, message: str) -> _Found:
    return str(path), SpecError(message, Place(str(path)))
