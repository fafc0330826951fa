"""`save`, `load`, pickles and copies of `Result`, `CurveFits`, `Trained` and `PenaltyPath`."""

import calendar
import copy
import datetime
import gc
import io
import itertools
import json
import pickle
import pickletools
import types
import zipfile
from collections import namedtuple
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pytest

import fastgd
from fastgd import costs
from tests.storage import stored_results
from tests.storage.stored_results import RESULTS, TRAINING, X, Y, describe_object, describe_resumed

build_cached_object = cache(stored_results.build_object)
ONE_OF_EACH_TYPE = ["maximize_errors", "curves", "train_validation", "train_auto_batch", "path_cv"]


def save_to_bytes(value):
    value.save(file := io.BytesIO())
    return file.getvalue()


def save_and_load(value):
    return fastgd.load(io.BytesIO(save_to_bytes(value)))


def pickle_and_unpickle(value):
    return pickle.loads(pickle.dumps(value))


def assert_identical(actual, expected):
    """JSON spells each float exactly, and lets NaN equal NaN."""
    assert json.dumps(actual) == json.dumps(expected)


def minimize_squares(start):
    def sum_squares(value):
        if isinstance(value, dict | list | tuple):
            return sum(map(sum_squares, value.values() if isinstance(value, dict) else value))
        return np.sum((value - 1) ** 2)

    return fastgd.minimize(sum_squares, start)


@pytest.mark.parametrize("name", RESULTS)
def test_loaded_result_is_identical_and_resumes_bit_for_bit(name):
    original = build_cached_object(name)
    loaded = save_and_load(original)
    assert type(loaded) is type(original)
    assert_identical(describe_object(loaded), describe_object(original))
    assert_identical(describe_resumed(name, loaded), describe_resumed(name, original))
    assert save_to_bytes(loaded) == save_to_bytes(original)


@pytest.mark.parametrize(
    "name", ["train_minibatch_adam", "train_batch_nesterov", "train_step_decay"]
)
def test_training_through_a_file_equals_one_run(name, tmp_path):
    build_cached_object(name).save(tmp_path / "trained")
    resumed = stored_results.run_training(name, fastgd.load(tmp_path / "trained"))
    uninterrupted = fastgd.train(
        stored_results.compute_batch_loss,
        stored_results.LINEAR_START,
        (X, Y),
        **TRAINING[name] | {"tol": None, "max_epochs": 10, "seed": 3},
    )
    assert resumed.x["w"].tobytes() == uninterrupted.x["w"].tobytes()
    assert resumed.history.loss.tobytes() == uninterrupted.history.loss.tobytes()


train_with_schedule = partial(
    fastgd.train,
    stored_results.compute_batch_loss,
    data=(X, Y),
    method=fastgd.MiniBatch(5, fastgd.StepDecay(0.05), "adam"),
    tol=None,
)


def assert_resumes_alike_after_loading(trained):
    resumed = train_with_schedule(save_and_load(trained), max_epochs=2)
    expected = train_with_schedule(trained, max_epochs=2)
    assert_identical(describe_object(resumed), describe_object(expected))


def test_training_interrupted_within_an_epoch_resumes_bit_for_bit(monkeypatch):
    monkeypatch.setattr(costs, "PASS_SLICE_WORK", 1)  # Python gets control after each batch.
    monkeypatch.setattr(costs, "UPDATE_BLOCK_WORK", 1)
    compute_rates, call_indices = fastgd.StepDecay.__call__, itertools.count()

    def interrupt_fifth_call(schedule, epochs):
        if next(call_indices) == 4:
            raise KeyboardInterrupt
        return compute_rates(schedule, epochs)

    monkeypatch.setattr(fastgd.StepDecay, "__call__", interrupt_fifth_call)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        train_with_schedule(stored_results.LINEAR_START)
    header = json.loads(read_members(interrupt.value.result)["header.json"])
    assert header["checkpoint"]["position"] > 0
    assert_resumes_alike_after_loading(interrupt.value.result)


def test_training_that_timed_out_at_once_resumes_bit_for_bit():
    trained = train_with_schedule(stored_results.LINEAR_START, max_time=1e-9)
    assert trained.status == "timeout"
    assert_resumes_alike_after_loading(trained)


@pytest.mark.parametrize("name", TRAINING)
def test_file_holds_the_whole_training_state(name):
    """This fails when the trainer gains a number or a layer that the format lacks."""
    original = build_cached_object(name)._checkpoint
    loaded = save_and_load(build_cached_object(name))._checkpoint
    np.testing.assert_equal(vars(loaded), vars(original))


