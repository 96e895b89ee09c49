"""`pg.lower` to other people's kernels, for one bound item of 128,000 tokens of each bundled spec.

Every call gets a newly drawn item. Its lanes are built within the time; `bind_tokens` is not.
Filling a new array of the size of cuDNN's result with one value shows what that format must cost.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

import perceive_graph as pg
from benchmarks.harness import Options, figure, race
from benchmarks.library import CASES, Case

LENGTH = 128_000


class Exported(NamedTuple):
    case: str
    times: dict[str, float]
    mask_func_bytes: int
    fill_time: float
    slices: int

    def cells(self) -> dict[str, str]:
        return {
            "case": self.case,
            **{backend: f"{figure(time)} ms" for backend, time in self.times.items()},
            "cudnn's result": f"{figure(self.mask_func_bytes / 2**20)} MiB",
            "filling as many bytes": f"{figure(self.fill_time)} ms",
            "magi's slices": f"{self.slices:,}",
        }


def run(options: Options) -> Iterator[Exported]:
    exports = {name: partial(_lower, name) for name in ("cudnn", "magi", "splash")}
    for name, case in CASES.items():
        if options.wants(name):
            fresh = partial(_batch, case, np.random.default_rng(0), options.device)
            times = race(exports, fresh, options.seconds, settle=options.settle)
            size, slices = pg.lower(fresh(), "cudnn").nbytes, pg.lower(fresh(), "magi")
            fill = race({"fill": partial(np.full, size)}, lambda: np.uint8(1), options.seconds / 3)
            yield Exported(name, times, size, fill["fill"], len(slices["attn_type_map"]))


def _lower(backend: str, batch: "pg.Batch") -> None:
    pg.lower(batch, backend)


def _batch(case: Case, rng: np.random.Generator, device: str) -> "pg.Batch":
    return case.bind(case.draw(1, LENGTH, rng)).to(device)
