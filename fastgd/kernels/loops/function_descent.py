"""Fixed-rate gradient descent on a function or a curve, with the same update as `fit`."""

from typing import Any, NamedTuple

from fastgd.kernels.loops.monitor import RUNNING
from fastgd.kernels.loops.user_objectives import KernelObjective, RunArrays
from fastgd.kernels.model.penalties import ElasticNetPenalty
from fastgd.kernels.model.update import (
    GRADIENT,
    THETA,
    OptimizerState,
    StepParameters,
    update_simultaneously,
)
from fastgd.runtime.calls import FunctionPointer, call_function_pointer
from fastgd.runtime.denormals import flush_denormals, set_flush_flags
from fastgd.runtime.jit import kernel
from fastgd.runtime.memory import Array
from fastgd.runtime.parallel_for import claim_next_index


class LaneGroups(NamedTuple):
    """Runs grouped by SIMD lane. Each slot of a group is a flattened variables x lanes array."""

    slots: Array
    rule: Any
    bounds: ElasticNetPenalty
    bounds_array: Array  # The same bounds, as rows of lower and upper values.
    lane_count: int
    variable_count: int
    gradient_scale: float


@kernel
def run_fixed_rate_steps(
    job_counter: Array,
    objective: KernelObjective,
    fused_steps: FunctionPointer,
    fused_constants: Array,
    groups: LaneGroups,
    runs: RunArrays,
    rates: Array,
    first_step: int,
    last_step: int,
) -> None:
    """Take steps `first_step:last_step` of each group.

    `rates` has one rate per step, or a single rate for all. `fused_steps`, unless null, takes all
    the steps between two history entries in one call.
    """
    lane_count, variable_count = groups.lane_count, groups.variable_count
    rate_stride = int(rates.size > 1)
    previous_flush_flags = flush_denormals()
    while True:
        group = claim_next_index(job_counter)
        if group >= groups.slots.shape[0]:
            set_flush_flags(previous_flush_flags)
            return
        slots, step = groups.slots[group], first_step
        first_run, end_run = group * lane_count, min((group + 1) * lane_count, runs.monitors.size)
        if first_step == 0:
            objective.evaluate(slots[THETA], slots[GRADIENT])
            for run in range(first_run, end_run):
                runs.initialize(run, objective.workspace[run - first_run])
        while step < last_step:
            history_stride = 0
            for run in range(first_run, end_run):
                if runs.monitors[run].status == RUNNING:
                    history_stride = runs.monitors[run].stride
            if history_stride == 0:
                break
            step_count = min(history_stride - step % history_stride, last_step - step)
            remaining_rates = rates[(step - first_step) * rate_stride :]
            if step_count > 1 and fused_steps.address:
                call_function_pointer(
                    fused_steps,
                    (
                        slots,
                        groups.bounds_array,
                        fused_constants,
                        remaining_rates,
                        rate_stride,
                        step,
                        step_count,
                    ),
                )
            else:
                step_count = 1
                step_parameters = StepParameters(
                    remaining_rates[0], groups.gradient_scale, step + 1.0
                )
                update_simultaneously(
                    OptimizerState(slots, groups.rule, groups.bounds), 1.0, step_parameters
                )
            step += step_count
            objective.evaluate(slots[THETA], slots[GRADIENT])
            for run in range(first_run, end_run):
                if runs.monitors[run].status == RUNNING:
                    runs.monitors[run].epoch = step - 1
                    runs.record_step(
                        run,
                        slots[THETA, 0, run - first_run :: lane_count],
                        variable_count,
                        objective.workspace[run - first_run],
                    )
