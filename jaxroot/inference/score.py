"""Score tests of C·θ = b, and the values of b that they accept.

The other parameters are solved for with b fixed. The equations that are left over, less their
projection through A on those that were solved, then have a mean of zero. Their sum S and its
variance V give SᵀV⁻¹S, which is χ² however weakly the data identify C·θ (Boos, 1992). With spare
moments all of them are tested, as in Stock and Wright's S; for instruments it is Anderson and
Rubin's test.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import numpy as np
import scipy

from jaxroot.core.arrays import Array, epsilon
from jaxroot.core.checks import check_level
from jaxroot.core.control import in_float64
from jaxroot.core.tracing.graph import Traced, trace
from jaxroot.equations.base import Structure
from jaxroot.equations.jumps.indicators import indicators_of
from jaxroot.equations.jumps.probing import jumping
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup
from jaxroot.inference import joint
from jaxroot.inference.algebra import correlations, least_eigenvalue, transformed
from jaxroot.inference.covariance import spent
from jaxroot.inference.dependence import Dependence
from jaxroot.inference.influence import Influence
from jaxroot.inference.reference import Student
from jaxroot.inference.root import Root
from jaxroot.inference.weighting import KeptMoments, Moments, inverse_root
from jaxroot.solving.nearness import default_tol
from jaxroot.solving.progress import Limits
from jaxroot.solving.run import enter
from jaxroot.solving.search import find_root

# Standard errors from the estimate, at which a test is tried if H is not linear in θ.
_TRIED = 1, 2, 3, 4, 6, 9, 16, 32, 64, 256, 4096
_ALIGNED = 0.5  # a cosine: equations that are less like the best ones identify θ poorly
_EXACT = 1e-9  # the relative error within which S and V count as polynomials in b
_DECISIVE = 8  # times the critical value, beyond which a loss is taken to rise for ever
_SINGULAR = 1e-12  # an eigenvalue of the moments' correlations


class ScoreTest(joint.WaldTest):
    """The tuple (statistic, df, pvalue) of a score test."""


class Score(NamedTuple):
    value: np.ndarray  # S
    cov: np.ndarray  # V
    theta: Array  # after one more Newton step for the other parameters
    slopes: Array  # of that θ in b
    is_solved: bool  # whether that step is negligible


class NoRoot(ValueError):
    """The other parameters have no root under the hypothesis."""


@dataclass(frozen=True)
class Hypothesis:
    """θ = fixed·b + free·φ, where φ is the entries of θ that are not `pivots`."""

    setup: Setup
    problem: Problem
    dependence: Dependence
    matrix: np.ndarray  # C
    pivots: np.ndarray
    fixed: np.ndarray
    free: np.ndarray
    solved: np.ndarray  # the combinations of the equations that determine φ
    tested: np.ndarray
    is_gradient: bool  # whether H is the slope of some loss
    jumps: bool

    @classmethod
    def of(cls, setup: Setup, dependence: Dependence, matrix: np.ndarray) -> Self:
        """The setup's θ is the estimate, and its equations may outnumber the parameters."""
        given, size = setup.at_root(), setup.theta.size
        if np.linalg.matrix_rank(matrix) < len(matrix):
            raise ValueError("Some of these restrictions repeat others, or involve no parameter.")
        pivots = scipy.linalg.qr(matrix, pivoting=True)[2][: len(matrix)]
        fixed = np.zeros(matrix.T.shape)
        fixed[pivots] = np.linalg.inv(matrix[:, pivots])
        free = np.delete(np.eye(size) - fixed @ matrix, pivots, axis=1)

        # Jumps are looked for once, and not in every solve.
        jumps = jumping(given, setup.theta) if indicators_of(given.equation).steps else np.False_
        problem = Problem(given.equation, given.source, Structure(jumps=bool(jumps.all()) or None))
        at, first = _sums(problem, setup.theta)[1], getattr(setup.model, "first_stage", None)
        A, is_square = at.means.jacobian, len(at.means.value) == size and first is None
        is_gradient = is_square and (problem.equation.has_loss or (size > 1 and _is_symmetric(A)))
        ways = free.T, np.eye(size)[pivots]  # each parameter has its own equation
        is_block = given.structure.blocks and np.count_nonzero(matrix) == len(matrix)
        is_own = is_gradient or is_block or least_eigenvalue(at.means.meat) < _SINGULAR
        if not (is_square and is_own):
            ways = _by_weighting(at, free, first, ways if is_square else None)
        parts = setup, problem, dependence, matrix, pivots, fixed, free, *ways
        return cls(*parts, is_gradient, bool(jumps.any()))

    @property
    def reference(self) -> Student:
        """An uncentred V grows with S, which allows for few clusters as t would."""
        return Student(self.dependence.df(()) if self.dependence.is_centred else None)

    def test(self, value: np.ndarray) -> ScoreTest:
        found = self.at(value, self._linearised(self.setup.theta))
        test = joint.wald(found.value, found.cov, 0.0, self.reference, self.setup.theta.dtype)
        return ScoreTest.tree_unflatten(None, jax.device_get(test.tree_flatten()[0]))

    def interval(self, stderr: float, level: float) -> list[tuple[float, float]]:
        """The pieces of the set that the test accepts, for a single restriction."""
        check_level(level)
        (estimate,), rank = self.matrix @ in_float64(self.setup.theta), len(self.tested)
        df = self.reference.df
        critical = scipy.special.chdtri(rank, 1 - level)
        critical = critical if df is None else rank * scipy.special.fdtri(rank, df, level)

        seen = {0.0: self.at(np.array([estimate]), self._linearised(self.setup.theta))}

        def score(t: float) -> Score:
            if t not in seen:
                nearest = seen[min(seen, key=lambda other: abs(other - t))]
                seen[t] = self.at(np.array([estimate + t * stderr]), nearest)
            return seen[t]

        def statistic(t: float) -> float:
            S, V = exact.at(t) if exact else score(t)[:2]
            matrix, spread = correlations(V)
            return S / spread @ np.linalg.pinv(matrix, hermitian=True) @ (S / spread)

        if exact := None if self.jumps else _as_polynomial(score):
            points = exact.between_roots(critical)
        else:
            # A loss with kinks, such as a quantile's, is convex, and each solve is long.
            most = critical * (1 if self.jumps else _DECISIVE) if self.is_gradient else np.inf
            points = sorted([0, *_walk(statistic, -1, most), *_walk(statistic, 1, most)])

        def excess(t: float) -> float:
            """A root is nearly linear in t, so that few points find where it is zero."""
            return np.sqrt(abs(statistic(t))) - np.sqrt(critical)

        # In standard errors. Where H jumps so does the statistic, and more digits mean nothing.
        tol = 1e-12 if exact else 0.05 if self.jumps else 1e-7
        ends = [-np.inf] * bool(excess(points[0]) <= 0)
        for left, right in itertools.pairwise(points):
            if (excess(left) <= 0) != (excess(right) <= 0):
                ends.append(scipy.optimize.brentq(excess, left, right, xtol=tol))
        ends = [float(estimate + t * stderr) for t in [*ends, *[np.inf] * (len(ends) % 2)]]
        return list(zip(ends[::2], ends[1::2], strict=True))

    def at(self, value: np.ndarray, near: Score) -> Score:
        """Where H is linear in θ, a step from a point `near` by is exact."""
        others = np.delete(
            near.theta + near.slopes @ (value - self.matrix @ near.theta), self.pivots
        )
        if not self.jumps:
            found = self._linearised(self.fixed @ value + self.free @ others)
            if found.is_solved:
                return found
        return self._linearised(self.fixed @ value + self.free @ self._others(value, others))

    def _linearised(self, theta: Array) -> Score:
        problem, at = _sums(self.problem, theta.astype(self.setup.theta.dtype))
        (n, mean, _, A, meat), dependence = at.means, self.dependence
        if not (np.isfinite(A).all() and np.isfinite(meat).all()):
            raise NoRoot("H is not finite under the hypothesis.")
        # How θ moves to undo a change in the equations.
        undo = self.free @ np.linalg.solve(self.solved @ A @ self.free, self.solved)
        left, step = self.tested - self.tested @ A @ undo, undo @ mean
        if dependence.is_independent:
            cov = transformed(left, meat / n, epsilon(at.theta))
        else:
            cov = dependence.variance(dependence.terms(Influence(problem, at.theta, left, at.mass)))
        cov = in_float64(cov) * spent(n, self.setup.nuisance.count(dependence.ways), 0, dependence)
        noise = np.sum(undo @ meat * undo, axis=1) / n
        is_solved = np.all(step**2 <= default_tol(n, epsilon(at.theta)) ** 2 * noise)
        return Score(left @ mean, cov, theta - step, self.fixed - undo @ A @ self.fixed, is_solved)

    def _others(self, value: np.ndarray, start: np.ndarray) -> np.ndarray:
        if not len(start):
            return start
        equation = self.problem.equation
        equation = equation if self.is_gradient else equation.without_loss()
        given = self.solved, self.fixed @ value, self.free, start
        *arrays, start = (x.astype(equation.dtype) for x in given)
        function = jax.tree_util.Partial(_restricted, equation.function, *arrays)
        problem = self.problem.with_function(trace(function, equation.arguments[0], start))
        if not (outcome := enter(find_root, problem, start, None, limits=Limits())).ok:
            raise NoRoot(
                f"The other parameters have no root under the hypothesis, at {value}, so there is "
                "no score to test. That value may be far from what the data allow: see `wald`."
            )
        return in_float64(outcome.theta)


