"""Saving, loading and pickling models."""

import datetime
import enum
import io
import json
import os
import pickle
import pickletools
import sys
import zipfile
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fastgd
from fastgd import fit, load
from fastgd.sklearn import GDRegressor
from tests.storage.releases import FIT_CASES, STREAM_CASES, TABLE, train_case
from tests.support import LOSSES, assert_bitwise_equal, make_problem


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


@pytest.mark.parametrize("loss", [*LOSSES, "own"])
def test_save_load_round_trip(loss, path):
    X, y = make_problem(loss="squared" if loss == "own" else loss)
    model = fit(
        X,
        y,
        loss=LOSSES[loss][0] if loss in LOSSES else lambda z, y: (z - y) ** 4,
        l2=0.1,
        validation=(X, y),
    )
    model.save(path)
    loaded = load(path)
    assert_bitwise_equal(model, loaded)
    assert np.array_equal(loaded.predict(X), model.predict(X))
    assert np.array_equal(loaded.history.validation, model.history.validation)
    assert (str(loaded), loaded.loss.__class__, loaded.gap) == (
        str(model),
        model.loss.__class__,
        model.gap,
    )


@pytest.mark.parametrize("method", ["sgd", "minibatch", "batch", fastgd.SGD(0.01, "adam")], ids=str)
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_a_loaded_model_resumes_exactly(method, storage, path):
    X, y = make_problem(density=0.5)
    options = {"method": method, "l2": 0.01, "tol": None}
    fit(storage(X), y, max_epochs=5, **options).save(path)
    assert_bitwise_equal(
        fit(storage(X), y, max_epochs=5, init=load(path), **options),
        fit(storage(X), y, max_epochs=10, **options),
    )


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["é\n", '"]', "a"]),
        np.array([True, False, True]),
        np.array([2**70, 1, 5], object),
        np.array([1, 2, 3], "M8[D]"),
        np.asarray(pd.cut([1, 5, 9], 3)),
        np.asarray(pd.cut(pd.date_range("2020", periods=3), 3)),
        np.asarray(pd.date_range("2020", periods=3, tz="Europe/Paris")),
        np.asarray(pd.period_range("2020Q1", periods=3, freq="Q")),
        np.asarray(pd.to_timedelta([1, 2, 10**12]), object),
        np.array([datetime.date(2020, 1, day) for day in (1, 2, 3)]),
        np.array([datetime.datetime(2020, 1, 1, hour) for hour in (1, 2, 3)]),
        np.array([datetime.time(hour) for hour in (1, 2, 3)]),
        np.array([datetime.timedelta(-1, 5, microseconds) for microseconds in (1, 2, 3)]),
        np.array([Decimal("1.10"), Decimal(2), Decimal(3)]),
        np.array([b"\xff", b"a", b"b"], object),
        np.fromiter([("a", 1), ("a", 2), ("b", 1)], object),
    ],
    ids=lambda labels: type(labels[0]).__name__,
)
def test_labels_keep_their_type(labels, path):
    fit([1, 2, 3], labels, loss="logistic", l2=1.0).save(path)
    classes, expected = load(path).classes, np.unique(labels)
    assert classes.dtype == labels.dtype
    assert classes.tolist() == expected.tolist()
    assert list(map(type, classes)) == list(map(type, expected))


class Size(enum.IntEnum):
    SMALL, LARGE = range(2)


def test_custom_label_type_can_be_pickled_but_not_saved(path):
    model = fit([1, 2], np.array([Size.SMALL, Size.LARGE], object), loss="logistic", l2=1.0)
    with pytest.raises(TypeError, match="SMALL"):
        model.save(path)
    assert not path.exists()
    assert pickle.loads(pickle.dumps(model)).predict([2])[0] is Size.LARGE


def serialize_model(model):
    model.save(file := io.BytesIO())
    return file.getvalue()


def test_file_objects(path):
    model = fit(*make_problem())
    with path.open("wb") as file:
        file.write(b"first")
        model.save(file)
    with path.open("rb") as file:
        file.read(5)
        assert_bitwise_equal(load(file), model)
    with pytest.raises(TypeError, match="binary mode"):
        model.save(io.StringIO())


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_keeps_its_mode(mode, path):
    path.touch()
    path.chmod(mode)
    fit(*make_problem()).save(path)
    assert path.stat().st_mode & 0o777 == mode


