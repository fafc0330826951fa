"""Detecting traced values that a batch loss stores outside its own call.

Compiled steps never run Python, so such an assignment would not be repeated for each batch.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from fastgd.compiler.frontend.errors import is_library
from fastgd.compiler.frontend.tracer import find_tape


class AssignmentError(TypeError):
    """The loss keeps state between batches."""


class _Assignment(NamedTuple):
    description: str
    overwrite: Callable[[object], None] | None  # None where any assignment is refused.


def _set_cell(cell: CellType, value: object) -> None:
    cell.cell_contents = value


def _find_assignments(original: Any, proxy: Any, proxy_ids: set[int]) -> Iterator[_Assignment]:
    def is_traced(value: object) -> bool:
        # A container that existed before the call is inspected as a proxy of its own.
        items = value.values() if isinstance(value, dict) else [value]
        return id(value) not in proxy_ids and find_tape(items) is not None

    def find_variables(kind: str, namespace: dict[str, object]) -> Iterator[_Assignment]:
        for name, value in namespace.items():
            if is_traced(value):
                yield _Assignment(f"{kind} {name!r}", partial(namespace.__setitem__, name))

    if type(proxy) in (dict, defaultdict, OrderedDict):
        for key, value in proxy.items():
            if is_traced(value):
                yield _Assignment(f"the dict entry {key!r}", None)
    elif type(proxy) is list:  # Appended items are a log, which the loss does not read.
        for index, value in enumerate(proxy[: len(original)]):
            if is_traced(value):
                yield _Assignment(f"item {index} of a list", partial(proxy.__setitem__, index))
    elif isinstance(proxy, CellType):
        if proxy != CellType() and is_traced(proxy.cell_contents):
            yield _Assignment("a nonlocal variable", partial(_set_cell, proxy))
    elif original is None and isinstance(proxy, dict):
        yield from find_variables("the global variable", proxy)
    elif isinstance(proxy, type):
        for name, value in vars(proxy).items():
            if proxy is not original and is_traced(value):
                yield _Assignment(f"the class attribute {name!r}", partial(setattr, proxy, name))
    elif type(proxy) in (SimpleNamespace, FunctionType) or not is_library(type(proxy).__module__):
        yield from find_variables("the attribute", getattr(proxy, "__dict__", {}))


def check_assignments(proxies: Sequence[tuple[Any, Any]], call: Callable[[], object]) -> None:
    """Raise `AssignmentError` if the traced `call` left state in the (original, proxy) pairs.

    A variable that the loss writes before it reads, as a layer does with its activations, is no
    state. To tell, it is overwritten with an unusable value, and the call is repeated.
    """
    proxy_ids = {id(proxy) for _, proxy in proxies}
    assignments = [item for pair in proxies for item in _find_assignments(*pair, proxy_ids)]
    refused = [assignment for assignment in assignments if assignment.overwrite is None]
    if assignments and not refused:
        for _, overwrite in assignments:
            assert overwrite
            overwrite(object())
        try:
            call()
        except TypeError, AttributeError:
            refused = assignments
    if refused:
        targets = " and ".join(assignment.description for assignment in refused[:3])
        raise AssignmentError(
            f"loss assigns a value computed from params or the batch to {targets}. loss is traced "
            "and compiled, so the assignment would not run for each batch. Pass that value to "
            "train as state=, and return its next value from loss."
        )
