"""The eigenvalues of QA near one θ: all from matrices, or the extreme ones from products."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxroot.core.floats import epsilon
from jaxroot.core.jacobian import Jacobian, equilibrate
from jaxroot.core.preconditioner import Preconditioner, slope_times
from jaxroot.equations.faults import find_bad_row
from jaxroot.equations.parameters import listed
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup
from jaxroot.theory import spectrum

Product = Callable[[np.ndarray], np.ndarray]

# About the most products that one search may take. Each is a pass over the data.
_BUDGET = 1024


@dataclass(frozen=True)
class Linearised:
    """The matrices A and Q, on the host and in float64."""

    A: np.ndarray
    Q: np.ndarray
    rows: np.ndarray  # rows[:, None] * A * columns has entries near 1 at most
    columns: np.ndarray
    condition: float  # of A, in the best units
    full_rank: bool
    symmetric: bool
    eps: float  # of the precision that A was summed in

    @classmethod
    def of(cls, setup: Setup, problem: Problem, Q: Preconditioner) -> "Linearised":
        means = problem.measure(setup.theta, "value", "jacobian")
        A = np.asarray(means.jacobian, float)
        check_finite(setup, np.column_stack([np.asarray(means.value), A]))
        (rows, columns), eps = equilibrate(A), epsilon(setup.theta)
        with np.errstate(all="ignore"):
            factored = Jacobian.of(A, eps)
        # Entry by entry, so that no choice of units can hide an asymmetry.
        size = np.sqrt(np.abs(np.diagonal(A)))
        symmetric = np.all(np.abs(A - A.T) <= 32 * eps * (np.outer(size, size) + np.abs(A)))
        A = (A + A.T) / 2 if symmetric else A
        slope = slope_times(Q, np.eye(len(A), dtype=setup.layout.dtype)).T.astype(float)
        if not np.all(np.isfinite(slope)):
            raise ValueError("Q must have a finite derivative at zero.")
        return cls(
            A,
            slope,
            rows,
            columns,
            float(factored.condition),
            bool(factored.full_rank),
            bool(symmetric),
            eps,
        )

    @property
    def M(self) -> np.ndarray:
        return self.Q @ self.A

    @property
    def scaled(self) -> np.ndarray:
        return self.rows[:, None] * self.A * self.columns

    def inverse(self) -> np.ndarray:
        """A⁻¹."""
        inverse = self.columns[:, None] * np.linalg.inv(self.scaled) * self.rows
        return (inverse + inverse.T) / 2 if self.symmetric else inverse

    def null_space(self) -> np.ndarray:
        """Rows that span the directions, in natural units, in which a singular A is flat."""
        _, sizes, directions = np.linalg.svd(self.scaled)
        return directions[sizes <= max(sizes[-1], 10 * self.eps * sizes[0])]

    def eigenvalues(self) -> np.ndarray:
        """Those of QA. What cannot be told from zero, or from the imaginary axis, is put there."""
        if self.full_rank:
            try:
                inverse = self.inverse() @ np.linalg.inv(self.Q)
            except np.linalg.LinAlgError:
                raise ValueError("Q must have an invertible derivative at zero.") from None
            values = spectrum.eigenvalues_of(self.M, inverse)
        else:
            values = spectrum.eigenvalues_of(self.M)
            values[: len(self.null_space())] = 0
        error = min(10 * self.eps * self.condition, self.eps**0.5)
        return spectrum.snapped(values, error * np.abs(values))


def check_finite(setup: Setup, by_equation: np.ndarray) -> None:
    """Raise unless all is finite. The first axis runs over the equations."""
    if not np.all(np.isfinite(by_equation)):
        _name_fault(setup, ~np.isfinite(by_equation).reshape(len(by_equation), -1).all(axis=1))


def _name_fault(setup: Setup, faulty: np.ndarray) -> NoReturn:
    if fault := find_bad_row(setup, setup.theta):
        raise ValueError(fault.message)
    raise ValueError(
        "At this θ, H or a derivative of it is NaN or infinite in the equation for "
        f"{listed(setup.names, faulty.astype(float))}."
    )


class Extremes(NamedTuple):
    eigenvalues: np.ndarray
    error: float  # the largest in a real part, as a share of it
    symmetric: bool  # whether A is


def extremes(setup: Setup, problem: Problem, Q: Preconditioner) -> Extremes:
    """The eigenvalues of QA that decide stability, from products alone."""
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
        near = Eigenvalue(sign * value, error if agree or full_rank else np.inf)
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


class Eigenvalue(NamedTuple):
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


def both_ends(
    product: Product, start: np.ndarray, eps: float, tol: float
) -> tuple[Eigenvalue, Eigenvalue]:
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
    near, far = (Eigenvalue(ends[i], errors[i]) for i in order)
    return near, far


def least(product: Product, diagonal: np.ndarray, start: np.ndarray, eps: float) -> Eigenvalue:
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
    return Eigenvalue(value, error)


def as_operator(product: Product, size: int) -> Any:
    from scipy.sparse.linalg import LinearOperator

    return LinearOperator((size, size), lambda v: product(np.ravel(v)), dtype=float)
