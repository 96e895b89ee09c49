"""Gets the kernel's machine code: from the cache on disk, or else from a compiling child process.

Loading takes only LLVM, so this process never pays for importing Numba.
"""

import hashlib
import logging
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from filelock import FileLock

from perceive_graph.backends.cpu import kernel
from perceive_graph.backends.cpu.kernel.call import ENTRY

_DIGEST_BYTES = 32
_LONGEST_WAIT = 120  # seconds, for another process that is compiling
_engines: list[Any] = []  # each owns the memory of code that may still be running


class Processor(NamedTuple):
    """In LLVM's words, such as "haswell" and "+avx2,+fma"."""

    name: str
    features: str


@cache
def processor() -> Processor:
    """This machine's, unless Numba's variables name another."""
    if name := os.environ.get("NUMBA_CPU_NAME"):
        return Processor(name, os.environ.get("NUMBA_CPU_FEATURES", ""))
    return Processor(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


@cache
def entry_point(target: Processor) -> int:
    """The address of the kernel's function, which takes one pointer."""
    code = code_for(target)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    address: int = engine.get_function_address(ENTRY)
    return address


def cache_file(target: Processor) -> Path:
    """Its name follows from all that the code depends on."""
    digest = hashlib.sha256(repr((target, llvm.get_process_triple())).encode())
    digest.update(f"{version('numba')} {version('llvmlite')}".encode())
    for source in sorted(Path(kernel.__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    # For a user without a home, never a relative "~": code must not come from the working folder.
    own_caches = Path(os.sep, os.path.expanduser("~"), ".cache")
    caches = os.environ.get("XDG_CACHE_HOME") or own_caches
    folder = os.environ.get("PERCEIVE_GRAPH_CACHE") or Path(caches, "perceive-graph")
    return Path(folder, f"attention-{digest.hexdigest()[:24]}.bin")


def code_for(target: Processor) -> bytes:
    file = cache_file(target)
    if code := _read(file):
        return code
    with ExitStack() as stack:
        # The lock only spares work: a half-written file fails its checksum.
        with suppress(OSError, NotImplementedError):
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(file.with_suffix(".lock"), timeout=_LONGEST_WAIT))
        if code := _read(file):
            return code
        log = logging.getLogger("perceive_graph")
        log.warning("perceive-graph: compiling the CPU attention kernel, once, into %s", file)
        code = _compile(target)
        try:
            file.write_bytes(hashlib.sha256(code).digest() + code)
        except OSError as error:
            log.warning(
                "perceive-graph: each process will compile the kernel again (%s); "
                "set PERCEIVE_GRAPH_CACHE to a folder that can be written",
                error,
            )
        return code


def _read(file: Path) -> bytes | None:
    try:
        content = file.read_bytes()
    except OSError:
        return None
    checksum, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def _compile(target: Processor) -> bytes:
    # The user's settings for Numba, such as NUMBA_DISABLE_JIT, are meant for their own code.
    settings = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    settings |= {
        "NUMBA_CPU_NAME": target.name,
        "NUMBA_CPU_FEATURES": target.features,
        "NUMBA_OPT": "0",
        "PYTHONPATH": os.pathsep.join(os.path.abspath(folder) for folder in sys.path),
    }
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "kernel.o")
        command = [sys.executable, "-m", kernel.__name__, str(output)]
        child = subprocess.run(command, env=settings, cwd=folder, capture_output=True, text=True)
        if child.returncode:
            raise RuntimeError(
                "the CPU attention kernel did not compile; backend='sdpa' does without it\n"
                + child.stderr[-2000:]
            )
        return output.read_bytes()
