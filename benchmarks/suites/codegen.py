"""The generated module of `perceive_deliberate`, on the batches and peers of the suite `masks`.

Every call gets newly drawn padding, and our time includes `bind`. Each peer must first agree.
"""

import runpy
from collections.abc import Iterator
from functools import partial

import perceive_graph as pg
from benchmarks.harness import Options, Row, race
from benchmarks.suites.masks import MEDIUM, PAIRS, PEERS, SMALL, _require_agreement, _theirs

TARGETS = ("dense", SMALL, 0.7), ("dense", MEDIUM, 1), ("block_mask", MEDIUM, 25)


def run(options: Options) -> Iterator[Row]:
    path = options.scratch / "look_think.py"
    pg.write_module(pg.load("perceive_deliberate", pairs=PAIRS), path)
    module = runpy.run_path(str(path))
    for kind, shape, target in TARGETS:
        has_peer = kind != "dense" or options.reference is not None
        if not (has_peer and options.wants(case := f"{kind}, {shape}")):
            continue
        contenders = {
            "ours": lambda data, build=module[kind]: build(**data),
            "theirs": _theirs(kind, shape, options),
        }
        fresh = partial(shape.draw, options.device)
        data = fresh()
        _require_agreement(*(build(data) for build in contenders.values()))
        times = race(contenders, fresh, options.seconds, settle=options.settle)
        yield Row(case, times["ours"], PEERS[kind], times["theirs"], target)
