"""Nested parameters (pytrees): a matrix, or dicts, lists and tuples of numbers and arrays."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from fastgd.data.arrays import as_floats, check_finite
from fastgd.runtime.memory import Array


def is_nested(value: object) -> bool:
    """Return whether `value` is a dict, or a list or tuple that is not just a numeric array."""
    if not isinstance(value, list | tuple):
        return isinstance(value, Mapping)
    return (
        hasattr(value, "_fields")
        or any(
            is_nested(child) or (isinstance(child, np.ndarray) and child.ndim > 0)
            for child in value
        )
        or len({len(child) if isinstance(child, list | tuple) else None for child in value}) > 1
    )


class ParameterTree:
    """Maps each node of `template` to its range `start:stop` in the solvers' flat vector."""

    def __init__(self, name: str, template: Any, start: int = 0) -> None:
        self.children: dict[Any, ParameterTree] | None = None
        self.container_type: Any = dict if isinstance(template, Mapping) else type(template)
        self.name, self.start, self.stop = name, start, start
        if is_nested(template):
            self.children = {}
            for key, child in (
                template.items() if self.container_type is dict else enumerate(template)
            ):
                self.children[key] = ParameterTree(f"{name}[{key!r}]", child, self.stop)
                self.stop = self.children[key].stop
        else:
            check_finite(name, array := as_floats(name, template))
            self.shape, self.stop = array.shape, start + array.size
        if self.stop == start:
            raise ValueError(f"{name} holds no numbers")

    @cached_property
    def leaves(self) -> list[ParameterTree]:
        """The nodes of the scalars and arrays, in order."""
        if self.children is None:
            return [self]
        return [leaf for child in self.children.values() for leaf in child.leaves]

    def assemble_leaves(self, values: Iterable[object]) -> Any:
        """Build the nested container from one value per leaf."""
        values = iter(values)
        if self.children is None:
            return next(values)
        if self.container_type is dict:
            return {key: child.assemble_leaves(values) for key, child in self.children.items()}
        return getattr(self.container_type, "_make", self.container_type)(
            [child.assemble_leaves(values) for child in self.children.values()]
        )

    def extract_leaves(self, template: Any) -> list[Array]:
        """Return the leaves of `template` as float arrays; the inverse of `assemble_leaves`."""
        if self.children is None:
            return [as_floats(self.name, template)]
        return [
            leaf
            for key, child in self.children.items()
            for leaf in child.extract_leaves(template[key])
        ]

    def split_vector(self, vector: Any) -> list[Any]:
        """Return each leaf's segment of `vector`, which is an array or a tracer."""
        segments = (vector[x.start : x.stop] if x.shape else vector[x.start] for x in self.leaves)
        return [
            segment.reshape(leaf.shape) if len(leaf.shape) > 1 else segment
            for segment, leaf in zip(segments, self.leaves, strict=True)
        ]

    def unflatten(self, vector: object) -> Any:
        return self.assemble_leaves(self.split_vector(vector))

    def unflatten_rows(self, rows: Array) -> Any:
        """Unflatten each row of a matrix. Every leaf gains a first axis, which indexes the rows."""
        return self.assemble_leaves(
            rows[:, leaf.start : leaf.stop].reshape(len(rows), *leaf.shape) for leaf in self.leaves
        )

    def flatten_rows(self, value: Any) -> Array:
        """Return the matrix of which `value` is `unflatten_rows`."""
        return np.hstack([leaf.reshape(len(leaf), -1) for leaf in self.extract_leaves(value)])

    def get_entry_names(self, prefix: str = "") -> list[str]:
        """Return a name for each entry of the flat vector."""
        if self.children is None:
            return [
                f"{prefix or 'x'}{list(index) if index else ''}" for index in np.ndindex(self.shape)
            ]
        has_names = self.container_type is dict or hasattr(self.container_type, "_fields")
        names = []
        for key, child in zip(
            getattr(self.container_type, "_fields", self.children),
            self.children.values(),
            strict=True,
        ):
            names += child.get_entry_names(
                f"{prefix}{prefix and '.'}{key}" if has_names else f"{prefix or 'x'}[{key}]"
            )
        return names

    def flatten(self, name: str, value: object, default: float | None = None) -> Array:
        """Return `value` as a flat vector; the inverse of `unflatten`.

        With a `default`, a subtree may be omitted or be a scalar.
        """
        value = default if value is None else value
        if self.children is None:
            array = as_floats(name, value)
            if array.shape != self.shape and (default is None or array.ndim):
                raise ValueError(f"{name} must have the shape {self.shape}, not {array.shape}")
            return np.broadcast_to(array, self.shape).astype(np.float64).ravel()
        if (
            isinstance(value, list | tuple)
            and self.container_type is not dict
            and len(value) == len(self.children)
        ):
            value = dict(enumerate(value))
        elif default is not None and not isinstance(value, Mapping | list | tuple):
            value = dict.fromkeys(self.children, value)
        if not isinstance(value, Mapping) or value.keys() - self.children.keys():
            expected = (
                f"with the keys {list(self.children)}"
                if self.container_type is dict
                else f"of {len(self.children)} parts"
            )
            raise ValueError(f"{name} must be a {self.container_type.__name__} {expected}")
        return np.concatenate(
            [
                child.flatten(f"{name}[{key!r}]", value.get(key), default)
                for key, child in self.children.items()
            ]
        )
