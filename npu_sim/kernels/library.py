"""Loads the kernels' machine code: from the cache on disk, or by compiling it.

The cache holds plain object files, so a warm start loads LLVM but not Numba. A file's name is a digest
of the kernel's source and of the instruction set that it may use, so machines can share a folder.
"""

import contextlib
import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, get_args

from npu_sim import files
from npu_sim.errors import Error
from npu_sim.kernels.calls import KernelCall, kernel_name
from npu_sim.kernels.isa import InstructionSet

_FORMAT_VERSION = 1
_KERNELS = ("sequence", *(kernel_name(call) for call in get_args(KernelCall)))
_SHARED_SOURCES = (
    "isa",
    "calls",
    "instructions",
    "native/compiler",
    "native/memory",
    "native/vectors",
    "native/output_stage",
    "native/lanes",
)
_DIGEST_BYTES = hashlib.sha256().digest_size

_lock = threading.Lock()
_loaded: dict[InstructionSet, "Library"] = {}


class Library(NamedTuple):
    addresses: dict[str, int]
    sequence: Callable[[int, int, int], int]
    """Runs a table of calls, without the interpreter's lock."""
    engine: Any
    """Owns the code."""


def is_compiled(isa: InstructionSet) -> bool:
    return isa in _loaded or is_cached(isa)


def is_cached(isa: InstructionSet) -> bool:
    return all(_read_cached(name, isa) for name in _KERNELS)


def load(isa: InstructionSet) -> Library:
    with _lock:
        if isa not in _loaded:
            _loaded[isa] = _link(isa)
        return _loaded[isa]


def target_machine(isa: InstructionSet, triple: str | None = None) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple or llvm.get_process_triple())
    features = ",".join(f"+{name}" for name in isa.features)
    return target.create_target_machine(features=features, opt=3, codemodel="jitdefault", jit=True)


def _link(isa: InstructionSet) -> Library:
    import llvmlite.binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(isa))
    for name in _KERNELS:
        engine.add_object_file(llvm.ObjectFileRef.from_data(_read_cached(name, isa) or _compile(name, isa)))
    engine.finalize_object()
    addresses = {name: engine.get_function_address(_symbol(name)) for name in _KERNELS}
    signature = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)
    return Library(addresses, signature(addresses["sequence"]), engine)


def _symbol(name: str) -> str:
    return f"npu_sim_{name}"


def _compile(name: str, isa: InstructionSet) -> bytes:
    from npu_sim.kernels.native.compiler import compile_kernel

    code = compile_kernel(name, isa, target_machine(isa), _symbol(name))
    with contextlib.suppress(Error):  # Without a cache, the next process only has to compile again.
        files.write_file(files.cache_folder() / _file_name(name, isa), code + hashlib.sha256(code).digest())
    return code


def _read_cached(name: str, isa: InstructionSet) -> bytes | None:
    try:
        stored = files.read_bytes(files.cache_folder() / _file_name(name, isa))
    except Error:
        return None
    code, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


@functools.cache
def _file_name(name: str, isa: InstructionSet) -> str:
    import llvmlite.binding as llvm

    digest = hashlib.sha256(
        repr((_FORMAT_VERSION, isa, llvm.get_process_triple(), llvm.llvm_version_info)).encode()
    )
    for source in (*_SHARED_SOURCES, f"native/{name}"):
        digest.update((Path(__file__).parent / f"{source}.py").read_bytes())
    return f"{name}-{isa.name}-{digest.hexdigest()[:20]}.o"
