"""Importing fastgd under `python -X lazy_imports=all`."""

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def disable_lazy_imports() -> Iterator[None]:
    """Defer only the imports that are marked `lazy`.

    numba registers its types as a side effect of imports, some of them while it compiles. It also
    reads a kernel's globals from their dict, where a deferred import is an unresolved proxy.
    """
    mode = sys.get_lazy_imports()
    sys.set_lazy_imports("normal")
    try:
        yield
    finally:
        sys.set_lazy_imports(mode)
