"""Compiling LLVM modules that are built outside numba, and loading their object code."""

import functools
from collections.abc import Iterable

from llvmlite import binding, ir
from numba.core import config

from fastgd.runtime.numba_internals import get_host_target_machine, run_and_dispose


@functools.cache
def _get_target_machine(triple: str | None) -> binding.TargetMachine:
    if triple is None:
        return get_host_target_machine()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple).create_target_machine()


def _make_pass_manager() -> binding.ModulePassManager:
    """Return passes for code that is already vectorised and unrolled.

    The default pipeline is slower, and its VectorCombine pass corrupts vectors of odd lengths.
    """
    passes = binding.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_dead_store_elimination_pass()
    passes.add_aggressive_dce_pass()
    return passes


def compile_module(module: ir.Module, triple: str | None = None) -> bytes:
    """Return the object file of `module`, for this processor or for the generic one of `triple`."""
    machine = _get_target_machine(triple)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    with (
        binding.create_context() as context,
        binding.parse_assembly(str(module), context) as parsed_module,
    ):
        parsed_module.verify()
        builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options())
        run_and_dispose(_make_pass_manager(), parsed_module, builder)
        parsed_module.verify()  # Invalid code would abort the process in the next step.
        return bytes(machine.emit_object(parsed_module))


def link_objects(object_files: Iterable[bytes]) -> binding.ExecutionEngine:
    """Load `object_files` into this process. The returned engine owns all their memory."""
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        jit=True
    )
    engine = binding.create_mcjit_compiler(
        binding.parse_assembly(""), machine, config.USE_LLVMLITE_MEMORY_MANAGER
    )
    for object_file in object_files:
        engine.add_object_file(binding.ObjectFileRef.from_data(object_file))
    engine.finalize_object()
    return engine
