"""Checking specs, as whole processes, against a process that only imports torch.

The generated specs have 50 segments, 200 rules and 50 checks, drawn from seeds. In `scattered`,
rules join random segments, so most checks are refuted and need a smallest witness. In `staged`,
information flows through a pipeline, so checks need proofs.
"""

import gc
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from benchmarks.harness import Options, Row, in_fresh_process, race
from benchmarks.large_specs import generated_spec

PEER = "import torch"
# Each should take under a second, where the peer takes 1.4.
NESTED_FACTS_AND_HEADS = (
    "perceive_dialogue",
    "tool_chat",
    "multi_camera",
    "parallel_paths",
    "prefix_tree",
    "streaming_heads",
)


def _process(*arguments: str) -> Callable[[Any], str]:
    def run(_: Any) -> str:
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
        if done.returncode > 1 or done.stderr:
            raise RuntimeError(done.stdout + done.stderr)
        return done.stdout

    return run


def _check(*arguments: str) -> Callable[[Any], str]:
    return _process("-m", "perceive_graph", "check", *arguments)


def _first_binds(name: str, with_checks: bool) -> tuple[float, float]:
    """Milliseconds to load a spec and bind it once, and then for each later bind."""
    import torch

    import perceive_graph as pg
    from perceive_graph.compiler.language.loader import read_file

    dropped = [] if with_checks else [check.name for check in read_file(name).checks]
    text = yaml.safe_dump({"extends": name, "drop": dropped})
    pg.loads("layout: [a]").bind(a=1)  # imports and the parser's tables are not the checks' cost
    inputs = {"prompt": 900, "question": 32, "answer": 32, "visual": torch.ones(1, 900)}
    gc.collect()  # or the first full pass over torch's objects falls on either side by chance
    start = time.perf_counter()
    spec = pg.loads(text)
    spec.bind(**inputs)
    first = (time.perf_counter() - start) * 1e3
    return first, race({"bind": lambda _: spec.bind(**inputs)}, seconds=0.3)["bind"]


def run(options: Options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            "check one spec": (_check("transition_conditioned"), 2.0),
            "check one spec, 4 pairs": (_check("transition_conditioned", "--set", "pairs=4"), 2.0),
            "check one spec, 100,000 pairs": (
                _check("transition_conditioned", "--set", "pairs=100000"),
                2.0,
            ),
            **{f"check {name}": (_check(name), 1.4) for name in NESTED_FACTS_AND_HEADS},
            "check perceive_dialogue, 100,000 pairs": (
                _check("perceive_dialogue", "--set", "pairs=100000"),
                1.4,
            ),
            "check the library": (_check("--library"), 1.0),
        }
        for kind in "scattered", "staged":
            path = Path(folder, f"{kind}.yaml")
            path.write_text(generated_spec(0, staged=kind == "staged"))
            cases[f"check a generated spec, {kind}"] = _check(str(path)), 0.2
        for case, (ours, target) in cases.items():
            if options.wants(case):
                summary = ours(None).splitlines()[-1]
                times = race({"ours": ours, PEER: _process("-c", PEER)}, seconds=0, warm_up=0)
                yield Row(case, times["ours"], PEER, times[PEER], target, note=summary)

    for name in "perceive_deliberate", "transition_conditioned", "local_visual_chain":
        if options.wants(case := f"what checks add to load and first bind, {name}"):
            peer = race({PEER: _process("-c", PEER)}, seconds=0, warm_up=0)[PEER]
            checked, bare = (in_fresh_process(_first_binds, name, flag) for flag in (True, False))
            note = f"later binds: {checked[1]:.3f} ms with checks, {bare[1]:.3f} ms without"
            yield Row(case, checked[0] - bare[0], PEER, peer, 10.0, note=note)
