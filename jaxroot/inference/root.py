"""Making sure that a given θ is near a root, since no covariance means anything elsewhere."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy
from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import (
    frozen,
    in_float64,
    insist,
    known,
    possibly,
    surely,
)
from jaxroot.core.floats import epsilon, or_one
from jaxroot.core.jacobian import Jacobian
from jaxroot.equations.equation import Means
from jaxroot.equations.faults import find_bad_row
from jaxroot.equations.jumps.slope import differentiable_with_support
from jaxroot.equations.orthogonal import can_rebase, in_basis, rebase
from jaxroot.equations.parameters import listed
from jaxroot.equations.penalty import split_l1
from jaxroot.equations.problem import EVERYTHING, Problem
from jaxroot.equations.setup import Setup, set_up
from jaxroot.solving.certify import flat_directions
from jaxroot.solving.messages import explain
from jaxroot.solving.nearness import Check, centred_residual, is_reached, judge, margin, rounding
from jaxroot.solving.progress import Limits
from jaxroot.solving.run import enter
from jaxroot.solving.search import default_method, find_root
from jaxroot.solving.solution import Solution

# The largest residual accepted. Stochastic methods stop at 1, by a rougher Σ.
NEAR = 2.0
_TYPED = 1e-4  # the relative error of a θ that was typed out
_FEWEST_BEYOND = 5  # rows on each side of a jump


class Root(NamedTuple):
    """The sums at a θ. With a `basis` W, all but `reported` are in terms of φ, where θ = Wφ."""

    problem: Problem
    smooth: Problem  # the problem whose Jacobian is A
    check: Check  # in float64, on the host
    reported: Array
    smoothed: Array  # the G of `smooth`
    moving: Problem  # `smooth` with nothing held, for G at other points
    basis: Array = None
    residual: Array = None
    ok: Array = True  # only ever false when traced: otherwise a failure raises
    beyond: Array = np.inf  # the fewest rows on one side of a jump
    wide_bread: Array = None  # on a wide problem, −contrasts·A⁻¹

    @classmethod
    def at(cls, problem: Problem, theta: Array) -> "Root":
        given, problem = problem, problem.held(theta)
        smooth, beyond = differentiable_with_support(problem, theta)
        means = slopes = in_float64(smooth.measure(theta, *EVERYTHING, once=bool(given.holds)))
        if smooth is not problem:
            sharp = replace(problem, usual_rows=smooth.usual_rows).measure(theta, "meat")
            means = in_float64(sharp)._replace(jacobian=slopes.jacobian)
        check = judge(problem, means, theta, theta)
        return cls(
            problem,
            smooth,
            check,
            theta,
            slopes.value,
            given if given.holds else smooth,
            beyond=beyond,
        )

    @property
    def theta(self) -> Array:
        return self.check.theta

    @property
    def means(self) -> Means:
        return self.check.means

    @property
    def jacobian(self) -> Jacobian:
        return self.check.view.jacobian

    @property
    def error(self) -> Array:
        """The relative error that rounding in the sums leaves in A⁻¹."""
        return self.jacobian.condition * epsilon(self.theta)

    @property
    def jumps(self) -> bool:
        return self.smooth is not self.problem

    @property
    def is_at_edge(self) -> Array:
        """Whether too few rows lie beyond a jump to show how far θ varies."""
        # A root can put one row on the jump for each parameter, and those may count on either side.
        return self.beyond < max(_FEWEST_BEYOND, self.theta.size + 1)

    @property
    def distance(self) -> Array:
        """The residual, unless H jumps: G is then not zero even at the root."""
        return None if self.jumps else self.residual

    @property
    def bread(self) -> Array:
        """A⁻¹, with its rows in terms of θ."""
        return self.jacobian.inverse if self.basis is None else self.basis @ self.jacobian.inverse

    @property
    def stderr(self) -> Array:
        """Plain standard errors, on the host."""
        variances = np.sum(self.bread @ self.means.meat * self.bread, axis=1)
        return np.sqrt(np.abs(variances) / self.means.n)

    def readout(self, chosen: Array = None) -> Array:
        """The matrix that takes φ to θ, or to the combinations chosen·θ."""
        if self.basis is None:
            return np.eye(self.theta.size) if chosen is None else chosen
        return self.basis if chosen is None else chosen @ self.basis

    def judged(self) -> "Root":
        # The rows that lie on a jump keep G from zero at the root. Smoothing spreads them out.
        return self._replace(
            residual=centred_residual(*frozen((self.check, self.means.value, self.smoothed)))
        )

    def is_reached(self) -> Array:
        # An equation that jumps has no exact zero to close in on.
        counted = xp.abs(self.means.value - self.smoothed) <= margin(self.check)
        return is_reached(*frozen((self.moving, self.check, counted)))[0]


def set_up_at_root(H: Any, data: PyTree, theta: PyTree, mesh: Mesh | None) -> tuple[Setup, Array]:
    """The setup, and whether the solve that gave θ succeeded, if that is traced."""
    if theta is None:
        raise TypeError("`theta` must be the root: pass what `solve` returned.")
    if data is None:
        raise ValueError("With no data there is no sampling error to estimate.")
    if reason := why_no_errors(H, theta):
        raise ValueError(reason)
    solved = theta.ok if isinstance(theta, Solution) else True
    if known(solved) is not None and np.ndim(solved):
        raise ValueError("This is a batch of solutions. Make the call inside jax.vmap too.")
    if not possibly(solved):
        raise ValueError(f"The solve failed, so its θ is not a root. {theta.message}")
    if isinstance(theta, Solution) and theta._at_bound is not None:
        solved = solved & ~theta._at_bound.any()
    return set_up(H, data, theta, mesh), solved


def why_no_errors(H: Any, theta: PyTree) -> str | None:
    """The reason, with what to do instead, if θ is not a root but rests at a corner."""
    solution: Any = getattr(theta, "solution", theta)
    if getattr(solution, "_is_penalised", False) or split_l1(H)[1] is not None:
        return (
            "An `l1` penalty chose and shrank these coefficients, so ordinary standard errors, "
            "intervals and tests do not hold for them. Choose the columns on one part of the rows; "
            "then fit those columns without `l1` on the other part, and take the errors from that."
        )
    if (at_bound := getattr(solution, "_at_bound", None)) is None or not surely(at_bound.any()):
        return None
    blame = np.asarray(at_bound, float)
    return (
        f"The solution lies on a bound for {listed(solution.names, blame)}. An estimate is not "
        "normal there, so ordinary standard errors do not hold, for it or for those that depend on "
        "it. If that value is known, write it into H and solve for the rest. Or widen `bounds`."
    )


def examine(setup: Setup) -> Root:
    """G, A and Σ at the setup's θ, which is refused unless it is near an isolated root."""
    return supported(_near_root(setup))


