"""A line on the terminal that shows a long verb to be at work."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from perceive_graph.compiler.solver.solver import Solver

QUIET_SECONDS = 1.0  # a verb that ends sooner shows nothing


@contextmanager
def showing_progress() -> Iterator[None]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    started = time.monotonic()
    with ExitStack() as shown:
        timer = threading.Timer(QUIET_SECONDS, _show, (shown, started))
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


def _show(shown: ExitStack, started: float) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner

    spinner = Spinner("line")

    def line() -> Spinner:
        asked = f", {Solver.questions_asked:,} questions to the solver"
        elapsed = f"working: {time.monotonic() - started:.0f} s"
        spinner.update(text=elapsed + asked if Solver.questions_asked else elapsed)
        return spinner

    # Output to the same terminal passes through this console, which keeps it above the line.
    console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False)
    live = Live(
        console=console, get_renderable=line, transient=True, redirect_stdout=sys.stdout.isatty()
    )
    shown.enter_context(live)
