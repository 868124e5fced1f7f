"""Covariances of hand-written equations against R, delicatessen and NIST."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxroot
from jaxroot import Weighted, models, sandwich

MEANS = {"ols": lambda eta: eta, "logit": jax.nn.sigmoid, "poisson": jnp.exp}
MODELS = {"ols": models.least_squares(), "logit": models.logistic()}


def load(shared, case):
    folder = shared / "reference" / case
    expected = json.loads((folder / "expected.json").read_text())
    return pd.read_csv(folder / "data.csv"), expected["models"]


def design(frame, columns):
    return np.column_stack([np.ones(len(frame)), frame[columns]])


def assert_matches(cov, expected, label=""):
    """Each entry to 1e-6 of the product of its two standard errors."""
    scale = np.outer(expected["se"], expected["se"])
    np.testing.assert_allclose(cov / scale, expected["matrix"] / scale, 0, 1e-6, err_msg=label)


def options(name, expected, frame):
    if "cluster" in expected:
        return {
            "clusters": tuple(frame[column] for column in expected["cluster"]),
            "correction": "HC1" if name.endswith("_nk") else "HC0",
            "cluster_adjust": True if name.endswith("_G") else None,
        }
    return {"lags": expected["lag"]} if "lag" in expected else {"correction": name}


@pytest.mark.parametrize(
    ("case", "family"),
    [
        ("ols_grunfeld", "ols"),
        ("ols_petersen", "ols"),
        ("hac_frozenjuice", "ols"),
        ("logit_bacteria", "logit"),
        ("poisson_epil", "poisson"),
    ],
)
def test_regressions(shared, case, family):
    def H(row, theta):
        x, y, offset = row
        return x * (y - MEANS[family](x @ theta + offset))

    frame, specs = load(shared, case)
    for spec in specs.values():
        offset = frame[spec["offset"]].to_numpy() if "offset" in spec else np.zeros(len(frame))
        rows = design(frame, spec["regressors"]), frame[spec["response"]].to_numpy(float), offset
        # Equal sampling weights change nothing, and let the variants share compiled programs.
        data = Weighted(
            rows, sampling=frame[spec["weights"]] if "weights" in spec else 1 + 0 * offset
        )
        theta = np.array(spec["estimates"])
        for name, expected in spec["covariances"].items():
            if name != "model_based":
                found = sandwich(H, data, theta, **options(name, expected, frame))
            elif family in MODELS:
                found = sandwich(MODELS[family], data, theta, correction="model")
            else:
                continue
            assert_matches(found.cov, expected, name)
            assert found.residual < 1e-5


def test_multinomial(shared):
    def H(row, theta):
        x, y = row
        chances = jax.nn.softmax(jnp.append(0.0, theta @ x))
        return jnp.outer((jnp.arange(3) == y) - chances, x)[1:]

    frame, specs = load(shared, "multinomial_beps")
    spec = specs["plain"]
    data = design(frame, spec["regressors"]), frame["y"].to_numpy()
    theta = np.reshape(spec["estimates"], (2, 8))
    assert_matches(sandwich(H, data, theta).cov, spec["covariances"]["HC0"])
    cov = sandwich(models.softmax(3), data, theta.T, correction="model").cov
    by_class = np.reshape(cov, (8, 2, 8, 2)).transpose(1, 0, 3, 2).reshape(16, 16)
    assert_matches(by_class, spec["covariances"]["model_based"])


def test_huber(shared):
    frame, specs = load(shared, "huber_stackloss")
    spec = specs["plain"]

    def H(row, theta):
        x, y = row
        return x * jnp.clip((y - x @ theta) / spec["scale"], -1.345, 1.345)

    data = design(frame, spec["regressors"]), frame[spec["response"]]
    assert_matches(sandwich(H, data, np.array(spec["estimates"])).cov, spec["covariances"]["HC0"])


def horvitz_thompson(row, theta):
    (w, a, y), (ate, treated, untreated) = row, theta[:3]
    p = jax.nn.sigmoid(w @ theta[3:])
    means = [treated - untreated - ate, a * y / p - treated, (1 - a) * y / (1 - p) - untreated]
    return jnp.concatenate([jnp.array(means), w * (a - p)])


def hajek_msm(row, theta):
    w, a, y = row
    p = jax.nn.sigmoid(w @ theta[2:])
    error = (a / p + (1 - a) / (1 - p)) * (y - theta[0] - theta[1] * a)
    return jnp.concatenate([jnp.array([error, a * error]), w * (a - p)])


@pytest.mark.parametrize("H", [horvitz_thompson, hajek_msm])
def test_inverse_probability_weighting(shared, H):
    frame, specs = load(shared, "ipw_nhefs")
    spec = specs[H.__name__]
    data = design(frame, spec["covariates"]), frame["qsmk"], frame["wt82_71"]
    assert_matches(sandwich(H, data, np.array(spec["estimates"])).cov, spec["covariances"]["HC0"])


def instrumented(row, theta):
    z, x, y = row
    return z * (y - x @ theta)


def test_instrumental_variables(shared):
    frame, specs = load(shared, "iv_mroz")
    for spec in specs.values():
        X, Z = design(frame, spec["regressors"]), design(frame, spec["instruments"])
        data = Z @ np.linalg.lstsq(Z, X)[0], X, frame["log_wage"]
        for name in ("HC0", "HC1"):
            found = sandwich(instrumented, data, np.array(spec["estimates"]), correction=name)
            assert_matches(found.cov, spec["covariances"][name])


@pytest.mark.parametrize("variant", ["uncentered", "centered"])
def test_gmm(shared, variant):
    frame, specs = load(shared, "gmm_mroz")
    spec = specs[variant]
    X, Z = design(frame, spec["regressors"]), design(frame, spec["instruments"])

    def fit(**options):
        data, weight = (Z, X, frame["log_wage"]), np.linalg.inv(Z.T @ Z / len(Z))
        return jaxroot.gmm(
            instrumented, data, np.zeros(4), weight=weight, center=spec["centered"], **options
        )

    np.testing.assert_allclose(fit(steps=1).theta, spec["first_step_estimates"], 1e-7)
    for ours, theirs in [
        ("updated", "efficient_updated"),
        ("last_weight", "efficient_first_step"),
        ("sandwich", "sandwich"),
    ]:
        found = fit(covariance=ours)
        assert_matches(found.cov, spec["covariances"][theirs], ours)
    np.testing.assert_allclose(found.theta, spec["estimates"], 1e-7)
    np.testing.assert_allclose(found.j_statistic, spec["J"]["statistic"], 1e-7)
    np.testing.assert_allclose(found.j_pvalue, spec["J"]["p_value"], 1e-7)
    assert found.j_df == 2


@pytest.mark.parametrize(("name", "digits"), [("Longley", 9), ("Filip", 6)])
def test_ill_conditioned_least_squares(shared, name, digits):
    path = shared / "nist" / "linear" / f"{name}.dat"
    certified = np.array(re.findall(r"^ +B\d+ +(\S+) +(\S+)", path.read_text(), re.M), float)
    y, *columns = np.loadtxt(path, skiprows=60).T
    X = np.column_stack([y**0, *columns]) if name == "Longley" else columns[0][:, None] ** range(11)
    found = sandwich(MODELS["ols"], (X, y), certified[:, 0], correction="model")
    np.testing.assert_allclose(found.stderr, certified[:, 1], 10.0**-digits)

    Q, R = np.linalg.qr(X)
    influences = np.linalg.solve(R, Q.T * (y - Q @ (Q.T @ y)))
    found = sandwich(MODELS["ols"], (X, y), certified[:, 0])
    np.testing.assert_allclose(found.stderr, np.linalg.norm(influences, axis=1), 1e-5)
