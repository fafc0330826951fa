"""Arrays on the stack survive LLVM's promotion to registers."""

import ctypes

import numpy as np
from llvmlite import ir

from fastgd.compiler.backend.executable import ENTRY_POINT, ExecutableBuilder, define_function
from fastgd.compiler.backend.vectors import (
    POINTER,
    allocate_array,
    emit_load,
    emit_store,
    offset_pointer,
)
from fastgd.compiler.ir.graph import FLOAT64


def test_vector_can_be_loaded_from_stores_at_descending_addresses():
    executable = ExecutableBuilder()
    builder, (values,) = define_function(executable.module, ENTRY_POINT, ir.VoidType(), [POINTER])
    array = allocate_array(builder, FLOAT64, 4)
    for source_offset, target_offset in (0, 16), (16, 0):
        half = emit_load(builder, offset_pointer(builder, values, source_offset), FLOAT64, 2)
        emit_store(builder, offset_pointer(builder, array, target_offset), FLOAT64, half)
    emit_store(builder, values, FLOAT64, emit_load(builder, array, FLOAT64, 4))
    builder.ret_void()
    code, x = executable.build_executable(), np.arange(4.0)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.entry_point.address)(x.ctypes.data)
    assert x.tolist() == [2, 3, 0, 1]
