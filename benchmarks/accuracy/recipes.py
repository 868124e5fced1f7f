"""The recipes and models of docs/migrating.md against delicatessen's built-in equations."""

import functools
import re
from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
from scipy.special import expit

from benchmarks.tables import Table
from jaxroot import estimate, models

PAGE = Path(__file__).parents[2] / "docs" / "migrating.md"


def cases(p: SimpleNamespace) -> dict:
    """For each equation: our fit, a function from our θ to theirs, and its other arguments."""
    X, a, y, n, ones = p.X, p.a, p.y, p.n, np.ones((p.n, 1))
    Xa, X1, V = np.column_stack([X, a]), np.column_stack([X, ones]), np.column_stack([ones, a])
    design, linear = np.column_stack([p.test, X]), {"X": X, "y": y, "model": "linear"}
    causal, measured = {"y": y, "A": a, "W": X}, {"y": a, "y_star": p.test, "r": p.main}

    def entries(*names):
        return lambda t: jnp.hstack([t[name] for name in names])

    def balanced(t):
        return jnp.hstack([t["msm"][1], t["msm"].sum(), t["msm"][0], t["propensity"]])

    def log_logistic(t):  # theirs falls from `most` as the dose rises
        return jnp.hstack([t["most"], t["zero"], t["ed50"], t["steepness"]])

    naive = np.linalg.lstsq(design[p.main == 1], y[p.main == 1])[0][0]
    return {
        "mean_variance": (p.summaries, entries("mean", "variance"), {"y": y}),
        "mean_geometric": (p.summaries, lambda t: jnp.exp(t["log_geometric"]), {"y": y}),
        "expectile_regression": (p.expectile, jnp.ravel, linear | {"tau": 0.8}),
        "bridge_regression": (
            p.bridge,
            jnp.ravel,
            linear | {"penalty": [0, 20], "center": 0.5, "gamma": 3},
        ),
        "ridge_regression": (
            estimate(models.least_squares(l2=20 / n), (X, y)),
            jnp.ravel,
            linear | {"penalty": 20},
        ),
        "robust_regression": (
            estimate(models.huber(1.0, scale=1.0), (X, y)),
            jnp.ravel,
            linear | {"k": 1.0},
        ),
        "meta_regression": (
            p.meta,
            entries("beta", "log_tau2"),
            {"point_est": y, "var_est": p.variances, "X": X},
        ),
        "gformula": (p.plan, entries("planned", "outcome"), {"y": y, "X": Xa, "X1": X1}),
        "ipw": (
            estimate(models.ipw(models.logistic(), normalise=False), (X, a, y)),
            entries("ate", "treated", "untreated", "propensity"),
            causal,
        ),
        "ipw_msm": (
            p.msm,
            entries("msm", "propensity"),
            causal | {"V": V, "distribution": "normal", "link": "identity"},
        ),
        "ipw_cbps": (p.balanced, balanced, causal | {"weight_type": "hajek"}),
        "gestimation_snmm": (p.snmm, entries("effect", "propensity"), causal | {"V": X}),
        "mean_sensitivity_analysis": (
            p.selected,
            entries("mean", "seen"),
            {"y": y, "delta": a, "X": X, "q_eval": 0.2 * y, "H_function": expit},
        ),
        "rogan_gladen_extended": (
            p.corrected,
            lambda t: jnp.hstack([t["prevalence"], t["hit"], -t["false"]]),
            measured | {"X": X},
        ),
        "regression_calibration": (
            p.calibrated,
            entries("calibration"),
            {"beta": naive, "a": a, "a_star": p.test, "r": p.main, "X": X},
        ),
        "survival_model": (
            p.ageing,
            lambda t: jnp.hstack([jnp.exp(t["log_rate"]), t["ageing"]]),
            {"t": p.time, "delta": p.event, "distribution": "gompertz"},
        ),
        "plogit": (
            p.hazards,
            lambda t: jnp.hstack([t["slope"], t["base"][0], t["base"][1:] - t["base"][0]]),
            {"X": X[:, 1:], "t": p.last, "delta": p.event},
        ),
        "loglogistic": (p.fit, log_logistic, {"dose": p.dose, "response": p.response}),
    }


def measure() -> dict:
    import delicatessen.estimating_equations

    page, gaps = {}, {}
    for block in re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.M | re.S):
        exec(block, page)
    for name, (fit, rearranged, options) in cases(SimpleNamespace(**page)).items():
        ours = fit.delta(lambda t, f=rearranged: jnp.ravel(f(t)))
        equation = getattr(delicatessen.estimating_equations, f"ee_{name}")
        # Its first parameter there treats the naive coefficient as known, so is not compared.
        skipped = int(name == "regression_calibration")
        start = np.append(np.ones(skipped), ours.theta + ours.stderr / 10)
        peer = delicatessen.MEstimator(functools.partial(equation, **options), list(start))
        peer.estimate()
        theta, stderr = peer.theta[skipped:], np.sqrt(np.diag(peer.variance))[skipped:]
        gaps[f"ee_{name}"] = [
            float(np.max(np.abs(ours.theta - theta) / stderr)),
            float(np.max(np.abs(ours.stderr / stderr - 1))),
        ]
    estimates, errors = np.max([*gaps.values()], axis=0)
    return {
        "Equations": len(gaps),
        "Gap in estimates": estimates,
        "Gap in errors": errors,
        "each": gaps,
    }


RECIPES = Table(
    __name__,
    "recipes",
    """delicatessen starts from jaxroot's root, moved by a tenth of a standard error. Gaps are the
    largest over all parameters: of estimates, in standard errors; and of the errors, relative.""",
    quick_cases=0,  # the tests run the page
)
RECIPES.add("the recipes", measure)
