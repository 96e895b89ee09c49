"""`perceive_graph.perceive` beside the module that it replaces, on ragged batches."""

import runpy
from functools import cache, partial
from importlib import import_module

import torch

from benchmarks.workloads import Task, Workload

PAIRS = 4
FLAGS = {
    "original": {},
    "transition_conditioned": {"transition_conditioned": True},
    "local_visual_chain": {"local_visual_chain": True},
}


def task(function, variant, length, options):
    widths = length - 2 * PAIRS - length // 20 - length // 10, length // 20, length // 10

    def arguments():
        prompt, question, answer = (
            (torch.arange(n) < torch.randint(n * 2 // 3, n + 1, (2, 1))).long() for n in widths
        )
        if function == "build_answer_decode_mask":
            return (question, answer.flip(1)), FLAGS[variant]
        if function == "build_perceive_deliberate_positions":
            return (torch.arange(widths[0]).repeat(3, 2, 1), prompt, question, answer), {}
        visual = prompt * (torch.arange(widths[0]) >= widths[0] // 20)
        return (prompt, question, answer), {**FLAGS[variant], "multimodal_visual_mask": visual}

    def call(module, data):
        layout = module()["PerceiveDeliberateLayout"](*widths[:2], PAIRS, widths[2])
        return module()[function](layout, *data[0], **data[1])

    ours = cache(lambda: vars(import_module("perceive_graph.perceive")))
    theirs = cache(lambda: runpy.run_path(str(options.reference)))
    return Task(
        partial(call, ours),
        [arguments() for _ in range(4)],
        {"the reference": partial(call, theirs)} if options.reference else {},
        lambda data, ours, theirs: torch.testing.assert_close(ours, theirs),
        lambda: length ** (2 if function == "build_perceive_deliberate_mask" else 1),
    )


def _workload(feature, function, variants=tuple(FLAGS), **options):
    return Workload("drop-in", feature, partial(task, function), variants=variants, **options)


WORKLOADS = [
    _workload("mask", "build_perceive_deliberate_mask", memory_power=2),
    _workload("positions", "build_perceive_deliberate_positions", ["original"]),
    _workload("decode mask", "build_answer_decode_mask"),
]
