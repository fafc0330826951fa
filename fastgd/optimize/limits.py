"""The default epoch limit and the divergence thresholds that the descents on rows share."""

from fastgd.optimize.stopping import StoppingCriteria

# A run is aborted as divergent at this multiple of the reference objective.
DIVERGENCE_RATIO = 1e12
FINAL_DIVERGENCE_RATIO = 1e3  # A finished run counts as divergent above this multiple.
MIN_EPOCH_LIMIT, _MAX_EPOCH_LIMIT = 1000, 10**6


def compute_epoch_limit(stopping: StoppingCriteria, max_work: int, epoch_work: float) -> int:
    """Return the caller's epoch limit, or by default the epochs that take about `max_work`."""
    epoch_count = int(max_work / epoch_work)
    return stopping.get_epoch_limit(min(max(epoch_count, MIN_EPOCH_LIMIT), _MAX_EPOCH_LIMIT))
