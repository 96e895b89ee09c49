"""Checks many specs in one run, as the command line and test suites do."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from perceive_graph.errors import Place, Problem, SpecError, unknown
from perceive_graph.language.inheritance import SUFFIXES, find
from perceive_graph.language.loader import read_file
from perceive_graph.proof.verdicts import Report
from perceive_graph.spec import Spec, validated


@dataclass(frozen=True)
class Entry:
    """One file: its spec, or the errors that kept it from loading."""

    label: str
    spec: Spec | None = None
    errors: tuple[Problem, ...] = ()


@dataclass(frozen=True)
class Outcome:
    label: str
    errors: tuple[Problem, ...] = ()
    report: Report = field(default_factory=lambda: Report(()))


def load_all(targets: Iterable[str | os.PathLike[str]], params: Mapping[str, int]) -> list[Entry]:
    """Files, folders and bundled names. Each param goes to the specs that declare it."""
    entries: dict[object, Entry] = {}
    declared: dict[str, None] = {}
    for target in targets:
        try:
            files = list(_files(target))
        except SpecError as error:
            entries[target] = Entry(str(target), errors=error.problems)
            continue
        for label, path in files:
            try:
                definition = read_file(path)
                declared.update(dict.fromkeys(definition.params))
                own = {name: value for name, value in params.items() if name in definition.params}
                entry = Entry(label, validated(definition, own))
            except SpecError as error:
                entry = Entry(label, errors=error.problems)
            entries.setdefault(os.path.realpath(path), entry)
    strays = [Problem(unknown("param", name, declared)) for name in params if name not in declared]
    if strays and any(entry.spec for entry in entries.values()):
        entries[None] = Entry("params", errors=tuple(strays))
    return list(entries.values())


def check_all(
    targets: Iterable[str | os.PathLike[str]], params: Mapping[str, int]
) -> list[Outcome]:
    return [
        Outcome(entry.label, report=entry.spec.check())
        if entry.spec
        else Outcome(entry.label, entry.errors)
        for entry in load_all(targets, params)
    ]


def exit_code(outcomes: Iterable[Outcome], strict: bool) -> int:
    codes = (
        2 if each.errors else int(any(result.fails(strict) for result in each.report.values()))
        for each in outcomes
    )
    return max(codes, default=0)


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
