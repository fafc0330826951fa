"""Flush-to-zero mode for denormals (magnitudes below 2e-308) while a descent loop runs.

Weights and moments that only decay end up in the denormal range, where x86 arithmetic is many times
slower. The mode is per thread, and each kernel restores it before it returns.
"""

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing import Context as TypingContext
from numba.extending import intrinsic

from fastgd.runtime.processor import X86
from fastgd.runtime.simd import INT32, IntrinsicDefinition, call_llvm

# The flush-to-zero (FTZ) and denormals-are-zero (DAZ) bits of the MXCSR register.
_FLUSH_BITS = 0x8040


def emit_set_flush_flags(builder: ir.IRBuilder, flags: ir.Value | None = None) -> ir.Value:
    """Emit code that sets FTZ and DAZ to `flags` (default: both on). Return the previous flags."""
    if not X86:
        return INT32(0)
    slot = cgutils.alloca_once(builder, INT32)
    pointer = builder.bitcast(slot, cgutils.voidptr_t)
    call_llvm(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), pointer)
    previous_mxcsr = builder.load(slot)
    other_bits = builder.and_(previous_mxcsr, INT32(0xFFFF ^ _FLUSH_BITS))
    builder.store(builder.or_(other_bits, INT32(_FLUSH_BITS) if flags is None else flags), slot)
    call_llvm(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), pointer)
    return builder.and_(previous_mxcsr, INT32(_FLUSH_BITS))


@intrinsic
def flush_denormals(typing_context: TypingContext) -> IntrinsicDefinition:
    """Enable flush-to-zero mode, and return the previous flags for `set_flush_flags`."""
    return types.int32(), lambda context, builder, *_: emit_set_flush_flags(builder)


@intrinsic
def set_flush_flags(typing_context: TypingContext, flags: types.Type) -> IntrinsicDefinition:
    """Set the FTZ and DAZ bits to `flags`, and return the previous flags."""
    return types.int32(types.int32), lambda context, builder, _, values: emit_set_flush_flags(
        builder, *values
    )
