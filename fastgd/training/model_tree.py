"""The arrays of a model: its parameters, and then any state that is not trained."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fastgd.compiler.frontend.library.registration import as_operand
from fastgd.compiler.ir.graph import DType
from fastgd.data.arrays import as_floats
from fastgd.data.structure import ParameterTree
from fastgd.runtime.memory import Array

_DIGIT_BITS = 22


def _iterate_leaves(tree: ParameterTree, value: Any, name: str) -> Iterator[Any]:
    """Yield the leaves of `value` unconverted. Raise unless it has the structure of `tree`."""
    label = name + tree.name.removeprefix("state")
    if tree.children is None:
        if isinstance(value, Mapping) or np.shape(value) != tree.shape:
            actual = "a dict" if isinstance(value, Mapping) else f"of shape {np.shape(value)}"
            raise ValueError(f"{label} is {actual}, but {tree.name} has shape {tree.shape}")
        yield value
        return
    is_sequence = isinstance(value, list | tuple) and tree.container_type is not dict
    keys = range(len(value)) if is_sequence else value if isinstance(value, Mapping) else ()
    if {*keys} != tree.children.keys():
        actual = f"the keys {[*keys]}" if keys else f"the type {type(value).__name__}"
        raise ValueError(f"{label} has {actual}, but {tree.name} has the keys {[*tree.children]}")
    for key, child in tree.children.items():
        yield from _iterate_leaves(child, value[key], name)


def _split_digits(integers: Any) -> Any:
    """Return int64 as floats that are exact in float32, along a new first axis."""
    wide, mask = integers.astype(np.int64), 2**_DIGIT_BITS - 1
    digits = wide & mask, (wide >> _DIGIT_BITS) & mask, wide >> 2 * _DIGIT_BITS
    return np.stack(digits).astype(np.float64)


def _join_digits(digits: Any, dtype: DType) -> Any:
    low, middle, high = digits.astype(np.int64)
    return (low + (middle << _DIGIT_BITS) + (high << 2 * _DIGIT_BITS)).astype(dtype)


class ModelTree(ParameterTree):
    """State shares the parameters' buffer, so whatever copies or averages them includes it."""

    def __init__(self, params: Any, state: Any = None) -> None:
        self.parameters = ParameterTree("params", params)
        self.parameter_count = len(self.parameters.leaves)
        self.state = None if state is None else ParameterTree("state", state)
        self.children = {0: self.parameters}
        # By leaf number: the state that is no float, such as a counter.
        self.integer_dtypes: dict[int, DType] = {}
        if self.state:
            leaves = map(np.asarray, _iterate_leaves(self.state, state, "state"))
            numbered = enumerate(leaves, self.parameter_count)
            self.integer_dtypes = {k: x.dtype for k, x in numbered if x.dtype.kind in "iub"}
            stored = self.state.assemble_leaves(self.encode_state(state, "state"))
            self.children[1] = ParameterTree("state", stored, self.parameters.stop)
        self.container_type, self.name = tuple, "params"
        self.start, self.stop = 0, self.leaves[-1].stop

    def encode_state(self, state: Any, name: str) -> list[Any]:
        """Return the leaves of `state`, which an error calls `name`, as the buffer stores them."""
        if self.state is None:
            return []
        leaves: list[Any] = []
        for leaf, value in zip(
            self.state.leaves, _iterate_leaves(self.state, state, name), strict=True
        ):
            if (number := self.parameter_count + len(leaves)) in self.integer_dtypes:
                if (value := as_operand(value)).dtype.kind == "f":
                    raise TypeError(
                        f"{leaf.name} has dtype {self.integer_dtypes[number]}, but {name} has a "
                        "float there; initialise it with floats, such as 0.0"
                    )
                value = _split_digits(value)
            leaves.append(value)
        return leaves

    def extract_model(self, params: Any, state: Any) -> list[Array]:
        """Return every leaf as a float array."""
        state_leaves = (as_floats("state", leaf) for leaf in self.encode_state(state, "state"))
        return [*self.parameters.extract_leaves(params), *state_leaves]

    def assemble_model(self, values: Iterable[Any]) -> tuple[Any, Any]:
        """Return the parameters and the state, from a float array or a tracer for each leaf."""
        dtypes = self.integer_dtypes
        params, *state = self.assemble_leaves(
            _join_digits(value, dtypes[number]) if number in dtypes else value
            for number, value in enumerate(values)
        )
        return params, state[0] if state else None
