"""Compare `train`'s `method="auto"` with three fixed Adam rates, by loss on held-out rows.

Usage: python -m scripts.benchmarks.bench_auto [--seeds N] [model ...]

Each cell is the mean test loss over the seeds, and the mean epoch count.
"""

import argparse
import warnings

import numpy as np

import fastgd
from tests.fixtures.real_models import MODEL_BUILDERS

METHODS = {"auto": "auto"} | {
    f"Adam {rate:g}": fastgd.MiniBatch(32, rate, "adam") for rate in (1e-2, 1e-3, 1e-4)
}
FIRST_SEED = 100


def score_method(build_model, method, seed_count):
    """Return the mean test loss and the mean epoch count."""
    rows = []
    for seed in range(FIRST_SEED, FIRST_SEED + seed_count):
        model = build_model(seed)
        max_epochs = 3000 if model.data[0].shape[0] < 2000 else 300
        result = model.train(
            method=method, max_epochs=max_epochs, seed=seed, threads=1, progress=False
        )
        rows.append((model.compute_test_loss(result), result.epochs))
    return np.mean(rows, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=MODEL_BUILDERS)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", fastgd.ConvergenceWarning)
    print(f"| model | {' | '.join(METHODS)} | auto over the best |")
    print("|---" * (len(METHODS) + 2) + "|")
    for name in arguments.models or MODEL_BUILDERS:
        scores = [score_method(MODEL_BUILDERS[name], x, arguments.seeds) for x in METHODS.values()]
        cells = " | ".join(f"{loss:.4g} ({epochs:,.0f})" for loss, epochs in scores)
        excess = scores[0][0] / min(loss for loss, _ in scores[1:]) - 1
        print(f"| {name} | {cells} | {excess:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
