"""Every public docstring lists its parameters and its result, and its example runs."""

import dataclasses
import doctest
import inspect
import re

import matplotlib.pyplot as plt
import pytest

import fastgd
import fastgd.plot
import fastgd.reference
import fastgd.sklearn


def list_defined_names(module):
    return [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]


def list_public_methods(cls):
    """Return the methods of a result or an estimator. A loss's or a rule's serve the kernels."""
    if not (hasattr(cls, "save") or hasattr(cls, "fit") or cls in METHOD_OWNERS):
        return {}
    return {
        name: method
        for name, method in inspect.getmembers(cls, inspect.isfunction)
        if not name.startswith("_") and method.__module__.startswith("fastgd")
    }


def collect_public_objects():
    """Return each function, class and method once, by its qualified name."""
    namespaces = {
        fastgd: [name for name in fastgd.__all__ if name not in ("kernels", "nn")],
        fastgd.nn: fastgd.nn.__all__,
        fastgd.kernels: fastgd.kernels.__all__,
        fastgd.reference: fastgd.reference.__all__,
    } | {module: list_defined_names(module) for module in (fastgd.sklearn, fastgd.plot)}
    names_by_object = {}
    for module, names in namespaces.items():
        for name in names:
            value = getattr(module, name)
            names_by_object[value] = f"{module.__name__}.{name}"
            if inspect.isclass(value):
                for method_name, method in list_public_methods(value).items():
                    names_by_object.setdefault(method, f"{module.__name__}.{name}.{method_name}")
    return {name: value for value, name in names_by_object.items()}


METHOD_OWNERS = fastgd.Summary, fastgd.reference.Objective
PUBLIC_OBJECTS = collect_public_objects()


@pytest.fixture(params=PUBLIC_OBJECTS)
def documented(request):
    plt.switch_backend("agg")
    yield PUBLIC_OBJECTS[request.param]
    plt.close("all")


def parse_sections(documented):
    _, *parts = re.split(r"\n(\w[\w ]*)\n-{4,}\n", inspect.cleandoc(documented.__doc__))
    return dict(zip(parts[::2], parts[1::2], strict=True))


def parse_names(section):
    """Return the names of the entries that have a description."""
    entries = re.findall(r"^\**(\w+(?:, \w+)*)(?: : .*)?\n +\S", section, re.MULTILINE)
    return [name for entry in entries for name in entry.split(", ")]


def test_every_parameter_is_listed(documented):
    sections = parse_sections(documented)
    if dataclasses.is_dataclass(documented) and "Parameters" not in sections:
        fields = {field.name for field in dataclasses.fields(documented)}
        attributes = parse_names(sections.get("Attributes", ""))
        assert {name for name in fields if not name.startswith("_")} <= set(attributes)
        assert all(name in fields or hasattr(documented, name) for name in attributes)
        return
    is_warning = inspect.isclass(documented) and issubclass(documented, Warning)
    signature = (
        inspect.signature(getattr(documented, "py_func", documented)) if not is_warning else None
    )
    expected = [name for name in signature.parameters if name != "self"] if signature else []
    assert parse_names(sections.get("Parameters", "")) == expected


def test_the_result_is_described(documented):
    function = getattr(documented, "py_func", documented)
    has_result = not inspect.isclass(function) and function.__annotations__["return"] is not None
    assert not has_result or parse_sections(documented).keys() & {"Returns", "Yields"}


def test_the_example_runs(documented):
    namespace = {name: getattr(fastgd.sklearn, name) for name in ("GDRegressor", "GDClassifier")}
    example = doctest.DocTestParser().get_doctest(documented.__doc__, namespace, "example", None, 0)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted
    assert not results.failed
