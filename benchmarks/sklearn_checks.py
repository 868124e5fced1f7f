"""scikit-learn's whole `check_estimator`, which is too slow for the tests. Any failure is fatal."""

import time
import warnings

import jax
import jax.numpy as jnp
from sklearn.utils.estimator_checks import check_estimator

import jaxroot


def ridge(row, theta):
    x, y = row
    return (y - x @ theta) * x - 0.01 * theta


def run(quick: bool) -> list[dict]:
    """The built-in models are checked with x64 off, as most users of scikit-learn leave it."""
    by_hand = jaxroot.sklearn.Estimator(ridge, jnp.zeros, predictor=jnp.dot)
    rows = []
    for estimator in jaxroot.sklearn.Classifier(), jaxroot.sklearn.Regressor(), by_hand:
        jax.config.update("jax_enable_x64", estimator is by_hand)
        start = time.perf_counter()
        unfit = {"check_regressor_multioutput": "`ridge` has one y"} if estimator is by_hand else {}
        with warnings.catch_warnings(action="ignore"):
            checks = check_estimator(estimator, expected_failed_checks=unfit)
        statuses = [check["status"] for check in checks]
        rows.append(
            {"estimator": type(estimator).__name__, "seconds": time.perf_counter() - start}
            | {status: statuses.count(status) for status in ("passed", "skipped", "xfail")}
        )
    return rows
