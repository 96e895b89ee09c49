"""The command as a process of its own."""

import atexit
import gc


def main() -> None:
    # Imports make many objects that last, and searching them for cycles is a third of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    from perceive_graph.cli import app
    from perceive_graph.cli.stdout import requiring_stdout

    with requiring_stdout():
        app(prog_name="perceive-graph")


if __name__ == "__main__":
    main()
