"""Checks many specs in one run, as the command line and test suites do."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from perceive_graph.compiler.checks.decide import in_threads
from perceive_graph.compiler.checks.verdicts import Report
from perceive_graph.compiler.ir.definition import Definition
from perceive_graph.compiler.language.inheritance import SUFFIXES, find
from perceive_graph.compiler.language.loader import read_file
from perceive_graph.compiler.spec import Spec, validated
from perceive_graph.compiler.support.errors import Place, Problem, SpecError, unknown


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
    found: dict[object, Entry | Definition] = {}
    labels: dict[object, str] = {}
    for target in targets:
        try:
            for label, path in _files(target):
                labels.setdefault(key := os.path.realpath(path), label)
                found[key] = found.get(key) or _read(label, path)
        except SpecError as error:
            found[target] = Entry(str(target), errors=error.problems)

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
    return entries + [Entry("params", errors=tuple(strays))] * bool(strays and definitions)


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


def _files(target: str | os.PathLike[str]) -> Iterator[tuple[str, Path]]:
    path = find(target)
    if not path.is_dir():
        yield str(target), path
        return
    files = []
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        files += [Path(folder, n) for n in names if n.lower().endswith(SUFFIXES) and n[0] != "."]
    if not files:
        raise SpecError("this folder holds no specs (.yaml or .yml files)", Place(str(path)))
    yield from ((str(file), file) for file in sorted(files))
