"""scikit-learn's whole `check_estimator`, which is too slow for the tests. Any failure is fatal."""

from functools import partial

import jax
import jax.numpy as jnp

import jaxroot
from benchmarks.tables import Table


def ridge(row, theta):
    x, y = row
    return (y - x @ theta) * x - 0.01 * theta


def measure(name: str) -> dict:
    from sklearn.utils.estimator_checks import check_estimator

    is_by_hand = name == "Estimator"
    jax.config.update("jax_enable_x64", is_by_hand)
    if is_by_hand:
        estimator = jaxroot.sklearn.Estimator(ridge, jnp.zeros, predictor=jnp.dot)
    else:
        estimator = getattr(jaxroot.sklearn, name)()
    unfit = {"check_regressor_multioutput": "`ridge` has one y"} if is_by_hand else {}
    statuses = [
        check["status"] for check in check_estimator(estimator, expected_failed_checks=unfit)
    ]
    return {status: statuses.count(status) for status in ("passed", "skipped", "xfail")}


CHECKS = Table(
    __name__,
    "sklearn_checks",
    "The built-in models are checked with x64 off, as most users of scikit-learn leave it.",
)
for name in ("Classifier", "Regressor", "Estimator"):
    CHECKS.add(name, partial(measure, name))
