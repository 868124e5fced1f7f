"""The estimators beside scikit-learn's and statsmodels'. `benchmarks` runs `check_estimator`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from problems import linear_H
from sklearn import ensemble, exceptions, linear_model, model_selection, pipeline, preprocessing

import jaxroot

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 3))
Y = 1 + X @ [1, -1, 0.5] + RNG.normal(size=200)
COUNTS = RNG.integers(0, 4, 200)


@pytest.mark.parametrize("cuts", [[1], [0, 2]])
def test_the_classifier_is_logistic_regression(cuts, float32):
    labels = np.array(["low", "middle", "high"])[np.digitize(Y, cuts)]
    ours = jaxroot.sklearn.Classifier(1 / COUNTS.sum()).fit(X, labels, COUNTS)
    theirs = linear_model.LogisticRegression(solver="newton-cg", tol=1e-12).fit(X, labels, COUNTS)
    ours = pickle.loads(pickle.dumps(ours))
    for name in ("coef_", "intercept_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-7, strict=True)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), 1e-7)
    assert ours.predict(X).tolist() == theirs.predict(X).tolist()
    assert ours.stderr_.shape == ours.coef_.shape and not jax.config.jax_enable_x64
    assert ours.inference_.delta(jnp.exp).n == COUNTS.sum()


def test_the_regressor_has_the_errors_of_statsmodels():
    weights, ids = COUNTS + 0.5, np.arange(200) // 5
    expected = sm.WLS(Y, sm.add_constant(X), weights).fit(
        cov_type="cluster", cov_kwds={"groups": ids}
    )
    for given in (scipy.sparse.coo_array(X), pd.DataFrame(X, columns=list("abc"))):
        found = jaxroot.sklearn.Regressor(correction="HC1").fit(given, Y, weights, clusters=ids)
        np.testing.assert_allclose([found.intercept_stderr_, *found.stderr_], expected.bse)
        np.testing.assert_allclose(found.predict(given), expected.fittedvalues)
    assert found.inference_["b"].estimate == pytest.approx(expected.params[2])
    assert not hasattr(jaxroot.sklearn.Regressor(correction=None).fit(X, Y), "stderr_")


def test_whole_weights_are_counts_only_if_counting_can_have_made_them():
    survey, flags = 100.0 * (COUNTS + 1), 1.0 * (X > 0)
    for rows, y in (X, Y), (scipy.sparse.csr_array(X), Y), (flags, 1.0 * (Y > 1)):
        found = jaxroot.sklearn.Regressor().fit(rows, y, survey)
        dense = sm.add_constant(scipy.sparse.csr_array(rows).toarray())
        np.testing.assert_allclose(found.stderr_, sm.WLS(y, dense, survey).fit().HC0_se[1:])
    cells, counts = np.unique(np.c_[flags[:, 2], Y > 1], axis=0, return_counts=True)
    found = jaxroot.sklearn.Classifier().fit(cells[:, :1], cells[:, 1], counts)
    np.testing.assert_allclose(found.stderr_, np.sum(1 / counts) ** 0.5)  # Woolf's formula


def test_with_no_root_the_default_is_a_penalty_and_a_warning():
    with pytest.warns(exceptions.ConvergenceWarning, match="l2=0.005"):
        found = jaxroot.sklearn.Regressor().fit(X[:, [0, 1, 1]], Y)
    np.testing.assert_allclose(found.coef_, linear_model.Ridge().fit(X[:, [0, 1, 1]], Y).coef_)
    with pytest.raises(jaxroot.SolveError, match="singular"):
        jaxroot.sklearn.Regressor(l2=0).fit(X[:, [0, 1, 1]], Y)


def test_any_equation_in_a_search():
    ours = jaxroot.sklearn.Estimator(linear_H, np.zeros, predictor=jnp.dot, correction=None)
    scores = []
    for last in (ours, linear_model.LinearRegression(fit_intercept=False)):
        steps = pipeline.Pipeline([("scale", preprocessing.StandardScaler()), ("last", last)])
        search = model_selection.GridSearchCV(steps, {"scale__with_mean": [True, False]}, cv=2)
        scores.append(search.fit(X, Y).cv_results_["mean_test_score"])
    np.testing.assert_allclose(*scores)

    means = jaxroot.sklearn.Estimator(lambda x, theta: x - theta, np.zeros(3)).fit(X)
    np.testing.assert_allclose(means.stderr_, X.std(axis=0) / 200**0.5)
    gaps = X + 1 - X.mean(axis=0)
    assert means.score(X + 1) == pytest.approx(-np.linalg.inv(gaps.T @ gaps / 200).sum())
    assert not hasattr(means, "predict")


def test_a_regression_with_a_scale_and_any_equation_can_vote():
    robust = jaxroot.sklearn.Regressor(jaxroot.models.huber())
    by_hand = jaxroot.sklearn.Estimator(linear_H, np.zeros, predictor=jnp.dot)
    votes = ensemble.VotingRegressor([("robust", robust), ("by_hand", by_hand)]).fit(X, Y)
    theirs = sm.RLM(Y, sm.add_constant(X)).fit()
    wanted = (theirs.fittedvalues + X @ np.linalg.lstsq(X, Y)[0]) / 2
    np.testing.assert_allclose(votes.predict(X), wanted, atol=1e-3)
    np.testing.assert_allclose(votes.estimators_[0].coef_, theirs.params[1:], atol=1e-3)
    assert votes.estimators_[0].stderr_.shape == (3,)
