"""Benchmark `train` against JAX, PyTorch and Surprise.

Usage: python -m scripts.benchmarks.bench_train [section ...] [model ...] [--fastgd-only]

A model is a workload or a family of the `steps` section, as in `steps gru cnn`. To include
JAX 0.4.31, set FASTGD_OLD_JAX_PYTHON as scripts/setup_old_jax.sh describes.
"""

import argparse
import os
import statistics
import tracemalloc
import warnings
from contextlib import ExitStack
from functools import partial, update_wrapper

import numpy as np
from sklearn.preprocessing import normalize

import fastgd
from fastgd import nn
from fastgd.kernels import epoch_order
from scripts.benchmarks.peer_process import PeerProcess, start_jax_processes
from scripts.benchmarks.timing import (
    SpeedupTable,
    format_duration,
    report_check,
    run_sections,
    run_timers,
    time_call,
    time_calls,
    time_in_new_processes,
)
from scripts.benchmarks.train_workloads import FAMILIES, make_random_ratings, make_text_classifier
from tests.fixtures import datasets, models

warnings.simplefilter("ignore")

PEER_MODULES = {
    "JAX": "train_jax",
    "JAX 0.4.31": "train_jax",
    "PyTorch": "train_torch",
    "Surprise": "train_surprise",
}
MIN_MEAN_RATIO = 2.5
# A peer that is this much slower than the fastest in the first epoch runs no further epochs.
MAX_SLOWDOWN = 2
# The tolerance of a peer's loss, as a fraction of the decrease that fastgd achieves.
LOSS_TOLERANCE = 0.05


def measure_sgemm_rate(size=2048):
    """Return the flops per second of a float32 matrix product on all cores."""
    matrices = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    times, _ = time_calls({"sgemm": partial(np.matmul, *matrices)}, min_seconds=0.5)
    return 2 * size**3 / times["sgemm"]


def train_with_fastgd(workload, epochs):
    """Return the loss after `epochs` epochs."""
    if workload.architecture == "factorisation":
        method = fastgd.SGD(workload.learning_rate, workload.rule)
    else:
        method = fastgd.MiniBatch(workload.batch_size, workload.learning_rate, workload.rule)
    return fastgd.train(
        workload.loss, workload.params, workload.data, method=method, max_epochs=epochs, tol=None
    ).objective


def load_peer_timers(workload, processes):
    """Return a timer for each `(peer, variant)` that implements `workload`."""
    orders = [
        epoch_order(workload.data[0].shape[0], 0, epoch)
        .astype(np.int32)
        .reshape(-1, workload.batch_size)
        for epoch in range(workload.epochs)
    ]
    # PyTorch's step takes a thousand times as long as a per-sample update of two embeddings.
    excluded_peer = "PyTorch" if workload.architecture == "factorisation" else "Surprise"
    return {
        (peer, variant): timer
        for peer, process in processes.items()
        if peer != excluded_peer
        for variant, timer in process.load_timers(
            f"scripts.benchmarks.{PEER_MODULES[peer]}:build_runners", workload, orders
        ).items()
    }


def check_losses(workload, initial_loss, expected_loss, peer_losses):
    """Count a missed target for each peer whose loss is not fastgd's `expected_loss`."""
    for key, loss in peer_losses.items():
        if not abs(loss - expected_loss) < LOSS_TOLERANCE * (initial_loss - expected_loss):
            report_check(
                f"{workload.description}: from {initial_loss:.5g}, {key} reaches a loss of "
                f"{loss:.5g} and fastgd {expected_loss:.5g}",
                passed=False,
            )


def time_steps(workload, processes):
    """Return fastgd's seconds per step, and those of each peer's fastest `(peer, variant)`.

    Every variant runs the first epoch. Those that are competitive then run all the epochs.
    """
    initial_loss = workload.compute_loss(workload.params)
    first_epoch_loss = train_with_fastgd(workload, 1)  # Also compiles the step.
    timers = load_peer_timers(workload, processes)
    epoch_times, losses = run_timers(timers, 1, rounds=1)
    check_losses(workload, initial_loss, first_epoch_loss, losses)

    fastest_keys = {}
    for key in sorted(timers, key=epoch_times.get):
        fastest_keys.setdefault(key[0], key)
    timers = {
        key: timers[key]
        for key in fastest_keys.values()
        if epoch_times[key] < MAX_SLOWDOWN * min(epoch_times.values())
    }
    timers["fastgd"] = partial(time_call, partial(train_with_fastgd, workload))
    times, losses = run_timers(timers, workload.epochs, rounds=2)
    check_losses(workload, initial_loss, losses.pop("fastgd"), losses)
    epoch_times |= {key: seconds / workload.epochs for key, seconds in times.items()}
    return epoch_times["fastgd"] / workload.steps_per_epoch, {
        key: epoch_times[key] / workload.steps_per_epoch for key in fastest_keys.values()
    }


