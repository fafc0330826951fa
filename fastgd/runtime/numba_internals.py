"""All uses of the private APIs and options of numba and llvmlite.

They may change in any minor release, so pyproject.toml caps numba's version.
test_numba_internals.py covers each one; run it first on a new release.
"""

import functools
import inspect
from collections.abc import Callable

from llvmlite import binding, ir
from llvmlite.binding.newpassmanagers import NewPassManager
from numba import _dispatcher
from numba.core import caching, types
from numba.core.base import BaseContext
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.compiler import CompilerBase, CompileResult, DefaultPassBuilder, StateDict
from numba.core.compiler_machinery import PassManager, register_pass
from numba.core.datamodel.models import DataModel
from numba.core.lowering import Lower
from numba.core.registry import CPUDispatcher
from numba.core.typed_passes import NativeLowering
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature

from fastgd.runtime.compiling import deliver_pending_interrupt, guard_compilation

# Kernels have no closures, array expressions or `with` blocks, and LLVM does their inlining.
SKIPPED_PASSES = {
    "inline_closure_likes",
    "inline_inlinables",
    "inline_overloads",
    "nopython_rewrites",
    "with_lifting",
}
REFCOUNT_PASSES = {"ir_legalization"}  # Inserts the `del` statements that reference counting needs.


