"""Running passes, with the verifier after each."""

from collections.abc import Callable, Sequence
from functools import partial

from fastgd.compiler.ir.graph import Node
from fastgd.compiler.ir.verifier import verify_graph

type Pass = Callable[[Sequence[Node]], list[Node]]


def run_passes(outputs: Sequence[Node], *passes: Pass) -> list[Node]:
    for apply_pass in passes:
        outputs = apply_pass(outputs)
        function = apply_pass.func if isinstance(apply_pass, partial) else apply_pass
        verify_graph(outputs, function.__name__)
    return [*outputs]
