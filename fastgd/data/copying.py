"""Deep copies of chunks, which share no memory with the buffers of the reader that made them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastgd.data.arrays import is_sparse


def copy_data(value: Any) -> Any:
    """Copy an array, a column, a table or a dict of columns, keeping its type.

    Raises NotImplementedError for a type whose memory cannot be duplicated with certainty.
    """
    if value is None or np.isscalar(value):
        return value
    if isinstance(value, np.ndarray):
        return value.copy(order="K")
    if is_sparse(value):
        return value.copy()
    if isinstance(value, Mapping):
        return {key: copy_data(column) for key, column in value.items()}
    # These libraries' own copy methods share Arrow buffers, which may wrap a NumPy array.
    # Gathering the rows allocates new ones.
    match type(value).__module__.partition(".")[0]:
        case "pandas":  # It would return a view for the indices 0, 1, 2, ...
            return value.take(np.arange(-len(value), 0))
        case "pyarrow":
            return value.take(np.arange(len(value)))
        case "polars":
            return value[np.arange(len(value))]
    raise NotImplementedError(f"cannot copy a {type(value).__name__}")
