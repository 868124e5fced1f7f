"""Draw the README's picture from the saved results: python -m benchmarks.picture"""

import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import RESULTS

PICTURE = Path(__file__).parents[1] / "docs" / "speed.png"

# label: (benchmark, text that marks its rows)
RACES = {
    "your own H + sandwich, vs delicatessen": ("by_hand", "delicatessen"),
    "your own H, vs optimistix": ("by_hand", "optimistix"),
    "your own H + sandwich, vs statsmodels": ("by_hand", "statsmodels"),
    "softmax, vs scikit-learn": ("dense", "softmax"),
    "Poisson, vs scikit-learn or glum": ("dense", "poisson"),
    "logistic, vs scikit-learn or glum": ("dense", "logistic"),
    "an SGD epoch, vs scikit-learn": ("sgd_epoch", "scikit-learn"),
    "sparse logistic, vs LIBLINEAR": ("sparse", "LIBLINEAR"),
    "least squares, vs NumPy": ("dense", "least squares"),
}


def main() -> None:
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    ax = figure.add_subplot(xscale="log")
    for label, (name, mark) in reversed(RACES.items()):
        saved = json.loads((RESULTS / f"{name}.json").read_text())
        if saved["quick"]:
            raise SystemExit(f"The results of {name} are from --quick, so are not figures.")
        speedups = [row["speedup"] for row in saved["rows"] if mark in str(row)]
        ax.plot(speedups, [label] * len(speedups), "C0o", alpha=0.7)
    ticks = [0.5, 1, 2, 5, 10, 20, 50, 100]
    ax.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    ax.set_xticks([], minor=True)
    ax.axvline(1, color="0.3")
    ax.grid(color="0.92")
    ax.set_xlabel(f"peer's time over jaxroot's, a dot for each case ({saved['machine']['cpu']})")
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    main()