class _SinglePassLibrary(JITCodeLibrary):
    """A code library that runs the full optimisation pipeline once.

    numba's default optimises each function in full, and then the module twice.
    """

    def _optimize_functions(self, module: binding.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        run_and_dispose(passes, module, self._codegen._pass_builder())

    def _optimize_final_module(self) -> None:
        _optimize_module(self._final_module, self._codegen)


class FragmentLibrary(_SinglePassLibrary):
    """A library that is only linked into kernels, so it skips optimisation and code emission."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def run_and_dispose(
    passes: NewPassManager, module: binding.ModuleRef, builder: binding.PassBuilder
) -> None:
    passes.run(module, builder)
    NewPassManager._dispose(passes)  # llvmlite never frees the pass manager.
    passes.detach()


def _optimize_module(module: binding.ModuleRef, codegen: JITCPUCodegen) -> None:
    builder = codegen._pass_builder()
    run_and_dispose(builder.getModulePassManager(), module, builder)


class _ArrayFields:
    """Reads an array's fields from its value. numba would first copy it to the stack."""

    __slots__ = "_builder", "_model", "_value"

    def __init__(self, model: DataModel, builder: ir.IRBuilder, value: ir.Value) -> None:
        self._model, self._builder, self._value = model, builder, value

    def __getattr__(self, name: str) -> ir.Value:
        return self._model.get(self._builder, self._value, name)

    def _getvalue(self) -> ir.Value:
        return self._value


def _make_array(
    array_type: types.Array,
    context: BaseContext,
    builder: ir.IRBuilder,
    value: ir.Value | None = None,
    ref: ir.Value | None = None,
) -> object:
    if value is None:
        return type(context).make_array(context, array_type)(context, builder, ref=ref)
    return _ArrayFields(context.data_model_manager[array_type], builder, value)


# Valid for one entry point: calls may resolve differently under another's options.
_signature_cache: dict[tuple[object, ...], Signature | None] = {}


class _CachingTypingContext:
    """A typing context that memoises calls. numba tries every template at each operator use."""

    def __init__(self, context: TypingContext) -> None:
        self._context = context

    def __getattr__(self, name: str) -> object:
        return getattr(self._context, name)

    def resolve_function_type(
        self,
        function: types.Type,
        arguments: tuple[types.Type, ...],
        keywords: dict[str, types.Type],
    ) -> Signature | None:
        key = function, *arguments, *dict(keywords).items()
        if _signature_cache.get(key) is None:
            _signature_cache[key] = self._context.resolve_function_type(
                function, arguments, keywords
            )
        return _signature_cache[key]


class _OptsizeLowering(Lower):
    def pre_lower(self) -> None:
        super().pre_lower()
        # The loops are explicitly vectorised. Unrolling them costs compile time and gains no speed.
        self.function.attributes.add("optsize")


@register_pass(mutates_CFG=True, analysis_only=False)
class _LoweringPass(NativeLowering):
    _name = "fastgd_lowering"
    lowering_class = _OptsizeLowering

    def run_pass(self, state: StateDict) -> bool:
        deliver_pending_interrupt()
        context = state.targetctx  # A copy that is local to the function being compiled.
        context.refresh()
        if not state.flags.nrt:
            context.refresh = lambda: None
            context.make_array = lambda array_type: functools.partial(_make_array, array_type)
        if state.flags.no_cpython_wrapper:
            state.library = FragmentLibrary(context.codegen(), state.func_id.func_qualname)
            context.get_executable = _get_stub_executable
        elif not state.flags.nrt:
            state.library = _SinglePassLibrary(context.codegen(), state.func_id.func_qualname)
            state.library.enable_object_caching()
        return bool(super().run_pass(state))


def _get_stub_executable(library: FragmentLibrary, *_: object) -> Callable[..., object]:
    """Return a distinct built-in function, which a dispatcher stores but never calls."""
    library.finalize()
    return library.__sizeof__


class _KernelCompiler(CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
        skipped_passes = SKIPPED_PASSES
        if not self.state.flags.nrt:
            self.state.typingctx = _CachingTypingContext(self.state.typingctx)
            skipped_passes = skipped_passes | REFCOUNT_PASSES
        pipeline.passes = [
            (_LoweringPass if compiler_pass is NativeLowering else compiler_pass, description)
            for compiler_pass, description in pipeline.passes
            if compiler_pass.name() not in skipped_passes
        ]
        pipeline.finalize()
        return [pipeline]


# Allow fused multiply-add contraction, but no reassociation of sums.
_OPTIONS = {
    "error_model": "numpy",
    "fastmath": {"contract"},
    "forceinline": False,  # Otherwise a kernel inherits this flag from the caller that compiles it.
    "no_cfunc_wrapper": True,
}


def make_fragment_options(*, inlined: bool) -> dict[str, object]:
    """Return the `register_jitable` options for a function that only kernels call."""
    overrides = {"_nrt": False, "no_cpython_wrapper": True, "pipeline_class": _KernelCompiler}
    return _OPTIONS | overrides | {"forceinline": inlined}


class EntryPoint(CPUDispatcher):
    """An `njit` dispatcher that ignores NUMBA_DISABLE_JIT, as kernels cannot run as Python."""

    # Without the numba runtime (NRT) a kernel cannot allocate or leak, and array views need no
    # atomic reference counting.
    allocates = True

    def __init__(self, function: Callable[..., object], cache: caching.NullCache) -> None:
        options = _OPTIONS | {"nopython": True, "nogil": True, "_nrt": self.allocates}
        super().__init__(function, targetoptions=options, pipeline_class=_KernelCompiler)
        self._cache = cache
        if function.__defaults__:
            self._pass_defaults_by_value()

    def _pass_defaults_by_value(self) -> None:
        """Make a call from Python pass its omitted arguments as values, and a string as None.

        numba's type cache confuses omitted floats of different values, so each such call would go
        through `compile`. It has no entry for a string, which costs more than a small call does.
        """
        names = tuple(inspect.signature(self.py_func).parameters)
        defaults = tuple(None if type(value) is str else value for value in self.__defaults__)
        # The flags are `can_fallback`, `has_stararg` and `exact_match_required`.
        _dispatcher.Dispatcher.__init__(
            self, self._tm.get_pointer(), len(names), True, names, defaults, False, False, False
        )

    def __reduce__(self) -> str:
        """Pickle by qualified name, like a module-level function."""
        return str(self.__qualname__)

    def compile(self, signature: Signature) -> Callable[..., object]:
        with guard_compilation():
            try:
                return super().compile(signature)
            finally:
                _signature_cache.clear()


class Kernel(EntryPoint):
    allocates = False

    @property
    def _numba_type_(self) -> types.Function:
        """The type of the fragment, so that a calling kernel compiles no Python wrapper for it."""
        self.typingctx.refresh()
        return self.typingctx.resolve_value_type(self.py_func)


def _skip_writable_check(locator: type) -> type:
    return type(locator.__name__, (locator,), {"ensure_cache_path": lambda self: None})


class ReadOnlyCache(caching.FunctionCache):
    """A cache in numba's preferred directory, which numba itself skips if it is read-only."""

    class _impl_class(caching.CompileResultCacheImpl):
        _locator_classes = (
            _skip_writable_check(caching.UserProvidedCacheLocator),
            _skip_writable_check(caching.InTreeCacheLocator),
        )


def load_without_runtime(
    function_cache: caching.FunctionCache, signature: Signature, context: BaseContext
) -> CompileResult | None:
    """Load a cached overload without importing numba's NumPy support and BLAS.

    `load_overload` imports both, which takes a third of the start-up time.
    """
    return function_cache._load_overload(signature, context)


@functools.cache
def _get_codegen() -> JITCPUCodegen:
    return JITCPUCodegen("fastgd")


def get_host_target_machine() -> binding.TargetMachine:
    """Return the machine that numba compiles for, which NUMBA_CPU_NAME can override."""
    return _get_codegen()._tm


def describe_host_target() -> tuple[str, ...]:
    """Return the triple, the processor and the features that numba compiles for."""
    return _get_codegen().magic_tuple()


@functools.cache
def get_native_address(kernel: Callable[..., object], argument_count: int) -> int:
    """Return the address of a kernel of int64 arguments, in numba's calling convention."""
    assert isinstance(kernel, Kernel)
    kernel.compile(signature := (types.int64,) * argument_count)
    result = kernel.overloads[signature]
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
