"""Writes a file whole or not at all, and never over a spec."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

SPEC_SUFFIXES = (".yaml", ".yml")


class WriteError(OSError):
    """A file was not written. The message names it, and the cause."""


def output_path(name: str | os.PathLike[str]) -> Path:
    """A file to write. `Path` alone would read `out/` as a file named `out`."""
    if os.path.basename(name) in ("", ".", ".."):
        raise WriteError(f"cannot write '{name}': it names a folder, not a file")
    return Path(name)


def require_replaceable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse an output that is one of the `inputs` by any name, a spec, or no regular file."""
    target = Path(os.path.realpath(path))
    if not os.path.lexists(target):
        return
    if not os.path.isfile(target):
        raise WriteError(f"cannot write {path}: it is not a regular file")
    for source in inputs:
        if os.path.exists(source) and target.samefile(source):
            raise WriteError(f"cannot write {path}: that would overwrite the input {source}")
    if target.suffix.lower() in SPEC_SUFFIXES:
        raise WriteError(f"cannot write {path}: that would overwrite a spec")


@contextmanager
def replacing(path: Path, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """A scratch path of the same name, which takes the place of `path` if the block succeeds.

    `inputs` are the files that the result is made from, such as a definition's `files`.
    """
    require_replaceable(path, inputs)
    target = Path(os.path.realpath(path))
    new_folders = [folder for folder in target.parents if not os.path.exists(folder)]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=target.parent, prefix=".perceive-graph-") as scratch_folder:
            scratch = Path(scratch_folder, target.name)
            yield scratch
            if target.exists():
                shutil.copymode(target, scratch)
            os.replace(scratch, target)
    except WriteError:
        raise  # of another file, written inside this block
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        for folder in new_folders:
            with suppress(OSError):  # it stays if the file arrived
                folder.rmdir()
