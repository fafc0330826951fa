"""Row readers, which read each storage format as (x - center) * scale.

The intercept is an extra column after the last. It holds x = 0, so a `center` of -1 makes it a
column of ones and a `center` of 0 disables it. `center` and `scale` are padded arrays, or None to
omit that operation at compile time.

Block methods process the rows `order[start:stop]`, and store row `start + r` at index r of their
buffers. Buffers are padded, with zero factors in the padding.
"""

from fastgd.kernels.model.rows.base import (
    MAX_ABS,
    STORED_COUNT,
    SUM,
    SUM_SQUARES,
    BlockRowReader,
    RowReader,
    get_row_index,
)
from fastgd.kernels.model.rows.column_major import DenseColumns
from fastgd.kernels.model.rows.csr import SparseRows
from fastgd.kernels.model.rows.row_major import DenseRows, StridedRows

__all__ = [
    "MAX_ABS",
    "STORED_COUNT",
    "SUM",
    "SUM_SQUARES",
    "BlockRowReader",
    "DenseColumns",
    "DenseRows",
    "RowReader",
    "SparseRows",
    "StridedRows",
    "get_row_index",
]
