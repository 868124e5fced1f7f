"""The eigenvalues λ of M = QA, and what they say about the recursion θ ← θ + μ·Q·G(θ).

All come from matrices, or the extreme ones from products alone.
"""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxroot.core.arrays import Array, Scalar, epsilon
from jaxroot.core.matrices import Jacobian, equilibrate
from jaxroot.core.preconditioner import Preconditioner, slope_times
from jaxroot.equations.faults import find_bad_row
from jaxroot.equations.names import listed
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup

Product = Callable[[np.ndarray], np.ndarray]

# About the most products that one search may take. Each is a pass over the data.
_BUDGET = 1024


def rate(eigenvalues: np.ndarray, step: Scalar) -> Array:
    """ρ(μ) = max |1 + μλ|, for one step or an array of them."""
    return np.abs(1 + np.multiply.outer(step, eigenvalues)).max(axis=-1)


def decay(eigenvalues: np.ndarray, step: float) -> float:
    """−ln ρ(μ), in a form that keeps its digits when ρ is all but 1."""
    moves = step * eigenvalues
    growth = np.max(2 * moves.real + np.abs(moves) ** 2)
    return float(-np.log1p(growth) / 2) if growth > -1 else np.inf


def max_step(eigenvalues: np.ndarray) -> float:
    """min −2·Re λ/|λ|², below which ρ < 1; or 0 if no step gives that."""
    if not np.all(eigenvalues.real < 0):
        return 0.0
    return float(np.min(-2 * (1 / eigenvalues).real))


def best_step(eigenvalues: np.ndarray) -> float:
    """The step with the least ρ; or 0 if no step gives ρ < 1."""
    limit = max_step(eigenvalues)
    a, r = -(limit * eigenvalues).real, np.abs(limit * eigenvalues) ** 2
    # In units of the limit, ρ² = 1 + μ·max(rμ − 2a) is convex, and falls at least until μ = ½.
    low, high = 0.5, 1.0
    for _ in range(50):
        middle = (low + high) / 2
        worst = np.argmax(r * middle - 2 * a)
        low, high = (middle, high) if r[worst] * middle <= a[worst] else (low, middle)
    return low * limit


def eigenvalues_of(matrix: np.ndarray, inverse: np.ndarray | None = None) -> np.ndarray:
    """The eigenvalues from the smallest in size to the largest, as complex numbers.

    Each has an error near eps·‖M‖, which swamps the small ones if M is badly scaled. Those are
    taken from the `inverse`, where they are the large ones.
    """
    large = _by_size(matrix)
    if inverse is None or abs(large[0]) > 1e-4 * abs(large[-1]):
        return large
    flipped = _by_size(inverse)[::-1]
    # The error of each source, in units of eps. A pair has one size, so is never split.
    keep = np.abs(large) / abs(large[-1]) >= np.abs(flipped) / abs(flipped[0])
    count = int(np.sum(~keep))
    return np.concatenate([1 / flipped[:count], large[count:]])


def _snapped(eigenvalues: np.ndarray, error: Scalar) -> np.ndarray:
    """With real parts within `error` of zero made zero: rounding must not decide stability."""
    real = np.where(np.abs(eigenvalues.real) <= error, 0, eigenvalues.real)
    return real + 1j * eigenvalues.imag


def _by_size(matrix: np.ndarray) -> np.ndarray:
    # QR iteration is at its most accurate with the large entries at the top left.
    order = np.argsort(-np.abs(np.diagonal(matrix)), kind="stable")
    matrix = matrix[np.ix_(order, order)]
    solver: Any = np.linalg.eigvalsh if np.array_equal(matrix, matrix.T) else np.linalg.eigvals
    values = solver(matrix).astype(complex)
    return values[np.argsort(np.abs(values), kind="stable")]


