"""Copying a factor of a contraction into the order that its register tiles load fastest."""

from collections import Counter
from collections.abc import Sequence
from itertools import permutations

from fastgd.compiler.ir.elementwise import apply_operation
from fastgd.compiler.ir.graph import Graph, Node, copy_node, list_ancestors, rewrite_graph
from fastgd.compiler.ir.layout import Layout, get_packed_strides, merge_axes
from fastgd.compiler.ir.ragged import find_ragged_lengths
from fastgd.compiler.ir.structural import is_strided_view, make_sum, make_view
from fastgd.compiler.lowering.schedule import choose_tiling, get_vector_length

_COPY_CYCLES, _NEST_CYCLES = 0.6, 30  # For each element, and for each copy.


def _get_source(factor: Node) -> tuple[Node, Layout]:
    if is_strided_view(factor):
        return factor.inputs[0], factor.attributes
    return factor, Layout.make_packed(factor.shape)


def _is_contraction(node: Node) -> bool:
    if not (node.op == "sum" and len(node.inputs) == 1 and node.inputs[0].op == "product"):
        return False
    if any(x.op in ("literal", "iota") for x in node.inputs[0].inputs):
        return False
    # A dot product of computed factors is fused with them instead.
    return any(x.op == "view" and x.attributes.footprint < x.size for x in node.inputs[0].inputs)


def _merge_all_axes(layouts: Sequence[Layout]) -> list[Layout]:
    """Also merge axes that are not adjacent, as a window's columns and channels often are."""
    layouts = merge_axes(layouts)
    shape = layouts[0].shape
    for outer, inner in permutations(range(len(shape)), 2):
        if all(x.strides[outer] == x.strides[inner] * shape[inner] for x in layouts):
            order = [axis for axis in range(len(shape)) if axis != inner]
            order.insert(order.index(outer) + 1, inner)
            return _merge_all_axes([_select_axes(layout, order) for layout in layouts])
    return layouts


def _select_axes(layout: Layout, axes: Sequence[int]) -> Layout:
    shape, strides = (
        tuple(values[axis] for axis in axes) for values in (layout.shape, layout.strides)
    )
    return layout._replace(shape=shape, strides=strides)


def _transpose_layout(layout: Layout, last_axis: int) -> tuple[Layout, Layout]:
    """Return how to read a copy that is contiguous along `last_axis`, and how to make it."""
    axes = [axis for axis, stride in enumerate(layout.strides) if stride and axis != last_axis]
    axes.append(last_axis)
    copied = _select_axes(layout, axes)
    strides = dict(zip(axes, get_packed_strides(copied.shape), strict=True))
    return (
        Layout(layout.shape, 0, tuple(strides.get(axis, 0) for axis in range(len(layout.shape)))),
        copied,
    )


def choose_operand_layouts(outputs: Sequence[Node]) -> list[Node]:
    nodes = list_ancestors(outputs)
    ragged_nodes = find_ragged_lengths(nodes)
    contractions = {node for node in nodes if _is_contraction(node) and node not in ragged_nodes}
    # Contractions that read a factor alike, as in a loop, share its copy.
    use_counts = Counter(factor for node in contractions for factor in node.inputs[0].inputs)

    def rewrite_node(graph: Graph, node: Node, inputs: list[Node]) -> Node:
        if not (node in contractions and inputs[0].shape):
            return copy_node(graph, node, inputs)
        sources, layouts = zip(*map(_get_source, inputs[0].inputs), strict=True)
        *factors, result = _merge_all_axes([*layouts, node.attributes.layout])

        def find_transposed(axis: int | None) -> list[int]:
            """Return the factors to copy for vectors along `axis`."""
            return [
                k
                for k, x in enumerate(factors)
                if axis is not None and x.strides[axis] not in (0, 1)
            ]

        def estimate_cycles(axis: int | None) -> float:
            strides, cycles = [layout.strides for layout in (*factors, result)], 0.0
            for k in find_transposed(axis):
                assert axis is not None
                read, copied = _transpose_layout(factors[k], axis)
                strides[k], use_count = read.strides, use_counts[node.inputs[0].inputs[k]]
                cycles += (_COPY_CYCLES * copied.size + _NEST_CYCLES) / use_count
            lanes = get_vector_length(node.dtype.itemsize)
            return cycles + choose_tiling(result.shape, tuple(strides), lanes).cycles

        axes = [axis for axis in range(len(result.shape)) if find_transposed(axis)]
        axis = min([None, *axes], key=estimate_cycles)
        views = [*map(make_view, sources, factors, strict=True)]
        for k in find_transposed(axis):
            assert axis is not None
            read, copied = _transpose_layout(factors[k], axis)
            views[k] = make_view(apply_operation("copy", make_view(sources[k], copied)), read)
        return make_sum(apply_operation("product", *views), result, node.shape)

    return rewrite_graph(outputs, rewrite_node)