def select_workloads(model_names):
    """Yield `(family, min_ratio, name, workload)` for `model_names`, or for all if it is empty."""
    for family, (min_ratio, factories) in FAMILIES.items():
        for name, make_workload in factories.items():
            if not model_names or {family, name} & set(model_names):
                yield family, min_ratio, name, make_workload()


def describe_workload(name, workload):
    return f"{name}: {workload.description}, batch {workload.batch_size}, {workload.rule}"


def format_sgemm_fraction(workload, step_seconds, sgemm_rate):
    flop_rate = workload.row_flops * workload.batch_size / step_seconds
    return f"{flop_rate / sgemm_rate:.0%}" if flop_rate else ""


def print_fastgd_steps(workloads, sgemm_rate):
    print("\n| work | fastgd / sgemm | fastgd |\n|---|---|---|")
    for _, _, name, workload in workloads:
        seconds, _ = time_steps(workload, processes={})
        fraction = format_sgemm_fraction(workload, seconds, sgemm_rate)
        label = describe_workload(name, workload)
        print(f"| {label} | {fraction} | {format_duration(seconds)} |", flush=True)


def compare_steps(workloads, sgemm_rate, processes):
    table = SpeedupTable("The time for a step", "work", *processes, "fastgd / sgemm", min_ratio=1)
    family_ratios = {}
    for family, min_ratio, name, workload in workloads:
        seconds, peer_times = time_steps(workload, processes)
        peer_cells = {peer: format_duration(time) for (peer, _), time in peer_times.items()}
        peer, variant = min(peer_times, key=peer_times.get)
        table.add_row(
            describe_workload(name, workload),
            *(peer_cells.get(column, "") for column in processes),
            format_sgemm_fraction(workload, seconds, sgemm_rate),
            fastgd_seconds=seconds,
            peer_seconds=peer_times[peer, variant],
            peer_name=f"{peer} ({variant})",
            min_ratio=min_ratio,
        )
        family_ratios.setdefault(family, []).append(table.ratios[-1])
    table.print_summary()
    mean_ratio = statistics.geometric_mean(map(statistics.geometric_mean, family_ratios.values()))
    report_check(
        f"With equal weight for each model family, {mean_ratio:.2f}x (target {MIN_MEAN_RATIO}x).",
        mean_ratio >= MIN_MEAN_RATIO,
    )


def benchmark_steps(model_names=(), fastgd_only=False):
    workloads, sgemm_rate = select_workloads(model_names), measure_sgemm_rate()
    print(f"\nsgemm reaches {sgemm_rate / 1e9:.0f} GFLOPS on {os.process_cpu_count()} cores.")
    if fastgd_only:
        print_fastgd_steps(workloads, sgemm_rate)
        return
    with ExitStack() as exit_stack:
        processes = start_jax_processes(exit_stack)
        for peer in "PyTorch", "Surprise":
            processes[peer] = exit_stack.enter_context(PeerProcess())
        compare_steps(workloads, sgemm_rate, processes)


FIRST_STEP_TEMPLATE = """
import time, numpy as np, fastgd
from tests.fixtures import networks
loss, params = networks.compute_{model}_loss, networks.init_{model}(dtype=np.float32)
data, start = networks.{data}, time.perf_counter()
fastgd.train(loss, params, data, method=fastgd.MiniBatch(32, 1e-3, "adam"), max_epochs=1, tol=None)
print(time.perf_counter() - start)
"""
# For each label, the model's name in `networks` and an expression for one batch of its data.
COMPILATION_CASES = {
    "GRU, 28 time steps": ("gru", "make_sequences(32, 28, dtype=np.float32)"),
    "LSTM, 100 time steps": ("lstm", "make_sequences(32, 100, dtype=np.float32)"),
    "a loop over 32 rows": ("row_loop", "make_vectors(32, dtype=np.float32)"),
}
MAX_FIRST_STEP_SECONDS = 5


def benchmark_compilation():
    print(f"\n### The first step in a new process (target {MAX_FIRST_STEP_SECONDS} s)\n")
    # Fill numba's cache of fastgd's own kernels, which is not being measured.
    time_in_new_processes(
        FIRST_STEP_TEMPLATE.format(model="gru", data="make_sequences(32, 2, dtype=np.float32)")
    )
    for label, (model, data) in COMPILATION_CASES.items():
        source = FIRST_STEP_TEMPLATE.format(model=model, data=data)
        cold_seconds, warm_seconds = time_in_new_processes(source, process_count=2)
        report_check(
            f"- {label}: {format_duration(cold_seconds)} with an empty cache of user code, "
            f"{format_duration(warm_seconds)} with a filled one",
            max(cold_seconds, warm_seconds) < MAX_FIRST_STEP_SECONDS,
        )


