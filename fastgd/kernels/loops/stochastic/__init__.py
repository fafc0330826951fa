"""Stochastic descent: an epoch loop that is specialised on an update strategy."""

from fastgd.kernels.loops.stochastic.epochs import (
    EpochPlan,
    flush_stepper,
    run_chunk,
    run_stochastic_epochs,
)
from fastgd.kernels.loops.stochastic.mini_batch import MiniBatchStrategy, ParallelBatchStrategy
from fastgd.kernels.loops.stochastic.per_sample import PerSampleStrategy, PipelinedStrategy
from fastgd.kernels.loops.stochastic.samples import TrainingSamples, UpdateStrategy
from fastgd.kernels.loops.stochastic.scheduled import (
    ScheduledLazyStepper,
    ScheduledScaledStepper,
    ScheduledStrategy,
)
from fastgd.kernels.loops.stochastic.shuffle import shuffle_indices

__all__ = [
    "EpochPlan",
    "MiniBatchStrategy",
    "ParallelBatchStrategy",
    "PerSampleStrategy",
    "PipelinedStrategy",
    "ScheduledLazyStepper",
    "ScheduledScaledStepper",
    "ScheduledStrategy",
    "TrainingSamples",
    "UpdateStrategy",
    "flush_stepper",
    "run_chunk",
    "run_stochastic_epochs",
    "shuffle_indices",
]
