"""The eigenvalues of QA that decide stability, from products alone."""

from typing import NamedTuple

import numpy as np

from jaxroot.core.preconditioner import Preconditioner, slope_times
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup
from jaxroot.theory import spectrum
from jaxroot.theory.linearised import check_finite
from jaxroot.theory.searches import Found, Product, both_ends, leading, least


class Extremes(NamedTuple):
    eigenvalues: np.ndarray
    error: float  # the largest in a real part, as a share of it
    symmetric: bool  # whether A is


def extremes(setup: Setup, problem: Problem, Q: Preconditioner) -> Extremes:
    theta, d = setup.theta, setup.layout.size
    eps = float(np.finfo(theta.dtype).eps)

    def A(vector: np.ndarray, transposed: bool = False) -> np.ndarray:
        image = problem.product(theta, vector, transposed)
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
        return Extremes(np.zeros(1, complex), 0.0, symmetric)
    scale = np.asarray(1.0 if Q is None else np.nan if callable(Q) else Q, float)
    if symmetric and scale.ndim < 2 and (np.all(scale > 0) or np.all(scale < 0)):
        # QA has the eigenvalues of ±√|Q|·A·√|Q|, which is symmetric.
        root, sign = np.sqrt(np.abs(scale)), np.sign(scale.flat[0])
        found = _interval(
            lambda v: sign * root * A(root * v),
            root**2 * diagonal,
            start,
            eps,
            problem.structure.unique,
        )
    else:
        found = _outline(lambda v: slope_times(Q, A(v).astype(theta.dtype)[None])[0], start, eps)
    return Extremes(*found, symmetric)


def _interval(
    product: Product, diagonal: np.ndarray, start: np.ndarray, eps: float, full_rank: bool
) -> tuple[np.ndarray, float]:
    """The two ends of a symmetric spectrum. `full_rank` says if that is known already."""
    even = diagonal.max() <= 10 * diagonal.min()
    near, far = both_ends(product, start, eps, 1e-6 if even else 1e3)
    even |= near.error <= 1e-6 * abs(near.value)
    sign, units = np.sign(far.value), diagonal**-0.5
    natural, top = near, far
    if not even and not full_rank:
        # Signs do not depend on units, and in natural ones a small column is not mistaken for a
        # flat direction.
        natural, top = both_ends(lambda v: units * product(units * v), start, eps, 0.01)
    if not full_rank and abs(natural.value) <= 20 * eps * abs(top.value):
        return np.array([0, far.value], complex), 0.0
    if not even:
        value, error = least(lambda v: sign * product(v), diagonal, units * start, eps)
        agree = natural.error < abs(natural.value) and sign * natural.value * value > 0
        near = Found(sign * value, error if agree or full_rank else np.inf)
    errors = (end.error / abs(end.value) if end.value else np.inf for end in (near, far))
    return np.array([near.value, far.value], complex), max(errors)


def _outline(product: Product, start: np.ndarray, eps: float) -> tuple[np.ndarray, float]:
    """The largest eigenvalue, the rightmost, and those that bind at the largest and best steps."""
    from scipy.sparse.linalg import ArpackNoConvergence

    tolerances = [0.01, 1e-3, 1e-4, eps**0.6]

    def search(operator: Product, which: str = "LM") -> complex:
        """In a crowded spectrum, make do with what ARPACK can reach."""
        while tolerances:
            try:
                return leading(operator, start, tolerances[-1], which)
            except ArpackNoConvergence:
                tolerances.pop()
        raise RuntimeError("The extreme eigenvalues of QA are too crowded for ARPACK to find.")

    def worst(step: float, which: str = "LM") -> complex:
        # The shift also gives ARPACK, whose tolerance is relative, a value far from zero.
        return (search(lambda v: v + step * product(v), which) - 1) / step

    values = np.array([search(product)])
    size = abs(values[0])
    values = np.append(values, worst(0.5 / size, "LR"))
    for choose in (spectrum.max_step, spectrum.best_step):
        while step := choose(spectrum.snapped(values, 2 * tolerances[-1] * size)):
            new = worst(step)
            if abs(1 + step * new) <= spectrum.rate(values, step) + 10 * tolerances[-1]:
                break
            values = np.append(values, new)
    error = 2 * tolerances[-1] * size
    values = values.real + 1j * np.where(np.abs(values.imag) <= error, 0, values.imag)
    values = np.concatenate([values, values[values.imag != 0].conj()])
    if tolerances[-1] == eps**0.6 and np.abs(values.real).min() <= error:
        return spectrum.snapped(values, error), 0.0
    return values, error / np.abs(values.real).min()