def benchmark_tables():
    print("\n### A step on 32 ratings of rank 16, by the rows in each table\n")
    print("| rule | 1,000 | 1,000,000 |\n|---|---|---|")
    for rule in "plain", "adam":
        cells = []
        for row_count in 1000, 10**6:
            data, params = (
                make_random_ratings(row_count, row_count, 10**6),
                models.init_factors(row_count, row_count, 16, np.float32),
            )
            call = partial(
                fastgd.train,
                models.ratings,
                params,
                data,
                method=fastgd.MiniBatch(32, 1e-3, rule),
                tol=None,
            )
            times = time_calls({epochs: partial(call, max_epochs=epochs) for epochs in (1, 5)})[0]
            cells.append(format_duration((times[5] - times[1]) / (4 * 10**6 / 32)))
        print(f"| {rule} | {' | '.join(cells)} |")


def benchmark_sparse():
    """Compare with PyTorch's EmbeddingBag and SparseAdam, which also update only the rows read."""
    table = SpeedupTable("A step on sparse text", "work", min_ratio=2)
    with PeerProcess() as process:
        for name, hidden_size, batch_size in (
            ("sms", 32, 32),
            ("news20", 64, 32),
            ("news20", 100, 200),
        ):
            X, labels = datasets.load_dataset(name)
            workload = make_text_classifier(normalize(X), labels, hidden_size, batch_size, 10)
            seconds, peer_times = time_steps(workload, {"PyTorch": process})
            (((peer, variant), peer_seconds),) = peer_times.items()
            table.add_row(
                describe_workload(name, workload),
                fastgd_seconds=seconds,
                peer_seconds=peer_seconds,
                peer_name=f"{peer} ({variant})",
            )
    table.print_summary()


def benchmark_regularization():
    """Time a run with dropout, weight decay and clipping against one with none of them."""
    print("\n### The cost of dropout, weight decay and clipping\n")
    rng = np.random.default_rng(0)

    def compute_loss(rate, net, x, y, *, training):
        for W, b in net[:-1]:
            x = nn.dropout(nn.relu(x @ W + b), rate, rng, training=training)
        return nn.cross_entropy(x @ net[-1][0] + net[-1][1], y)

    for layer_sizes, batch_size, step_count in (
        ([784, 100, 10], 32, 2000),
        ([20, 64, 64, 3], 32, 20_000),
        ([100, 256, 256, 10], 128, 600),
    ):
        X = rng.standard_normal((100 * batch_size, layer_sizes[0]), np.float32)
        run = partial(
            fastgd.train,
            params=models.init_layers(layer_sizes, np.float32),
            data=(X, rng.integers(layer_sizes[-1], size=len(X))),
            method=fastgd.MiniBatch(batch_size, 1e-3, "adam"),
            max_epochs=step_count // 100,
            tol=None,
        )
        calls = {
            "plain": partial(run, partial(compute_loss, 0.0)),
            "all": partial(run, partial(compute_loss, 0.3), weight_decay=0.01, clip_norm=1.0),
        }
        times, _ = time_calls(calls, rounds=6, min_seconds=0.3)
        increase = times["all"] / times["plain"] - 1
        step_time = format_duration(times["plain"] / step_count)
        report_check(
            f"{layer_sizes}, batch {batch_size}: {step_time}, {increase:+.0%}", increase <= 0.2
        )


def benchmark_memory():
    X, net = np.ones((100_000, 784), np.float32), models.init_layers([784, 1000, 10], np.float32)
    call = partial(
        fastgd.train, models.classes, net, (X, np.arange(len(X)) % 10), validation=0.1, max_epochs=1
    )
    call()
    tracemalloc.start()
    call()
    memory_ratio = tracemalloc.get_traced_memory()[1] / sum(W.nbytes for W, _ in net)
    report_check(
        f"\nBeside 314 MB of data, the defaults hold {memory_ratio:.1f} times the parameters",
        memory_ratio < 12,
    )


def main():
    section_names = ["steps", "compilation", "tables", "sparse", "regularization", "memory"]
    model_names = {*FAMILIES, *(name for _, factories in FAMILIES.values() for name in factories)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", choices=section_names + sorted(model_names))
    parser.add_argument("--fastgd-only", action="store_true", help="run no peer in `steps`")
    arguments = parser.parse_args()
    selected_models = [name for name in arguments.names if name in model_names]
    run_steps = partial(benchmark_steps, selected_models, arguments.fastgd_only)
    update_wrapper(run_steps, benchmark_steps)
    run_sections(
        (
            run_steps,
            benchmark_compilation,
            benchmark_tables,
            benchmark_sparse,
            benchmark_regularization,
            benchmark_memory,
        ),
        dict.fromkeys("steps" if name in model_names else name for name in arguments.names),
    )


if __name__ == "__main__":
    main()