class _Polynomial(NamedTuple):
    """Where H is linear in θ, S is linear in b and V is quadratic. These are their coefficients."""

    value: np.ndarray
    cov: np.ndarray

    def at(self, t: float) -> list[Array]:
        return [np.polynomial.polynomial.polyval(t, part) for part in self]

    def between_roots(self, critical: float) -> list[float]:
        """The statistic is at its critical value where critical·V − SSᵀ is singular."""
        spread = correlations(self.cov[0])[1]
        (a, b), V = self.value / spread, critical * self.cov / spread / spread[:, None]
        P = V - [np.outer(a, a), np.outer(a, b) + np.outer(b, a), np.outer(b, b)]
        zero, one = np.zeros_like(P[0]), np.eye(len(a))
        pencil = np.block([[zero, one], [-P[0], -P[1]]]), np.block([[one, zero], [zero, P[2]]])
        roots = scipy.linalg.eigvals(*pencil)
        roots = np.unique([0, *roots[np.isfinite(roots)].real])
        return [2 * roots[0] - 1, *(roots[1:] + roots[:-1]) / 2, 2 * roots[-1] + 1]


def _as_polynomial(score: Callable[[float], Score]) -> _Polynomial | None:
    try:
        below, at, above, check = map(score, (-2, 0, 2, 3))
    except (NoRoot, np.linalg.LinAlgError):
        return None
    bend = (above.cov + below.cov - 2 * at.cov) / 8
    value = np.array([at.value, (above.value - below.value) / 4])
    found = _Polynomial(value, np.array([at.cov, (above.cov - below.cov) / 4, bend]))
    (S, V), spread = found.at(3), correlations(check.cov)[1]
    errors = (S - check.value) / spread, (V - check.cov) / np.outer(spread, spread)
    return found if all(np.abs(error).max() < _EXACT for error in errors) else None


