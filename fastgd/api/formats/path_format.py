"""A `PenaltyPath` as a header and arrays, and back."""

from fastgd.api.formats.model_format import decode_model, encode_model
from fastgd.api.penalty_path import PenaltyPath
from fastgd.glm.solvers.continuation import PenaltyGrid
from fastgd.glm.task import Penalties
from fastgd.runtime.memory import Array
from fastgd.storage.reports import decode_terminations, encode_terminations
from fastgd.storage.sections import Header, SectionReader, SectionWriter, is_reference
from fastgd.storage.storable import register_type


def encode_path(path: PenaltyPath, writer: SectionWriter) -> Header:
    writer.add_array("strengths", path.strengths)
    writer.add_array("coef", path.coef)
    writer.add_array("intercept", path.intercept)
    writer.add_array("objective", path.objective)
    writer.add_array("cv_loss", path.cv_loss)
    writer.add_array("cv_error", path.cv_error)
    writer.add_array("base_l1", path._penalty_grid.base.l1)
    writer.add_array("base_l2", path._penalty_grid.base.l2)
    writer.add_array("unit_l1", path._penalty_grid.unit_l1)
    writer.add_array("unit_l2", path._penalty_grid.unit_l2)
    return {
        "terminations": encode_terminations(path._terminations, writer),
        "template": encode_model(path._template, writer.open_section("template")),
    }


def _decode_base_strength(reader: SectionReader, name: str, feature_count: int) -> Array | float:
    strength = reader.get_array(name)
    reader.check_consistent(strength.shape in ((), (feature_count,)), name)
    return strength if strength.ndim else float(strength)


def decode_path(reader: SectionReader) -> PenaltyPath:
    section = reader.open_section("template")
    is_object = is_reference(section.header)
    template = reader.get_object(section.header) if is_object else decode_model(section)
    strengths = reader.get_array("strengths", (None,))
    strength_count, feature_count = strengths.size, template.coef.shape[-1]
    reader.check_consistent(strength_count, "strengths")
    has_cv = reader.has_array("cv_loss") or reader.has_array("cv_error")
    base = Penalties(
        l1=_decode_base_strength(reader, "base_l1", feature_count),
        l2=_decode_base_strength(reader, "base_l2", feature_count),
    )
    return PenaltyPath(
        strengths=strengths,
        coef=reader.get_array("coef", (strength_count, *template.coef.shape)),
        intercept=reader.get_array("intercept", (strength_count, *template.coef.shape[:-1])),
        objective=reader.get_array("objective", strengths.shape),
        cv_loss=reader.get_array("cv_loss", strengths.shape) if has_cv else None,
        cv_error=reader.get_array("cv_error", strengths.shape) if has_cv else None,
        _terminations=decode_terminations(reader, strength_count),
        _penalty_grid=PenaltyGrid(
            base,
            reader.get_array("unit_l1", (feature_count,)),
            reader.get_array("unit_l2", (feature_count,)),
        ),
        _template=template,
    )


register_type("penalty_path", PenaltyPath, encode_path, decode_path)
