"""The fields that several types share: the report, its history, and lists of terminations."""

import math
from collections.abc import Iterable
from typing import TypedDict, cast, get_args

import numpy as np

from fastgd.optimize.report import History, Report, Status
from fastgd.optimize.run_log import get_history_stride, get_recorded_steps
from fastgd.optimize.termination import Termination
from fastgd.storage.sections import Header, SectionReader, SectionWriter


class ReportFields(TypedDict):
    """The public fields of `Report`, as keyword arguments."""

    objective: float
    status: Status
    message: str
    method: str
    history: History
    gap: float | None
    gap_is_bound: bool


def encode_report(report: Report, writer: SectionWriter) -> Header:
    writer.add_array("history/step", report.history.step)
    writer.add_array("history/loss", report.history.loss)
    writer.add_array("history/validation", report.history.validation)
    writer.add_array("history/x", report.history.x)
    return {
        "objective": float(report.objective),
        "status": report.status,
        "message": report.message,
        "method": report.method,
        "gap": None if report.gap is None else float(report.gap),
        "gap_is_bound": bool(report.gap_is_bound),
    }


def _decode_status(reader: SectionReader) -> Status:
    return cast(Status, reader.get_text("status", get_args(Status)))


def _decode_history(reader: SectionReader) -> History:
    step = reader.get_array("history/step", (None,), np.int64)
    reader.check_consistent(
        step.size and step[0] == 0 and (step[1:] > step[:-1]).all(), "history/step"
    )
    x = reader.get_optional_array("history/x", (step.size, None))
    reader.check_consistent(x is None or x.shape[1] in (1, 2), "history/x")
    return History(
        step,
        reader.get_array("history/loss", step.shape),
        reader.get_optional_array("history/validation", step.shape),
        x,
    )


def decode_report(reader: SectionReader) -> ReportFields:
    return {
        "objective": reader.get_float("objective"),
        "status": _decode_status(reader),
        "message": reader.get_text("message"),
        "method": reader.get_text("method"),
        "history": _decode_history(reader),
        "gap": reader.get_float("gap") if reader.has_value("gap") else None,
        "gap_is_bound": reader.get_flag("gap_is_bound"),
    }


def decode_epochs(reader: SectionReader, history: History) -> int:
    """Return "epochs", after checking that a kernel can append to `history` from there."""
    epochs = reader.get_integer("epochs")
    expected_steps = get_recorded_steps(epochs, get_history_stride(epochs))
    reader.check_consistent(np.array_equal(history.step, expected_steps), "history/step")
    return epochs


def encode_terminations(terminations: Iterable[Termination], writer: SectionWriter) -> list[Header]:
    """Return the distinct terminations. Two arrays hold each entry's index in them, and its gap."""
    distinct: dict[tuple[str, str, bool, bool], int] = {}
    indices, gaps = [], []
    for termination in terminations:
        gap, is_bound = termination.gap, bool(termination.gap_is_bound)
        key = termination.status, termination.message, gap is not None, is_bound
        indices.append(distinct.setdefault(key, len(distinct)))
        gaps.append(math.nan if gap is None else gap)
    writer.add_array("termination_index", np.array(indices, np.int64))
    writer.add_array("gap", np.array(gaps, np.float64))
    return [
        {"status": status, "message": message, "has_gap": has_gap, "gap_is_bound": is_bound}
        for status, message, has_gap, is_bound in distinct
    ]


def decode_terminations(reader: SectionReader, count: int) -> list[Termination]:
    distinct = []
    for header in reader.get_list("terminations", dict):
        entry = SectionReader(header, {}, (), f"{reader.prefix}terminations/")
        status, message = _decode_status(entry), entry.get_text("message")
        distinct.append(
            (status, message, entry.get_flag("has_gap"), entry.get_flag("gap_is_bound"))
        )
    indices = reader.get_array("termination_index", (count,), np.int64)
    reader.check_consistent(((indices >= 0) & (indices < len(distinct))).all(), "termination_index")
    terminations = []
    for index, gap in zip(
        indices.tolist(), reader.get_array("gap", (count,)).tolist(), strict=True
    ):
        status, message, has_gap, is_bound = distinct[index]
        terminations.append(Termination(status, message, gap if has_gap else None, is_bound))
    return terminations
