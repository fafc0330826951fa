"""What every compiled program has: its code, its constants and its workspace."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastgd.compiler.backend.executable import Executable
from fastgd.compiler.lowering.plan import ConstantPool, Plan
from fastgd.runtime.memory import Array, allocate_aligned

_MIN_ALIGNED_WORDS = 128  # For fewer, aligning takes longer than it saves.


def _allocate_words(count: int) -> Array:
    is_small = count < _MIN_ALIGNED_WORDS
    return np.zeros(count) if is_small else allocate_aligned(count, sparse_access=True)


@dataclass(frozen=True)
class Program:
    executable: Executable
    constants: ConstantPool
    workspace_bytes: int
    partition_count: int  # The most threads that it can use.
    work: int  # Of one call, as in `costs`.

    @classmethod
    def from_plan(cls, plan: Plan, executable: Executable) -> Program:
        return cls(
            executable, plan.constants, plan.workspace_bytes, plan.partition_count, plan.work
        )

    @np.errstate(all="ignore")
    def pack_constants(self, arrays: Sequence[NDArray[Any]]) -> Array:
        """Return the memory of the region CONSTANTS, given the constants of a tape."""
        pool = _allocate_words(self.constants.byte_count // 8)
        for constant, offset in self.constants.byte_offsets.items():
            values = constant.convert_array(arrays[constant.number])
            np.ndarray(values.shape, constant.type.dtype, pool.data, offset)[...] = values
        return pool

    def allocate_workspace(self, header_size: int = 0) -> Array:
        """Return `header_size` float64 entries, followed by the region WORKSPACE."""
        return _allocate_words(header_size + self.workspace_bytes // 8)
