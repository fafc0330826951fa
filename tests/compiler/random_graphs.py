"""A seeded generator of IR graphs.

Their floats are small integers, so every order of summation gives the same result, and tests can
compare exactly.
"""

import math
import random

import numpy as np

from fastgd.compiler.ir.elementwise import COMPARISONS, apply_operation, cast_node, check_index
from fastgd.compiler.ir.evaluator import evaluate_graph
from fastgd.compiler.ir.graph import BOOL, FLOAT32, FLOAT64, INT64, Graph, TensorType
from fastgd.compiler.ir.layout import Layout, get_packed_strides
from fastgd.compiler.ir.memory import Argument, read_argument
from fastgd.compiler.ir.selection import make_selection
from fastgd.compiler.ir.structural import (
    accumulate_terms,
    concatenate_nodes,
    make_constant,
    make_iota,
    make_literal,
    make_sum,
    make_view,
)

DTYPES = [*map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"])]
_LENGTHS = 1, 2, 3, 4, 5, 8, 8, 13, 16, 17, 32, 100
_MAX_SIZE, _MAX_MAGNITUDE = 6000, 20  # Sums of products then fit the mantissa of a float32.
_UNARY_OPERATIONS = {
    "b": ["invert", "copy", "absolute"],
    "i": ["invert", "negative", "absolute", "sign", "square", "copy"],
    "f": ["negative", "absolute", "square", "copy", "positive", "sign", "floor"],
}
_BITWISE_OPERATIONS = ["bitwise_and", "bitwise_or", "bitwise_xor"]
_COMMON_OPERATIONS = ["add", "add", "multiply", "product", "maximum", "minimum"]
_BINARY_OPERATIONS = {
    "b": [*_COMMON_OPERATIONS, *_BITWISE_OPERATIONS],
    "i": [
        *_COMMON_OPERATIONS,
        *_BITWISE_OPERATIONS,
        *("subtract", "floor_divide", "remainder", "left_shift", "right_shift"),
    ],
    "f": [*_COMMON_OPERATIONS, "subtract", "scaled"],
}


def make_random_layout(rng, shape, max_size=_MAX_SIZE, index_length=0):
    """Return a layout that starts at 0, with broadcast, negative, padded or overlapping axes."""
    lengths = [*shape, index_length]
    axes = [*range(len(shape))][::-1]
    if rng.random() < 0.3:
        rng.shuffle(axes)
    if index_length:
        axes.insert(rng.choice([len(axes), rng.randint(0, len(axes))]), len(shape))
    strides, step, span = [0] * len(lengths), 1, 0
    for axis in axes:
        stride = step * rng.choice([1] * 9 + [2])
        is_broadcast = axis < len(shape) and rng.random() < (0.5 if index_length else 0.25)
        if is_broadcast or span + stride * (lengths[axis] - 1) >= max_size:
            continue
        span += stride * (lengths[axis] - 1)
        strides[axis] = stride * rng.choice([1] * 9 + [-1])
        step = rng.choice([stride * lengths[axis]] * 8 + [stride, span + 3])
    layout = Layout(tuple(shape), 0, tuple(strides[:-1]), strides[-1], index_length)
    return layout._replace(offset=-layout.position_range[0])


class GraphGenerator:
    """Builds a graph, along with the `regions` and `constants` on which to evaluate it."""

    def __init__(self, seed, dtypes=None):
        self.rng, self.data_rng = random.Random(seed), np.random.default_rng(seed)
        self.graph, self.regions, self.constants = Graph(), {}, []
        self.lengths = self.rng.sample(_LENGTHS[: self.rng.choice([6, None, None])], 3)
        self.dtypes = dtypes or [self.rng.choice([FLOAT32, FLOAT64])] * 4 + [
            self.rng.choice(DTYPES)
        ]
        self.nodes, self._values = [], {}

    @np.errstate(all="ignore")
    def get_value(self, node):
        if node not in self._values:
            if node.inputs:
                value = node.primitive.evaluate(node, *map(self.get_value, node.inputs))
            else:
                (value,) = evaluate_graph([node], self.regions, self.constants)
            self._values[node] = np.asarray(value, node.dtype)
        return self._values[node]

    def draw_shape(self):
        shape = [self.rng.choice(self.lengths) for _ in range(self.rng.choice([0, 1, 1, 2, 2, 3]))]
        return tuple(shape[:2] if math.prod(shape) > _MAX_SIZE else shape)

    def draw_array(self, shape, dtype):
        return self.data_rng.integers(-4 if dtype.kind in "if" else 0, 5, shape).astype(dtype)

    def make_input(self, shape, dtype):
        region = f"input{len(self.regions)}"
        self.regions[region] = np.array(self.draw_array(shape, dtype))
        return read_argument(self.graph, Argument(region, 0, math.prod(shape), dtype), shape)

    def make_leaf(self, shape, dtype):
        match self.rng.choice(["input"] * 4 + ["constant", "constant", "literal", "iota"]):
            case "input":
                return self.make_input(shape, dtype)
            case "constant":
                self.constants.append(self.draw_array(shape, dtype))
                return make_constant(self.graph, len(self.constants) - 1, TensorType(shape, dtype))
            case "literal":
                return make_literal(self.graph, self.rng.randint(0, 2), TensorType(shape, dtype))
        return self.convert_node(make_iota(self.graph, make_random_layout(self.rng, shape)), dtype)

    def limit_magnitude(self, x):
        """Reduce `x` modulo a small number, if it has a large value."""
        if np.abs(self.get_value(x).astype(float)).max() <= _MAX_MAGNITUDE:
            return x
        return apply_operation("remainder", x, 11)

    def convert_node(self, x, dtype):
        if x.dtype.kind == "f" and dtype.kind == "u":  # A negative value has no defined result.
            x = apply_operation("absolute", x)
        return cast_node(self.limit_magnitude(x) if dtype.kind == "f" else x, dtype)

    def draw_node(self):
        return self.rng.choice(self.nodes[-self.rng.choice([1, 3, 100]) :])

    def draw_view(self, x, shape, index_length=0):
        layout = make_random_layout(self.rng, shape, x.size, index_length)
        slack = x.size - 1 - layout.position_range[1]
        layout = layout._replace(offset=layout.offset + self.rng.choice([0, slack, slack // 2]))
        return make_view(x, layout, self.draw_index(shape, index_length))

    def draw_operand(self, shape, dtype):
        candidates = [node for node in self.nodes if node.shape == shape]
        choice = self.rng.random()
        if choice < 0.2:
            return self.make_leaf(shape, dtype)
        if choice < 0.65 and candidates:
            return self.convert_node(self.rng.choice(candidates), dtype)
        return self.convert_node(self.draw_view(self.draw_node(), shape), dtype)

    def draw_index(self, shape, index_length):
        """Return an index with repeated values, which is often constant along the last axes."""
        if not index_length:
            return None
        axis_count = self.rng.randint(min(len(shape), 1), len(shape))
        index = check_index(self.draw_operand(shape[:axis_count], INT64), index_length)
        strides = (*get_packed_strides(index.shape), *[0] * (len(shape) - axis_count))
        return make_view(index, Layout(shape, 0, strides))

    def add_elementwise(self, x):
        rng, kind = self.rng, x.dtype.kind.replace("u", "i")
        if rng.random() < 0.25:
            return apply_operation(rng.choice(_UNARY_OPERATIONS[kind]), x)
        operands = rng.sample([x, self.draw_operand(x.shape, x.dtype)], 2)
        if rng.random() < 0.2:
            condition = apply_operation(rng.choice(COMPARISONS), *operands)
            return apply_operation("where", condition, x, self.draw_operand(x.shape, x.dtype))
        return apply_operation(rng.choice(_BINARY_OPERATIONS[kind]), *operands)

    def add_function(self, x):
        """Apply a function that is not one instruction, and round its result to an integer."""
        if x.dtype.kind != "f":
            return x
        y = apply_operation(self.rng.choice(["tanh", "sin", "arctan"]), x)
        return apply_operation("rint", apply_operation("multiply", y, 3))

    def add_stencil(self, x):
        """Combine shifted slices of `x`, and pad the result, as a gradient of such slices does."""
        length = self.rng.randint(max(x.size - 3, 1), x.size)
        *sources, target = (
            Layout.make_packed((length,), self.rng.randint(0, x.size - length)) for _ in range(3)
        )
        product = apply_operation("multiply", *(make_view(x, layout) for layout in sources))
        terms = [make_sum(product, layout, x.shape) for layout in (target, *sources)]
        return accumulate_terms(terms[: self.rng.randint(1, 3)])

    def add_cast(self, x):
        return self.convert_node(x, self.rng.choice(self.dtypes))

    def add_view(self, x):
        return self.draw_view(x, self.draw_shape())

    def add_slice(self, x):
        """Slice and transpose `x`, as NumPy's basic indexing does."""
        offset, axes = 0, []
        for length, stride in zip(x.shape, get_packed_strides(x.shape), strict=True):
            start = self.rng.choice([0, 0, self.rng.randrange(length)])
            positions = range(start, length)[:: self.rng.choice([1, 1, 1, 2, -1])]
            offset += stride * positions[0]
            axes.append((len(positions), stride * positions.step))
        if self.rng.random() < 0.5:
            self.rng.shuffle(axes)
        return make_view(x, Layout(tuple(n for n, _ in axes), offset, tuple(s for _, s in axes)))

    def add_gather(self, x):
        return self.draw_view(x, self.draw_shape(), self.rng.choice(self.lengths))

    def _reduce_node(self, x, combiner, index_length=0):
        layout = make_random_layout(self.rng, x.shape, index_length=index_length)
        size = layout.position_range[1] + 1
        shape = tuple(length for _, length in sorted(layout.extents, reverse=True))
        if math.prod(shape) != size:
            shape = (size + self.rng.choice([0, 0, 3]),)
        index = self.draw_index(x.shape, index_length)
        if combiner == "add":
            return make_sum(x, layout, shape, index)
        result = make_selection(x, layout, shape, combiner, index)
        if x.dtype.kind != "f" or layout.covers_array(result.size):
            return result
        return apply_operation("minimum", apply_operation("maximum", result, -9), 9)

    def add_sum(self, x):
        return self._reduce_node(x, "add")

    def add_scatter(self, x):
        return self._reduce_node(x, "add", self.rng.choice(self.lengths))

    def add_selection(self, x):
        index_length = self.rng.choice([0, 0, self.rng.choice(self.lengths)])
        return self._reduce_node(x, self.rng.choice(["maximum", "minimum"]), index_length)

    def add_accumulation(self, x):
        terms = [x] * self.rng.randint(0, 2)
        for _ in range(self.rng.randint(2, 4)):
            term = self.draw_operand(self.draw_shape(), x.dtype)
            index_length = self.rng.choice([0, 0, 0, self.rng.choice(self.lengths)])
            layout = make_random_layout(self.rng, term.shape, x.size, index_length)
            offset = self.rng.randrange(x.size - layout.position_range[1]) + layout.offset
            index = self.draw_index(term.shape, index_length)
            terms.append(make_sum(term, layout._replace(offset=offset), x.shape, index))
        if self.rng.random() < 0.5:
            return accumulate_terms(terms)
        total = terms.pop()
        for term in terms:
            total = apply_operation("add", total, term)
        return total

    def add_concatenation(self, x):
        other = self.draw_operand(self.rng.choice([x.shape, self.draw_shape()]), x.dtype)
        return concatenate_nodes([x, other]) if x.size + other.size <= _MAX_SIZE else x

    def add_contraction(self, x):
        """Contract `x` with another factor. Each axis is a batch, a free or a summed axis."""
        shape = [*x.shape, *(self.rng.choice(self.lengths) for _ in range(self.rng.randint(0, 2)))]
        while math.prod(shape) > 30 * _MAX_SIZE:
            shape.pop()
        axes = range(len(shape))
        right_axes = [k for k in axes if k >= len(x.shape) or self.rng.random() < 0.6]
        result_axes = [k for k in axes if self.rng.random() < (0.3 if k in right_axes else 0.9)]
        result_axes = sorted({*result_axes, *axes[len(x.shape) :][:1]})
        if self.rng.random() < 0.5:
            self.rng.shuffle(right_axes)
        if self.rng.random() < 0.3:
            self.rng.shuffle(result_axes)

        def make_layout(own_axes):
            own_shape = tuple(shape[k] for k in own_axes)
            strides = dict(zip(own_axes, get_packed_strides(own_shape), strict=True))
            return own_shape, Layout(tuple(shape), 0, tuple(strides.get(k, 0) for k in axes))

        (right_shape, right), (result_shape, result) = map(make_layout, (right_axes, result_axes))
        sizes = math.prod(right_shape), math.prod(result_shape)
        if max(*sizes, math.prod(shape) // sizes[1]) > 2 * _MAX_SIZE:
            return x
        factors = [
            make_view(x, make_layout(range(len(x.shape)))[1]),
            make_view(self.draw_operand(right_shape, x.dtype), right),
        ]
        product = apply_operation("product", *self.rng.sample(factors, 2))
        return make_sum(product, result, result_shape)

    def add_chain(self, x):
        """Iterate a recurrence, as a Python loop does."""
        if x.dtype == BOOL:
            return x
        other, previous = self.draw_operand(x.shape, x.dtype), x
        layout = make_random_layout(self.rng, x.shape, x.size)
        is_viewed = self.rng.random() < 0.4
        for _ in range(self.rng.choice([3, 10, 30])):
            term = make_view(previous, layout) if is_viewed else previous
            total = apply_operation("add", apply_operation("multiply", x, other), term)
            previous, x = x, apply_operation("minimum", apply_operation("maximum", total, 0), 9)
            self.get_value(x)  # Keeps the recursion shallow.
        return x

    def add_nodes(self, step_count):
        weights = {
            self.add_elementwise: 10,
            **dict.fromkeys([self.add_sum, self.add_contraction], 3),
            **dict.fromkeys([self.add_view, self.add_slice, self.add_cast, self.add_gather], 2),
            **dict.fromkeys([self.add_scatter, self.add_selection, self.add_accumulation], 2),
            **dict.fromkeys([self.add_function, self.add_stencil], 2),
            **dict.fromkeys([self.add_concatenation, self.add_chain], 1),
        }
        for add_node in self.rng.choices([*weights], [*weights.values()], k=step_count):
            node = add_node(self.draw_node())
            self.nodes.append(self.limit_magnitude(node) if node.dtype.kind == "f" else node)

    def generate_outputs(self, max_step_count=12):
        self.nodes += [self.make_input(self.draw_shape(), self.dtypes[0]) for _ in range(2)]
        self.add_nodes(self.rng.randint(1, max_step_count))
        return [self.nodes[-1], *self.rng.choices(self.nodes, k=self.rng.randint(0, 3))]
