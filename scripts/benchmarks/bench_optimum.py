"""Benchmark warm time to a relative gap of 1e-6.

Usage: python -m scripts.benchmarks.bench_optimum [name filters]

Each peer's tolerance is reduced until it reaches the gap, in a worker process that is terminated
if it is far slower than the best peer so far. The two fastest peers are then timed against fastgd
in this process. All trials are cached in build/optimum.json, for plot_gaps.py and so that the next
run skips the search. Delete that file to repeat the search.
"""

import json
import multiprocessing
import sys
import time
from functools import partial
from pathlib import Path

from scripts.benchmarks import peers, problems
from scripts.benchmarks.timing import SpeedupTable, format_duration, time_calls

TARGET_GAP = 1e-6
TOLERANCES = [10 ** (-k / 2) for k in range(2, 25)]
TRIALS_PATH = Path("build/optimum.json")


def run_trial(case, solver_name, tol):
    """Run one solver at tolerance `tol`, and return (seconds, objective)."""
    problem = problems.build_problem(case)
    problem.X_column_major  # noqa: B018
    solver = (
        peers.run_fastgd if solver_name == "fastgd" else peers.get_solvers(problem)[solver_name]
    )
    start_time = time.perf_counter()
    parameters = solver(problem, tol)
    return time.perf_counter() - start_time, problem.compute_objective(*parameters)


def warm_up_solver(case, solver_name):
    """Build the data and trigger skglm's compilation, outside the timed call."""
    problem = problems.build_problem(case)
    problem.X_column_major  # noqa: B018
    if solver_name == "skglm":
        rows, columns = slice(None, None, problem.row_count // 40), slice(50)
        peers.run_skglm(
            problems.BenchmarkProblem(
                problem.X[rows, columns],
                problem.y[rows],
                problem.loss,
                l1=problem.l1 / 100,
                fit_intercept=problem.fit_intercept,
            ),
            1e-4,
        )


class TimeoutWorker:
    """A worker process that is terminated, and replaced, when a call times out."""

    def __init__(self):
        self.pool = None

    def call_with_timeout(self, timeout, function, *arguments):
        self.pool = self.pool or multiprocessing.get_context("forkserver").Pool(1)
        try:
            return self.pool.apply_async(function, arguments).get(timeout)
        except multiprocessing.TimeoutError:
            self.pool.terminate()
            self.pool = None
            return None


def search_tolerances(run, optimum, timeout):
    """Return (tolerance, seconds, gap) for decreasing tolerances, until one reaches `TARGET_GAP`.

    Stop early if `run` returns None, or if a trial after the first exceeds `timeout` seconds.
    """
    trials, index = [], 0
    while index < len(TOLERANCES) and (result := run(TOLERANCES[index])):
        gap = (result[1] - optimum) / abs(optimum)
        assert not gap < -1e-9, f"objective={result[1]} is below fastgd's optimum={optimum}"
        trials.append((TOLERANCES[index], result[0], gap))
        if gap <= TARGET_GAP or (len(trials) > 1 and result[0] > timeout):
            break
        index += 2 if gap > 1000 * TARGET_GAP else 1
    return trials


def benchmark_case(case, worker, cached_trials):
    """Return the times by solver, the name of the fastest peer (or None), and all trials."""
    problem = problems.build_problem(case)
    optimum = problem.compute_objective(*peers.run_fastgd(problem, 1e-11))
    trials, successful_trials = (
        {"fastgd": search_tolerances(partial(run_trial, case, "fastgd"), optimum, 60)},
        {},
    )
    for name in peers.get_solvers(problem):
        timeout = min([20.0, *(1.5 * trial[1] + 0.02 for trial in successful_trials.values())])
        if name not in cached_trials:
            worker.call_with_timeout(120, warm_up_solver, case, name)
            run = partial(worker.call_with_timeout, timeout + 0.5, run_trial, case, name)
            cached_trials[name] = search_tolerances(run, optimum, timeout)
        trials[name] = cached_trials[name]
        if trials[name] and trials[name][-1][2] <= TARGET_GAP:
            successful_trials[name] = trials[name][-1]
    fastest_peers = sorted(successful_trials, key=lambda name: successful_trials[name][1])[:2]
    calls = {
        name: partial(peers.get_solvers(problem)[name], problem, successful_trials[name][0])
        for name in fastest_peers
    }
    calls["fastgd"] = partial(peers.run_fastgd, problem, trials["fastgd"][-1][0])
    calls["default"] = partial(peers.run_fastgd, problem, "auto")
    times, results = time_calls(calls)
    assert problem.compute_objective(*results["fastgd"]) - optimum <= TARGET_GAP * abs(optimum)
    return times, min(fastest_peers, key=times.get, default=None), trials


def main(name_filters):
    multiprocessing.set_forkserver_preload(["peers", "problems"])
    table, worker = (
        SpeedupTable(
            "Time to a gap of 1e-6", "problem", "fastgd by default", min_ratio=2.5, min_mean_ratio=6
        ),
        TimeoutWorker(),
    )
    saved_trials = json.loads(TRIALS_PATH.read_text()) if TRIALS_PATH.exists() else {}
    TRIALS_PATH.parent.mkdir(exist_ok=True)
    for case in problems.CASES:
        name = problems.format_label(case)
        if all(word in name for word in name_filters):
            times, peer, saved_trials[name] = benchmark_case(
                case, worker, saved_trials.get(name, {})
            )
            TRIALS_PATH.write_text(json.dumps(saved_trials))
            # No peer reached the gap within the 20-second timeout.
            peer_seconds = times[peer] if peer else 20.0
            table.add_row(
                name,
                format_duration(times["default"]),
                fastgd_seconds=times["fastgd"],
                peer_seconds=peer_seconds,
                peer_name=peer or "or more",
            )
    table.print_summary()
    raise SystemExit(SpeedupTable.missed_target_count)


if __name__ == "__main__":
    main(sys.argv[1:])
