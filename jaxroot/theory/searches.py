"""Single eigenvalues of an operator that can only be applied. NumPy and SciPy only."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Product = Callable[[np.ndarray], np.ndarray]

# About the most products that one search may take. Each is a pass over the data.
_BUDGET = 1024


class Found(NamedTuple):
    value: float
    error: float  # an estimate, in the units of `value`


def leading(product: Product, start: np.ndarray, tol: float, which: str = "LM") -> complex:
    """By ARPACK, the eigenvalue that is largest in size, or with "LR" the rightmost."""
    from scipy.sparse.linalg import eigs

    if len(start) == 1:
        return complex(product(np.ones(1))[0])
    options = {"tol": tol, "ncv": min(len(start), 16), "maxiter": _BUDGET // 8}
    return complex(
        eigs(as_operator(product, len(start)), 1, which=which, v0=start, **options)[0][0]
    )


def both_ends(product: Product, start: np.ndarray, eps: float, tol: float) -> tuple[Found, Found]:
    """By Lanczos, the ends of a symmetric spectrum: the one nearer zero, to `tol`, and the other.

    ARPACK restarts, and waits for an eigenvector, which in a crowded spectrum never comes. The
    values alone settle long before, and need only three vectors.
    """
    from scipy.linalg import eigvalsh_tridiagonal

    previous, vector = np.zeros_like(start), start / np.linalg.norm(start)
    diagonal: list[float] = []
    beside, before = [0.0], np.full(2, np.inf)
    for count in range(1, _BUDGET + 1):
        image = product(vector) - beside[-1] * previous
        diagonal.append(vector @ image)
        image -= diagonal[-1] * vector
        beside.append(float(np.linalg.norm(image)))
        exhausted = beside[-1] <= eps * abs(diagonal[0])
        if exhausted or count.bit_count() == 1:
            ends = eigvalsh_tridiagonal(np.array(diagonal), np.array(beside[1:-1]))[[0, -1]]
            order = np.argsort(np.abs(ends), kind="stable")
            rounding = 10 * eps * np.abs(ends).max()
            # The error is taken to be how far the last doubling of the work moved each end.
            errors = np.maximum(0 if exhausted else np.abs(ends - before), rounding) * np.ones(2)
            if np.all(errors[order] <= np.maximum([tol, 1e-7] * np.abs(ends[order]), rounding)):
                break
            before = ends
        previous, vector = vector, image / beside[-1]
    near, far = (Found(ends[i], errors[i]) for i in order)
    return near, far


def least(product: Product, diagonal: np.ndarray, start: np.ndarray, eps: float) -> Found:
    """By LOBPCG, the least eigenvalue of a symmetric operator with an uneven `diagonal`."""
    from scipy.sparse.linalg import lobpcg

    operator = as_operator(product, len(start))
    jacobi = as_operator(lambda v: v / diagonal, len(start))
    vector, value, rounds = start[:, None], np.inf, 16
    options = {"tol": eps * diagonal.min(), "maxiter": _BUDGET // rounds, "largest": False}
    for _ in range(rounds):
        with warnings.catch_warnings(action="ignore"):  # of a tolerance that is judged below
            (new,), vector = lobpcg(operator, vector, M=jacobi, **options)
        error, value = abs(new - value), new
        if error <= 1e-4 * abs(value):
            break
    return Found(value, error)


def as_operator(product: Product, size: int) -> Any:
    from scipy.sparse.linalg import LinearOperator

    return LinearOperator((size, size), lambda v: product(np.ravel(v)), dtype=float)
