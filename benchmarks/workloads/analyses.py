"""What speaks of a spec, or of a mask, in Python. No other tool does these, so none has a peer.

Each call on a spec loads it anew, since a spec keeps its proofs.
"""

from functools import partial
from pathlib import Path

import torch

import perceive_graph as pg
from benchmarks.large_specs import generated_spec, nested_spec
from benchmarks.variants import VARIANTS
from benchmarks.workloads import Task, Workload
from benchmarks.workloads.tensors import draw, hand_written

SHAPES = "scattered", "staged"
SEGMENTS = {"sizes": (None, 5), "unit": "{} segments", "variants": SHAPES}
NESTED = SEGMENTS | {"variants": ["nested"]}
ROWS = {"sizes": (None, 2), "unit": "{} rows", "variants": ["nested"]}


def spec_files(shape, segments, options):
    """A generated spec, and one with a further rule."""
    old, new = (Path(options.scratch, f"{name}_{shape}_{segments}.yaml") for name in ("old", "new"))
    if shape == "nested":
        old.write_text(nested_spec(1, segments))
    else:
        old.write_text(generated_spec(1, shape == "staged", segments))
    new.write_text(f"extends: {old.stem}\nrules: [s{segments - 1} sees s1]")
    return old, new


def on_spec(work, power, shape, segments, options):
    files = spec_files(shape, segments, options)
    return Task(lambda _: work(*files), job=lambda: segments**power)


def _load(old, new):
    return pg.load(old)


def _check(old, new):
    return pg.load(old).check()


def _graph(old, new):
    return pg.load(old).graph()


def _explain(old, new):
    spec = pg.load(old)
    return spec.explain(spec.segments[-1], "s1")


def _diff(old, new):
    return pg.diff(pg.load(old), pg.load(new))


def table(shape, rows, options):
    """A sweep of the count of the inner repeat, in a spec of 5 segments."""
    path, _ = spec_files(shape, 5, options)
    columns = {"layers": [("s4", "s1")], "sweep": {"n": range(1, rows + 1)}}
    return Task(lambda _: pg.table(pg.load(path), **columns).text())


def audit(variant, length, options):
    def leaky(data):
        mask = hand_written(variant, data).clone()
        mask[0, 0, length // 2] = True
        return data, mask

    def ours(data):
        return pg.audit(VARIANTS[variant].bind(data[0]), data[1])

    return Task(ours, [*map(leaky, draw(variant, length, 1))], job=lambda: length**2)


def picture(variant, length, options):
    return Task(lambda data: pg.draw(VARIANTS[variant].bind(data)).svg(), draw(variant, length, 1))


def labels(variant, length, options):
    """From token ids in which a delimiter opens each span."""

    def with_ids(data):
        place = data["segment"] * length + data.get("index", 0)
        opens = place.diff(prepend=torch.full((2, 1), -1)) != 0
        return data["segment"].where(opens, -1), data["valid"]

    def ours(data):
        spec = VARIANTS[variant].spec(length)
        delimiters = {name: number for number, name in enumerate(spec.segments)}
        return pg.label_tokens(spec, data[0], starts_at=delimiters, valid=data[1])

    return Task(ours, [*map(with_ids, draw(variant, length))])


def split(variant, length, options):
    def ours(data):
        from perceive_graph.distributed import split_rows

        return split_rows(VARIANTS[variant].bind(data), 8)

    return Task(ours, draw(variant, length))


WORKLOADS = [
    Workload("Python", "label_tokens", labels),
    Workload("Python", "split_rows", split),
    Workload("Python", "audit", audit, (100, 300), memory_power=2),
    Workload("Python", "draw", picture),
    Workload("Python", "load", partial(on_spec, _load, 1), **SEGMENTS),
    # There are ten times the checks, and a chain may use any of ten times the rules.
    Workload("Python", "check", partial(on_spec, _check, 2), **SEGMENTS),
    Workload("Python", "graph", partial(on_spec, _graph, 1), **SEGMENTS),
    Workload("Python", "explain", partial(on_spec, _explain, 2), **SEGMENTS),
    Workload("Python", "diff", partial(on_spec, _diff, 2), **SEGMENTS),
    Workload("Python", "check, nested with heads", partial(on_spec, _check, 2), **NESTED),
    Workload("Python", "table", table, **ROWS),
]
