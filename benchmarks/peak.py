"""A loop of nothing but float32 multiply-adds, for the processor that the CPU kernel targets."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce

import llvmlite.binding as llvm
import torch
from llvmlite import ir

from perceive_graph.backends.cpu.machine_code import processor

_LANES, _ROUNDS = 16, 5 * 10**7


def _sums() -> int:
    """Enough independent sums to hide the latency, and few enough to stay in registers."""
    return 12 if "+avx512f" in processor().features else 6


def operations() -> int:
    """Of one call of `multiply_adds`, counting a multiply-add as two."""
    return 2 * _LANES * _sums() * _ROUNDS * torch.get_num_threads()


def multiply_adds() -> None:
    """Runs the loop once on each of torch's number of threads."""
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_engine().get_function_address("loop"))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for _ in range(torch.get_num_threads()):
            pool.submit(loop, (ctypes.c_float * _LANES)(*[0.37] * _LANES))


@cache
def _engine():
    vector, count = ir.VectorType(ir.FloatType(), _LANES), ir.IntType(64)
    module = ir.Module()
    fused = ir.Function(module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{_LANES}f32")
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [vector.as_pointer()]), "loop")
    start, body, end = (function.append_basic_block() for _ in range(3))
    builder = ir.IRBuilder(start)
    factor = builder.load(function.args[0], align=4)
    firsts = [builder.fadd(factor, vector([float(n)] * _LANES)) for n in range(_sums())]
    builder.branch(body)

    builder.position_at_end(body)
    done, *sums = builder.phi(count), *(builder.phi(vector) for _ in firsts)
    nexts = [builder.call(fused, [factor, factor, each]) for each in sums]
    next_done = builder.add(done, count(1))
    for each, first, then in zip(
        [done, *sums], [count(0), *firsts], [next_done, *nexts], strict=True
    ):
        each.add_incoming(first, start)
        each.add_incoming(then, body)
    builder.cbranch(builder.icmp_signed("<", next_done, count(_ROUNDS)), body, end)

    builder.position_at_end(end)
    builder.store(reduce(builder.fadd, nexts), function.args[0], align=4)
    builder.ret_void()

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(*processor(), jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
    engine.finalize_object()
    return engine
