"""Reverse-mode differentiation. Its result is an ordinary graph, which can be differentiated."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from fastgd.compiler.ir.elementwise import apply_operation
from fastgd.compiler.ir.graph import Node, list_ancestors
from fastgd.compiler.ir.structural import accumulate_terms, make_literal
from fastgd.kernels.model.operations import OPERATIONS

# Up to this many terms are added by elementwise operations, which fuse. More come from a loop, and
# are accumulated in place so that they need not all be stored.
_MAX_FUSED_TERMS = 8


def find_dependents(nodes: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """Return `sources`, and those of the sorted `nodes` that are computed from them."""
    dependents = set(sources)
    for node in nodes:
        if not dependents.isdisjoint(node.inputs):
            dependents.add(node)
    return dependents


def _is_sharp(node: Node, active: set[Node]) -> bool:
    if node.op == "divide" and (divisor := node.inputs[1]) not in active:
        # Division by a fixed number, as in a mean, scales every adjoint alike.
        return (divisor.attributes.footprint if divisor.op == "view" else divisor.size) > 1
    return node.op == "select" or (node.op in OPERATIONS and OPERATIONS[node.op].sharp)


def _group_terms(terms: Sequence[Node], separate_op: str) -> tuple[list[Node], list[Node]]:
    """Return the terms to accumulate in place, and the sum of the others if there are any."""
    fusible = [term for term in terms if term.op != separate_op]
    if not 0 < len(fusible) <= _MAX_FUSED_TERMS:
        return [*terms], []
    total = functools.reduce(functools.partial(apply_operation, "add"), fusible)
    return [term for term in terms if term.op == separate_op], [total]


def _add_terms(terms: Sequence[Node]) -> Node:
    separate, fused = _group_terms(terms, "sum")
    if not separate:
        return fused[0]
    total = accumulate_terms(separate)
    return apply_operation("add", total, *fused) if fused else total


def differentiate_graph(
    output: Node, variables: Sequence[Node], seed: Node | None = None
) -> list[Node | None]:
    """Return the gradient of `sum(seed * output)` in each variable, or None where it has none.

    `seed` defaults to ones.
    """
    nodes = list_ancestors([output])
    active = find_dependents((node for node in nodes if node.dtype.kind == "f"), variables)
    terms: dict[Node, list[Node]] = defaultdict(list)
    terms[output].append(seed or make_literal(output.graph, 1, output.type))
    sharp: set[Node] = set()
    for node in reversed(nodes):
        if node not in terms or node not in active or not node.primitive.vjp:
            continue
        if node.op == "view":
            # Each product is reduced separately, so that it remains a contraction.
            separate, fused = _group_terms(terms[node], "product")
            adjoints = separate + fused
        else:
            adjoints = [_add_terms(terms[node])]
        is_sharp = node in sharp or _is_sharp(node, active)
        for adjoint in adjoints:
            operand_terms = node.primitive.vjp(node, adjoint, is_sharp)
            for operand, term in zip(node.inputs, operand_terms, strict=False):
                if term and operand in active:
                    terms[operand].append(term)
        if is_sharp:
            sharp.update(node.inputs)
    return [_add_terms(terms[x]) if x in terms else None for x in variables]


def compute_gradient(output: Node, x: Node, seed: Node | None = None) -> Node:
    """Return the gradient of `sum(seed * output)` in `x`, which may be zero."""
    return differentiate_graph(output, [x], seed)[0] or make_literal(x.graph, 0, x.type)
