"""The results that any release pickled or saved open with every field, and resume."""

import gzip
import io
import json
import pickle
import sys
from functools import cache
from pathlib import Path

import pytest

import fastgd
from fastgd.api.formats import released_pickles
from tests.storage.stored_results import (
    PICKLE_ONLY,
    RESULTS,
    TRAINING,
    describe_object,
    describe_resumed,
)

RELEASED = Path(__file__).with_name("released")
PICKLES = sorted(RELEASED.glob("pickles_*/*.pickle.gz"))
SAVED_FILES = sorted(RELEASED.glob("version_*/results/*.fastgd"))


def get_case_name(file):
    return file.name.partition(".")[0]


def get_test_id(file):
    return f"{file.relative_to(RELEASED).parts[0]}/{get_case_name(file)}"


def open_fixture(file):
    if file.suffix == ".fastgd":
        return fastgd.load(file)
    return pickle.loads(gzip.decompress(file.read_bytes()))


@cache
def read_expected_values(directory):
    return json.loads(gzip.decompress((directory / "expected.json.gz").read_bytes()))


def assert_close(actual, expected, tolerance, location="description"):
    """Compare two JSON values. Floats may differ by `tolerance`, as on another processor."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected), location
        for key, item in expected.items():
            assert_close(actual[key], item, tolerance, f"{location}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, item in enumerate(expected):
            assert_close(actual[index], item, tolerance, f"{location}[{index}]")
    elif isinstance(expected, float) and actual != expected:
        approximation = pytest.approx(expected, rel=tolerance, abs=tolerance / 100, nan_ok=True)
        assert actual == approximation, location
    else:
        assert actual == expected, location


def check_description(value, file):
    expected = read_expected_values(file.parent)[get_case_name(file)]["description"]
    assert_close(describe_object(value), expected, 1e-12)


def test_every_case_is_pinned():
    first_pickles = RELEASED.glob("pickles_0_2_0/*.pickle.gz")
    assert set(map(get_case_name, first_pickles)) == {*RESULTS, *PICKLE_ONLY}
    assert set(map(get_case_name, SAVED_FILES)) >= set(RESULTS)


@pytest.mark.parametrize("file", PICKLES + SAVED_FILES, ids=get_test_id)
def test_fixture_opens_with_every_field_and_pickles_again(file):
    value = open_fixture(file)
    check_description(value, file)
    check_description(pickle.loads(pickle.dumps(value)), file)


@pytest.mark.parametrize(
    "file",
    [
        file
        for file in PICKLES + SAVED_FILES
        if get_case_name(file) in {*TRAINING, "regressor_stream"}
    ],
    ids=get_test_id,
)
def test_fixture_resumes_as_in_its_release(file):
    name = get_case_name(file)
    expected = read_expected_values(file.parent)[name]["resumed"]
    tolerance = 1e-4 if name == "train_float32" else 1e-8
    assert_close(describe_resumed(name, open_fixture(file)), expected, tolerance, "resumed")


class StandInUnpickler(pickle.Unpickler):
    """Resolves each internal name as if its class had been removed."""

    def find_class(self, module, name):
        if module.startswith("fastgd.") and module != "fastgd.sklearn":
            return released_pickles._RELEASED_CLASSES[module][name]
        return super().find_class(module, name)


@pytest.mark.parametrize("file", PICKLES, ids=get_test_id)
def test_pickle_opens_without_the_classes_that_it_names(file):
    content = io.BytesIO(gzip.decompress(file.read_bytes()))
    check_description(StandInUnpickler(content).load(), file)


def test_removed_modules_and_classes_resolve(monkeypatch):
    removed_modules = ["fastgd.removed", "fastgd.removed.module"]
    classes = {
        "fastgd.removed.module": {"Old": int},
        "fastgd.optimize.report": {"Old": str, "History": str},
    }
    monkeypatch.setattr(released_pickles, "_RELEASED_CLASSES", classes)
    released_pickles._install_released_names()
    try:
        assert pickle.loads(b"cfastgd.removed.module\nOld\n.") is int
        assert pickle.loads(b"cfastgd.optimize.report\nOld\n.") is str
        assert pickle.loads(b"cfastgd.optimize.report\nHistory\n.") is fastgd.History
    finally:
        del sys.modules["fastgd.optimize.report"].Old
        for name in removed_modules:
            del sys.modules[name]


def test_released_runs_have_the_current_repr():
    runs = pickle.loads(gzip.decompress((RELEASED / "pickles_0_2_0/runs.pickle.gz").read_bytes()))
    assert repr(runs) == f"<{len(runs)} runs>"
