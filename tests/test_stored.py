"""Results and models that version 0.1.0 pickled still open, whole."""

import pickle
from pathlib import Path

import numpy as np

import jaxroot


def test_pickles_of_the_first_release():
    stored = pickle.loads((Path(__file__).parent / "stored" / "results-0.1.0.pickle").read_bytes())
    assert {name: repr(stored[name]) for name in stored["printed"]} == stored["printed"]
    assert stored["status"] is jaxroot.Status.SINGULAR and "No root" in str(stored["failure"])

    x = np.arange(1.0, 41)
    np.testing.assert_allclose(stored["one_pass"].stderr, x.std() / 40**0.5)
    data = np.column_stack([np.ones(40), x % 7]), 1.0 * (x % 3 > 0)
    again = jaxroot.sandwich(stored["model"], data, stored["fit"])
    np.testing.assert_allclose(again.cov, stored["errors"].cov)
    np.testing.assert_allclose(jaxroot.solve(stored["stack"], data).theta["a"], again.theta)
