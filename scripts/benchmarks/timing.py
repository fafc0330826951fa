"""Timing and reporting helpers shared by the benchmarks."""

import gc
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time

PAUSE_SECONDS = 0.15  # Long enough for BLAS and OpenMP threads to stop spinning.
LONG_CALL_SECONDS = 0.02  # Peer time above which per-call overhead is negligible.


def time_calls(calls, rounds=3, min_seconds=0.05, pause=PAUSE_SECONDS):
    """Return two dicts, keyed like `calls`: each call's minimum time and its last result.

    The calls are interleaved, with `pause` seconds between them. Each repeats for `min_seconds`
    in each round. A call that takes over 2 seconds runs in the first two rounds only.
    """
    times, results = {name: [] for name in calls}, {}
    for round_index in range(rounds):
        for name, call in calls.items():
            if round_index > 1 and min(times[name]) > 2:
                continue
            time.sleep(pause)
            gc.collect()
            deadline = time.perf_counter() + min_seconds
            while True:
                start = time.perf_counter()
                results[name] = call()
                times[name].append(time.perf_counter() - start)
                if time.perf_counter() > deadline:
                    break
    return {name: min(samples) for name, samples in times.items()}, results


def time_call(function, *args):
    """Return `(seconds, result)` for one round of `time_calls` on `function(*args)`."""
    times, results = time_calls({function: lambda: function(*args)}, rounds=1)
    return times[function], results[function]


def run_timers(timers, *args, rounds=3):
    """Like `time_calls`, for functions of `args` that return their own `(seconds, result)`."""
    times, results = dict.fromkeys(timers, math.inf), {}
    for _ in range(rounds):
        for name, timer in timers.items():
            seconds, results[name] = timer(*args)
            times[name] = min(times[name], seconds)
    return times, results


def time_in_new_processes(source, process_count=1):
    """Run `source` in successive processes, and return the seconds that each one prints.

    They share a cache of compiled user code, which is empty for the first.
    """
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"FASTGD_CACHE_DIR": cache_directory}
        return [
            float(subprocess.check_output([sys.executable, "-c", source], env=environment))
            for _ in range(process_count)
        ]


def format_duration(seconds):
    for unit, unit_seconds in ("s", 1), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9):
        if seconds >= unit_seconds or unit == "ns":
            return f"{float(f'{seconds / unit_seconds:.3g}'):g} {unit}"


class SpeedupTable:
    """A Markdown table of speed-ups over a peer library, printed row by row.

    `min_ratio` is the target for each row, and `min_mean_ratio` for their geometric mean.
    """

    missed_target_count = 0

    def __init__(self, title, *columns, min_ratio, min_mean_ratio=None):
        self.min_ratio, self.min_mean_ratio, self.ratios, self.long_call_ratios = (
            min_ratio,
            min_mean_ratio,
            [],
            [],
        )
        headings = [*columns, "fastgd", "peer", "ratio"]
        print(f"\n### {title}\n\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}")

    def add_row(self, *cells, fastgd_seconds, peer_seconds, peer_name="", min_ratio=None):
        ratio, target = peer_seconds / fastgd_seconds, min_ratio or self.min_ratio
        self.ratios.append(ratio)
        if peer_seconds > LONG_CALL_SECONDS:
            self.long_call_ratios.append(ratio)
        note = "" if ratio >= target else f" (target {target:.2g}x)"
        if ratio < target:
            SpeedupTable.missed_target_count += 1
        row = [
            *map(str, cells),
            format_duration(fastgd_seconds),
            f"{format_duration(peer_seconds)} {peer_name}".strip(),
            f"{ratio:.1f}x{note}",
        ]
        print(f"| {' | '.join(row)} |", flush=True)

    def print_summary(self):
        mean_ratio = statistics.geometric_mean(self.ratios)
        if mean_ratio < (self.min_mean_ratio or 0):
            SpeedupTable.missed_target_count += 1
        target = f" (target {self.min_mean_ratio:g}x)" if self.min_mean_ratio else ""
        print(f"\nGeometric mean {mean_ratio:.1f}x{target}.")
        if self.long_call_ratios:
            mean_ratio = statistics.geometric_mean(self.long_call_ratios)
            print(
                f"Where the peer takes over {format_duration(LONG_CALL_SECONDS)}, "
                f"{mean_ratio:.1f}x."
            )


def report_check(label, passed):
    """Print `label`, and count a missed target unless `passed`."""
    if not passed:
        SpeedupTable.missed_target_count += 1
    print(label + ("" if passed else " (missed)"), flush=True)


def run_sections(sections, arguments):
    """Run the sections in `arguments`, or all, and exit with the number of missed targets.

    `sections` holds functions named `benchmark_<section>`.
    """
    sections_by_name = {f.__name__.removeprefix("benchmark_"): f for f in sections}
    for name in arguments or sections_by_name:
        sections_by_name[name]()
    raise SystemExit(SpeedupTable.missed_target_count)
