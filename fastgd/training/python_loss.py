"""A user's loss(params, *batch) as Python runs it: the reference for its trace."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastgd.compiler.frontend.random_stream import RandomStream
from fastgd.compiler.frontend.rebinding import GeneratorRebinding
from fastgd.compiler.frontend.tracer import as_tracer, find_tape
from fastgd.compiler.frontend.tracing import Tracing, keep_original
from fastgd.data.arrays import as_read_only
from fastgd.data.batches import RowArray
from fastgd.data.sparse_rows import SparseRows
from fastgd.runtime.memory import Array
from fastgd.training.model_tree import ModelTree

type _Function = Callable[..., object]


class CallContext(NamedTuple):
    """What a call of the loss depends on, besides the model and the batch."""

    is_training: bool = False
    counter: int = -1  # Of the random draws; see `get_pass_counter`.


_FIRST_EVALUATION = CallContext()


def accepts_keyword(function: _Function, name: str, positional_count: int) -> bool:
    """Return whether `function` has the parameter `name`, and no other argument fills it."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # A built-in function without a signature.
        return False
    if name not in parameters or name in getattr(function, "keywords", ()):
        return False
    is_keyword_only = parameters[name].kind == inspect.Parameter.KEYWORD_ONLY
    return is_keyword_only or [*parameters].index(name) >= positional_count


def _call_loss(
    loss: _Function,
    structure: ModelTree,
    rebind: Callable[[Any], Any],
    arguments: tuple[Sequence[Any], Sequence[Any], dict[str, object]],
) -> tuple[object, list[Any]]:
    """Return the loss and the leaves of the new state."""
    values, batch, keywords = arguments
    params, state = structure.assemble_model(values)
    if structure.state is None:
        return rebind(loss)(rebind(params), *map(rebind, batch), **keywords), []
    result = rebind(loss)(rebind(params), *map(rebind, batch), state=rebind(state), **keywords)
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"with state, loss must return (value, new_state), not {result!r:.60}")
    return result[0], structure.encode_state(result[1], "new_state")


def _record_loss(call: Callable[..., Any], rebind: Callable[[Any], Any], arguments: Any) -> object:
    value, new_state = call(rebind, arguments)
    tape = find_tape(arguments[0])
    tape.extra_results = [as_tracer(tape, leaf) for leaf in new_state]
    return value


class PythonLoss:
    def __init__(
        self, function: _Function, structure: ModelTree, seed: int, *, is_float32: bool
    ) -> None:
        self.function, self.structure, self.is_float32 = function, structure, is_float32
        self.seed, self._call = seed, partial(_call_loss, function, structure)
        self.tracing = Tracing(partial(_record_loss, self._call))
        # The values of `is_training` under which a trace has drawn random numbers.
        self.random_modes = set[bool]()
        self._takes_training: bool | None = None

    def get_keywords(self, array_count: int, *, is_training: bool) -> dict[str, object]:
        if self._takes_training is None:
            self._takes_training = accepts_keyword(self.function, "training", 1 + array_count)
        return {"training": is_training} if self._takes_training else {}

    def call(
        self,
        values: Sequence[Array],
        batch: Sequence[RowArray],
        context: CallContext = _FIRST_EVALUATION,
        call_count: int = 1,
    ) -> tuple[object, list[Any]]:
        """Call the loss in Python, with one of `values` for each leaf of the model.

        Return its value, and the leaves of the new state. The `call_count` calls have equal
        arguments and draws, and each sees the side effects of those before it.
        """
        count = self.structure.parameter_count
        stream = RandomStream.from_numbers(self.seed, context.counter)
        keywords = self.get_keywords(len(batch), is_training=context.is_training)
        rebind: Callable[[Any], Any] = keep_original
        if bool(keywords.get("training")) in self.random_modes:
            rebind = GeneratorRebinding(stream)
        # For a product with float64 entries, SciPy would convert all of a float32 parameter.
        dtype = np.float32 if self.is_float32 else None
        arrays = [x.to_scipy(dtype) if isinstance(x, SparseRows) else x for x in batch]

        def call_once(arrays: list[Any]) -> tuple[object, list[Any]]:
            stream.rewind()
            leaves = [as_read_only(value)[()] for value in values[:count]]
            leaves += (np.array(value)[()] for value in values[count:])  # It may write to them.
            return self._call(rebind, (leaves, arrays, keywords))

        for _ in range(call_count - 1):
            call_once([array.copy() for array in arrays])
        return call_once(arrays)

    def evaluate(
        self,
        values: Sequence[Array],
        batch: Sequence[RowArray],
        context: CallContext = _FIRST_EVALUATION,
    ) -> float:
        """Return the real loss, or NaN where `values` lie outside its domain."""
        try:
            with np.errstate(all="ignore"):
                return float(np.asarray(self.call(values, batch, context)[0]).item())
        except ArithmeticError, ValueError:
            return math.nan

    def get_tolerance(self, arrays: Sequence[RowArray]) -> float:
        """Return the relative tolerance between the loss and its trace, on these inputs."""
        has_float32 = self.is_float32 or any(array.dtype == np.float32 for array in arrays)
        return 1e-3 if has_float32 else 1e-7

    def is_rounding_error(
        self,
        real: float,
        traced: float,
        values: Sequence[Array],
        batch: Sequence[RowArray],
        context: CallContext = _FIRST_EVALUATION,
    ) -> bool:
        """Whether rounding explains the difference between the `real` and the `traced` loss."""
        if not (math.isfinite(real) and math.isfinite(traced)):
            return not (math.isfinite(real) or math.isfinite(traced))
        tolerance, difference = self.get_tolerance((*values, *batch)), abs(traced - real)
        if difference <= tolerance * abs(real):
            return True
        # Where terms cancel, a small change of the parameters changes the loss by as much.
        scaled = [np.asarray(value * (1 + tolerance)) for value in values]
        return difference <= abs(self.evaluate(scaled, batch, context) - real) + tolerance**2

    def evaluate_checked(
        self,
        values: Sequence[Array],
        batch: Sequence[RowArray],
        context: CallContext = _FIRST_EVALUATION,
        call_count: int = 1,
    ) -> float:
        """Return the loss. Annotate any error that it raises, and check its result's type."""
        try:
            with np.errstate(all="ignore"):
                result = self.call(values, batch, context, call_count)[0]
        except Exception as error:
            shapes = ", ".join(str(array.shape) for array in batch)
            call_description = f"loss(params, *batch), on plain arrays of {shapes}"
            error.add_note(f"loss raised this when called as {call_description}.")
            raise
        if isinstance(result, tuple) and len(result) == 2:
            raise TypeError(
                "loss must return one number, a batch's mean, but it returned a pair. To return "
                "(value, new_state), pass state= to train"
            )
        if (array := np.asarray(result)).size != 1 or array.dtype.kind not in "fiu":
            description = (
                f"an array of shape {array.shape}" if array.size != 1 else f"{result!r:.60}"
            )
            raise TypeError(
                f"loss must return one number, a batch's mean, but it returned {description}"
            )
        return float(array.item())
