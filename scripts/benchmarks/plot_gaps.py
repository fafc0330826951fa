"""Draw docs/pictures/gap_vs_time.png from the trials that bench_optimum.py saved."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

PLOTTED_PROBLEMS = [
    "logistic, 500,000 x 50",
    "logistic, 2,000 x 10,000",
    "logistic, 100,000 x 30,000 sparse",
    "ridge, 40,000 x 500",
    "lasso, 2,000 x 10,000",
    "softmax, 20,000 x 784",
]
LIBRARY_COLOURS = {
    "fastgd": "C3",
    "scikit-learn": "C0",
    "glum": "C2",
    "skglm": "C1",
    "Cyanure": "C4",
    "Snap ML": "C5",
}


def compute_pareto_front(trials, library):
    """Return the Pareto-optimal (seconds, gap) points among the trials of `library`'s solvers."""
    runs = (run[1:] for name in trials if name.startswith(library) for run in trials[name])
    points = []
    for seconds, gap in sorted(runs):
        if gap < (points[-1][1] if points else 1):
            points.append((seconds, max(gap, 1e-10)))
    return points


def main():
    saved_trials = json.loads(Path("build/optimum.json").read_text())
    figure, panels = plt.subplots(2, 3, figsize=(11, 6), sharey=True, layout="constrained")
    lines = {}
    for name, axes in zip(PLOTTED_PROBLEMS, panels.flat, strict=True):
        for library, colour in LIBRARY_COLOURS.items():
            if points := compute_pareto_front(saved_trials[name], library):
                (lines[library],) = axes.loglog(*zip(*points, strict=True), "o-", c=colour, ms=4)
        axes.axhline(1e-6, color="grey", linestyle=":")
        axes.set(title=name, xlim=(0.01, 10))
    figure.supxlabel("seconds")
    figure.supylabel("relative gap to the optimum")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=6, frameon=False)
    figure.savefig("docs/pictures/gap_vs_time.png", dpi=90)


if __name__ == "__main__":
    main()
