"""A `Result`, its `runs` and a `CurveFits` as a header and arrays, and back."""

from collections.abc import Sequence
from typing import get_args

import numpy as np

from fastgd.api.result import CurveFits, Result, RunSequence, count_history_entries
from fastgd.api.summary import CovarianceEstimates
from fastgd.optimize.report import Status
from fastgd.storage import trees
from fastgd.storage.reports import (
    decode_report,
    decode_terminations,
    encode_report,
    encode_terminations,
)
from fastgd.storage.sections import MAX_INTEGER, Header, SectionReader, SectionWriter, is_reference
from fastgd.storage.storable import register_type


def _encode_inference(
    inference: CovarianceEstimates | None, writer: SectionWriter
) -> Header | None:
    """Encode what a summary needs besides the covariance."""
    if inference is None:
        return None
    writer.add_array("bounds", inference.bounds)
    return {
        "names": inference.names,
        "degrees_of_freedom": None
        if inference.degrees_of_freedom is None
        else int(inference.degrees_of_freedom),
        "is_likelihood": inference.is_likelihood,
        "equality_count": inference.equality_count,
    }


def _decode_inference(reader: SectionReader, variable_count: int) -> CovarianceEstimates:
    names = reader.get_list("names", str)
    reader.check_consistent(len(names) == variable_count, "names")
    degrees_of_freedom = None
    if reader.has_value("degrees_of_freedom"):
        degrees_of_freedom = reader.get_integer("degrees_of_freedom", -MAX_INTEGER)
    return CovarianceEstimates(
        names=names,
        covariances={},
        bounds=reader.get_array("bounds", (2, variable_count)),
        degrees_of_freedom=degrees_of_freedom,
        is_likelihood=reader.get_flag("is_likelihood"),
        equality_count=reader.get_integer("equality_count", 0, variable_count)
        if reader.has_value("equality_count")
        else 0,
    )


def _encode_run_inference(
    inference: CovarianceEstimates | None, writer: SectionWriter
) -> Header | None:
    """Add the covariances: a curve has one for each run, and a likelihood only for some runs."""
    if inference is not None and inference.is_likelihood:
        writer.add_array("covariance_runs", np.array(list(inference.covariances), np.int64))
        shape = -1, len(inference.names), len(inference.names)
        writer.add_array("covariances", np.reshape(list(inference.covariances.values()), shape))
    elif inference is not None:
        writer.add_array("covariances", inference.covariances)
        writer.add_array("run_degrees_of_freedom", inference.run_degrees_of_freedom)
    return _encode_inference(inference, writer)


def _decode_run_inference(
    reader: SectionReader, run_count: int, variable_count: int
) -> CovarianceEstimates:
    inference, shape = _decode_inference(reader, variable_count), (variable_count, variable_count)
    if not inference.is_likelihood:
        return inference._replace(
            covariances=reader.get_array("covariances", (run_count, *shape)),
            run_degrees_of_freedom=reader.get_optional_array(
                "run_degrees_of_freedom", (run_count,), np.int64
            ),
        )
    runs = reader.get_array("covariance_runs", (None,), np.int64).tolist()
    covariances = reader.get_array("covariances", (len(runs), *shape))
    return inference._replace(covariances=dict(zip(runs, covariances, strict=True)))


def encode_runs(runs: RunSequence, writer: SectionWriter) -> Header:
    writer.add_array("x", runs.x)
    writer.add_array("loss", runs.losses)
    writer.add_array("steps", runs.step_counts)
    writer.add_array("history_stride", runs.history_strides)
    writer.add_array("history_entries", runs.history_entries)
    return {
        "terminations": encode_terminations(map(runs.get_termination, range(len(runs))), writer),
        "method": runs.method,
        "objective_scale": float(runs.objective_scale),
        "trace_error": runs.trace_error or None,
        "untraced_name": runs.untraced_name,
        "structure": trees.encode_structure(runs.structure, writer),
        "label": runs.method_label,
        "inference": _encode_run_inference(runs.inference, writer.open_section("inference")),
    }


