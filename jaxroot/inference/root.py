"""Making sure that a given θ is near a root, since no covariance means anything elsewhere."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy
from jax.sharding import Mesh

from jaxroot.core.arrays import Array, Flag, PyTree, epsilon, or_one, xp
from jaxroot.core.control import Driver, frozen, in_float64, insist, known, possibly, surely, when
from jaxroot.core.matrices import Jacobian
from jaxroot.equations.basis import can_rebase, in_basis, rebase
from jaxroot.equations.equation import UNASKED, Means
from jaxroot.equations.faults import find_bad_row
from jaxroot.equations.jumps.smoothing import differentiable_with_support
from jaxroot.equations.model import split_l1
from jaxroot.equations.names import listed
from jaxroot.equations.problem import EVERYTHING, Problem
from jaxroot.equations.setup import Setup, set_up
from jaxroot.inference.influence import Influence
from jaxroot.solving.certify import flat_directions
from jaxroot.solving.messages import explain
from jaxroot.solving.nearness import (
    Check,
    centred_residual,
    errors,
    is_reached,
    judge,
    margin,
    rounding,
)
from jaxroot.solving.progress import Limits
from jaxroot.solving.run import enter
from jaxroot.solving.search import default_method, find_root
from jaxroot.solving.solution import Solution

# The largest residual accepted. Stochastic methods stop at 1, by a rougher Σ.
NEAR = 2.0
_TYPED = 1e-4  # the relative error of a θ that was typed out
_FEWEST_BEYOND = 5  # rows on each side of a jump
_FARTHEST = 4.0  # standard errors from the root, for any one contrast of a wide problem


class Root(NamedTuple):
    """The sums at a θ. With a `basis` W, all but `reported` are in terms of φ, where θ = Wφ."""

    problem: Problem
    smooth: Problem  # the problem whose Jacobian is A
    moving: Problem  # `smooth` with nothing held, for G at other points
    check: Check  # in float64, on the host
    mass: Array  # the total weight
    reported: Array
    smoothed: Array  # the G of `smooth`
    beyond: Array  # the fewest rows on one side of a jump
    residual: Array
    basis: Array | None = None
    ok: Flag = True  # only ever false when traced: otherwise a failure raises
    wide_bread: Array = UNASKED  # on a wide problem, −contrasts·A⁻¹

    @classmethod
    def at(cls, given: Problem, theta: Array) -> "Root":
        problem = given.held(theta)
        smooth, beyond = differentiable_with_support(problem, theta)
        sums = smooth.sums(theta, *EVERYTHING, once=bool(given.holds))
        means = slopes = in_float64(sums.means())
        if smooth is not problem:
            sharp = replace(problem, usual_rows=smooth.usual_rows).measure(theta, "meat")
            means = in_float64(sharp)._replace(jacobian=slopes.jacobian)
        check, moving = judge(problem, means, theta, theta), given if given.holds else smooth
        # The rows that lie on a jump keep G from zero at the root. Smoothing spreads them out.
        residual = centred_residual(*frozen((check, means.value, slopes.value)))
        mass = in_float64(sums.mass)
        return cls(problem, smooth, moving, check, mass, theta, slopes.value, beyond, residual)

    @property
    def influence(self) -> Influence:
        """On φ; or on the contrasts of a wide problem."""
        bread = self.wide_bread if self.problem.diagonal else -self.jacobian.inverse
        smooth = self.smooth.equation if self.jumps else None
        return Influence(self.problem, self.theta, bread, self.mass, smooth)

    @property
    def metric(self) -> Array:
        """To meet a restriction a minimiser moves along A⁻¹, and another root along V."""
        jacobian = self.jacobian
        return when(~jacobian.definite, lambda: self.check.cov, -jacobian.sign * jacobian.inverse)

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
    def distance(self) -> Array | None:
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

    def readout(self, chosen: Array | None = None) -> Array:
        """The matrix that takes φ to θ, or to the combinations chosen·θ."""
        if self.basis is None:
            return np.eye(self.theta.size) if chosen is None else chosen
        return self.basis if chosen is None else chosen @ self.basis

    def is_reached(self) -> Array:
        # An equation that jumps has no exact zero to close in on.
        counted = xp.abs(self.means.value - self.smoothed) <= margin(self.check)
        return is_reached(*frozen((self.moving, self.check, counted)))[0]


def set_up_at_root(H: Any, data: PyTree, theta: PyTree, mesh: Mesh | None) -> tuple[Setup, Flag]:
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


def examine(setup: Setup, contrasts: Array | None = None) -> Root:
    """G, A and Σ at the setup's θ, which is refused unless it is near an isolated root.

    A wide problem has only the diagonals of A and Σ, and −contrasts·A⁻¹.
    """
    root = Root.at(setup.at_root(), setup.theta)
    if setup.problem.driver is Driver.HOST:
        root = _settled(setup, root)
    else:
        is_near = root.jacobian.full_rank & (root.residual <= NEAR) & root.is_reached()
        root = root._replace(ok=is_near & xp.logical_not(root.is_at_edge))
    if setup.problem.diagonal and contrasts is not None:
        return _with_wide_bread(setup, root, contrasts)
    return root


def is_near_in_contrasts(setup: Setup, root: Root, cov: Array) -> Flag:
    """A mean over a million equations says little of a few parameters, so look at those too."""
    bread, value = root.wide_bread, root.means.value
    moved = xp.abs(root.means.jacobian * root.theta)
    rounding = epsilon(root.theta) ** 0.5 * xp.abs(bread) @ moved
    gap = xp.abs(bread @ value) / or_one(xp.sqrt(xp.abs(xp.diagonal(cov))) + rounding)
    return insist(
        gap.max() <= _FARTHEST,
        lambda: _not_a_root(setup, gap.max(), np.abs(bread[gap.argmax()] * value)),
    )


def singular(setup: Setup, jacobian: np.ndarray) -> ValueError:
    blame = flat_directions(np.asarray(jacobian, setup.theta.dtype))
    return ValueError(
        "The Jacobian is singular at this θ, so the equations do not determine "
        f"{listed(setup.names, blame)}. Either columns are collinear or unused (drop one, or "
        "add a penalty), or H is flat here, as it is far from a root and after separation."
    )


def _settled(setup: Setup, root: Root) -> Root:
    """On the host, where a fault can be named, and the solver can settle a doubtful case."""
    root = _conditioned(setup, root)
    if not root.residual <= NEAR:
        root = _beside(setup, root)
    elif not root.is_reached():
        _exact_root(setup)
    if root.is_at_edge:
        warnings.warn(
            f"Too few rows lie beyond a jump of H ({root.beyond:.0f} of {root.means.n:,.12g}), as "
            "with an extreme quantile. They cannot show how far the estimate varies, so standard "
            "errors and intervals may be far too small. Use more rows, or a quantile nearer the "
            "middle.",
            stacklevel=5,
        )
    return root


def _conditioned(setup: Setup, plain: Root) -> Root:
    """With finite sums and an A of full rank, in another basis if A would lose too many digits."""
    sums = plain.means.value, plain.means.jacobian, plain.means.meat
    broken = np.any([~np.isfinite(x).reshape(len(x), -1).all(axis=1) for x in sums], axis=0)
    if broken.any():
        fault = find_bad_row(setup, setup.theta)
        raise ValueError(
            fault.message
            if fault
            else f"At this θ, H, its square or its Jacobian is NaN or infinite in the equation for "
            f"{listed(setup.names, broken.astype(float))}, or no row has any weight."
        )
    root, theta = plain, setup.theta
    if can_rebase(setup.problem) and root.error > epsilon(theta) ** 0.55:
        problem = setup.at_root()
        _, basis, full_rank = rebase(replace(root.smooth, structure=problem.structure), theta)
        if full_rank:
            rebased, basis = in_basis(problem, basis), in_float64(basis)
            phi = scipy.linalg.solve_triangular(basis, in_float64(theta)).astype(theta.dtype)
            root = Root.at(rebased, phi)._replace(reported=theta, basis=basis)
    if not root.jacobian.full_rank:
        raise singular(setup, plain.means.jacobian)
    return root


def _beside(setup: Setup, root: Root) -> Root:
    """Rounding θ to a few digits upsets an exact fit, or an equation with no noise.

    Such a θ stands for the root beside it. Rows that are tied on a jump keep G large even there.
    """
    if setup.problem.diagonal:
        raise _not_a_root(setup, root.residual, errors(root.check))
    step = root.bread @ root.means.value
    if root.jumps or np.all(np.abs(step) <= np.maximum(root.stderr, _last_digits(root))):
        moved = replace(setup, theta=_exact_root(setup))
        exact = _conditioned(moved, Root.at(moved.at_root(), moved.theta))
        stderr, digits = exact.stderr, _last_digits(exact)
        allowed = np.where(stderr > 1e6 * epsilon(setup.theta) * digits, stderr, digits)
        if np.all(np.abs(in_float64(exact.reported) - in_float64(setup.theta)) <= allowed):
            return exact
    spread = root.check.view.meat.spread + rounding(root.check.view, root.theta)
    raise _not_a_root(setup, root.residual, np.abs(root.means.value) / or_one(spread))


def _with_wide_bread(setup: Setup, root: Root, contrasts: Array) -> Root:
    """Rows of A⁻¹ from products alone."""
    slopes, units, ok, rows = root.means.jacobian, root.jacobian.units, root.ok, []

    def refusal() -> ValueError:
        unused = f" No row moves {listed(setup.names, 1.0 * (slopes == 0))}."
        return ValueError(
            "The Jacobian is singular or too badly conditioned to solve with at this θ."
            f"{'' if slopes.all() else unused} Drop redundant columns, or add a penalty."
        )

    # A singular A cannot reach an arbitrary target.
    arbitrary = np.random.default_rng(0).normal(size=units.size) / units
    for target in [*([] if root.problem.structure.unique else [arbitrary]), *contrasts]:
        row, converged = root.smooth.invert(root.theta, target, units, transposed=True)
        ok &= insist(converged, refusal)
        rows.append(-in_float64(row))
    return root._replace(ok=ok, wide_bread=xp.stack(rows[-len(contrasts) :]))


def _not_a_root(setup: Setup, residual: Array, blame: np.ndarray) -> ValueError:
    return ValueError(
        f"θ is not near a root of this data: the residual is {residual:.3g} standard errors, "
        f"mostly in the equation for {listed(setup.names, blame**2)}. Pass what `solve` returns "
        "for the same H, data and weights."
    )


def _exact_root(setup: Setup) -> Array:
    method = default_method(setup.problem.structure)
    outcome = enter(find_root, setup.problem, setup.theta, method, limits=Limits())
    if not outcome.ok:
        raise ValueError(f"θ is not near a root of this data. {explain(setup, method, outcome)[0]}")
    return outcome.theta


def _last_digits(root: Root) -> np.ndarray:
    """How far typing θ out can move each entry. One that is near zero goes by the others."""
    size, units = np.abs(in_float64(root.reported)), root.jacobian.units
    return _TYPED * (size if root.basis is not None else units * np.max(size / units))