def _walk(statistic: Callable[[float], float], side: int, most: float) -> Iterator[float]:
    """Points on one side, until a statistic is beyond the `most` or cannot be found."""
    for size in _TRIED:
        try:
            found = statistic(side * size)
        except (NoRoot, np.linalg.LinAlgError):
            return
        yield side * size
        if found > most:
            return


def _sums(problem: Problem, theta: Array) -> tuple[Problem, Moments]:
    """The problem with whatever it holds fixed at θ. An H that jumps gets a smoothed Jacobian."""
    if problem.equation.function.graph.outputs[0].size > theta.size:
        return problem, Moments.at(problem, theta)
    root = Root.at(problem, theta)
    return root.problem, Moments(theta, root.means, root.mass)


def _by_weighting(
    at: Moments, free: np.ndarray, first: Array | None, own: tuple[Array, Array] | None
) -> tuple[Array, Array]:
    """The equations to solve, as GMM would choose them; and the rest, to test.

    The parameters' `own` equations serve if they are much the same. With instruments, those of
    the `first` stage regress on the exogenous columns.
    """
    kept, count = KeptMoments.of(at).kept, free.shape[1]
    whiten, slopes = inverse_root(at.means.meat, kept, epsilon(at.theta))[kept], at.means.jacobian
    axes = np.linalg.qr(whiten @ slopes @ free, "complete")[0]
    if own and kept.all():
        span = np.linalg.qr(np.linalg.solve(whiten.T, free))[0]
        if np.all(np.linalg.svd(span.T @ axes[:, :count], compute_uv=False) > _ALIGNED):
            return own
    solved, tested = np.split(axes.T @ whiten, [count])
    return solved if first is None else free.T @ first, tested


def _is_symmetric(A: np.ndarray) -> bool:
    spread = correlations(np.abs(A))[1]
    return np.allclose((A - A.T) / np.outer(spread, spread), 0, atol=1e-5)


def _restricted(
    function: Traced, solved: Array, base: Array, free: Array, row: list[Array], phi: Array
) -> tuple[Array, ...]:
    value, *loss = function(row, base + free @ phi)
    return solved @ value, *loss
