"""Compiles the Triton kernels for a chip that need not be present, and prints what they take.

Run as `python -m tests.support.compile_kernels CAPABILITY DTYPE:HEAD_SIZE[:FEATURE]...`, with no
TRITON_INTERPRET: a process has either the interpreter or the compiler. A feature is `decode`,
`bias`, or `scores` for softcap, sinks and dropout.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

import perceive_graph as pg
from perceive_graph.backends.triton import launches, operators
from perceive_graph.backends.triton.attention import block_for
from perceive_graph.plugins import Scores

SPEC = """
layout: [prompt, answer]
rules:
  - all sees all causally
  - answer sees prompt where key.pos % 2 == query.pos % 2
"""
SHARED_MEMORY = {"75": 64 << 10, "80": 163 << 10, "86": 99 << 10, "90": 227 << 10}  # for a block
TRAINING_SHAPES = [(2, 300), (1, 256), (3, 17), (64, 1024)]
DECODE_SHAPES = [(1, 1024), (2, 1501), (3, 8192)]
BIAS_SHAPES = [(2, 256), (1, 512)]  # a bias's strides follow the length


def one_layer(dtype, head_size, feature, size, length):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    prompt = torch.ones(size, length - 5)
    prompt[1:, :2] = 0
    batch = pg.loads(SPEC).bind(prompt=prompt, answer=5).to("meta")
    if feature == "decode":
        batch = batch.select(queries=slice(-size, None))
    queries = batch.visibility.shape[1]
    q, k = empty(size, 4, queries, head_size), empty(size, 2, length, head_size)
    scores = Scores(1 / length)
    if feature == "scores":
        scores = Scores(1 / length, softcap=30.0, sinks=empty(4), dropout_p=0.1, seed=length**5)
    if feature == "bias":
        scores = Scores(1 / length, bias=empty(1, 4, queries, length, dtype=torch.float32))
    operands = q, k, k, *launches.flatten(pg.sparsity_map(batch, block_for(q, k))), *scores
    out, log_sum = operators.launch_forward(*operands)
    if feature != "decode":
        operators.launch_backward(out, log_sum, out, True, *operands)


def spilled_bytes(binary):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def main(capability, *cases):
    built, too_large = defaultdict(list), Counter()

    def build(kernel, grid, arguments, options, device):
        compiled = kernel.warmup(*arguments, grid=grid, **options)
        if compiled.metadata.shared > SHARED_MEMORY[capability]:  # as loading it would find
            too_large[kernel.__name__] += 1
            raise OutOfResources(compiled.metadata.shared, SHARED_MEMORY[capability], "memory")
        built[kernel.__name__].append(compiled)

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    launches.run = build
    for case in cases:
        dtype, head_size, feature = [*case.split(":"), None][:3]
        built.clear()
        too_large.clear()
        for shape in {"decode": DECODE_SHAPES, "bias": BIAS_SHAPES}.get(feature, TRAINING_SHAPES):
            one_layer(getattr(torch, dtype), int(head_size), feature, *shape)
        for name, variants in built.items():
            report = {
                "kernel": f"{name} {case}",
                "too large": too_large[name],
                "shared": variants[0].metadata.shared,
                "spilled": spilled_bytes(variants[0].asm["cubin"]),
                "compilations": len({variant.hash for variant in variants}),
            }
            print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
