"""Sparse l2 logistic regression, against LIBLINEAR's primal and dual solvers."""

import numpy as np

import jaxroot
from benchmarks import DATA, racing


def measure(name: str, X: object, y: np.ndarray) -> dict:
    l2 = 1 / len(y)  # LIBLINEAR's default, C = 1

    def objective(result: object) -> float:
        theta = np.asarray(getattr(result, "theta", result))
        return np.logaddexp(0, np.where(y > 0, -1, 1) * (X @ theta)).mean() + l2 / 2 * theta @ theta

    def ours(tol: float) -> jaxroot.Solution:
        return jaxroot.solve(jaxroot.models.logistic(l2), (X, y), tol=tol)

    def accurate(result: object) -> bool:
        return objective(result) <= least * (1 + 1e-8)

    least = objective(ours(1e-8))
    taken, fit = racing.race(ours, racing.OUR_TOLERANCES, accurate)
    theirs = {}
    if racing.installed("sklearn"):
        from sklearn.linear_model import LogisticRegression

        # With more columns than rows the primal solver takes many times as long.
        for dual in [True] if X.shape[1] > X.shape[0] else [True, False]:
            solver = "LIBLINEAR dual" if dual else "LIBLINEAR primal"

            def liblinear(tol: float, dual: bool = dual) -> np.ndarray:
                options = {"dual": dual, "tol": tol, "fit_intercept": False, "max_iter": 1000}
                return LogisticRegression(solver="liblinear", **options).fit(X, y).coef_[0]

            tolerances = [10.0**-k for k in range(0 if dual else 4, 9)]
            theirs[solver] = racing.race(liblinear, tolerances, accurate)[0]
    read = racing.seconds(lambda: X @ np.ones(X.shape[1]))
    return {
        "data": name,
        **racing.versus(taken, theirs),
        "method": fit.method,
        "passes": float(fit.passes),
        "reads of X": taken / read,
    }


def run(quick: bool) -> list[dict]:
    shapes = [(3000, 5000, 15)] if quick else [(400_000, 1_000_000, 15), (400_000, 1_000_000, 25)]
    rows = [
        measure(f"{n:,}×{d:,}, {per_row} a row", *racing.clicks(n, d, per_row, seed))
        for seed, (n, d, per_row) in enumerate(shapes)
    ]
    if not quick and (a9a := DATA / "libsvm" / "a9a").is_file():
        rows.append(measure("a9a", *jaxroot.read_libsvm(a9a)))
    return rows
