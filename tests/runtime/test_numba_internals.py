"""Each private numba API that fastgd relies on. Run these tests first on a new numba release."""

import ctypes
import inspect
import re
import tomllib

import numba
import numpy as np
import pytest
from llvmlite import binding, ir
from numba.core import caching, codegen, compiler, dispatcher, lowering, typed_passes
from packaging.requirements import Requirement

from fastgd.runtime import numba_internals
from fastgd.runtime.jit import inlined
from fastgd.runtime.numba_internals import EntryPoint, Kernel
from fastgd.runtime.object_code import compile_module, link_objects
from tests.support import ROOT


@inlined
def double(x):
    return 2 * x


def call_inlined_function(x):
    return double(x) + 1


def make_dispatcher(dispatcher_class=Kernel, function=call_inlined_function):
    return dispatcher_class(function, caching.NullCache())


def test_the_version_is_capped_at_the_minor_release_under_test():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (allowed,) = (
        requirement.specifier
        for requirement in map(Requirement, dependencies)
        if requirement.name == "numba"
    )
    major, minor = map(int, numba.__version__.split(".")[:2])
    assert numba.__version__ in allowed
    assert f"{major}.{minor + 1}.0" not in allowed


def test_only_runtime_imports_numba_compiler_modules():
    import_pattern = re.compile(
        r"numba\.core\.(caching|codegen|compiler\w*|lowering|registry|typed_passes)"
    )
    importers = [
        file
        for file in ROOT.glob("fastgd/**/*.py")
        if import_pattern.search(file.read_text("utf-8"))
    ]
    assert {file.parent.name for file in importers} == {"runtime"}


def test_skipped_compiler_passes_exist():
    contexts = make_dispatcher().typingctx, make_dispatcher().targetctx
    state = compiler.Compiler(*contexts, None, (), None, compiler.Flags(), {}).state
    passes = [
        compiler_pass
        for compiler_pass, _ in compiler.DefaultPassBuilder.define_nopython_pipeline(state).passes
    ]
    assert {
        compiler_pass.name() for compiler_pass in passes
    } >= numba_internals.SKIPPED_PASSES | numba_internals.REFCOUNT_PASSES
    assert typed_passes.NativeLowering in passes


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (numba_internals._SinglePassLibrary, "_optimize_functions"),
        (numba_internals._SinglePassLibrary, "_optimize_final_module"),
        (numba_internals.FragmentLibrary, "_optimize_final_module"),
        (numba_internals.FragmentLibrary, "_finalize_final_module"),
        (numba_internals.FragmentLibrary, "_get_module_for_linking"),
        (numba_internals._OptsizeLowering, "pre_lower"),
    ],
)
def test_numba_calls_overridden_methods(owner, name, monkeypatch):
    assert hasattr(codegen.JITCodeLibrary, name) or hasattr(lowering.Lower, name)
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *arguments: calls.append(arguments) or original(*arguments)
    )
    triple = inlined(lambda x: 3 * x)
    assert make_dispatcher(function=lambda x: triple(x))(2.0) == 6
    assert calls


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (numba_internals, "_get_stub_executable"),
        (numba_internals, "_make_array"),
        (numba_internals._CachingTypingContext, "resolve_function_type"),
    ],
)
def test_numba_uses_custom_typing_and_target_contexts(owner, name, monkeypatch):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    increment_last = inlined(lambda x: x[-1] + 1)
    assert make_dispatcher(function=lambda x: increment_last(x[1:]))(np.arange(3.0)) == 3
    assert calls


def test_read_only_cache_locates_the_default_path():
    assert hasattr(caching.FunctionCache, "_impl_class")
    assert hasattr(caching.CompileResultCacheImpl, "_locator_classes")
    original = caching.FunctionCache(call_inlined_function).cache_path
    assert numba_internals.ReadOnlyCache(call_inlined_function).cache_path == original


def test_a_library_has_a_final_module_and_a_finalized_flag():
    library = codegen.JITCPUCodegen("own").create_library("empty")
    assert (library._final_module.name, library._finalized) == ("empty", False)


def test_codegen_exposes_its_target_machine():
    function = ir.Function(ir.Module(), ir.FunctionType(ir.IntType(32), []), "seven")
    ir.IRBuilder(function.append_basic_block()).ret(ir.IntType(32)(7))
    engine = link_objects([compile_module(function.module)])
    assert ctypes.CFUNCTYPE(ctypes.c_int32)(engine.get_function_address("seven"))() == 7


def test_llvmlite_does_not_dispose_pass_managers():
    assert binding.ModulePassManager._dispose is binding.ffi.ObjectRef._dispose


def test_lowering_class_marks_kernels_optsize():
    kernel = make_dispatcher()
    assert kernel(2.0) == 5
    assert "optsize" in kernel.inspect_llvm(kernel.signatures[0])


def test_the_nrt_option_decides_whether_a_kernel_may_allocate():
    def allocate(size):
        return np.empty(size).size

    assert make_dispatcher(EntryPoint, allocate)(3) == 3
    with pytest.raises(numba.TypingError, match="empty"):
        make_dispatcher(Kernel, allocate)(3)


def test_dispatcher_queries_its_cache_attribute():
    class RecordingCache(caching.NullCache):
        def load_overload(self, signature, context):
            requested_signatures.append(signature)

    requested_signatures = []
    assert Kernel(call_inlined_function, RecordingCache())(2.0) == 5
    assert requested_signatures == [(numba.float64,)]


def test_kernel_called_from_njit_compiles_no_overload():
    assert isinstance(dispatcher.Dispatcher._numba_type_, property)
    kernel = make_dispatcher(function=double)
    assert numba.njit(lambda x: kernel(x))(2.0) == 4
    assert not kernel.signatures


def test_private_load_overload_skips_context_refresh():
    load = caching.FunctionCache._load_overload
    assert list(inspect.signature(load).parameters) == ["self", "sig", "target_context"]
    assert "refresh" not in inspect.getsource(load)


def test_call_with_omitted_arguments_does_not_enter_the_compiler(monkeypatch):
    def add_offsets(x, first=0.25, second=0.5, name="default"):
        return x + first + second, name

    entry_point = make_dispatcher(EntryPoint, add_offsets)
    assert entry_point(1.0) == (1.75, None)
    monkeypatch.delattr(dispatcher._DispatcherBase, "_compile_for_args")
    assert entry_point(2.0) == (2.75, None)
    assert entry_point(2.0, second=1.0) == (3.25, None)
