"""The eigenvalues of QA that decide stability, from products alone."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxroot.equations.problem import Problem, precisely
from jaxroot.equations.setup import Setup
from jaxroot.methods.recursion import times_Q
from jaxroot.theory import spectrum
from jaxroot.theory.linearised import check_finite

Product = Callable[[np.ndarray], np.ndarray]

# Each search reads the data at most about _ROUNDS × _ROUND times.
_ROUNDS, _ROUND = 25, 40


class Extremes(NamedTuple):
    eigenvalues: np.ndarray
    resolved: bool  # False if a search ran out before it told an eigenvalue from zero
    symmetric: bool  # whether A is


def extremes(setup: Setup, problem: Problem, Q: Any) -> Extremes:
    theta, d = setup.theta, setup.layout.size
    eps = float(np.finfo(theta.dtype).eps)

    def A(vector: np.ndarray, transposed: bool = False) -> np.ndarray:
        image = problem.product(theta, jax.device_put(vector.astype(theta.dtype)), transposed)
        check_finite(setup, found := np.asarray(image, float))
        return found

    means = problem.measure(theta, "value", "jacobian")
    check_finite(setup, np.asarray(means.value))
    diagonal = np.abs(np.asarray(means.jacobian, float))
    diagonal = np.where(diagonal > 0, diagonal, diagonal.max() or 1)
    start = np.random.default_rng(0).normal(size=d)

    units = diagonal**-0.5
    forward, backward = units * A(units * start), units * A(units * start, True)
    symmetric = bool(np.linalg.norm(forward - backward) <= eps**0.7 * np.linalg.norm(forward))
    if not forward.any():
        return Extremes(np.zeros(1, complex), True, symmetric)
    scale = np.asarray(1.0 if Q is None else np.nan if callable(Q) else Q, float)
    if symmetric and scale.ndim < 2 and (np.all(scale > 0) or np.all(scale < 0)):
        # QA has the eigenvalues of ±√|Q|·A·√|Q|, which is symmetric.
        root, sign = np.sqrt(np.abs(scale)), np.sign(scale.flat[0])
        found = _both_ends(lambda v: sign * root * A(root * v), root**2 * diagonal, start, eps)
    else:
        found = _outline(lambda v: np.asarray(_slope(Q, A(v).astype(theta.dtype))), start, eps)
    return Extremes(*found, symmetric)


def leading(product: Product, start: np.ndarray, tol: float, which: str = "LM") -> complex:
    """One eigenvalue by ARPACK: the largest in size, or with "LR" the rightmost."""
    from scipy.sparse.linalg import eigs

    if len(start) == 1:
        return complex(product(np.ones(1))[0])
    operator = as_operator(product, len(start))
    options = {"tol": tol, "ncv": min(len(start), 16), "maxiter": _ROUNDS * _ROUND // 8}
    return complex(eigs(operator, 1, which=which, v0=start, **options)[0][0])


def as_operator(product: Product, size: int) -> Any:
    from scipy.sparse.linalg import LinearOperator

    return LinearOperator((size, size), lambda v: product(np.ravel(v)), dtype=float)


def _both_ends(
    product: Product, diagonal: np.ndarray, start: np.ndarray, eps: float
) -> tuple[np.ndarray, bool]:
    """The least and the greatest eigenvalue of a symmetric operator."""
    far = leading(product, start, eps**0.5).real
    sign, units = np.sign(far), diagonal**-0.5
    # Signs do not depend on units, and in natural ones a flat direction cannot hide among
    # columns that are merely small.
    near, vector, resolved = _least(
        lambda v: sign * units * product(units * v), np.ones_like(units), start, eps
    )
    if near:
        begin = units * (vector if near < 0 else start)
        near, _, found = _least(lambda v: sign * product(v), diagonal, begin, eps)
        resolved &= found
    return np.array([sign * near, far], complex), resolved


def _least(
    product: Product, diagonal: np.ndarray, vector: np.ndarray, eps: float
) -> tuple[float, np.ndarray, bool]:
    """The least eigenvalue by LOBPCG, its vector, and whether the search got there."""
    from scipy.sparse.linalg import lobpcg

    operator = as_operator(product, len(vector))
    jacobi = as_operator(lambda v: v / diagonal, len(vector))
    options = {"tol": eps * diagonal.min(), "maxiter": _ROUND, "largest": False}
    for _ in range(_ROUNDS):
        with warnings.catch_warnings(action="ignore"):  # of a tolerance that is judged below
            vector = lobpcg(operator, vector[:, None], M=jacobi, **options)[1][:, 0]
        image = product(vector)
        value = float(vector @ image)
        if abs(value) <= 100 * eps * (vector**2 @ diagonal):
            return 0.0, vector, True
        error = np.sum((image - value * vector) ** 2 / diagonal) / abs(value)
        if error <= max(1e-10, 1e4 * eps**2):
            break
    # A Rayleigh quotient bounds the least eigenvalue from above, so one below zero is proof.
    return value, vector, bool(value < 0 or error <= 1e-4 * value / (vector**2 @ diagonal))


def _outline(product: Product, start: np.ndarray, eps: float) -> tuple[np.ndarray, bool]:
    """The largest eigenvalue, the rightmost, and those that bind at the largest and best steps."""
    from scipy.sparse.linalg import ArpackNoConvergence

    tol = eps**0.6
    values = np.array([leading(product, start, tol)])
    error = 10 * tol * abs(values[0])

    def worst(step: float, which: str = "LM") -> complex:
        # The shift also gives ARPACK, whose tolerance is relative, a value far from zero.
        return (leading(lambda v: v + step * product(v), start, tol, which) - 1) / step

    resolved = True
    try:
        values = np.append(values, worst(0.5 / abs(values[0]), "LR"))
        for choose in (spectrum.max_step, spectrum.best_step):
            while step := choose(spectrum.snapped(values, error)):
                new = worst(step)
                if abs(1 + step * new) <= spectrum.rate(values, step) + 10 * tol:
                    break
                values = np.append(values, new)
    except ArpackNoConvergence:
        resolved = False
    values = values.real + 1j * np.where(np.abs(values.imag) <= error, 0, values.imag)
    values = np.concatenate([values, values[values.imag != 0].conj()])
    return spectrum.snapped(values, error), resolved


@jax.jit
@precisely
def _slope(Q: Any, vector: Array) -> Array:
    return jax.jvp(lambda value: times_Q(Q, value), (jnp.zeros_like(vector),), (vector,))[1]
