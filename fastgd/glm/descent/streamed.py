"""SGD and mini-batch descent over chunks, in source order, shuffling within each chunk."""

import operator
from collections.abc import Iterator

from fastgd.data.chunked import ChunkedDataset
from fastgd.data.dask_source import make_passes_serial
from fastgd.data.dataset import Dataset
from fastgd.glm.convergence import SearchStep
from fastgd.glm.descent.stochastic import StochasticDescent
from fastgd.kernels.loops.objective import evaluate_penalty
from fastgd.kernels.model.update import THETA
from fastgd.optimize.driver import EpochKernel
from fastgd.optimize.rate_function import RateTable


class ChunkedStochasticDescent(StochasticDescent):
    _latest_losses = 0.0, 0  # Their sum and count, in the latest epoch that has visited a chunk.

    @property
    def chunks(self) -> ChunkedDataset:
        assert isinstance(self.task.data, ChunkedDataset)
        return self.task.data

    def _estimate_result(self) -> SearchStep:
        loss_sum, row_count = self._latest_losses
        if not row_count:
            return SearchStep(self.get_current_theta(), self.initial_value)
        penalty = evaluate_penalty(self.objective.penalty, self.slots[THETA])
        return SearchStep(self.get_current_theta(), loss_sum / row_count + penalty)

    def _bind_resident_rows(self) -> EpochKernel | None:
        return None

    def _stream_epoch(self, rate: float | RateTable) -> Iterator[float]:
        shuffle_keys = iter(range(self.log.epoch << 32, 2**63))
        loss_sum, row_count = 0.0, 0

        def descend_chunk(chunk: Dataset) -> float:
            nonlocal loss_sum, row_count
            chunk = chunk.to_row_major()
            plan = self.epoch_plan._replace(row_indices=chunk.row_indices)
            kernel = self._bind_kernel(self.sample_builder.build_samples(chunk), plan)
            chunk_loss = kernel.run_chunk(rate, next(shuffle_keys))
            loss_sum, row_count = loss_sum + chunk_loss, row_count + chunk.row_count
            self._latest_losses = loss_sum, row_count
            return chunk_loss

        loss = make_passes_serial(self.chunks).reduce(descend_chunk, operator.add) / row_count
        yield loss + evaluate_penalty(self.objective.penalty, self.slots[THETA])
