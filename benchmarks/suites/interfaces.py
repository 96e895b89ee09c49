"""Each feature through each interface, cold and warm, at three sizes, on specs outside the library.

benchmarks/workloads/ says what each row does. A cell shows the variant on which we do worst: the
lowest ratio to the fastest peer, or with no peer the longest time. Peers must first agree with us.

A first call is made at the usual size, in a process that has only imported torch, and on the first
variant. It includes our imports, loading the spec and its proofs. Peak memory is the rise in
resident memory during a later call, or for a command its whole peak. Growth is from the usual size
to ten times it, as a share of the growth of the job; memory below 1 MiB counts as 1 MiB.
"""

import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import NamedTuple

import torch

from benchmarks.harness import Options, figure, in_fresh_process, peak_megabytes, race
from benchmarks.workloads import Workload, analyses, chats, command_line, drop_in, models, tensors

INTERFACES = "Python", "generated", "drop-in", "model adapter", "command line"
WORKLOADS = sorted(
    (
        each
        for module in (tensors, analyses, drop_in, models, chats, command_line)
        for each in module.WORKLOADS
    ),
    key=lambda workload: INTERFACES.index(workload.interface),
)
SIZES = "small", "usual", "ten times"
_SLOW = 1500  # ms; a round that takes longer is not repeated
_VERY_SLOW = 5000  # ms; a call that takes longer needs no warming up


class Timing(NamedTuple):
    ours: float
    theirs: float | None = None

    @property
    def badness(self) -> float:
        return self.ours / (self.theirs or 1)

    def __str__(self) -> str:
        ratio = f", {figure(self.theirs / self.ours)}x" if self.theirs else ""
        return f"{figure(self.ours)} ms{ratio}"


@dataclass
class Sweep:
    workload: Workload
    timings: dict[str, list[Timing]] = field(default_factory=dict)
    peaks: list[tuple[float, float]] = field(default_factory=list)
    slowing: list[float] = field(default_factory=list)
    peers: dict[str, None] = field(default_factory=dict)

    def cells(self) -> dict[str, str]:
        workload = self.workload
        worst = {
            name: max(own, key=lambda each: each.badness) for name, own in self.timings.items()
        }
        usual, large = max(self.peaks, key=lambda peaks: peaks[1] / max(1, peaks[0]))
        swelling = max(1, large) / max(1, usual) / 10**workload.memory_power
        return {
            "interface": workload.interface,
            "feature": workload.feature,
            "usual size": workload.unit.format(workload.sizes[1]),
            **{name: str(worst.get(name, "")) for name in ("first call", *SIZES)},
            "MiB": f"{usual:.1f} to {large:.1f}",
            "time growth": f"{max(self.slowing):.2f}",
            "memory growth": f"{swelling:.2f}",
            "peer": " or ".join(self.peers),
        }


def run(options: Options) -> Iterator[Sweep]:
    for workload in WORKLOADS:
        sweep = Sweep(workload)
        for variant in workload.variants:
            if options.wants(f"{workload.interface}, {workload.feature}, {variant}"):
                _measure(sweep, variant, options)
        if sweep.timings:
            yield sweep


def _measure(sweep: Sweep, variant: str, options: Options) -> None:
    workload, (small, usual) = sweep.workload, sweep.workload.sizes
    timings, jobs, peaks = {}, [], []
    for name, size in zip(SIZES, (small, usual, 10 * usual), strict=True):
        if size is not None:
            torch.manual_seed(0)
            task = workload.task(variant, size, options)
            timings[name], result = _warm(task, sweep.peers, size > usual, options)
            jobs.append(task.job() if task.job else size)
            if workload.is_process:
                peaks.append(result)
    if not workload.is_process:
        first, *peaks = in_fresh_process(_ours_from_cold, workload, variant, options)
        if not sweep.timings:
            theirs = None
            if task.peers:
                theirs = in_fresh_process(_peer_from_cold, workload, variant, options)
            timings["first call"] = Timing(first, theirs)
    for name, timing in timings.items():
        sweep.timings.setdefault(name, []).append(timing)
    sweep.peaks.append((peaks[0], peaks[1]))
    sweep.slowing.append(timings["ten times"].ours / timings["usual"].ours * jobs[-2] / jobs[-1])
    found = "; ".join(f"{name} {timing}" for name, timing in timings.items())
    print(f"{workload.feature}, {variant}: {found}", file=sys.stderr)


def _warm(task, winners, is_large, options):
    """The timing, and our result."""
    start = time.perf_counter()
    result = task.ours(task.data[0])
    elapsed = (time.perf_counter() - start) * 1e3
    if is_large and elapsed > _VERY_SLOW and not task.peers:
        return Timing(elapsed), result
    for peer in task.peers.values():
        theirs = peer(task.data[0])
        if task.agree:
            task.agree(task.data[0], result, theirs)
    # Each contender meets the same data in the same order.
    turns = {name: cycle(task.data) for name in ["ours", *task.peers]}
    contenders = {
        name: lambda _, call=call, own=turns[name]: call(next(own))
        for name, call in {"ours": task.ours, **task.peers}.items()
    }
    # A large result first pays for pages that the system has taken back, so its turn is longer.
    times = race(
        contenders, seconds=options.seconds * (2 if is_large else 0.3), rounds=1, warm_up=0
    )
    if sum(times.values()) < _SLOW:
        times = race(contenders, seconds=options.seconds, rounds=5, warm_up=0)
    ours = times.pop("ours")
    if times:
        winners[min(times, key=times.get)] = None
    return Timing(ours, min(times.values(), default=None)), result


def _once(call, data):
    start = time.perf_counter()
    call(data)
    return (time.perf_counter() - start) * 1e3


def _ours_from_cold(workload, variant, options):
    """A first call's time, and then the peaks at the usual size and at ten times it."""
    usual = workload.task(variant, workload.sizes[1], options)
    first = _once(usual.ours, usual.data[0])
    peak = peak_megabytes(partial(usual.ours, usual.data[0]))
    large = workload.task(variant, 10 * workload.sizes[1], options)
    return first, peak, peak_megabytes(partial(large.ours, large.data[0]))


def _peer_from_cold(workload, variant, options):
    task = workload.task(variant, workload.sizes[1], options)
    return _once(next(iter(task.peers.values())), task.data[0])
