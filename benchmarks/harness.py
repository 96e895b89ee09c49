"""What all benchmark suites share: fair timing, fresh processes, and the rows they report."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Options:
    reference: Path | None = None  # the hand-written LOOK/THINK module, where it is at hand
    device: str = "cpu"
    seconds: float = 1.0  # spent on each case, beyond the fewest rounds
    only: str = ""

    def wants(self, case: str) -> bool:
        return re.search(self.only, case) is not None


@dataclass(frozen=True)
class Row:
    """One comparison. Lower is better for `ours` and `theirs`, so `ratio` is our gain."""

    case: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    target: float | None = None  # the least ratio that we aim for
    unit: str = "ms"
    note: str = ""

    @property
    def ratio(self) -> float | None:
        return None if self.theirs is None else self.theirs / self.ours


def race(
    contenders: Mapping[str, Callable[[Any], Any]],
    fresh: Callable[[], Any] = lambda: None,
    seconds: float = 1.0,
    rounds: int = 3,
    warm_up: int = 1,
    settle: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """The median milliseconds of each contender, on new data from `fresh` for every call.

    Contenders take turns, so that a change in the machine's load falls on all of them. A turn is
    at least one call and lasts `seconds / rounds` at most, so that a slow peer does not leave a
    fast one with few samples. `settle` waits for an accelerator.
    """

    def timed(contender: Callable[[Any], Any]) -> float:
        data = fresh()
        settle()
        start = time.perf_counter()
        contender(data)
        settle()
        return (time.perf_counter() - start) * 1e3

    for contender in list(contenders.values()) * warm_up:
        timed(contender)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for name in list(contenders) * rounds:
        deadline = time.perf_counter() + seconds / rounds / len(contenders)
        samples[name].append(timed(contenders[name]))
        while time.perf_counter() < deadline:
            samples[name].append(timed(contenders[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result of a module-level function, called in a new interpreter."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_megabytes(work: Callable[[], Any]) -> float:
    """How far resident memory rises during `work`. Linux only; best in a fresh process."""

    def read(field: str) -> float:
        status = Path("/proc/self/status").read_text()
        return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024

    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    before = read("VmRSS")
    work()
    return read("VmHWM") - before
