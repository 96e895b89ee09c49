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
    """A pytest function with one case per check. A spec that does not load is one failing case.

    Args:
        targets: Files, folders and bundled names.
        strict: Whether all but a proof fails, as with `check --strict`. Otherwise a bounded check
            passes if it is a positive `reaches` or is listed under `unproved`.
        params: Values to fix, in the specs that declare them.

    >>> from perceive_graph.testing import spec_tests
    >>> test_specs = spec_tests("causal", "sliding_window", params={"window": 8})
    """
    cases: list[Any] = []
    for entry in load_all(targets, params or {}):
        names = [check.name for check in entry.spec.definition.checks] if entry.spec else []
        stem = Path(entry.label).stem
        cases += [pytest.param(entry, name, id=f"{stem}-{name}") for name in names]
        if not names:
            cases.append(pytest.param(entry, None, id=stem))

    @pytest.mark.parametrize(("entry", "check"), cases)
    def test(entry: Entry, check: str | None) -> None:
        if entry.spec is None:
            pytest.fail("\n".join(map(str, entry.errors)), pytrace=False)
        elif check is not None:
            result = entry.spec.check(warnings=False)[check]
            if result.fails(strict):
                pytest.fail(str(result), pytrace=False)

    return test
