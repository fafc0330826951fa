"""A `Model` as a header and arrays, and back. docs/storage.md describes the format."""

import copyreg
from dataclasses import fields

import numpy as np

from fastgd.api.model import Model
from fastgd.data.schema import TableSchema
from fastgd.data.statistics import ColumnStatistics
from fastgd.glm.inference.standard_errors import FIT_STATISTIC_NAMES, InferenceInfo
from fastgd.glm.user_loss import UserLoss
from fastgd.kernels.model.losses import LOSSES, Loss
from fastgd.runtime.memory import Array
from fastgd.storage import checkpoints, labels, settings
from fastgd.storage.reports import decode_epochs, decode_report, encode_report
from fastgd.storage.sections import Header, SectionReader, SectionWriter, is_reference
from fastgd.storage.storable import reduce_to_file, register_type


def _encode_schema(schema: TableSchema) -> Header:
    return {
        "names": schema.names,
        "categories": schema.categories,
        "shares": schema.shares,
        "weight": schema.weight,
        "offset": schema.offset,
    }


def _is_distinct_text(texts: object) -> bool:
    return type(texts) is list and set(map(type, texts)) == {str} and len(set(texts)) == len(texts)


def _decode_schema(reader: SectionReader, feature_count: int) -> TableSchema:
    names = reader.get_list("names", str)
    categories, fractions = (reader.open_section(key).header for key in ("categories", "shares"))
    reader.check_consistent(_is_distinct_text(names), "names")
    reader.check_consistent(categories.keys() <= set(names), "categories")
    reader.check_consistent(fractions.keys() == categories.keys(), "shares")
    for name, category_labels in categories.items():
        reader.check_consistent(_is_distinct_text(category_labels), "categories")
        has_shape = np.shape(fractions[name]) == (len(category_labels),)
        reader.check_consistent(has_shape and np.isfinite(fractions[name]).all(), "shares")
    schema = TableSchema(
        names,
        categories,
        fractions,
        reader.get_optional_text("weight"),
        reader.get_optional_text("offset"),
    )
    reader.check_consistent(schema.feature_offsets[-1] == feature_count, "names")
    return schema


def _encode_inference_info(info: InferenceInfo) -> Header:
    return {
        "kind": info.kind,
        "intercept": bool(info.intercept),
        "references": list(map(int, info.references)),
        "figures": info.figures,
        "title": info.title,
        "weight_kind": info.weight_kind,
        "remarks": list(info.remarks),
        "infinite_terms": list(info.infinite_terms),
        "nested_terms": list(info.nested_terms),
        "contrast_terms": list(info.contrast_terms),
        "contrast_variances": list(info.contrast_variances),
    }


def _decode_inference_info(reader: SectionReader, weights: Array) -> InferenceInfo:
    figures = reader.open_section("figures")
    reader.check_consistent(figures.header.keys() <= set(FIT_STATISTIC_NAMES), "figures")

    def get_items[Item](key: str, item_type: type[Item]) -> list[Item]:
        return reader.get_list(key, item_type) if reader.has_value(key) else []

    terms, variances = get_items("contrast_terms", int), get_items("contrast_variances", float)
    term_count = max(len(weights) - 1, 1) * weights.shape[1]
    is_valid = len(terms) == len(variances) and all(0 <= term < term_count for term in terms)
    reader.check_consistent(is_valid, "contrast_terms")
    return InferenceInfo(
        kind=reader.get_text("kind"),
        intercept=reader.get_flag("intercept"),
        references=reader.get_list("references", int),
        figures={name: figures.get_float(name) for name in figures.header},
        title=reader.get_optional_text("title"),
        weight_kind=reader.get_optional_text("weight_kind"),
        remarks=get_items("remarks", str),
        infinite_terms=get_items("infinite_terms", int),
        nested_terms=get_items("nested_terms", int),
        contrast_terms=terms,
        contrast_variances=variances,
    )


def _encode_classes(classes: Array | None, writer: SectionWriter) -> Header:
    if classes is None or classes.dtype.kind not in "OT":
        writer.add_array("classes", classes)
        return {}
    try:
        return {"classes": list(map(labels.to_json, classes.tolist()))}
    except labels.UnsavableLabelError as error:
        reason = str(error)
    return {"classes": writer.add_object(classes, reason)}


def _decode_classes(reader: SectionReader) -> Array | None:
    if not reader.has_value("classes"):
        return reader.get_optional_array("classes", (None,), np.generic)
    if is_reference(classes := reader.header["classes"]):
        return reader.get_object(classes)
    return np.fromiter(map(labels.from_json, classes), object)


