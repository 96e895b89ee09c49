"""Turns the checks of specs into pytest cases."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from perceive_graph.compiler.check_files import Entry, load_all


def spec_tests(
    *targets: str | os.PathLike[str], strict: bool = True, params: dict[str, int] | None = None
) -> Callable[..., None]:
    """One test per check: `test_specs = spec_tests("specs/")`.

    A spec that does not load is one failing test. With `strict`, `bounded` fails too.
    """
    cases: list[Any] = []
    for entry in load_all(targets, params or {}):
        names = [check.name for check in entry.spec.definition.checks] if entry.spec else []
        stem = Path(entry.label).stem
        cases += [pytest.param(entry, name, id=f"{stem}-{name}") for name in names]
        cases += [] if names else [pytest.param(entry, None, id=stem)]

    @pytest.mark.parametrize(("entry", "check"), cases)
    def test(entry: Entry, check: str | None) -> None:
        if entry.spec is None:
            pytest.fail("\n".join(map(str, entry.errors)), pytrace=False)
        elif check is not None:
            result = entry.spec.check(warnings=False)[check]
            if result.fails(strict):
                pytest.fail(str(result), pytrace=False)

    return test
