"""SciPy's special functions, called from machine code through their public Cython interface."""

import ctypes
import functools
import re
from collections.abc import Callable

from llvmlite import binding
lazy from scipy.special import cython_special

from fastgd.runtime.ir_math import IRValue, wrap_c_function
from fastgd.runtime.simd import INT32

_ARITIES: dict[str, int] = {}


def wrap_scipy_function(name: str, arity: int = 1) -> Callable[..., IRValue]:
    """Return an emitter that calls `scipy.special.cython_special.<name>` once for each lane."""
    _ARITIES[name] = arity
    # The trailing argument is Cython's skip_dispatch flag.
    call = wrap_c_function(f"fastgd_{name}", INT32(0))

    def link_and_call(*operands: IRValue) -> IRValue:
        link_special_functions()
        return call(*operands)

    return link_and_call


@functools.cache
def link_special_functions() -> None:
    """Register the addresses of the special functions as LLVM symbols.

    Call this before loading any code that references them, including code from the disk cache.
    """
    capsule_type, string_type = ctypes.py_object, ctypes.c_char_p
    get_signature = ctypes.PYFUNCTYPE(string_type, capsule_type)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )
    get_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, capsule_type, string_type)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    addresses = {}
    for key, capsule_object in cython_special.__pyx_capi__.items():
        name, signature = re.sub(r"^__pyx_fuse_[0-9_]+", "", key), get_signature(capsule_object)
        if name in _ARITIES and signature.startswith(
            b"double (" + b"double, " * _ARITIES[name] + b"int"
        ):
            addresses[name] = get_address(capsule_object, signature)
    for name in _ARITIES:
        binding.add_symbol(f"fastgd_{name}", addresses[name])
