"""What all benchmark suites share: fair timing, fresh processes, and the rows they report."""

import ctypes
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


@dataclass(frozen=True)
class Options:
    reference: Path | None = None  # the hand-written LOOK/THINK module, where it is at hand
    device: str = "cpu"
    seconds: float = 1.0  # spent on each case, beyond the fewest rounds
    only: str = ""
    scratch: Path | None = None  # a folder that lasts for one suite

    def wants(self, case: str) -> bool:
        return re.search(self.only, case) is not None

    def settle(self) -> None:
        """Waits for the accelerator, if there is one."""
        if self.device != "cpu":
            torch.accelerator.synchronize()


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

    def cells(self) -> dict[str, str]:
        theirs = ratio = target = ""
        if self.theirs is not None:
            theirs, ratio = f"{figure(self.theirs)} {self.unit}", f"{figure(self.ratio)}x"
            if self.target is not None:
                target = f"{self.target:g}x, {'met' if self.ratio >= self.target else 'missed'}"
        return {
            "case": self.case,
            "ours": f"{figure(self.ours)} {self.unit}",
            "peer": self.peer,
            "theirs": theirs,
            "ratio": ratio,
            "target": target,
            "note": self.note,
        }


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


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
    """The result of a module-level function, in a process that has only imported torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def peak_megabytes(work: Callable[[], Any]) -> float:
    """How far resident memory rises during `work`. Linux only; best in a fresh process."""

    def read(field: str) -> float:
        status = Path("/proc/self/status").read_text()
        return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024

    ctypes.CDLL(None).malloc_trim(0)  # memory that earlier calls freed would hide this one's
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    before = read("VmRSS")
    work()
    return max(read("VmHWM") - before, 2**-8)  # a page is the least that shows
