"""Machine code that can be pickled, and the builder that compiles it in interruptible pieces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from llvmlite import binding, ir

from fastgd import budget
from fastgd.runtime.calls import FunctionPointer
from fastgd.runtime.compiling import guard_compilation
from fastgd.runtime.object_code import compile_module, link_objects
from fastgd.runtime.processor import X86
from fastgd.runtime.special import link_special_functions

ENTRY_POINT = "entry_point"
# LLVM takes about a quarter of a second for this many. Ctrl-C and the deadline wait for it.
_MODULE_INSTRUCTIONS = 3000


@dataclass(frozen=True)
class Executable:
    object_files: tuple[bytes, ...]
    calls_scipy: bool

    def __reduce__(self) -> tuple[object, ...]:
        return Executable, (self.object_files, self.calls_scipy)

    @cached_property
    def _engine(self) -> binding.ExecutionEngine:
        if self.calls_scipy:
            link_special_functions()
        with guard_compilation():
            # Two threads may both get here. Replacing an engine would free code that is running.
            return vars(self).setdefault("_engine", link_objects(self.object_files))

    @cached_property
    def entry_point(self) -> FunctionPointer:
        """It is valid for as long as this object lives."""
        return FunctionPointer(self._engine.get_function_address(ENTRY_POINT))


def define_function(
    module: ir.Module, name: str, result_type: ir.Type, argument_types: Sequence[ir.Type]
) -> tuple[ir.IRBuilder, Sequence[ir.Argument]]:
    function = ir.Function(module, ir.FunctionType(result_type, argument_types), name)
    function.attributes.add("nounwind")
    return ir.IRBuilder(function.append_basic_block()), function.args


class ExecutableBuilder:
    """`module` must define ENTRY_POINT. It can call the functions of `add_function` by name."""

    def __init__(self, target: str | None = None) -> None:
        """`target` is an LLVM triple to compile for, instead of this machine."""
        self.module, self._library, self._target = ir.Module(), ir.Module(), target
        self._object_files: list[bytes] = []
        self._calls_scipy, self.is_x86 = False, target.startswith("x86") if target else X86

    def _compile_module(self, module: ir.Module) -> None:
        budget.charge_work(0)
        self._calls_scipy |= any(name.startswith("fastgd_") for name in module.globals)
        with guard_compilation():
            self._object_files.append(compile_module(module, self._target))

    def add_function(self, define: Callable[[ir.Module], None]) -> None:
        define(self._library)
        blocks = (block for function in self._library.functions for block in function.blocks)
        if sum(len(block.instructions) for block in blocks) > _MODULE_INSTRUCTIONS:
            self._compile_module(self._library)
            self._library = ir.Module()

    def build_executable(self) -> Executable:
        for module in self._library, self.module:
            if module.functions:
                self._compile_module(module)
        return Executable(tuple(self._object_files), self._calls_scipy)