def test_file_holds_all_that_a_models_summary_needs():
    """This fails when the findings gain a field that the format lacks."""
    options = {"sample_weight": 1.5 + np.arange(48) % 3, "clusters": stored_results.TABLE["town"]}
    original = fastgd.fit(stored_results.TABLE, Y, errors="robust", **options)
    loaded = save_and_load(original)
    np.testing.assert_equal(loaded._inference_info, original._inference_info)
    assert repr(loaded.summary()) == repr(original.summary())


@pytest.mark.parametrize("name", [*ONE_OF_EACH_TYPE, "runs", "model", "losses", "divergence"])
def test_pickle_names_only_the_top_level_module(name):
    value = build_cached_object(name)
    if isinstance(value, Exception):
        # Importing Dask makes tblib pickle tracebacks, whose frames name source files.
        value = value.with_traceback(None)
    content = pickle.dumps(value)
    texts = {text for _, text, _ in pickletools.genops(content) if isinstance(text, str)}
    assert {text for text in texts if "fastgd" in text} == {"fastgd"}


Point = namedtuple("Point", ["offset", "slopes"])


def test_keys_and_containers_keep_their_types():
    keys = [
        "a.b/c",
        "",
        "object",
        7,
        -1.5,
        True,
        None,
        b"\xff",
        ("w", 0),
        datetime.date(2020, 1, 2),
    ]
    start = dict.fromkeys(keys, 0.0) | {"items": [Point(0.0, np.zeros((2, 1))), (np.zeros(2), 0)]}
    original = minimize_squares(start)
    loaded = save_and_load(original)
    assert_identical(describe_object(loaded), describe_object(original))
    assert type(loaded.x["items"][0]) is type(loaded.runs[0].x["items"][0]) is Point


def test_named_tuple_class_that_is_not_imported_gets_a_substitute():
    local_class = namedtuple("Point", ["left", "right"], module="module_that_does_not_exist")
    original = minimize_squares(local_class(0.0, np.zeros(2)))
    assert type(copy.deepcopy(original).x) is local_class
    loaded = pickle_and_unpickle(save_and_load(original))
    assert loaded.x.right.tolist() == original.x.right.tolist()
    assert str(loaded) == str(original)


class Layers(list):
    pass


@dataclass(frozen=True)
class UserDecay(fastgd.StepDecay):
    pass


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: minimize_squares({calendar.MAY: 0.0}), "key calendar.MAY"),
        (lambda: minimize_squares({np.datetime64("2020-01"): 0.0, frozenset(): 1.0}), "key"),
        (lambda: minimize_squares({"a": Layers([np.zeros(2), 0.0])}), "in a Layers"),
        (lambda: replace(minimize_squares([0.0]), runs=[build_cached_object("curve")]), "runs"),
        (lambda: build_cached_object("path_object_labels"), "label calendar.MONDAY"),
        (
            lambda: fastgd.train(
                stored_results.compute_batch_loss,
                stored_results.LINEAR_START,
                (X, Y),
                method=fastgd.MiniBatch(16, UserDecay(0.1)),
                tol=None,
                max_epochs=2,
            ),
            "method=.*UserDecay",
        ),
    ],
    ids=[
        "enum key",
        "set key",
        "list subclass",
        "replaced runs",
        "enum label",
        "schedule subclass",
    ],
)
def test_what_save_rejects_can_be_pickled_and_copied(build, reason, tmp_path):
    original = build()
    with pytest.raises(TypeError, match=f"{reason}.* cannot be saved.*pickle"):
        original.save(tmp_path / "result")
    assert not list(tmp_path.iterdir())
    for duplicate in pickle_and_unpickle(original), copy.deepcopy(original):
        assert_identical(describe_object(duplicate), describe_object(original))


def test_edited_values_are_saved():
    trained = build_cached_object("train_auto")
    assert save_and_load(replace(trained, x={"w": np.arange(3), "b": 2.5})).x["b"] == 2.5
    result = minimize_squares({"a": 0.0, "b": np.zeros(2)})
    result.x["a"] = 5
    assert save_and_load(result).x["a"] == 5
    fits = stored_results.build_object("curves")
    fits.x[0], fits.covariance[0] = -1.0, -2.0
    loaded = save_and_load(fits)
    assert (loaded.x[0, 0], loaded.covariance[0, 0, 0]) == (-1.0, -2.0)


