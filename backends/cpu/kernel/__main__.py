"""Compiles the kernel into the object file that the argument names.

The code is for the processor in `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES`, and needs neither Numba
nor Python to run. Numba only translates: the whole is optimised once, here.
"""

import sys
from pathlib import Path

import llvmlite.binding as llvm
import numba

from perceive_graph.backends.cpu.kernel.call import ENTRY
from perceive_graph.backends.cpu.kernel.vectors import longs, void
from perceive_graph.backends.cpu.kernel.worker import work


def object_code() -> bytes:
    translated = numba.cfunc(void(longs), error_model="numpy", _nrt=False)(work)
    module = llvm.parse_assembly(translated.inspect_llvm())
    for symbol in *module.functions, *module.global_variables:
        if symbol.name == translated.native_name:
            symbol.name = ENTRY
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    machine = llvm.Target.from_triple(module.triple).create_target_machine(
        numba.config.CPU_NAME, numba.config.CPU_FEATURES, opt=3, jit=True
    )
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    code: bytes = machine.emit_object(module)
    return code


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(object_code())
