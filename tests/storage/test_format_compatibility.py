"""Models saved by every release load completely, and predict and resume as they did then."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgd
from tests.storage.releases import (
    FIT_CASES,
    STREAM_CASES,
    collect_inference_values,
    get_predict_inputs,
    stack_weights,
    train_case,
)

MODEL_FILES = sorted(Path(__file__).with_name("released").glob("*/*.fastgd"))
parametrize_file = pytest.mark.parametrize(
    "file", MODEL_FILES, ids=lambda file: f"{file.parent.name}/{file.stem}"
)


def load_expected(file, key):
    with np.load(file.with_name("expected.npz")) as arrays:
        return arrays[f"{file.stem}/{key}"]


def test_saved_files_cover_every_case():
    assert {file.stem for file in MODEL_FILES if file.parent.name == "version_1"} >= {
        "table",
        "stream",
    }
    assert {file.stem for file in MODEL_FILES} == {*FIT_CASES, *STREAM_CASES}


@parametrize_file
def test_loaded_model_predicts_as_saved(file):
    model, inputs = fastgd.load(file), get_predict_inputs(file.stem)
    assert_allclose(
        model.decision_function(*inputs), load_expected(file, "scores"), rtol=1e-12, atol=1e-14
    )
    if model.classes is None:
        assert_allclose(
            model.predict(*inputs), load_expected(file, "predictions"), rtol=1e-12, atol=1e-14
        )
    else:
        assert model.predict(*inputs).tolist() == load_expected(file, "predictions").tolist()
    assert model.history.step[-1] == model.epochs


@parametrize_file
def test_loaded_model_resumes_as_saved(file):
    resumed = train_case(file.stem, fastgd.load(file))
    # method="auto" can stop anywhere within tol, which bounds the objective, not the weights.
    atol = 1e-5 if "optimum" in file.stem else 1e-11
    assert_allclose(stack_weights(resumed), load_expected(file, "resumed"), rtol=1e-9, atol=atol)


@pytest.mark.parametrize(
    "file",
    [file for file in MODEL_FILES if file.parent.name != "version_1"],
    ids=lambda file: file.stem,
)
def test_loaded_model_keeps_penalties_and_standard_errors(file):
    assert_allclose(
        collect_inference_values(fastgd.load(file)), load_expected(file, "findings"), rtol=1e-12
    )


def load_edited_version_1(method, coef_shift=0.0):
    """Load a version 1 file of SGD after replacing the `repr` of its method, and shifting coef."""
    with zipfile.ZipFile(Path(__file__).with_name("released") / "version_1/sgd.fastgd") as source:
        members = {name: source.read(name) for name in source.namelist()}
    header = json.loads(members["header.json"])
    header["checkpoint"]["method"] = method
    np.save(coef := io.BytesIO(), np.load(io.BytesIO(members["coef.npy"])) + coef_shift)
    members |= {"header.json": json.dumps(header), "coef.npy": coef.getvalue()}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return fastgd.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("SGD(learning_rate=np.float32(0.5), shuffle=np.False_)", fastgd.SGD(0.5, shuffle=False)),
        ("SGD(learning_rate=<UserDecay object at 0x10>)", None),
    ],
)
def test_version_1_method_is_parsed_from_its_repr(method, expected):
    assert load_edited_version_1(method)._checkpoint.method == expected


def test_version_1_checkpoint_of_edited_weights_is_dropped():
    assert load_edited_version_1("SGD()", coef_shift=1.0)._checkpoint is None
