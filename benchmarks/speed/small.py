"""The first `estimate` on a small table, for every built-in model and covariance."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from scipy.special import expit

import jaxroot
from benchmarks.racing import Race, first_calls
from benchmarks.tables import Case, Table
from benchmarks.workers import Session
from jaxroot import models


def median_of_three(case: Case, session: Session) -> dict:
    runs = [first_calls(case, session) for _ in range(3)]
    return sorted(runs, key=lambda figures: figures["First call s"])[1]


SMALL = Table(
    __name__,
    "small",
    """One call of `estimate`, from a DataFrame and a formula to standard errors, with JAX's default
    flags: the median of three fresh processes. Importing jaxroot, pandas and scipy.special is
    outside the clock. Compiling, and loading formulaic, are inside it.""",
    median_of_three,
    quick=(400, 4),
    quick_cases=5,
    x64=False,
    drawn=("First call s",),
)
LOGISTIC = models.logistic(), "binary ~ {}"
CURVE = models.nonlinear_least_squares(lambda x, theta: jnp.exp(x @ theta))
FITS = {
    "least squares": (models.least_squares(), "y ~ {}", {}),
    "logistic": (*LOGISTIC, {}),
    "Poisson": (models.poisson(), "count ~ {}", {}),
    "gamma": (models.glm("gamma", "log"), "time ~ {}", {}),
    "softmax": (models.softmax(4), "grade ~ {}", {}),
    "ordered": (models.ordered(), "grade ~ {}", {}),
    "negative binomial": (models.negative_binomial(), "count ~ {}", {}),
    "zero-inflated": (models.zero_inflated(), "count ~ {}", {}),
    "beta": (models.beta(), "share ~ {}", {}),
    "tobit": (models.tobit(0), "spent ~ {}", {}),
    "quantile": (models.quantile(), "y ~ {}", {}),
    "Huber": (models.huber(), "y ~ {}", {}),
    "Tukey": (models.tukey(), "y ~ {}", {}),
    "nonlinear": (CURVE, "count ~ {}", {}),
    "instruments": (models.two_stage_least_squares(), "y ~ {} + [price ~ cost]", {}),
    "accelerated failure time": (models.aft(), "Surv(time, event) ~ {}", {}),
    "Cox": (models.cox(), "Surv(time, event) ~ {}", {}),
    "GEE": (models.gee("binomial"), "binary ~ {}", {"groups": "family"}),
    "conditional logistic": (models.conditional_logistic(), "binary ~ {}", {"groups": "family"}),
    "g-formula": (models.g_formula(), "y ~ {}", {"treatment": "binary"}),
    "IPW": (models.ipw(), "y ~ {}", {"treatment": "binary"}),
    "AIPW": (models.aipw(), "y ~ {}", {"treatment": "binary"}),
    "absorbed least squares": (models.least_squares(), "y ~ {} | firm + year", {}),
    "absorbed Poisson": (models.poisson(), "count ~ {} | firm + year", {}),
    **{f"logistic, {c}": (*LOGISTIC, {"correction": c}) for c in ("HC0", "HC1", "HC2", "HC3")},
    "logistic, model-based": (*LOGISTIC, {"correction": "model"}),
    "logistic, clusters": (*LOGISTIC, {"clusters": "firm"}),
    "logistic, CR2": (*LOGISTIC, {"clusters": "firm", "correction": "CR2"}),
    "logistic, CR3": (*LOGISTIC, {"clusters": "firm", "correction": "CR3"}),
    "logistic, two-way clusters": (*LOGISTIC, {"clusters": ["firm", "year"], "repair": True}),
    "logistic, lags": (*LOGISTIC, {"lags": 4}),
    "logistic, lags in a panel": (*LOGISTIC, {"lags": 2, "time": "year", "groups": "firm"}),
}
ON_TWO_SHAPES = {"instruments", "logistic, HC3", "ordered", "GEE", "conditional logistic", "AIPW"}
ON_TWO_SHAPES |= {"negative binomial"}


def study(n: int, d: int):
    """Covariates x0, x1, …, an outcome of each kind, and ids."""
    import pandas as pd

    rng = np.random.default_rng(0)
    X, (noise, cost) = rng.standard_normal((n, d)), rng.standard_normal((2, n))
    eta = X @ rng.standard_normal(d) / (2 * d**0.5)
    death, last_seen = rng.exponential(np.exp(-eta)), rng.exponential(3, n)
    firm, year = np.divmod(np.arange(n), 20)
    columns = {
        "y": eta + noise,
        "binary": 1 * (rng.logistic(size=n) < eta),
        "count": rng.poisson(np.exp(eta + 1) * rng.gamma(2, 0.5, n)),
        "grade": np.digitize(eta + rng.logistic(size=n), [-1, 0, 1]),
        "share": rng.beta(10 * expit(eta), 10 * expit(-eta)),
        "spent": np.maximum(eta + noise, 0),
        "time": np.minimum(death, last_seen),
        "event": death <= last_seen,
        "price": cost + noise / 2,
    }
    ids = {"firm": firm, "year": year, "family": np.arange(n) // 4}
    return pd.DataFrame(X).add_prefix("x").assign(cost=cost, **columns, **ids)


def first_estimate(model, formula: str, options: dict, n: int, d: int) -> Race:
    def ours(table):
        return jaxroot.estimate(model, table, start, formula=formula, **options).stderr

    formula = formula.format(" + ".join(f"x{j}" for j in range(d)))
    start = np.zeros(d + 1) if model is CURVE else None
    return Race((study(n, d),), ours)


for name, fit in FITS.items():
    SMALL.add(
        name, partial(first_estimate, *fit), (2400, 6), *[(900, 14)] * (name in ON_TWO_SHAPES)
    )
