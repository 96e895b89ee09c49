"""The verbs, as whole processes. The peer of `build` is a script around the reference."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.variants import VARIANTS
from benchmarks.workloads import Task, Workload
from benchmarks.workloads.analyses import ROWS, SEGMENTS, spec_files

# A child's own count of its peak would include the memory of the process that started it.
_REPORT_PEAK = """
import atexit, sys
def report():
    peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
    print(peak.split()[1], file=sys.stderr)
atexit.register(report)
"""
_VERB = "import runpy; runpy.run_module('perceive_graph', run_name='__main__')"
_SCRIPT = """
import runpy, torch
reference, output, *lengths = sys.argv[1:]
prompt, question, answer = map(int, lengths)
module = runpy.run_path(reference)
layout = module["PerceiveDeliberateLayout"](prompt, question, 4, answer)
masks = (torch.ones(2, width) for width in (prompt, question, answer))
torch.save(module["build_perceive_deliberate_mask"](layout, *masks), output)
"""


def process(code, *arguments):
    def run(_):
        command = [sys.executable, "-c", _REPORT_PEAK + code, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode > 1 or not done.stderr.strip().isdecimal():
            raise RuntimeError(done.stdout + done.stderr)
        return int(done.stderr) / 1024

    return run


def on_spec(words, power, shape, segments, options):
    old, new = spec_files(shape, segments, options)
    names = [f"c{number}" for number in range(1, segments)]
    bare = old.with_stem(f"bare_{old.stem}")  # one that codegen does not refuse
    bare.write_text(f"extends: {old.stem}\ndrop: {names}")
    facts = {"old": old, "new": new, "bare": bare, "last": f"s{segments - 1}"}
    arguments = [word.format(**facts, folder=options.scratch) for word in words.split()]
    return Task(process(_VERB, *arguments), job=lambda: segments**power)


def table(shape, rows, options):
    path, _ = spec_files(shape, 5, options)
    sweep = "n=" + ",".join(map(str, range(1, rows + 1)))
    return Task(process(_VERB, "table", path, "--from", "s4", "--to", "s1", "--sweep", sweep))


def build(variant, length, options):
    prompt, question, answer = length * 17 // 20 - 8, length // 20, length // 10
    words = f"prompt={prompt},{prompt}", f"question={question}", f"answer={answer}"
    output = Path(options.scratch, "mask.pt")
    script = process(_SCRIPT, options.reference, output, prompt, question, answer)
    peers = {"a script": script} if options.reference else {}
    ours = process(_VERB, "build", variant, *words, "-o", output)
    return Task(ours, peers=peers, job=lambda: length**2)


def picture(variant, length, options):
    words = [f"passage={length // 4}"] * 4
    output = Path(options.scratch, "picture.svg")
    return Task(process(_VERB, "show", VARIANTS[variant].source, *words, "-o", output))


_verb = partial(Workload, "command line", is_process=True)
WORKLOADS = [
    _verb("check", partial(on_spec, "check {old}", 2), **SEGMENTS),
    _verb("explain", partial(on_spec, "explain {old} {last} s1", 2), **SEGMENTS),
    _verb("diff", partial(on_spec, "diff {old} {new}", 2), **SEGMENTS),
    _verb("show", partial(on_spec, "show {old}", 1), **SEGMENTS),
    _verb("codegen", partial(on_spec, "codegen {bare} -o {folder}/masks.py", 1), **SEGMENTS),
    _verb("table", table, **ROWS),
    _verb("show -o", picture, (None, 1000), "1 x {:,}", ["passages"]),
    _verb("build", build, (None, 1000), variants=["perceive_deliberate"], memory_power=2),
]
