"""How far a classifier's risk can lie from its risk on the sample."""

import bisect
import math
import sys
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike


def zero_one_risk(labels: ArrayLike, predictions: ArrayLike) -> float:
    """The empirical 0–1 risk: the share of rows whose predicted label is wrong.

    Both arguments hold labels in the same coding, with shape (n,) or (n, 1).

    >>> jaxroot.theory.zero_one_risk([1, -1, 1, 1], [1, -1, -1, 1])
    0.25
    """
    y, guess = _as_labels("labels", labels), _as_labels("predictions", predictions)
    if len(y) != len(guess):
        raise ValueError(f"There are {len(y)} labels but {len(guess)} predictions.")

    # Each of these mistakes would otherwise pass for a poor classifier.
    known, guessed = set(y.tolist()), set(guess.tolist())
    if len({isinstance(label, str) for label in known | guessed}) > 1:
        raise TypeError("Labels and predictions must be all strings or all numbers.")
    if any(isinstance(label, float) and not label.is_integer() for label in guessed - known):
        raise ValueError("The predictions look like scores. Turn them into labels first.")
    if (known, guessed) in [({0, 1}, {-1, 1}), ({-1, 1}, {0, 1})]:
        raise ValueError("Labels and predictions must share one coding, {0, 1} or {-1, +1}.")
    return float(np.mean(y != guess))


def vc_bound(n: int, vc_dim: int, *, delta: float = 0.05, empirical_risk: float = 0.0) -> float:
    """The VC generalisation bound on a binary classifier's 0–1 risk.

    With probability at least 1 − δ over n independent rows, every classifier in a class of VC
    dimension v ≤ n has

        risk ≤ empirical risk + √(2v·ln(en/v)/n) + √(ln(1/δ)/(2n)).

    Without `empirical_risk` the result is the gap between the two risks. A value above 1 is
    returned as it is, and says nothing. Linear classifiers have v = features + 1 with an intercept.

    >>> round(jaxroot.theory.vc_bound(10_000, 10), 4)
    0.138
    >>> round(jaxroot.theory.vc_bound(10_000, 10, empirical_risk=0.15), 4)
    0.288
    """
    n, vc_dim = as_count("n", n), as_count("vc_dim", vc_dim)
    delta = as_positive("delta", delta, below=1)
    if n < vc_dim:
        raise ValueError(f"The bound needs n ≥ vc_dim, but n = {n} and vc_dim = {vc_dim}.")
    if not 0 <= empirical_risk <= 1:
        raise ValueError(f"empirical_risk must lie between 0 and 1, not {empirical_risk}.")
    complexity = math.sqrt(2 * vc_dim * math.log(math.e * n / vc_dim) / n)
    confidence = math.sqrt(-math.log(delta) / (2 * n))
    return float(empirical_risk) + complexity + confidence


def erm_bound(n: int, vc_dim: int, *, delta: float = 0.05) -> float:
    """How much worse than the best of its class the empirical risk minimiser can be.

    With probability at least 1 − δ,

        excess risk ≤ 2·[√(2v·ln(en/v)/n) + √(ln(2/δ)/(2n))].

    This is for the exact minimiser of the empirical 0–1 risk. For any other classifier, such as a
    logistic fit, add the amount by which its empirical 0–1 risk exceeds that minimum.

    >>> round(jaxroot.theory.erm_bound(10_000, 10), 4)
    0.2787
    """
    # The gap must be small in both directions, so each gets half of δ.
    return 2 * vc_bound(n, vc_dim, delta=as_positive("delta", delta, below=1) / 2)


def vc_sample_size(gap: float, vc_dim: int, *, delta: float = 0.05) -> int:
    """The smallest n for which `vc_bound(n, vc_dim, delta=delta)` is at most `gap`.

    >>> jaxroot.theory.vc_sample_size(0.1, 10)
    20630
    """
    gap = as_positive("gap", gap, below=1)

    # The bound exceeds 1 at n = v and falls from there on, so bisection applies.
    sizes = range(as_count("vc_dim", vc_dim), sys.maxsize)
    place = bisect.bisect(sizes, False, key=lambda n: vc_bound(n, vc_dim, delta=delta) <= gap)
    if place == len(sizes):
        raise ValueError(f"A gap of {gap} needs more than {sys.maxsize:.0e} rows.")
    return sizes[place]


def as_positive(name: str, value: float, *, below: float = math.inf) -> float:
    """A Python, NumPy or JAX scalar as a float strictly between 0 and `below`."""
    number = np.asarray(value).item() if np.ndim(value) == 0 else value
    if isinstance(number, bool) or not isinstance(number, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not 0 < float(number) < below:
        limit = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{name} must be positive and {limit}, not {value}.")
    return float(number)


def as_count(name: str, value: float) -> int:
    """A positive whole number as an int. Floats pass, because people write n = 1e6."""
    if not as_positive(name, value).is_integer():
        raise ValueError(f"{name} must be a whole number, not {value}.")
    return int(value)


def _as_labels(name: str, values: ArrayLike) -> np.ndarray:
    array = np.asarray(values)
    if array.size == 0 or array.shape not in [(array.size,), (array.size, 1)]:
        raise ValueError(f"{name} must have shape (n,) or (n, 1) with n ≥ 1, not {array.shape}.")
    array = array.ravel()
    is_nan = array != array  # Unlike `isnan`, this works on strings and objects too.
    if is_nan.any():
        raise ValueError(f"Row {is_nan.argmax()} of the {name} is NaN.")
    return array
