"""`pg.attend` beside SDPA with the dense mask and compiled FlexAttention, on ragged batches.

Every contender gets its mask ready-made, as it would in all layers but the first; our planning
time is in the note. Outputs are compared before anything is timed.

On the CPU, with 8 heads of 64:
- The peak is the time that the visible pairs would take at the rate of a bare loop of float32
  multiply-adds, which takes turns with the kernel.
- Dense SDPA does the same work whatever its mask holds, and at 2 x 8,000 can take a minute. It
  is timed once for each dtype, and that time stands for all specs.
- The rows named "worst" show the spec with the lowest ratio to the faster peer. Our time includes
  a twelfth of the planning. FlexAttention has no backward pass here. For these rows its `mask_mod`
  reads the dense mask, so that one compilation serves all specs; elsewhere it is hand-written.

On a GPU, with 8 heads of 128 in bfloat16, the specs take turns at 4,000 to 32,000 tokens, since
compiling the peers for every spec at every length would take too long.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import cycle

import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

import perceive_graph as pg
from benchmarks import peak
from benchmarks.harness import Options, Row, in_fresh_process, peak_megabytes, race
from benchmarks.library import CASES, HARD_CASES
from perceive_graph.backends.cpu import machine_code
from perceive_graph.backends.cpu.plan import make_plan

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
DENSE, FLEX = "SDPA, dense mask", "compiled FlexAttention"
TRAINING, FORWARD = "forward + backward", "forward"
HEADS, LAYERS = 8, 12
_SAMPLE = slice(17, None, 97)  # the rows that are compared where all would take too long


class Work:
    """One batch with its tensors, and the contenders on it."""

    def __init__(self, name, size, length, dtype=torch.float32, device="cpu"):
        self.case, self.shape, self.device = (CASES | HARD_CASES)[name], (size, length), device
        self.data = self.case.draw(size, length, np.random.default_rng(length))
        self.batch = self.bind()
        shape = 4, size, HEADS, length, 64 if device == "cpu" else 128
        *self.qkv, self.grad = torch.randn(shape, dtype=dtype, device=device)

    def bind(self):
        return self.case.bind(self.data).to(self.device)

    def ours(self, backend="auto"):
        return partial(pg.attend, batch=self.batch, backend=backend)

    def dense(self):
        return partial(sdpa, attn_mask=pg.dense(self.batch))

    def block_mask(self, build=create_block_mask, mask_mod=None):
        on_device = {name: each.to(self.device) for name, each in self.data.items()}
        size, length = self.shape
        mask_mod = mask_mod or self.case.mask_mod(on_device)
        return partial(build, mask_mod, size, None, length, length, self.device)

    def flex(self, block_mask):
        return partial(_compiled(flex_attention), block_mask=block_mask)

    def step(self, attend, mode):
        if mode == FORWARD:
            return lambda _: attend(*self.qkv)
        inputs = [each.detach().requires_grad_() for each in self.qkv]
        return lambda _: torch.autograd.grad(attend(*inputs), inputs, self.grad)

    def race(self, contenders, mode, **how):
        steps = {name: self.step(attend, mode) for name, attend in contenders.items()}
        return race(steps, settle=_settle(self.device), **how)

    def require_agreement(self, *contenders, rows=slice(None)):
        q, k, v = self.qkv
        valid = self.batch.valid[:, None, rows, None]
        expected = sdpa(q[:, :, rows], k, v, pg.dense(self.batch, queries=rows)).where(valid, 0)
        tolerance = 1e-4 if q.dtype == torch.float32 else 4e-2
        for attend in contenders:
            found = attend(q, k, v)[:, :, rows].where(valid, 0)
            torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)

    def planning(self):
        """Milliseconds, for the CPU kernel."""
        return race({"": partial(make_plan, group=1)}, lambda: self.bind().visibility, 0)[""]

    def operations(self, mode):
        """Of the visible pairs: two products forward, and five more backward."""
        pairs = int(torch.count_nonzero(pg.dense(self.batch)[:, 0] & self.batch.valid[:, :, None]))
        return pairs * HEADS * 2 * self.grad.shape[3] * (2 if mode == FORWARD else 7)

    def note(self, milliseconds, mode):
        rate = f"{self.operations(mode) / milliseconds / 1e6:,.0f} GFLOP/s"
        return f"planning {self.planning():.1f} ms; {rate}" if self.device == "cpu" else rate


@cache
def _compiled(function):
    return torch.compile(function, dynamic=False)


def _settle(device):
    return (lambda: None) if device == "cpu" else torch.cuda.synchronize


def run(options: Options) -> Iterator[Row]:
    torch.manual_seed(0)
    with torch._dynamo.config.patch(recompile_limit=256):
        if options.device != "cpu":
            yield from _on_gpu(options)
            return
        for part in _look_think, _library, _worst:
            for dtype in DTYPES:
                yield from part(options, dtype)
        for part in _beside_a_busy_process, _share_of_the_peak, _start, _memory:
            yield from part(options)


def _look_think(options, dtype):
    for size, length, target in (8, 1200, 5), (4, 4400, 6):
        for mode, peer, goal in (TRAINING, DENSE, target), (FORWARD, FLEX, 3):
            case = f"LOOK/THINK, {size} x {length:,}, {dtype}, {mode}"
            if not options.wants(case):
                continue
            work = Work("perceive_deliberate", size, length, DTYPES[dtype])
            theirs = work.dense() if peer == DENSE else work.flex(work.block_mask()())
            work.require_agreement(work.ours(), rows=_SAMPLE)
            if peer == FLEX:
                work.require_agreement(theirs, rows=_SAMPLE)
            contenders = {"ours": work.ours(), peer: theirs}
            times = work.race(contenders, mode, warm_up=0, seconds=options.seconds)
            note = work.note(times["ours"], mode)
            yield Row(case, times["ours"], peer, times[peer], goal, note=note)


@contextmanager
def _busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def _beside_a_busy_process(options):
    case = f"LOOK/THINK, 4 x 4,400, float32, {TRAINING}, beside a busy process"
    if options.wants(case):
        work = Work("perceive_deliberate", 4, 4400)
        work.require_agreement(work.ours(), rows=_SAMPLE)
        contenders = {"ours": work.ours(), DENSE: work.dense()}
        with _busy_process():
            times = work.race(contenders, TRAINING, warm_up=0, seconds=options.seconds)
        yield Row(case, times["ours"], DENSE, times[DENSE], 4)


def _share_of_the_peak(options):
    for name, size, length in (
        ("perceive_deliberate", 4, 4400),
        ("causal", 2, 8000),
        ("prefix_lm", 2, 4000),
        ("scattered tags", 2, 8000),
    ):
        case = f"peak, {name}, {size} x {length:,}, float32, {FORWARD}"
        if not options.wants(case):
            continue
        work = Work(name, size, length)
        work.require_agreement(work.ours(), rows=_SAMPLE)
        steps = {"ours": work.step(work.ours(), FORWARD), "peak": lambda _: peak.multiply_adds()}
        times = race(steps, seconds=options.seconds)
        rate = peak.operations() / times["peak"]
        least = work.operations(FORWARD) / rate
        note = f"the peak is {rate / 1e6:,.0f} GFLOP/s"
        yield Row(case, times["ours"], "multiply-add peak", least, 0.7, note=note)


def _start(options):
    cases = "start, compiling the kernel", "start, in a later process"
    if any(map(options.wants, cases)):
        for case in cases:
            seconds = in_fresh_process(_load_kernel, options.scratch)
            yield Row(case, seconds, unit="s")


def _load_kernel(cache_folder):
    os.environ["PERCEIVE_GRAPH_CACHE"] = str(cache_folder)
    start = time.perf_counter()
    machine_code.entry_point(machine_code.processor())
    return time.perf_counter() - start


def _library(options, dtype):
    theirs, times = None, {}
    for name in CASES | HARD_CASES:
        case = f"{name}, 2 x 8,000, {dtype}, {TRAINING}"
        if not options.wants(case) or (name in HARD_CASES and dtype != "float32"):
            continue
        work = Work(name, 2, 8000, DTYPES[dtype])
        once = {"rounds": 1, "warm_up": 0, "seconds": 0}
        theirs = theirs or work.race({DENSE: work.dense()}, TRAINING, **once)[DENSE]
        work.require_agreement(work.ours(), rows=_SAMPLE)
        times[name] = work.race({"ours": work.ours()}, TRAINING, **once)["ours"]
        if dtype == "float32" or options.only:  # else its mean stands for all
            yield Row(case, times[name], DENSE, theirs, note=work.note(times[name], TRAINING))
    if times.keys() >= CASES.keys():
        mean = statistics.geometric_mean(times[name] for name in CASES)
        yield Row(f"the library, 2 x 8,000, {dtype}, geometric mean", mean, DENSE, theirs, 11)


def _worst(options, dtype):
    for length in 128, 384, 1024:
        for mode in FORWARD, TRAINING:
            case = f"worst, 2 x {length:,}, {dtype}, {mode}"
            if not options.wants(case):
                continue
            rows = [_against_both(options, name, length, dtype, mode) for name in CASES]
            worst = min(rows, key=lambda row: row.ratio)
            mean = statistics.geometric_mean(row.ratio for row in rows)
            note = f"{worst.case}; geometric mean of all specs {mean:.2f}x"
            target = 2 if length == 1024 else 1
            yield Row(case, worst.ours, worst.peer, worst.theirs, target, note=note)


def _against_both(options, name, length, dtype, mode):
    work = Work(name, 2, length, DTYPES[dtype])
    contenders = {"ours": work.ours(), DENSE: work.dense()}
    if mode == FORWARD:
        mask = pg.dense(work.batch)[:, 0].contiguous()
        contenders[FLEX] = work.flex(work.block_mask(mask_mod=lambda b, h, q, k: mask[b, q, k])())
    work.require_agreement(*contenders.values())
    rounds = 3 if length > 1000 else 7
    times = work.race(contenders, mode, seconds=options.seconds / 8, rounds=rounds, warm_up=0)
    ours = times.pop("ours") + work.planning() / LAYERS
    peer = min(times, key=times.get)
    return Row(name, ours, peer, times[peer])


def _memory(options):
    for name in "perceive_deliberate", "sliding_window":
        case = f"memory, {name}, 1 x 16,000, {TRAINING}"
        if options.wants(case):
            short, long = (in_fresh_process(_peak, name, length) for length in (4000, 16000))
            yield Row(case, long, unit="MB", note=f"{long / short:.1f}x that of 4,000 tokens")


def _peak(name, length):
    small, work = Work(name, 1, 256), Work(name, 1, length)
    small.step(small.ours(), TRAINING)(None)
    return peak_megabytes(partial(work.step(work.ours(), TRAINING), None))


def _on_gpu(options):
    found = {}
    for name, length in zip(CASES, cycle([4000, 8000, 16000, 32000])):
        case = f"{name}, 2 x {length:,}"
        if not options.wants(case):
            continue
        work = Work(name, 2, length, torch.bfloat16, options.device)
        build = work.block_mask(_compiled(create_block_mask))
        contenders = {path: work.ours(path) for path in ("auto", "triton")}
        contenders |= {DENSE: work.dense(), FLEX: work.flex(build())}
        work.require_agreement(*contenders.values())
        times = work.race(contenders, TRAINING, seconds=options.seconds)
        builders = {
            "masks": lambda _, work=work: pg.block_mask(work.bind()),
            "compiled create_block_mask": lambda _, build=build: build(),
        }
        times |= race(builders, seconds=options.seconds / 4, settle=_settle(options.device))
        for path in "auto", "triton":
            note = f"{times[FLEX] / times[path]:.2f}x {FLEX}; {work.note(times[path], TRAINING)}"
            yield Row(f"{case}, {path}", times[path], DENSE, times[DENSE], 3, note=note)
        ours, peer = builders
        yield Row(f"{case}, binding and BlockMask", times[ours], peer, times[peer], 2)
        found[name] = times
    for path in ("auto", "triton") if found else ():
        ours, theirs = (
            statistics.geometric_mean(times[each] for times in found.values())
            for each in (path, FLEX)
        )
        yield Row(f"{len(found)} specs, {path}, geometric mean", ours, FLEX, theirs, 1.5)
