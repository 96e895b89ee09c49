"""Writes generated files, and tells whether they are current."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from perceive_graph.codegen.module import Module
from perceive_graph.codegen.rendering import MARK
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arguments import require_spec
from perceive_graph.compiler.support.errors import SpecError
from perceive_graph.compiler.support.files import replacing


def write_module(
    spec: Spec,
    path: str | os.PathLike[str],
    *,
    labels: bool = False,
    attention: bool = False,
    tests: bool = False,
) -> None:
    """Write the spec as a module that needs only torch, as `perceive-graph codegen` does.

    `path` is a .py file that is new, or that was generated before. With `labels` the module takes
    the inputs of `bind_tokens`, `attention` adds `attend`, and `tests` a pytest file beside it.

    >>> import runpy
    >>> pg.write_module(pg.load("causal"), "masks.py")
    >>> runpy.run_path("masks.py")["dense"](text=2).tolist()
    [[[[True, False], [True, True]]]]
    """
    require_spec(spec)
    write(files_of(Module(spec, labels, attention), Path(path), tests), spec.definition.files)


def files_of(module: Module, path: Path, tests: bool) -> dict[Path, str]:
    if path.suffix != ".py":
        raise SpecError(f"the output must be a .py file, not '{path}'")
    files = {path: module.text}
    if tests:
        from perceive_graph.codegen.companion import companion  # which imports torch

        files[path.with_name(f"test_{path.name}")] = companion(module, path.name)
    return files


def stale(files: Mapping[Path, str]) -> list[Path]:
    """Those that are missing, or differ in more than their line endings."""
    return [
        path
        for path, text in files.items()
        if not path.is_file() or path.read_text("utf-8", errors="replace") != text
    ]


def write(files: Mapping[Path, str], inputs: Sequence[Path] = ()) -> None:
    """No file is replaced until all are ready, and none that this tool did not write."""
    for path in files:
        if path.exists() and not _is_generated(path):
            raise FileExistsError(f"{path} was not written by codegen, so it is left as it is")
    with ExitStack() as stack:
        for path in stale(files):
            scratch = stack.enter_context(replacing(path, inputs))
            scratch.write_text(files[path], "utf-8", newline="\n")


def _is_generated(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MARK)) == MARK.encode()
