"""Whether `influence` finds flipped labels, and foretells what a refit without them gives."""

import jax
import numpy as np
import optax

import jaxroot
from benchmarks.tables import Table

FLIPPED, GROUPS = 0.1, 8


def loss(row: tuple, theta: jax.Array) -> jax.Array:
    """Of one row, or the mean over several."""
    return optax.softmax_cross_entropy_with_integer_labels(row[0] @ theta, row[1]).mean()


def measure(n: int, features: int, classes: int) -> dict:
    def draw() -> tuple[np.ndarray, np.ndarray]:
        labels = rng.integers(classes, size=n)
        return centres[labels] + rng.normal(size=(n, features)), labels

    def change_without(rows: np.ndarray) -> float:
        rest = jaxroot.Weighted((X, y), frequency=~np.isin(np.arange(n), rows))
        return float(loss(trusted, jaxroot.solve(H, rest, fit, tol=1e-4).theta) - before)

    rng = np.random.default_rng(0)
    centres = 4 * rng.normal(size=(classes, features)) / features**0.5
    (X, y), trusted = draw(), draw()
    is_flipped = rng.random(n) < FLIPPED
    y = np.where(is_flipped, (y + rng.integers(1, classes, n)) % classes, y)
    H = jaxroot.from_loss(lambda row, theta: loss(row, theta) + 0.05 * (theta**2).sum())
    fit = jaxroot.solve(H, (X, y), np.zeros((features, classes)))
    before, slope = jax.value_and_grad(loss, argnums=1)(trusted, fit.theta)
    scores = np.asarray(jaxroot.influence(H, (X, y), fit, contrasts=slope))

    worst = np.argsort(-scores)
    groups = [worst[int(start) :][:5] for start in np.geomspace(1, n - 5, GROUPS)]
    foretold = np.array([-scores[rows].sum() / n for rows in groups])
    found = np.array([change_without(rows) for rows in groups])
    return {
        "Parameters": fit.theta.size,
        "Flipped among as many top rows %": 100 * is_flipped[worst[: is_flipped.sum()]].mean(),
        "Correlation with refits": np.corrcoef(foretold, found)[0, 1],
        "Refits over forecasts": found @ foretold / (foretold @ foretold),
    }


ATTRIBUTION = Table(
    __name__,
    "attribution",
    f"""A softmax head with a ridge penalty, {FLIPPED:.0%} of whose labels are flipped. Rows are
    ranked by their influence on the loss of as many trusted rows. Each of {GROUPS} refits leaves
    out five rows, from the top of that ranking to the bottom.""",
    size="Rows × features × classes",
    quick=(200, 8, 3),
)
ATTRIBUTION.add("`influence(contrasts=)`", measure, (4000, 512, 10))
