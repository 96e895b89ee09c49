"""Compiles the Triton kernels for a chip that need not be present, and prints what they take.

Run as `python -m tests.support.compile_kernels CAPABILITY DTYPE:HEAD_SIZE...`, with no
TRITON_INTERPRET: a process has either the interpreter or the compiler.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import perceive_graph as pg
from perceive_graph.backends.triton import kernels, launches
from perceive_graph.backends.triton.attention import block_sizes, flatten

SPEC = """
layout: [prompt, answer]
rules:
  - all sees all causally
  - answer sees prompt where key.pos % 2 == query.pos % 2
"""
TENSORS = {  # [B, H, L, D] arguments, by their numbers of heads, and then [B, H, L] ones
    "forward": ([4, 2, 2, 4], 1),
    "backward_queries": ([4, 2, 2, 4, 4, 4], 2),
    "backward_keys": ([4, 2, 2, 4, 2, 2], 2),
}


def compiled(name, dtype, head_size, size, length):
    prompt = torch.ones(size, length - 5)
    prompt[1:, :2] = 0
    batch = pg.loads(SPEC).bind(prompt=prompt, answer=5)
    heads, statistics = TENSORS[name]
    tensors = [torch.empty(size, n, length, head_size, dtype=dtype) for n in heads]
    tensors += [torch.empty(size, 4, length)] * statistics
    mask, form = flatten(pg.sparsity_map(batch, block_sizes(head_size, dtype)))
    kernel, programs, arguments, options = launches.launch(
        getattr(kernels, name), tensors, mask, form, 1 / length
    )
    return kernel.warmup(*arguments, grid=(programs,), **options)


def main(capability, *cases):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    launches._is_cramped = lambda device: capability not in ("80", "90")
    for case in cases:
        dtype, head_size = case.split(":")
        for name in TENSORS:
            variants = [
                compiled(name, getattr(torch, dtype), int(head_size), *shape)
                for shape in [(2, 300), (1, 256), (3, 17), (16, 1024)]
            ]
            report = {
                "kernel": f"{name} {case}",
                "shared": variants[0].metadata.shared,
                "binary": len(variants[0].asm["cubin"]),
                "compilations": len({variant.hash for variant in variants}),
            }
            print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