def _get_floats(reader: SectionReader, name: str) -> Array:
    """Return the member `name` as float64. Edited weights may have any real dtype."""
    return reader.get_array(name, dtype=np.number).astype(np.float64, casting="safe")


def _decode_strength(reader: SectionReader, name: str, weights: Array) -> Array | float | None:
    if not reader.has_array(name):
        return None
    strength = _get_floats(reader, name)
    reader.check_consistent(
        strength.shape in ((), weights[0, 1:].shape, weights[:, 1:].shape), name
    )
    return strength if strength.ndim else float(strength)


def _decode_statistics(reader: SectionReader, feature_count: int) -> tuple[ColumnStatistics, float]:
    mean, std = _get_floats(reader, "mean"), _get_floats(reader, "std")
    reader.check_consistent(mean.shape == (feature_count,) and np.isfinite(mean).all(), "mean")
    reader.check_consistent(std.shape == (feature_count,) and np.isfinite(std).all(), "std")
    total_weight = reader.get_float("weight")
    reader.check_consistent(0 < total_weight < np.inf, "weight")
    return ColumnStatistics(mean, std, std, None), total_weight


def encode_model(model: Model, writer: SectionWriter) -> Header:
    statistics, total_weight = model._training_statistics
    writer.add_array("coef", model.coef)
    writer.add_array("intercept", model.intercept)
    writer.add_array("mean", statistics.mean)
    writer.add_array("std", statistics.std)
    writer.add_array("l1", model.l1)
    writer.add_array("l2", model.l2)
    writer.add_array("covariance", model.covariance)
    header = encode_report(model, writer) | {
        "epochs": int(model.epochs),
        "weight": total_weight,
        "had_offset": bool(model._had_offset),
        "loss": settings.encode_setting("loss", model.loss, writer),
        "columns": None if model._schema is None else _encode_schema(model._schema),
        "checkpoint": None,
    }
    if model._inference_info is not None:
        header["findings"] = _encode_inference_info(model._inference_info)
    if checkpoint := model._get_valid_checkpoint():
        section = writer.open_section("checkpoint")
        header["checkpoint"] = checkpoints.encode_checkpoint(checkpoint, section)
    return header | _encode_classes(model.classes, writer)


def decode_model(reader: SectionReader) -> Model:
    report, classes = decode_report(reader), _decode_classes(reader)
    loss = _decode_loss(reader)
    coef, intercept = _get_floats(reader, "coef"), _get_floats(reader, "intercept")
    output_shape = (len(classes),) if classes is not None and len(classes) != 2 else coef.shape[:-1]
    reader.check_consistent(
        loss.classifies == (classes is not None) and output_shape != (1,), "classes"
    )
    reader.check_consistent(
        coef.size and coef.ndim in (1, 2) and coef.shape[:-1] == output_shape, "coef"
    )
    reader.check_consistent(intercept.shape == output_shape, "intercept")
    weights = np.column_stack([np.atleast_1d(intercept), np.atleast_2d(coef)])
    reader.check_consistent(np.isfinite(weights).all(), "coef")
    feature_count = coef.shape[-1]
    info = schema = checkpoint = None
    if reader.has_value("findings") or reader.has_array("covariance"):
        info = _decode_inference_info(reader.open_section("findings"), weights)
    if reader.has_value("columns"):
        schema = _decode_schema(reader.open_section("columns"), feature_count)
    if reader.has_value("checkpoint"):
        checkpoint = checkpoints.decode_checkpoint(reader.open_section("checkpoint"), weights)
    return Model(
        **report,
        coef=coef,
        intercept=intercept if output_shape else float(intercept),
        loss=loss,
        classes=classes,
        epochs=decode_epochs(reader, report["history"]),
        l1=_decode_strength(reader, "l1", weights),
        l2=_decode_strength(reader, "l2", weights),
        covariance=reader.get_optional_array("covariance", (weights.size, weights.size)),
        _inference_info=info,
        _had_offset=reader.get_flag("had_offset"),
        _schema=schema,
        _checkpoint=checkpoint,
        _training_statistics=_decode_statistics(reader, feature_count),
    )


def _encode_loss(loss: Loss, writer: SectionWriter) -> Header:
    return {"loss": settings.encode_setting("loss", loss, writer)}


def _decode_loss(reader: SectionReader) -> Loss:
    return settings.decode_setting("loss", Loss, reader)


# `model.loss` may be of one of these internal classes, which a pickle must not name.
register_type("loss", Loss, _encode_loss, _decode_loss)
for _loss_class in *(cls for cls in LOSSES.values() if not fields(cls)), UserLoss:
    copyreg.pickle(_loss_class, reduce_to_file)

register_type("model", Model, encode_model, decode_model)
