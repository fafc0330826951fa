"""A user's loss(z, y), and the properties that the solvers infer by sampling it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastgd.compiler.differences import call_user_function, view_address
from fastgd.compiler.frontend.branching import BranchingTape
from fastgd.compiler.frontend.tracer import ArrayTracer
from fastgd.compiler.frontend.tracing import record_call
from fastgd.compiler.ir.graph import FLOAT64
from fastgd.compiler.programs.pointwise import compile_loss
from fastgd.kernels.model.losses import CompiledUserLoss, Kink, Loss, tabulate_terms
from fastgd.kernels.model.losses.base import Shape
from fastgd.runtime.calls import FunctionPointer
from fastgd.runtime.memory import Array
from fastgd.runtime.processor import LANES

_MAX_TAPE_LENGTH = 2000
_PROBE_OFFSETS = (
    np.concatenate([-np.geomspace(1e3, 1e-3, 20), np.geomspace(1e-3, 1e3, 20)]) * 1.0123
)


class _ShortTape(BranchingTape):
    def decide_branch(self, condition: int) -> bool:
        if len(self) > _MAX_TAPE_LENGTH:
            raise self.make_trace_error(f"it takes more than {_MAX_TAPE_LENGTH} operations")
        return super().decide_branch(condition)


class _UntracedRowLoss:
    """A kernel callback that evaluates the loss in Python, with central differences."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function

    def evaluate_scalar(self, z: float, y: float, *, strict: bool = False) -> float:
        with np.errstate(all="ignore"):
            value = np.asarray(
                call_user_function("loss(z, y)", self.function, (z, y), z, y, strict=strict)
            )
        if value.size != 1 or value.dtype.kind not in "fiub":
            raise TypeError(
                f"loss(z, y) must return one real number, but it returned {value!r:.60}"
            )
        return float(value.item())

    def __call__(self, address: int, lanes: int) -> None:
        frame = view_address(address, 3 * lanes).reshape(3, lanes)
        for lane, (z, y) in enumerate(frame[:2].T.tolist()):
            spacing = 2e-5 * (abs(z) + 1e-2 * abs(y) or 1.0)
            low, value, high = (self.evaluate_scalar(z + k * spacing, y) for k in (-1, 0, 1))
            frame[:, lane] = (
                value,
                (low - 2 * value + high) / spacing**2,
                (high - low) / (2 * spacing),
            )


@dataclass(frozen=True)
class UserLoss(Loss):
    """A user-defined loss. Saving or pickling retains only the name; prediction needs no more."""

    option_name = "own"
    link = "identity"
    target_domain = "real"
    likelihood = None
    is_user_defined = True
    name: str
    kernel_loss: Any = field(default=None, repr=False, compare=False)
    # Keeps the compiled code or callback alive.
    code_owner: object = field(default=None, repr=False, compare=False)
    initial_score: float | None = field(default=None, repr=False)
    estimated_minimum: float = field(default=0.0, repr=False)
    has_kinks: bool = field(default=False, repr=False)
    is_convex: bool = field(default=False, repr=False)
    saturates: bool = field(default=False, repr=False)

    @property
    def packed(self) -> Any:
        return self.kernel_loss

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return "piecewise_linear" if self.has_kinks and not self.kernel_loss.width else "smooth"

    @property
    def convex(self) -> bool:  # type: ignore[override]
        return self.is_convex

    @property
    def can_separate(self) -> bool:  # type: ignore[override]
        return self.saturates

    @property
    def supports_dual_ascent(self) -> bool:
        # `solve_implicit` cannot stop on a kink.
        return self.convex and not self.is_piecewise_linear

    def get_kink(self) -> Kink | None:
        return Kink(quantile=0.5, half_width=0.0) if self.is_piecewise_linear else None

    def smooth_kinks(self, width: float) -> Loss:
        return (
            replace(self, kernel_loss=self.kernel_loss._replace(width=width))
            if self.has_kinks
            else self
        )

    def estimate_at_residual(self, residual: float) -> float:
        return residual * self.kernel_loss.max_derivative if self.has_kinks else math.inf

    def compute_lower_bound(self, y: Array) -> float:
        return self.estimated_minimum


def _evaluate_terms(kernel_loss: CompiledUserLoss, z: Array, y: Array) -> Array:
    """Return the values, derivatives and curvatures, each with the shape of `z`."""
    out = np.empty((3, z.size))
    tabulate_terms(kernel_loss, z.flatten(), np.broadcast_to(y, z.shape).flatten(), out)
    return out.reshape(3, *z.shape)