def supported(root: Root) -> Root:
    """Warn if a jump is at the edge of the data. Under `jit`, where none can be given, spoil it."""
    few = root.is_at_edge
    if not surely(few):
        return root._replace(ok=root.ok & xp.logical_not(few))
    warnings.warn(
        f"Too few rows lie beyond a jump of H ({root.beyond:.0f} of {root.means.n:,.12g}), as with "
        "an extreme quantile. They cannot show how far the estimate varies, so standard errors and "
        "intervals may be far too small. Use more rows, or a quantile nearer the middle.",
        stacklevel=5,
    )
    return root


def _near_root(setup: Setup) -> Root:
    root = _measure(setup)
    is_near = root.jacobian.full_rank & (root.residual <= NEAR)
    if possibly(is_near):
        if not possibly(reached := root.is_reached()):
            find_exact_root(setup)
        return root._replace(ok=is_near & (reached if possibly(reached) else True))

    # Rounding θ to a few digits upsets an exact fit, or an equation with no noise. Such a θ
    # stands for the root beside it. Rows that are tied on a jump keep G large even at the root.
    step = root.bread @ root.means.value
    if root.jumps or np.all(np.abs(step) <= np.maximum(root.stderr, _last_digits(root))):
        exact = _measure(replace(setup, theta=find_exact_root(setup)))
        stderr, digits = exact.stderr, _last_digits(exact)
        allowed = np.where(stderr > 1e6 * epsilon(setup.theta) * digits, stderr, digits)
        if np.all(np.abs(in_float64(exact.reported) - in_float64(setup.theta)) <= allowed):
            return exact
    spread = root.check.view.meat.spread + rounding(root.check.view, root.theta)
    raise not_a_root(setup, root.residual, np.abs(root.means.value) / or_one(spread))


def not_a_root(setup: Setup, residual: float, blame: np.ndarray) -> ValueError:
    return ValueError(
        f"θ is not near a root of this data: the residual is {residual:.3g} standard errors, "
        f"mostly in the equation for {listed(setup.names, blame**2)}. Pass what `solve` returns "
        "for the same H, data and weights."
    )


def find_exact_root(setup: Setup) -> Array:
    """Let the solver settle a doubtful case, and say what is wrong if it fails."""
    method = default_method(setup.problem.structure)
    outcome = enter(find_root, setup.problem, setup.theta, method, limits=Limits())
    if not outcome.ok:
        raise ValueError(f"θ is not near a root of this data. {explain(setup, method, outcome)[0]}")
    return outcome.theta


def refuse_nonfinite(setup: Setup, means: Means) -> None:
    sums = means.value, means.jacobian, means.meat
    broken = xp.any(xp.stack([~xp.isfinite(x).reshape(len(x), -1).all(axis=1) for x in sums]), 0)
    if surely(broken.any()):
        fault = find_bad_row(setup, setup.theta)
        raise ValueError(
            fault.message
            if fault
            else f"At this θ, H, its square or its Jacobian is NaN or infinite in the equation for "
            f"{listed(setup.names, broken.astype(float))}, or no row has any weight."
        )


def singular(setup: Setup, jacobian: np.ndarray) -> ValueError:
    blame = flat_directions(np.asarray(jacobian, setup.theta.dtype))
    return ValueError(
        "The Jacobian is singular at this θ, so the equations do not determine "
        f"{listed(setup.names, blame)}. Either columns are collinear or unused (drop one, or "
        "add a penalty), or H is flat here, as it is far from a root and after separation."
    )


def _measure(setup: Setup) -> Root:
    problem, theta = setup.at_root(), setup.theta
    root = plain = Root.at(problem, theta)
    refuse_nonfinite(setup, root.means)
    if can_rebase(problem) and surely(root.error > epsilon(theta) ** 0.55):
        _, basis, full_rank = rebase(replace(root.smooth, structure=problem.structure), theta)
        if full_rank:
            rebased, basis = in_basis(problem, basis), in_float64(basis)
            phi = scipy.linalg.solve_triangular(basis, in_float64(theta)).astype(theta.dtype)
            root = Root.at(rebased, phi)._replace(reported=theta, basis=basis)
    insist(root.jacobian.full_rank, lambda: singular(setup, plain.means.jacobian))
    return root.judged()


def _last_digits(root: Root) -> np.ndarray:
    """How far typing θ out can move each entry. One that is near zero goes by the others."""
    size, units = np.abs(in_float64(root.reported)), root.jacobian.units
    return _TYPED * (size if root.basis is not None else units * np.max(size / units))
