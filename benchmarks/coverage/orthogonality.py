"""How often the test of orthogonality takes away a standard error, rightly or wrongly."""

import functools

import jax.numpy as jnp
import numpy as np
from scipy.special import expit, logit

import jaxroot
from benchmarks.coverage import simulations


def chance(row):
    return jnp.clip(row["md"], 0.01, 0.99)


def hajek(row, theta):
    weight = row["d"] / chance(row) + (1 - row["d"]) / (1 - chance(row))
    return weight * jnp.array([1, row["d"]]) * (row["y"] - theta[0] - theta[1] * row["d"])


def plug_in(row, theta):
    return row["m1"] - row["m0"] - theta


def outcome_alone(row, theta):
    return jnp.array([1, row["d"]]) * (row["y"] - row["my"] - theta[0] - theta[1] * row["d"])


def aipw(row, theta):
    treated = row["d"] * (row["y"] - row["m1"]) / chance(row)
    untreated = (1 - row["d"]) * (row["y"] - row["m0"]) / (1 - chance(row))
    return plug_in(row, theta) + treated - untreated


def partially_linear(row, theta):
    left = row["d"] - row["md"]
    return jnp.array([1, left]) * (row["y"] - row["my"] - theta[0] - theta[1] * left)


def instrumented(row, theta):
    return (row["z"] - row["mz"]) * (row["y"] - row["my"] - theta * (row["d"] - row["md"]))


class Cells:
    """A poor learner: the mean in each quadrant of two covariates, shrunk by one row."""

    def fit(self, X, y):
        cells = (X > 0) @ [1, 2]
        self.means = (np.bincount(cells, y, 4) + y.mean()) / (np.bincount(cells, minlength=4) + 1)

    def predict(self, X):
        return self.means[(X > 0) @ [1, 2]]


def is_refused(rng, H, size: int, columns: str, is_random: bool, design: str) -> bool:
    from sklearn.linear_model import LinearRegression, LogisticRegression

    n, share = DESIGNS[design]
    a, b, noise = rng.normal(size=(3, n))
    z = 1.0 * (rng.random(n) < expit(a))
    odds = logit(share) + (0 if is_random else 0.7 * a - 0.3 * b + z - 0.5)
    d = 1.0 * (rng.random(n) < expit(odds))
    table = {"a": a, "b": b, "z": z, "d": d, "not_d": 1 - d, "y": 2 + d + a - b / 2 + noise}
    flag, mean = (Cells(),) * 2 if "poor" in design else (LogisticRegression(), LinearRegression())
    tasks = {"md": (flag, "d ~ a + b"), "mz": (flag, "z ~ a + b"), "my": (mean, "y ~ a + b")}
    tasks |= {"m1": (mean, "y ~ a + b", "d"), "m0": (mean, "y ~ a + b", "not_d")}
    data = jaxroot.CrossFitted(table, folds=2, **{name: tasks[name] for name in columns.split()})
    fit = jaxroot.estimate(H, data, np.zeros(size).squeeze(), correction="HC0")
    return bool(np.isnan(fit.cov[-1, -1]))


def refusals(case: tuple, replications: int) -> dict:
    rng = np.random.default_rng(0)
    counts = {x: sum(is_refused(rng, *case, x) for _ in range(replications)) for x in DESIGNS}
    return {f"{design} %": 100 * count / replications for design, count in counts.items()}


# The rows, and about the share of them that are treated.
DESIGNS = {
    "Common": (500, 0.4),
    "Rare": (500, 0.04),
    "Rare, poor": (500, 0.04),
    "Small, poor": (100, 0.4),
}
CASES = {
    "Hájek's weights": (hajek, 2, "md", False),
    "plug-in": (plug_in, 1, "m1 m0", False),
    "only the outcome partialled out": (outcome_alone, 2, "my", False),
    "the same in a randomised trial, orthogonal": (outcome_alone, 2, "my", True),
    "AIPW, orthogonal": (aipw, 1, "md m1 m0", False),
    "partially linear, orthogonal": (partially_linear, 2, "md my", False),
    "partially linear IV, orthogonal": (instrumented, 1, "md my mz", False),
}
REFUSALS = simulations(
    __name__,
    "orthogonality",
    """How often an effect's standard error is refused, which should be always unless the equation
    is orthogonal. A common treatment is given to about 40% of 500 rows, and a rare one to 5%. A
    small table has 100 rows. The learners are linear or logistic, or poor: means in four cells.""",
    drawn=None,
)
for label, case in CASES.items():
    REFUSALS.add(label, functools.partial(refusals, case), (100,))
