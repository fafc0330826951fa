"""Resolution of a string option inside a kernel, at compile time where the string is known."""

from collections.abc import Callable

from numba.core import types
from numba.extending import overload

type NameLookup[Value] = Callable[[str], tuple[int, Value]]


def make_name_lookup[Value](
    option: str, values: dict[str, Value], build_dynamic: Callable[[int], Value]
) -> NameLookup[Value]:
    """Return a function for kernels, which maps a name to its index in `values` and to a value.

    A literal name gives its entry of `values`, whose type then specialises the caller. A variable
    gives `build_dynamic(index)`. The first name must be the option's default.
    """
    names = tuple(values)
    message = f"{option} must be one of {', '.join(map(repr, names))}"

    def look_up_name(name: str) -> tuple[int, Value]:
        for index in range(len(names)):
            if name == names[index]:
                return index, build_dynamic(index)
        raise ValueError(message + "; got '" + name + "'")

    @overload(look_up_name, prefer_literal=True, strict=False)
    def specialize_lookup(name: types.Type) -> NameLookup[Value]:
        if name == types.none:  # An `EntryPoint` passes a default string as None.
            name = types.literal(names[0])
        if types.unliteral(name) != types.unicode_type:
            raise TypeError(f"{message}, but its type is {types.unliteral(name)}")
        if not (isinstance(name, types.StringLiteral) and name.literal_value in names):
            return look_up_name
        index, value = names.index(name.literal_value), values[name.literal_value]
        return lambda name: (index, value)

    return look_up_name