@dataclass(frozen=True)
class Linearised:
    """The matrices A and Q, on the host and in float64."""

    A: np.ndarray
    Q: np.ndarray
    inverse: Array | None  # of A; None unless it has full rank
    error: float  # that rounding in the sums leaves in an eigenvalue, as a share of it
    symmetric: bool
    eps: float  # of the precision that A was summed in

    @classmethod
    def of(cls, setup: Setup, problem: Problem, Q: Preconditioner) -> "Linearised":
        means, eps = problem.measure(setup.theta, "value", "jacobian"), epsilon(setup.theta)
        A = finite(setup, np.column_stack([means.value, means.jacobian]))[:, 1:]
        factored = Jacobian.of(A, eps)
        # Entry by entry, so that no choice of units can hide an asymmetry.
        size, inverse = np.sqrt(np.abs(np.diagonal(A))), factored.inverse
        symmetric = bool(np.all(np.abs(A - A.T) <= 32 * eps * (np.outer(size, size) + np.abs(A))))
        if symmetric:
            A, inverse = (A + A.T) / 2, (inverse + inverse.T) / 2
        slope = slope_times(Q, np.eye(len(A), dtype=setup.layout.dtype)).T.astype(float)
        if not np.all(np.isfinite(slope)):
            raise ValueError("Q must have a finite derivative at zero.")
        error = min(10 * eps * float(factored.condition), eps**0.5)
        return cls(A, slope, inverse if factored.full_rank else None, error, symmetric, eps)

    def null_space(self) -> np.ndarray:
        """Rows that span the directions, in natural units, in which a singular A is flat."""
        rows, columns = equilibrate(self.A)
        _, sizes, directions = np.linalg.svd(rows[:, None] * self.A * columns)
        return directions[sizes <= max(sizes[-1], 10 * self.eps * sizes[0])]

    @functools.cached_property
    def eigenvalues(self) -> np.ndarray:
        """Those of QA. What cannot be told from zero, or from the imaginary axis, is put there."""
        try:
            inverse = None if self.inverse is None else self.inverse @ np.linalg.inv(self.Q)
        except np.linalg.LinAlgError:
            raise ValueError("Q must have an invertible derivative at zero.") from None
        values = eigenvalues_of(self.Q @ self.A, inverse)
        if inverse is None:
            values[: len(self.null_space())] = 0
        return _snapped(values, self.error * np.abs(values))


def finite(setup: Setup, by_equation: Array) -> np.ndarray:
    """In float64, or an error that names the fault. The first axis runs over the equations."""
    if not (faulty := ~np.isfinite(by_equation := np.asarray(by_equation, float))).any():
        return by_equation
    if fault := find_bad_row(setup, setup.theta):
        raise ValueError(fault.message)
    names = listed(setup.names, faulty.reshape(len(faulty), -1).any(axis=1).astype(float))
    raise ValueError(
        f"At this θ, H or a derivative of it is NaN or infinite in the equation for {names}."
    )


def extremes(setup: Setup, problem: Problem, Q: Preconditioner) -> tuple[np.ndarray, float, bool]:
    """The eigenvalues of QA that decide stability, from products alone.

    Also the largest error in a real part, as a share of it, and whether A is symmetric.
    """
    theta, eps = setup.theta, epsilon(setup.theta)

    def A(vector: np.ndarray, transposed: bool = False) -> np.ndarray:
        return finite(setup, problem.product(theta, vector, transposed))

    means = problem.measure(theta, "value", "jacobian")
    finite(setup, means.value)
    diagonal = np.abs(np.asarray(means.jacobian, float))
    diagonal = np.where(diagonal > 0, diagonal, diagonal.max() or 1)
    start = np.random.default_rng(0).normal(size=theta.size)

    units = diagonal**-0.5
    forward, backward = units * A(units * start), units * A(units * start, True)
    symmetric = bool(np.linalg.norm(forward - backward) <= eps**0.7 * np.linalg.norm(forward))
    if not forward.any():
        return np.zeros(1, complex), 0.0, symmetric
    scale = np.asarray(1.0 if Q is None else np.nan if callable(Q) else Q, float)
    if symmetric and scale.ndim < 2 and (np.all(scale > 0) or np.all(scale < 0)):
        # QA has the eigenvalues of ±√|Q|·A·√|Q|, which is symmetric.
        root, sign = np.sqrt(np.abs(scale)), np.sign(scale.flat[0])
        given = root**2 * diagonal, start, eps, problem.structure.unique
        found = _interval(lambda v: sign * root * A(root * v), *given)
    else:
        found = _outline(lambda v: slope_times(Q, A(v).astype(theta.dtype)[None])[0], start, eps)
    return *found, symmetric


def _interval(
    product: Product, diagonal: np.ndarray, start: np.ndarray, eps: float, full_rank: bool
) -> tuple[np.ndarray, float]:
    """The two ends of a symmetric spectrum. `full_rank` says if that is known already."""
    even = diagonal.max() <= 10 * diagonal.min()
    near, far = _both_ends(product, start, eps, 1e-6 if even else 1e3)
    even |= near.error <= 1e-6 * abs(near.value)
    sign, units = np.sign(far.value), diagonal**-0.5
    natural, top = near, far
    if not even and not full_rank:
        # Signs do not depend on units, and in natural ones a small column is not mistaken for a
        # flat direction.
        natural, top = _both_ends(lambda v: units * product(units * v), start, eps, 0.01)
    if not full_rank and abs(natural.value) <= 20 * eps * abs(top.value):
        return np.array([0, far.value], complex), 0.0
    if not even:
        value, error = _least(lambda v: sign * product(v), diagonal, units * start, eps)
        agree = natural.error < abs(natural.value) and sign * natural.value * value > 0
        near = Eigenvalue(sign * value, error if agree or full_rank else np.inf)
    errors = (end.error / abs(end.value) if end.value else np.inf for end in (near, far))
    return np.array([near.value, far.value], complex), max(errors)