def decode_runs(reader: SectionReader) -> RunSequence:
    x = reader.get_array("x", (None, None))
    reader.check_consistent(x.size, "x")
    run_count, variable_count = x.shape
    step_counts = reader.get_array("steps", (run_count,), np.int64)
    strides = reader.get_array("history_stride", (run_count,), np.int64)
    reader.check_consistent(((step_counts >= 0) & (step_counts <= MAX_INTEGER)).all(), "steps")
    reader.check_consistent(((strides >= 1) & (strides <= MAX_INTEGER)).all(), "history_stride")
    # Python's integers cannot overflow.
    entry_count = sum(count_history_entries(step_counts, strides).tolist())
    entries = reader.get_array("history_entries", (None, entry_count))
    reader.check_consistent(len(entries) in (1, 1 + variable_count), "history_entries")
    inference = None
    if reader.has_value("inference"):
        section = reader.open_section("inference")
        inference = _decode_run_inference(section, run_count, variable_count)
    return RunSequence(
        x=x,
        losses=reader.get_array("loss", (run_count,)),
        step_counts=step_counts,
        history_strides=strides,
        history_entries=entries,
        get_termination=decode_terminations(reader, run_count).__getitem__,
        method=reader.get_text("method"),
        objective_scale=reader.get_float("objective_scale"),
        trace_error=reader.get_optional_text("trace_error"),
        untraced_name=reader.get_optional_text("untraced_name") or "f",
        structure=trees.decode_structure(reader, variable_count),
        method_label=reader.get_text("label"),
        inference=inference,
    )


def _encode_result_runs(runs: Sequence[Result], writer: SectionWriter) -> Header | None:
    if isinstance(runs, RunSequence):
        return encode_runs(runs, writer)
    reason = f"runs was replaced by a {type(runs).__name__}, which cannot be saved; set runs=()"
    return writer.add_object(runs, reason) if runs else None


def _decode_result_runs(reader: SectionReader) -> Sequence[Result]:
    return reader.get_object(reader.header) if is_reference(reader.header) else decode_runs(reader)


def encode_result(result: Result, writer: SectionWriter) -> Header:
    writer.add_array("flat_x", result._flat_x)
    writer.add_array("covariance", result.covariance)
    return encode_report(result, writer) | {
        "x": None if result.x is result._flat_x else trees.encode_values("x", result.x, writer),
        "steps": int(result.steps),
        "compiled": bool(result.compiled),
        "is_maximum": result._sign < 0,
        "label": result._method_label,
        "structure": trees.encode_structure(result._structure, writer),
        "inference": _encode_inference(result._inference, writer.open_section("inference")),
        "runs": _encode_result_runs(result.runs, writer.open_section("runs")),
    }


def decode_result(reader: SectionReader) -> Result:
    flat_x = reader.get_array("flat_x", (None,))
    reader.check_consistent(variable_count := flat_x.size, "flat_x")
    inference = None
    if reader.has_value("inference") or reader.has_array("covariance"):
        inference = _decode_inference(reader.open_section("inference"), variable_count)
    return Result(
        **decode_report(reader),
        x=trees.decode_values("x", reader) if reader.has_value("x") else flat_x,
        steps=reader.get_integer("steps"),
        compiled=reader.get_flag("compiled"),
        covariance=reader.get_optional_array("covariance", (variable_count, variable_count)),
        runs=_decode_result_runs(reader.open_section("runs")) if reader.has_value("runs") else (),
        _flat_x=flat_x,
        _structure=trees.decode_structure(reader, variable_count),
        _inference=inference,
        _sign=-1.0 if reader.get_flag("is_maximum") else 1.0,
        _method_label=reader.get_text("label"),
    )


def encode_curve_fits(fits: CurveFits, writer: SectionWriter) -> Header:
    """The caller may have edited the arrays, of which `runs` shares only the covariance."""
    structure = fits._runs.structure
    writer.add_array("x", structure.flatten_rows(fits.x) if structure else fits.x)
    writer.add_array("objective", fits.objective)
    writer.add_array("status", fits.status)
    writer.add_array("steps", fits.steps)
    return {"runs": encode_runs(fits._runs, writer.open_section("runs"))}


def decode_curve_fits(reader: SectionReader) -> CurveFits:
    runs = decode_runs(reader.open_section("runs"))
    reader.check_consistent(runs.inference and not runs.inference.is_likelihood, "runs/inference")
    assert runs.inference
    status = reader.get_array("status", (len(runs),), np.str_)
    reader.check_consistent(np.isin(status, get_args(Status)).all(), "status")
    x = reader.get_array("x", runs.x.shape)
    return CurveFits(
        x=runs.structure.unflatten_rows(x) if runs.structure else x,
        objective=reader.get_array("objective", (len(runs),)),
        status=status,
        covariance=runs.inference.covariances,
        steps=reader.get_array("steps", (len(runs),), np.int64),
        compiled=not runs.trace_error,
        _runs=runs,
    )


register_type("result", Result, encode_result, decode_result)
register_type("runs", RunSequence, encode_runs, decode_runs)
register_type("curve_fits", CurveFits, encode_curve_fits, decode_curve_fits)
