"""Writes generated files, and tells whether they are current."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from perceive_graph.codegen.rendering import MARK
from perceive_graph.files import replacing


def stale(files: Mapping[Path, str]) -> list[Path]:
    """Those that are missing, or differ in more than their line endings."""
    return [
        path
        for path, text in files.items()
        if not path.is_file() or path.read_text("utf-8", errors="replace") != text
    ]


def write(files: Mapping[Path, str]) -> None:
    """No file is replaced until all are ready, and none that this tool did not write."""
    for path in files:
        if path.exists() and not _is_generated(path):
            raise FileExistsError(f"{path} was not written by codegen, so it is left as it is")
    with ExitStack() as stack:
        for path in stale(files):
            stack.enter_context(replacing(path)).write_text(files[path], "utf-8", newline="\n")


def _is_generated(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MARK)) == MARK.encode()
