"""What the code of a training step is compiled for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastgd.compiler.ir.graph import FLOAT32, FLOAT64, DType, Node, list_ancestors
from fastgd.compiler.ir.layout import Shape
from fastgd.compiler.programs.sparse_rows import SparseFormat, list_sparse_regions
from fastgd.kernels.model.rules import Rule
from fastgd.runtime.memory import Array


class ParameterUpdate(NamedTuple):
    """How a step treats one parameter. The numbers are in the region "settings"."""

    is_trained: bool = True
    is_scaled: bool = False  # Whether its learning rate has a factor.
    decays: bool = False


class ArrayFormat(NamedTuple):
    """How one array of the data stores a row."""

    dtype: DType
    shape: Shape
    is_contiguous: bool  # Otherwise its elements have one stride, which is given at run time.
    sparse: SparseFormat | None = None


class StepSpec(NamedTuple):
    """All that the code of a step depends on, besides the trace of the loss."""

    row_count: int
    formats: tuple[ArrayFormat, ...]
    # Where each starts in a buffer, and its shape. The last ones may be state, to which an update
    # writes the extra results of the trace.
    parameters: tuple[tuple[int, Shape], ...]
    is_float32: bool
    computes_gradient: bool = False  # Otherwise it only adds up the loss, and validates the data.
    rule: Rule | None = None  # Without one, the gradient is added to the region "gradient".
    gradient_scale: float = 1.0
    is_bounded: bool = False
    is_tuned: bool = False  # Whether it applies the accumulators EPS and MAX_GRADIENT_NORM.
    fixed_numbers: tuple[tuple[int, float], ...] = ()  # See `find_fixed_numbers`.
    updates: tuple[ParameterUpdate, ...] = ()  # For each parameter; empty for the default.
    is_clipped: bool = False

    def get_update(self, parameter_number: int) -> ParameterUpdate:
        return self.updates[parameter_number] if self.updates else ParameterUpdate()

    @property
    def dtype(self) -> DType:
        return FLOAT32 if self.is_float32 else FLOAT64


def find_fixed_numbers(numbers: Array) -> tuple[tuple[int, float], ...]:
    """Return the index and the value of each 0 and 1 among a tape's `numbers`.

    These are compiled in, as they allow simplifications. Others can change without compiling.
    """
    is_fixed = (numbers == 1) | ((numbers == 0) & ~np.signbit(numbers))
    return tuple((index, float(numbers[index])) for index in np.flatnonzero(is_fixed).tolist())


def get_data_region(array_number: int) -> str:
    return f"data{array_number}"


def list_data_regions(formats: Sequence[ArrayFormat]) -> list[str]:
    regions = []
    for number, array_format in enumerate(formats):
        region = get_data_region(number)
        regions += list_sparse_regions(region) if array_format.sparse else [region]
    return regions


def list_source_arrays(node: Node) -> list[int]:
    """Return the numbers of the data arrays that `node` is computed from."""
    regions = {x.attributes.region for x in list_ancestors([node]) if x.op == "load"}
    return sorted({int(x.removeprefix("data").partition(".")[0]) for x in regions - {"order"}})