@pytest.mark.parametrize("name", ["table", "sparse_lazy", "batch_on_gram", "stream_table"])
def test_a_file_holds_no_record_class_name_or_padding(name):
    model = train_case(name)
    archive, feature_count = (
        zipfile.ZipFile(io.BytesIO(serialize_model(model))),
        model.coef.shape[-1],
    )
    header = json.loads(archive.read("header.json"))
    settings = json.dumps([header["loss"], header["checkpoint"]]).replace("Infinity", "")
    assert settings.islower()
    for member in filter(lambda member: member.startswith("checkpoint/"), archive.namelist()):
        array = np.load(archive.open(member))
        assert array.dtype in (np.float64, np.int64)
        assert array.shape[-1:] in ((), (feature_count,), (feature_count + 1,))


def test_pickle_references_only_public_modules():
    X, y = make_problem()
    method = fastgd.MiniBatch(8, fastgd.StepDecay(0.1), fastgd.Adam())
    estimator = GDRegressor(fastgd.Huber(2), method=method, init=fit(X, y)).partial_fit(X, y)
    opcode_arguments = [argument for _, argument, _ in pickletools.genops(pickle.dumps(estimator))]
    modules = {
        argument
        for argument in opcode_arguments
        if isinstance(argument, str) and "fastgd" in argument
    }
    assert modules == {"fastgd", "fastgd.sklearn"}


@pytest.mark.parametrize("name", [*FIT_CASES, *STREAM_CASES])
def test_unpickled_model_resumes_bitwise(name):
    model = train_case(name)
    assert_bitwise_equal(
        train_case(name, pickle.loads(pickle.dumps(model))), train_case(name, model)
    )


def test_edited_coefficients_invalidate_checkpoint():
    X, y = make_problem()
    options = {"method": fastgd.Batch(0.1, "momentum"), "tol": None, "max_epochs": 3}
    model = fit(X, y, **options)
    model.coef[:] = model.coef.round(1)
    start = np.r_[model.intercept, model.coef]
    for init in model, pickle.loads(pickle.dumps(model)):
        assert np.array_equal(
            fit(X, y, init=init, **options).coef, fit(X, y, init=start, **options).coef
        )


def test_truncation_and_bit_flips_raise_or_are_harmless(path):
    original = train_case("table")
    content, expected = serialize_model(original), original.predict_proba(TABLE)
    for offset in range(0, len(content), 23):
        path.write_bytes(content[:offset])
        with pytest.raises(ValueError, match="truncated"):
            load(path)
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        try:
            model = load(path)
        except ValueError:
            continue
        assert np.array_equal(model.predict_proba(TABLE), expected)


def test_unknown_format_and_newer_version_raise(path):
    with path.open("wb") as file:
        np.savez(file, coef=np.array([print], object))
    with pytest.raises(ValueError, match="not a fastgd model"):
        load(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("header.json", json.dumps({"format": "fastgd model", "version": 99}))
    with pytest.raises(ValueError, match="version 99, from a newer fastgd"):
        load(path)


def test_failed_save_preserves_existing_file(path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        fit(*make_problem()).save(path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


@pytest.mark.skipif(os.name != "posix", reason="needs named pipes")
def test_saving_to_a_pipe_does_not_replace_it(path):
    model = fit(*make_problem())
    os.mkfifo(path)
    # The read end is open first, and the model fits in the pipe's buffer, so nothing blocks.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        model.save(path)
        assert pipe.read() == serialize_model(model)
    assert path.is_fifo()


def test_missing_label_module_raises_import_error(monkeypatch):
    labels = np.array([Decimal(1), Decimal(2)] * 2)
    content = serialize_model(fit([0, 1, 2, 3], labels, loss="logistic"))
    monkeypatch.setitem(sys.modules, "decimal", None)
    with pytest.raises(ImportError, match="decimal"):
        load(io.BytesIO(content))


def test_model_with_a_user_schedule_is_saved():
    @dataclass(frozen=True)
    class UserDecay(fastgd.InversePower):
        transform: object = abs

    model = fit(*make_problem(), method=fastgd.Batch(UserDecay(0.1)), tol=None, max_epochs=2)
    assert_bitwise_equal(load(io.BytesIO(serialize_model(model))), model)