def _outline(product: Product, start: np.ndarray, eps: float) -> tuple[np.ndarray, float]:
    """The largest eigenvalue, the rightmost, and those that bind at the largest and best steps."""
    tolerances = [0.01, 1e-3, 1e-4, eps**0.6]

    def search(operator: Product, which: str = "LM") -> complex:
        """In a crowded spectrum, make do with what ARPACK can reach."""
        while tolerances:
            try:
                return leading(operator, start, tolerances[-1], which)
            except scipy.sparse.linalg.ArpackNoConvergence:
                tolerances.pop()
        raise RuntimeError("The extreme eigenvalues of QA are too crowded for ARPACK to find.")

    def worst(step: float, which: str = "LM") -> complex:
        # The shift also gives ARPACK, whose tolerance is relative, a value far from zero.
        return (search(lambda v: v + step * product(v), which) - 1) / step

    values = np.array([search(product)])
    size = abs(values[0])
    values = np.append(values, worst(0.5 / size, "LR"))
    for choose in (max_step, best_step):
        while step := choose(_snapped(values, 2 * tolerances[-1] * size)):
            new = worst(step)
            if abs(1 + step * new) <= rate(values, step) + 10 * tolerances[-1]:
                break
            values = np.append(values, new)
    error = 2 * tolerances[-1] * size
    values = values.real + 1j * np.where(np.abs(values.imag) <= error, 0, values.imag)
    values = np.concatenate([values, values[values.imag != 0].conj()])
    if tolerances[-1] == eps**0.6 and np.abs(values.real).min() <= error:
        return _snapped(values, error), 0.0
    return values, error / np.abs(values.real).min()


class Eigenvalue(NamedTuple):
    value: float
    error: float  # an estimate, in the units of `value`


def leading(product: Product, start: np.ndarray, tol: float, which: str = "LM") -> complex:
    """By ARPACK, the eigenvalue that is largest in size, or with "LR" the rightmost."""
    if len(start) == 1:
        return complex(product(np.ones(1))[0])
    options = {"tol": tol, "ncv": min(len(start), 16), "maxiter": _BUDGET // 8}
    operator = as_operator(product, len(start))
    return complex(scipy.sparse.linalg.eigs(operator, 1, which=which, v0=start, **options)[0][0])


def _both_ends(
    product: Product, start: np.ndarray, eps: float, tol: float
) -> tuple[Eigenvalue, Eigenvalue]:
    """By Lanczos, the ends of a symmetric spectrum: the one nearer zero, to `tol`, and the other.

    ARPACK restarts, and waits for an eigenvector, which in a crowded spectrum never comes. The
    values alone settle long before, and need only three vectors.
    """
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
            ends = scipy.linalg.eigvalsh_tridiagonal(diagonal, beside[1:-1])[[0, -1]]
            order = np.argsort(np.abs(ends), kind="stable")
            rounding = 10 * eps * np.abs(ends).max()
            # The error is taken to be how far the last doubling of the work moved each end.
            errors = np.maximum(0 if exhausted else np.abs(ends - before), rounding) * np.ones(2)
            if np.all(errors[order] <= np.maximum([tol, 1e-7] * np.abs(ends[order]), rounding)):
                break
            before = ends
        previous, vector = vector, image / beside[-1]
    near, far = (Eigenvalue(ends[i], errors[i]) for i in order)
    return near, far


def _least(product: Product, diagonal: np.ndarray, start: np.ndarray, eps: float) -> Eigenvalue:
    """By LOBPCG, the least eigenvalue of a symmetric operator with an uneven `diagonal`."""
    operator = as_operator(product, len(start))
    jacobi = as_operator(lambda v: v / diagonal, len(start))
    vector, value, rounds = start[:, None], np.inf, 16
    options = {"tol": eps * diagonal.min(), "maxiter": _BUDGET // rounds, "largest": False}
    for _ in range(rounds):
        with warnings.catch_warnings(action="ignore"):  # of a tolerance that is judged below
            (new,), vector = scipy.sparse.linalg.lobpcg(operator, vector, M=jacobi, **options)
        error, value = abs(new - value), new
        if error <= 1e-4 * abs(value):
            break
    return Eigenvalue(value, error)


def as_operator(product: Product, size: int) -> Any:
    shape = size, size
    return scipy.sparse.linalg.LinearOperator(shape, lambda v: product(v.ravel()), dtype=float)