def _compile_loss(function: Callable[..., object], y: Array) -> tuple[CompiledUserLoss, object]:
    """Compile `function` by tracing, or fall back to a Python callback.

    Return the kernel record and the object that owns its code.
    """
    python_loss, tape = _UntracedRowLoss(function), _ShortTape(np.array([y.mean(), y[0]]))
    try:
        result = tape.trace_paths(
            lambda: record_call(
                lambda rebind, inputs: rebind(function)(*inputs),
                tape,
                ArrayTracer(tape, 0, (2,), FLOAT64),
            )
        )
        is_compilable = not (
            result.shape or tape.forms.keys() - {("input", (2,), None)} or tape.has_guards
        )
        is_compilable = is_compilable and len(tape) <= _MAX_TAPE_LENGTH
        trace = tape.get_trace(result.address)
        programs = [compile_loss(trace, lanes) for lanes in (1, LANES) if is_compilable]
    except Exception:
        programs = []
    if programs:
        scalar, vector = (program.executable.entry_point for program in programs)
        # The only constants are the numbers, so both programs pack them alike.
        constants = programs[0].pack_constants(tape.get_constants())
        kernel_loss = CompiledUserLoss(scalar, vector, constants, 0.0, 0.0)
        expected = [python_loss.evaluate_scalar(0.37 * target + 0.1, target) for target in y]
        traced = _evaluate_terms(kernel_loss, 0.37 * y + 0.1, y)[0]
        if np.allclose(traced, expected, rtol=1e-9, atol=1e-12, equal_nan=True):
            return kernel_loss, programs
    python_loss.evaluate_scalar(float(y.mean()), float(y[0]))
    callback = FunctionPointer(0, id(python_loss))
    return CompiledUserLoss(callback, callback, np.empty(0), 0.0, 0.0), python_loss


def make_user_loss(function: Callable[..., object], y: Array) -> UserLoss:
    """Wrap `function`, and infer convexity, kinks and a lower bound from a grid of scores."""
    sample_targets = y[:: 1 + y.size // 16]
    sample_targets, mean = np.append(sample_targets, (y.min(), y.max())), float(y.mean())
    kernel_loss, code_owner = _compile_loss(function, sample_targets)
    with np.errstate(all="ignore"):
        scores = np.array([mean, 0.0, math.log(mean) if mean > 0 else 1.0])
        total_losses = _evaluate_terms(
            kernel_loss, np.tile(scores[:, None], sample_targets.size), sample_targets
        )[0].sum(axis=1)
        if not np.isfinite(total_losses).any():
            _UntracedRowLoss(function).evaluate_scalar(mean, float(sample_targets[0]), strict=True)
            raise ValueError(
                f"loss(z, y) is NaN or infinite for some y, at z = 0 and at z = {mean:g}"
            )
        best_index = int(np.argmin(np.where(np.isfinite(total_losses), total_losses, math.inf)))
        probe_scale = (np.ptp(sample_targets) or 1.0) if best_index == 0 else 1.0
        centers = (
            sample_targets if best_index == 0 else np.full_like(sample_targets, scores[best_index])
        )
        grid = centers + probe_scale * _PROBE_OFFSETS[:, None]
        values, derivatives, curvatures = _evaluate_terms(kernel_loss, grid, sample_targets)
        max_derivative = float(np.abs(derivatives[np.isfinite(derivatives)]).max(initial=0.0))
        convex = not (np.diff(derivatives, axis=0) < -1e-6 * np.abs(derivatives[1:]) - 1e-12).any()
    has_kinks = convex and bool(np.ptp(derivatives, axis=0).any()) and not curvatures.any()
    estimated_minimum = 2 * float(values[np.isfinite(values)].min(initial=0.0))
    # A monotonic loss whose derivative decays to zero has no finite minimiser.
    is_monotonic = ~((derivatives > 0).any(axis=0) & (derivatives < 0).any(axis=0))
    is_flat = np.abs(derivatives) < 1e-6 * np.abs(derivatives[len(derivatives) // 2])
    saturates = bool((is_monotonic & is_flat & (curvatures > 0)).any())
    name = getattr(function, "__name__", type(function).__name__)
    initial_score = None if best_index == 0 else float(scores[best_index])
    return UserLoss(
        name,
        kernel_loss._replace(max_derivative=max_derivative),
        code_owner,
        initial_score,
        estimated_minimum,
        has_kinks,
        convex,
        saturates,
    )
