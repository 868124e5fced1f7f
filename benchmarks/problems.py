"""The data and the equations that several benchmarks share, and tests of an answer."""

from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.special

import jaxroot
from benchmarks import DATA
from benchmarks.racing import close, seconds
from benchmarks.workers import Absent


def logistic_H(row, theta):
    x, y = row
    return (y - jax.nn.sigmoid(x @ theta)) * x


def with_errors(H, data, start=None, tol=None, **covariance) -> jaxroot.Inference:
    found = jaxroot.sandwich(H, data, jaxroot.solve(H, data, start, tol=tol), **covariance)
    jax.block_until_ready(found.stderr)
    return found


def public_file(name: str) -> Path:
    if not (path := DATA / name).is_file():
        raise Absent(f"the folder that JAXROOT_DATA names has no {name}")
    return path


def regression(kind: str, n: int, d: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """An intercept, and columns with correlation 0.5 whose scales span a factor of 100."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, d))
    X += rng.standard_normal((n, 1))
    X[:, 0] = 1
    eta = X @ rng.standard_normal((d, 10) if kind == "softmax" else d) / np.sqrt(2 * d)
    X[:, 1:] *= 10 ** rng.uniform(-1, 1, d - 1)
    if kind == "softmax":
        return X, np.argmax(eta + rng.gumbel(size=eta.shape), axis=1)
    if kind == "logistic":
        return X, (rng.random(n) < scipy.special.expit(eta)).astype(float)
    if kind == "Poisson":
        return X, rng.poisson(np.exp(eta / 2)).astype(float)
    return X, eta + rng.standard_normal(n)


def standardised(kind: str, n: int, d: int) -> tuple[np.ndarray, np.ndarray]:
    """The same with columns of one scale, which a method with one step size needs."""
    X, y = regression(kind, n, d)
    X /= _scales(X)
    return X, y


def _scales(X: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(np.asarray(X[:2000]) ** 2, axis=0))


def clicks(n: int, d: int, per_row: int = 15, seed: int = 0, even: bool = False) -> tuple:
    """Sparse binary features whose frequencies follow a power law or are even, and labels."""
    rng = np.random.default_rng(seed)
    order, draws = rng.permutation(d).astype(np.int32), rng.random(n * per_row)
    columns = order[(d * draws if even else d**draws - 1).astype(int)]
    starts = np.arange(0, n * per_row + 1, per_row, dtype=np.int32)
    X = scipy.sparse.csr_matrix((np.ones(n * per_row), columns, starts), shape=(n, d))
    X.sum_duplicates()
    chance = scipy.special.expit(X @ rng.standard_normal(d) * 2 / np.sqrt(per_row))
    return X, (rng.random(n) < chance).astype(float)


def survival_times(n: int, d: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Whole days within a year, with a third of them censored."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d))
    death = rng.exponential(150, n) / np.exp(X @ rng.standard_normal(d) / (2 * d**0.5))
    last_seen = np.minimum(rng.exponential(400, n), 365)
    return X, np.ceil(np.minimum(death, last_seen)), 1.0 * (death <= last_seen)


def panel(kind: str, n: int, d: int, few_movers: bool = False) -> tuple:
    """X, y, and each row's worker and firm. There are ten rows a worker, in any of 1,000 firms.

    With `few_movers`, only 2% of the rows join a worker to another firm, one of the next 20. That
    is what slows alternating projections.
    """
    rng = np.random.default_rng(0)
    worker = rng.integers(n // 10, size=n)
    if few_movers:
        firm = (worker // 10 + (rng.random(n) < 0.02) * rng.integers(1, 21, size=n)) % (n // 100)
    else:
        firm = rng.integers(min(1000, n // 100), size=n)
    effect = rng.normal(size=n // 10)[worker] + rng.normal(size=firm.max() + 1)[firm]
    X = rng.standard_normal((d, n))
    X += 0.3 * effect
    eta = np.linspace(-0.2, 0.2, d) @ X + effect / 2
    y = 1.0 * rng.poisson(np.exp(eta)) if kind == "poisson" else eta + rng.normal(size=n)
    return X.T, y, worker, firm


def within(share: float, X: np.ndarray) -> Callable:
    """A test that θ is right to a `share` of its largest entry, with the columns standardised."""
    scales = _scales(X)
    return lambda theta, exact: close(share)(scales * theta.T, scales * exact.T)


def logistic_loss(X, y: np.ndarray, theta: np.ndarray, l2: float = 0.0) -> float:
    theta = np.ravel(theta).astype(float)
    eta = X @ theta
    return np.logaddexp(0, np.where(y > 0, -eta, eta)).mean() + l2 * theta @ theta / 2


def as_low(objective: Callable, share: float) -> Callable:
    """A test that an answer's objective is at most a `share` above the reference's."""
    return lambda theta, exact: objective(theta) <= (1 + share) * objective(exact)


def reads(X) -> Callable:
    """The column that gives our time as a multiple of that of one X @ v."""
    return lambda taken, _: {"Reads": round(taken / seconds(lambda: X @ np.ones(X.shape[1])))}
