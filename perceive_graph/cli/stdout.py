"""Output that cannot be written ends in status 2, never in one that reads as a verdict."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn


@contextmanager
def requiring_stdout() -> Iterator[None]:
    """For the whole of the process, so that it covers --help and the last flush too."""
    if sys.stdout is None:
        _fail("it is closed")
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except (OSError, UnicodeEncodeError) as error:
        _fail(error)
    except SystemExit as ending:
        # typer and rich turn a broken pipe into status 1, which here means "refuted".
        if isinstance(ending.__context__, BrokenPipeError):
            _fail(ending.__context__)
        raise


def _fail(cause: object) -> NoReturn:
    with suppress(OSError):
        print(f"error: cannot write to standard output: {cause}", file=sys.stderr, flush=True)
    os._exit(2)  # a usual exit would flush again, fail again, and end in status 120
