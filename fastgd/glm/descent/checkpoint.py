"""The saved state of a descent, from which a later run resumes.

It contains no padding and no kernel records or classes. The keys of these tables belong to the file
format and must never change; the values are internal.
"""

from dataclasses import dataclass
from typing import Any, Literal

from fastgd.kernels.model import update
from fastgd.optimize.methods import DescentMethod
from fastgd.runtime.memory import Array

CheckpointKind = Literal["batch", "stochastic", "stream"]

MOMENT_SLOTS = {"first_moment": update.MEAN, "second_moment": update.MEAN_SQUARE}
SAVED_SLOTS = MOMENT_SLOTS | {
    "theta": update.THETA,
    "average": update.AVERAGE,
    "gradient": update.GRADIENT,
    "previous_theta": update.PREVIOUS,
    "previous_gradient": update.PREVIOUS_GRADIENT,
}
BATCH_FIELDS = {
    "updates": "updates",
    "pending": "pending",
    "rate": "rate",
    "short_rate": "short_rate",
    "objective": "value",
}
COUNTER_FIELDS = {
    "updates": "updates",
    "position": "position",
    "averaged": "averaged",
    "loss_sum": "loss_sum",
    "magnitude": "weight_scale",
    "idle_rate": "deferred_rate",
}
# The rows of `ScheduledLazyStepper.rate_sums`.
RATE_SUM_KEYS = ("rate_sums", "squared_rate_sums")
TUNING_FIELDS = {
    "rate": "rate",
    "top_rate": "max_rate",
    "eps": "eps",
    "gradient_size": "gradient_size",
    "best_objective": "best_value",
    "last_objective": "last_value",
    "slowed_objective": "value_at_reduction",
}
STREAM_FIELDS = {
    "rows": "rows",
    "chunks": "chunks",
    "age": "age",
    "noise": "noise",
    "evidence": "cusum",
    "y_weight": "y_weight",
    "y_mean": "y_mean",
    "y_variance": "y_variance",
}


@dataclass(eq=False)
class Checkpoint:
    kind: CheckpointKind
    method: DescentMethod | None  # None for settings that cannot be saved.
    rule: str
    scalars: dict[str, Any]
    arrays: dict[str, Array]  # An omitted slot is zero.
    weights: Array | None = None  # The weights of the model that owns it, intercepts first.

    def is_compatible(self, kind: CheckpointKind, method: DescentMethod) -> bool:
        return self.kind == kind and self.method is not None and self.method.is_equivalent(method)

    def restore_slots(self, slots: Array, slot_indices: dict[str, int] = SAVED_SLOTS) -> None:
        for name, slot in slot_indices.items():
            slots[slot] = 0.0
            if name in self.arrays:
                slots[slot, :, : self.arrays[name].shape[1]] = self.arrays[name]

    def restore_record(self, record: Array, fields: dict[str, str]) -> None:
        for name, field in fields.items():
            record[field] = self.scalars[name]


def extract_scalars(record: Array, fields: dict[str, str]) -> dict[str, float]:
    values = dict(zip(record.dtype.names or (), record.item(), strict=True))
    return {name: values[field] for name, field in fields.items()}