def count_array_bytes(root):
    """Return the size of the array buffers that `root` keeps alive."""
    visited, pending, total = set(), [root], 0
    while pending:
        value = pending.pop()
        if id(value) in visited or isinstance(value, type | types.ModuleType):
            continue
        visited.add(id(value))
        if isinstance(value, np.ndarray):
            total += value.nbytes if value.base is None else 0
            pending.append(value.base)
        elif isinstance(value, types.FunctionType):
            pending.append(value.__closure__)
        else:
            pending += gc.get_referents(value)
    return total


@pytest.mark.parametrize("name", ["minimize", "minimize_starts", "curve", "curves", "curves_row"])
def test_result_holds_no_workspace(name):
    result = build_cached_object(name)
    assert 0 < count_array_bytes(result) < 6000
    assert len(save_to_bytes(result)) < 12_000


def test_one_row_of_many_curves_is_saved_without_the_others():
    curves = np.tile(stored_results.CURVES, (100, 1))
    row = fastgd.curve_fit_many(stored_results.compute_decay, stored_results.TIMES, curves, [1, 1])[
        5
    ]
    assert len(save_to_bytes(row)) < 4000


def read_members(value):
    with zipfile.ZipFile(io.BytesIO(save_to_bytes(value))) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def load_members(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return fastgd.load(io.BytesIO(file.getvalue()))


def generate_damaged_headers(node):
    """Yield copies of the JSON value `node`, each with one value replaced."""
    yield from (None, -1, 5, 2**70, "x", [], {"object": 0})
    if isinstance(node, dict):
        for key, item in node.items():
            yield from (node | {key: damaged} for damaged in generate_damaged_headers(item))
    elif isinstance(node, list) and node:
        yield from ([damaged, *node[1:]] for damaged in generate_damaged_headers(node[0]))


def generate_damaged_members(members):
    for header in generate_damaged_headers(json.loads(members["header.json"])):
        yield members | {"header.json": json.dumps(header)}
    for name in [name for name in members if name.endswith(".npy")]:
        yield {key: content for key, content in members.items() if key != name}
        array = np.load(io.BytesIO(members[name]))
        replacements = [array[None], np.atleast_1d(array)[..., :-1], np.full(array.shape, "x")]
        if array.dtype == np.int64:
            replacements += [array * 0, array - 99, array + 2**62]
        for replacement in replacements:
            np.save(file := io.BytesIO(), replacement)
            yield members | {name: file.getvalue()}


@pytest.mark.parametrize("name", ONE_OF_EACH_TYPE)
def test_damaged_file_is_rejected_or_stays_usable(name):
    messages = []
    for members in generate_damaged_members(read_members(build_cached_object(name))):
        try:
            loaded = load_members(members)
        except ValueError as error:
            messages.append(str(error))
            continue
        assert str(loaded)
        if name not in TRAINING:
            assert describe_object(loaded)
    assert len(messages) > 100
    assert all("damaged" in message or "newer fastgd" in message for message in messages)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("train_minibatch_adam", "position", 3),  # Not at the start of a batch.
        ("train_minibatch_adam", "position", 48),
        ("train_minibatch_adam", "position", -16),
        ("train_minibatch_adam", "updates", 2**63),
        ("train_minibatch_adam", "seed", -1),
        ("train_minibatch_adam", "rows", 1.5),
        ("train_minibatch_adam", "method", {"kind": "adam"}),
        ("train_validation", "validation", None),
        ("train_batch_adam", "rate_control", "other"),
        ("train_batch_adam", "pending", 2),
    ],
)
def test_invalid_checkpoint_is_rejected_by_key(name, key, value):
    members = read_members(build_cached_object(name))
    header = json.loads(members["header.json"])
    header["checkpoint"][key] = value
    with pytest.raises(ValueError, match=f"damaged: its checkpoint/{key} is"):
        load_members(members | {"header.json": json.dumps(header)})


def test_linear_checkpoint_without_a_counter_is_rejected():
    members = read_members(fastgd.fit([0, 1, 2], [1, 3, 4], method="batch"))
    header = json.loads(members["header.json"])
    del header["checkpoint"]["numbers"]["rows"]
    with pytest.raises(ValueError, match="damaged: its checkpoint is inconsistent"):
        load_members(members | {"header.json": json.dumps(header)})


def test_non_numeric_x_can_be_pickled_but_not_saved():
    result = replace(minimize_squares({"a": 1.0}), x={"a": "text"})
    with pytest.raises(TypeError, match="x holds a str that cannot be saved"):
        save_to_bytes(result)
    assert pickle_and_unpickle(result).x == {"a": "text"}
