"""Error against samples consumed and against seconds, for summed blocks and the full batch."""

import numpy as np

import jaxroot
from benchmarks.racing import seconds

MODEL = jaxroot.models.least_squares()
EPOCHS, STEP = 4, 2e-4


def run(quick: bool) -> list[dict]:
    """Blocks share one step for each sample. The full batch takes its best step."""
    n, d = (2**13, 10) if quick else (2**18, 28)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d)) + 0.3 * rng.normal(size=(n, 1))
    data = X, X @ rng.normal(size=d) + rng.normal(size=n)
    root = jaxroot.solve(MODEL, data)
    report = jaxroot.stability(MODEL, data, root)
    methods = {k: jaxroot.SGD(STEP, batch_size=k, reduction="sum") for k in (1, 8, 64, 512)}
    rows = []
    for k, method in (methods | {n: jaxroot.FixedPoint(report.best_step)}).items():
        every = max(2048 // k, 1)

        def path(method=method, k=k, every=every):
            return jaxroot.iterate(MODEL, data, None, method, EPOCHS * n // k, every=every)

        found = path()
        errors = np.linalg.norm(np.asarray(found.theta) - np.asarray(root.theta), axis=1)
        # Every update costs the same, so the time to each point is its share of the whole run's.
        rate = seconds(lambda path=path: path().theta, repeats=3) / (EPOCHS * n)
        for place in 2 ** np.arange(len(errors).bit_length()) - 1:
            samples = int(found.steps[place]) * k
            point = {"samples": samples, "seconds": rate * samples, "error": float(errors[place])}
            rows.append({"batch": "full" if k == n else k, **point})
    return rows
