"""The matrices A and Q of a recursion near one θ, on the host and in float64."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from jaxroot.core.floats import epsilon
from jaxroot.core.jacobian import Jacobian, equilibrate
from jaxroot.core.preconditioner import Preconditioner, slope_times
from jaxroot.equations.faults import find_bad_row
from jaxroot.equations.parameters import listed
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup
from jaxroot.theory import spectrum


@dataclass(frozen=True)
class Linearised:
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
