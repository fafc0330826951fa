"""The passes that a typed trace goes through before it is differentiated."""

from collections.abc import Iterable, Sequence
from functools import partial

from fastgd.compiler.ir.graph import Node
from fastgd.compiler.passes.idioms import fix_numbers, replace_idioms
from fastgd.compiler.passes.pipeline import run_passes
from fastgd.compiler.passes.precision import assign_precision
from fastgd.compiler.passes.simplify import simplify_graph
from fastgd.compiler.passes.views import push_views


def optimize_forward_graph(
    outputs: Sequence[Node],
    variables: Sequence[Node],
    fixed_numbers: Iterable[tuple[int, float]],
    *,
    is_float32: bool = False,
) -> list[Node]:
    return run_passes(
        outputs,
        partial(assign_precision, variables=variables, is_float32=is_float32),
        simplify_graph,
        partial(fix_numbers, numbers=dict(fixed_numbers)),
        simplify_graph,
        replace_idioms,
        push_views,
        simplify_graph,
    )
