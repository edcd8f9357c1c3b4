"""Compiles a kernel to an object file that loads without Numba."""

import importlib

import llvmlite.binding as llvm
import numba

from npu_sim.kernels.isa import InstructionSet
from npu_sim.kernels.native.memory import OPTIONS


def compile_kernel(name: str, isa: InstructionSet, machine: llvm.TargetMachine, symbol: str) -> bytes:
    """Numba optimises the kernel. `machine` then makes code that uses no more than `isa` allows."""
    function = importlib.import_module(f"{__package__}.{name}").build(isa)
    compiled = numba.cfunc("int64(int64, int64, int64)", **OPTIONS)(function)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if value.name == compiled.native_name:
            value.name = symbol
        elif not value.is_declaration:
            value.linkage = "internal"
    # No kernel raises, so this removes Numba's handling of exceptions, which calls its runtime.
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    needed = [
        each.name for each in module.functions if each.is_declaration and not each.name.startswith("llvm.")
    ]
    if needed:
        raise RuntimeError(f"the {name} kernel must stand alone, but calls {needed}")
    return machine.emit_object(module)
