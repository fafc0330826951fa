"""Tracing every path through a function, where one trace must serve all values."""

from collections.abc import Callable

from fastgd.compiler.frontend.tape import BatchTape, Tape
from fastgd.compiler.frontend.tracer import Tracer, apply_elementwise, make_tracer
from fastgd.compiler.ir.graph import BOOL

_MAX_DECISION_COUNT = 100_000  # Ends a loop whose condition is always the same step.


def zero_unless_taken(x: Tracer) -> Tracer:
    """Return `x` where the path that is being traced is taken at run time, and else zeros.

    An index would still be checked on a path that is not taken. And in the gradient of a
    contraction, a zero adjoint times NaN is NaN.
    """
    for address, truth in x.tape.path.items():
        choices = (x, 0) if truth else (0, x)
        x = apply_elementwise("where", make_tracer(x.tape, address, (), BOOL), *choices)
    return x


class BranchingTape(Tape):
    """A tape that takes each branch both ways, and merges the results with `where`."""

    max_path_count = 256
    _path_count, _decision_count = 1, 0
    _decisions: tuple[bool, ...]  # How the current path begins. After these it takes True.

    def decide_branch(self, condition: int) -> bool:
        self._decision_count += 1
        if condition not in self.path:
            is_new = len(self.path) >= len(self._decisions)
            self._path_count += is_new
            self.path[condition] = is_new or self._decisions[len(self.path)]
        if self._path_count > self.max_path_count or self._decision_count > _MAX_DECISION_COUNT:
            raise self.make_trace_error(
                f"it branches on computed values into more than {self.max_path_count} paths; "
                "choose with np.where, np.maximum or np.clip, and multiply by a mask"
            )
        return self.path[condition]

    def trace_paths(self, record: Callable[[], Tracer], decisions: tuple[bool, ...] = ()) -> Tracer:
        """Call `record` once for every path that begins with `decisions`."""
        path: dict[int, bool] = {}
        self._decisions, self.path = decisions, path
        value, extras = record(), self.extra_results
        for k, address in reversed([*enumerate(path)][len(decisions) :]):
            else_value = self.trace_paths(record, (*[*path.values()][:k], False))
            condition = make_tracer(self, address, (), BOOL)
            value = apply_elementwise("where", condition, value, else_value)
            pairs = zip(extras, self.extra_results, strict=True)
            extras = [apply_elementwise("where", condition, *pair) for pair in pairs]
        self.extra_results = extras
        return value


class BranchingBatchTape(BranchingTape, BatchTape):
    max_path_count = 16  # Every path runs for every batch.
