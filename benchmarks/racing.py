"""The rules of a race, and the data that it is run on."""

import functools
import importlib.util
import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import scipy.sparse
import scipy.special

# jaxroot's tolerance is in standard errors. Peers' are on the gradient or the step.
OUR_TOLERANCES = [10.0 ** (-k / 2) for k in range(2, 17)]
PEER_TOLERANCES = [10.0**-k for k in range(4, 13)]


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def seconds(work: Callable[[], object], repeats: int = 5, budget: float = 1.0) -> float:
    """The best time of a few calls. Slow work is repeated less."""
    times: list[float] = []
    while len(times) < repeats and sum(times) < budget:
        time.sleep(0.15)  # BLAS threads spin for a while after a peer's last product
        began = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - began)
    return min(times)


def once(work: Callable[[], object]) -> tuple[float, object]:
    began = time.perf_counter()
    result = jax.block_until_ready(work())
    return time.perf_counter() - began, result


def race(
    fit: Callable, tolerances: Iterable[float], accurate: Callable, give_up: float = np.inf
) -> tuple[float, object]:
    """Seconds and result at the loosest tolerance that is accurate.

    The time is ∞ if none is, or if an inaccurate fit already takes `give_up` seconds.
    """
    with warnings.catch_warnings(action="ignore"):
        for tolerance in tolerances:
            taken, result = once(functools.partial(fit, tolerance))
            if accurate(result):
                again = seconds(functools.partial(fit, tolerance)) if taken < give_up else taken
                return again, result
            if taken > give_up:
                break
    return np.inf, None


def race_all(peers: dict[str, Callable], tolerances: list[float], accurate: Callable) -> dict:
    """Each peer's seconds. One that cannot beat those before it is not waited for."""
    times: dict[str, float] = {}
    for name, fit in peers.items():
        times[name] = race(fit, tolerances, accurate, min(times.values(), default=np.inf))[0]
    return times


def afresh(quick: bool, measure: Callable, *args: object) -> object:
    """`measure(*args)` in a new process, so that its first call is one; unless `quick`."""
    if quick:
        return measure(*args)
    settings = "jax_enable_x64", jax.config.jax_enable_x64
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set, settings) as pool:
        return pool.submit(measure, *args).result()


def _set(name: str, value: object) -> None:
    jax.config.update(name, value)


def within(expected: np.ndarray, X: np.ndarray, digits: float = 1e-6) -> Callable:
    """A test that θ is right relative to its largest entry, with the columns standardised."""
    scale = np.sqrt(np.mean(X[:2000] ** 2, axis=0)).reshape(-1, *[1] * (np.ndim(expected) - 1))

    def accurate(result: object) -> bool:
        error = np.asarray(getattr(result, "theta", result)) - expected
        return np.abs(scale * error).max() <= digits * np.abs(scale * expected).max()

    return accurate


def versus(ours: float, peers: dict[str, float], first: float | None = None) -> dict:
    row = {} if first is None else {"first call s": first}
    row |= {"jaxroot s": ours, **{f"{name} s": taken for name, taken in peers.items()}}
    return row | ({"speedup": min(peers.values()) / ours} if peers else {})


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
    if kind == "poisson":
        return X, rng.poisson(np.exp(eta / 2)).astype(float)
    return X, eta + rng.standard_normal(n)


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
