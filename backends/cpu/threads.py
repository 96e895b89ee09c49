"""Runs the kernel's tasks on `torch.get_num_threads()` threads."""

import ctypes
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch

from perceive_graph.backends.cpu import machine_code
from perceive_graph.backends.cpu.kernel.call import (
    BLOCK,
    CHUNK,
    LISTS,
    MATRICES,
    VECTOR,
    Counter,
    Job,
    KernelCall,
    Task,
    Team,
)
from perceive_graph.plugins import Array

_Worker = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_FIRST_PROCESS = os.getpid()


def run(call: KernelCall, tasks: Array) -> bool:
    """Does the tasks, which are rows of `Task`. Tells whether all results were finite."""
    # Asked for fewer threads than before, OpenMP would end the others, and later start them anew.
    threads = torch.get_num_threads() if len(tasks) > 1 else 1
    size = _scratch_size(call, tasks)
    scratch = np.empty(min(threads, len(tasks)) * size + VECTOR, np.float32)
    start = scratch.ctypes.data
    start += -start % (VECTOR * scratch.itemsize)
    counters = np.zeros(len(Counter), np.int64)
    team = Team(tasks.ctypes.data, len(tasks), counters.ctypes.data, start, size)
    _in_parallel(machine_code.entry_point(machine_code.processor()), _pack(team, call), threads)
    return not counters[Counter.NOT_FINITE]


def _scratch_size(call: KernelCall, tasks: Array) -> int:
    """In floats, for one thread."""
    size = MATRICES * CHUNK * max(CHUNK, call.key_width, call.value_width)
    size += 2 * LISTS * (call.mask.blocks + 1) * BLOCK
    if call.job == Job.BACKWARD:
        columns = Task(*tasks.T)
        blocks = np.max((columns.stop_block - columns.first_block) * columns.writes_keys)
        size += int(blocks) * BLOCK * (call.key_width + call.value_width)
    return size


def _pack(team: Team, call: KernelCall) -> bytes:
    fields: list[Any] = [*team]
    for field in call:
        fields += field if isinstance(field, tuple) else [field]
    return struct.pack("".join(["d" if type(f) is float else "q" for f in fields]), *fields)


def _in_parallel(address: int, arguments: bytes, threads: int) -> None:
    # Torch's own threads spin for milliseconds after each operation, so others would have to
    # fight them for the cores. They do not survive a fork, though.
    if threads > 1 and os.getpid() == _FIRST_PROCESS and (parallel := _torch_openmp()):
        parallel(address, arguments, threads, 0)
        return
    work = _Worker(address)
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(threads - 1):
            pool.submit(work, arguments)
        work(arguments)


@cache
def _torch_openmp() -> Any:
    """`GOMP_parallel` of the OpenMP library that torch is linked with, if there is one."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
    parallel.restype = None
    return parallel
