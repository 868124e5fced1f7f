"""Making sure that a given θ is near a root, since no covariance means anything elsewhere."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jaxroot.equations.problem import Means, Problem
from jaxroot.equations.setup import Setup, set_up
from jaxroot.inference.algebra import Inverse, fetched, namespace, placed
from jaxroot.methods.base import Method
from jaxroot.numerics import arrays
from jaxroot.numerics.control import frozen, is_traced, loop
from jaxroot.numerics.floats import epsilon, or_one
from jaxroot.solving.messages import explain, find_bad_row, listed
from jaxroot.solving.orthogonal import rebase
from jaxroot.solving.plans import Automatic
from jaxroot.solving.progress import Limits, Watch
from jaxroot.solving.routes import differentiable, find_root
from jaxroot.solving.solution import Solution
from jaxroot.solving.status import Status
from jaxroot.solving.verdict import flat_directions

# The largest residual accepted. Stochastic methods stop at 1, by a rougher Σ.
NEAR = 2.0
_CHORD_STEPS = 6
_TYPED = 1e-4  # the relative error of a θ that was typed out


class Root(NamedTuple):
    """The sums at a θ. With a `basis` W, all but `reported` are in terms of φ, where θ = Wφ."""

    problem: Problem
    smooth: Problem  # the problem whose Jacobian is A
    theta: Array
    reported: Array
    means: Means
    smoothed: Any  # the G of `smooth`
    inverse: Any  # an `Inverse` of A
    basis: Any = None
    residual: Any = None
    ok: Any = True  # only ever false when traced: otherwise a failure raises

    @property
    def jumps(self) -> bool:
        return self.smooth is not self.problem

    @property
    def distance(self) -> Any:
        """The residual, unless H jumps: G is then not zero even at the root."""
        return None if self.jumps else self.residual

    @property
    def step(self) -> Any:
        return -self.inverse.matrix @ self.means.value

    @property
    def noise(self) -> Any:
        """How much of each G is rounding."""
        xp, (_, _, _, jacobian, scatter) = namespace(self.means), self.means
        moved = xp.abs(jacobian) @ xp.abs(fetched(self.theta))
        return 4 * epsilon(self.theta) * (moved + xp.sqrt(xp.diagonal(scatter)))

    @property
    def stderr(self) -> Any:
        """Plain standard errors, on the host."""
        bread = self.inverse.matrix if self.basis is None else self.basis @ self.inverse.matrix
        return np.sqrt(np.abs(np.sum(bread @ self.means.scatter * bread, axis=1)) / self.means.n)


def set_up_at_root(H: Any, data: Any, theta: Any, mesh: Any) -> tuple[Setup, Any]:
    """The setup, and whether the solve that gave θ succeeded, if that is traced."""
    if theta is None:
        raise TypeError("`theta` must be the root: pass what `solve` returned.")
    if data is None:
        raise ValueError("With no data there is no sampling error to estimate.")
    solved = theta.ok if isinstance(theta, Solution) else True
    if not is_traced(solved) and np.ndim(solved):
        raise ValueError("This is a batch of solutions. Make the call inside jax.vmap too.")
    if not is_traced(solved) and not solved:
        raise ValueError(f"The solve failed, so its θ is not a root. {theta.message}")
    return set_up(H, data, theta, mesh), solved


def examine(setup: Setup) -> Root:
    """G, A and Σ at the setup's θ, which is refused unless it is near an isolated root."""
    root = _measure(setup)
    if is_traced(root.means):
        fixed = frozen(root)
        residual = _residual(fixed)
        ok = fixed.inverse.exists & (residual <= NEAR) & _is_reached(fixed)
        return root._replace(residual=residual, ok=ok)

    residual = _residual(root)
    if residual <= NEAR:
        if not _is_reached(root):
            find_exact_root(setup)
        return root._replace(residual=residual)

    # Rounding θ to a few digits upsets an exact fit, or an equation with no noise. Such a θ
    # stands for the root beside it. Rows that are tied on a jump keep G large even at the root.
    step = root.step if root.basis is None else root.basis @ root.step
    if root.jumps or np.all(np.abs(step) <= np.maximum(root.stderr, _last_digits(root))):
        exact = _measure(replace(setup, theta=find_exact_root(setup)))
        stderr, digits = exact.stderr, _last_digits(exact)
        allowed = np.where(stderr > 1e6 * epsilon(setup.theta) * digits, stderr, digits)
        if np.all(np.abs(fetched(exact.reported) - fetched(setup.theta)) <= allowed):
            return exact._replace(residual=_residual(exact))
    spread = np.sqrt(np.diagonal(root.means.scatter))
    raise not_a_root(setup, residual, np.abs(root.means.value) / or_one(spread + root.noise))


def not_a_root(setup: Setup, residual: float, blame: np.ndarray) -> ValueError:
    return ValueError(
        f"θ is not near a root of this data: the residual is {residual:.3g} standard errors, "
        f"mostly in the equation for {listed(setup.names, blame**2)}. Pass what `solve` returns "
        "for the same H, data and weights."
    )


def default_method(setup: Setup) -> Method:
    return (setup.model.default_method() or Automatic()).bind(setup.layout)


def find_exact_root(setup: Setup) -> Array:
    """Let the solver settle a doubtful case, and say what is wrong if it fails."""
    method = default_method(setup)
    outcome = find_root(setup.problem, setup.theta, method, Limits(None, None, Watch(False)))
    if int(outcome.status) != Status.CONVERGED:
        cause, _ = explain(setup, method, outcome)
        raise ValueError(f"θ is not near a root of this data. {cause}")
    return outcome.theta


def refuse_nonfinite(setup: Setup, *sums: Any) -> None:
    """`sums` have a row, or an entry, for each equation."""
    broken = np.any([~np.isfinite(x).reshape(len(x), -1).all(axis=1) for x in sums], axis=0)
    if broken.any():
        fault = find_bad_row(setup, setup.theta)
        raise ValueError(
            fault[0]
            if fault
            else f"At this θ, H, its square or its Jacobian is NaN or infinite in the equation for "
            f"{listed(setup.names, broken.astype(float))}, or no row has any weight."
        )


def refuse_singular(setup: Setup, jacobian: np.ndarray) -> None:
    blame = np.asarray(flat_directions(np.asarray(jacobian, setup.theta.dtype)))
    raise ValueError(
        "The Jacobian is singular at this θ, so the equations do not determine "
        f"{listed(setup.names, blame)}. Either columns are collinear or unused (drop one, or "
        "add a penalty), or H is flat here, as it is far from a root and after separation."
    )


def one_pass(problem: Problem, smooth: Problem, theta: Array) -> tuple[Means, Any]:
    """G and Σ from `problem` with A from `smooth`; and the G of `smooth`."""
    if smooth is problem:
        # With the loss, this is the program that a small solve has already compiled.
        means = measured(problem, theta, "value", "loss", "jacobian", "scatter")
        return means, means.value
    _, value, _, jacobian, _ = measured(smooth, theta, "value", "jacobian")
    return measured(problem, theta, "value", "scatter")._replace(jacobian=jacobian), value


def measured(problem: Problem, theta: Array, *parts: str) -> Means:
    """The means of the rows' equations, with only their sums compiled."""
    return fetched(Problem.measure(replace(problem, hosted=True), theta, *parts))


def _measure(setup: Setup) -> Root:
    problem, theta = setup.problem, setup.theta
    root = _sum_up(problem, differentiable(problem, theta), theta)
    if is_traced(root.means):
        return root
    refuse_nonfinite(setup, root.means.value, root.means.jacobian, root.means.scatter)
    jacobian = root.means.jacobian
    if "regression" in problem.companions and root.inverse.error > epsilon(theta) ** 0.55:
        rebased, basis, full_rank = rebase(problem, theta)
        if full_rank:
            basis = fetched(basis)
            phi = placed(scipy.linalg.solve_triangular(basis, fetched(theta)), theta.dtype)
            root = _sum_up(rebased, rebased, phi)._replace(reported=theta, basis=basis)
    if not root.inverse.exists:
        refuse_singular(setup, jacobian)
    return root


def _sum_up(problem: Problem, smooth: Problem, theta: Array) -> Root:
    means, smoothed = one_pass(problem, smooth, theta)
    inverse = Inverse.of(means.jacobian, epsilon(theta))
    return Root(problem, smooth, theta, theta, means, smoothed, inverse)


def _yardstick(root: Root) -> tuple[Any, Any]:
    """The inverse of Σ/n plus the square of G's rounding, as (scales, inverse correlations)."""
    xp, (n, _, _, _, scatter) = namespace(root.means), root.means
    floor = 32 * root.noise
    scale = or_one(xp.hypot(xp.sqrt(xp.diagonal(scatter) / n), floor))
    own = (floor / scale) ** 2 + 100 * epsilon(root.theta)
    return scale, arrays.xp.linalg.inv(scatter / n / scale / scale[:, None] + xp.diag(own))


def _squared_length(yardstick: tuple[Any, Any], value: Any) -> Any:
    scale, precision = yardstick
    return abs((value / scale) @ precision @ (value / scale))


def _residual(root: Root) -> Any:
    """√(n·GᵀΣ⁻¹G/d) with Σ centred: uncentred it is at most √(n/d), however wrong θ is."""
    xp, yardstick = namespace(root.means), _yardstick(root)
    # The rows that lie on a jump keep G from zero at the root. Smoothing spreads them out.
    square = xp.minimum(*(_squared_length(yardstick, G) for G in (root.means.value, root.smoothed)))
    return xp.sqrt(square / xp.maximum(1 - square / root.means.n, 1e-12) / root.theta.size)


def _is_reached(root: Root) -> Any:
    """Whether steps θ ← θ − A⁻¹G close in on a root, rather than follow a G that only fades.

    Separated rows keep G at least 1/(k + 2) standard errors long after k steps. A θ from a
    full-batch solve passes with no step, unless Σ has a direction too faint to measure by.
    """
    xp, yardstick = namespace(root.means), _yardstick(root)
    inverse, units = root.inverse.matrix, root.inverse.units
    measurable = xp.max(xp.diagonal(yardstick[1])) * epsilon(root.theta) < 1e-4
    # An equation that jumps has no exact zero to close in on.
    counted = xp.abs(root.means.value - root.smoothed) <= 32 * root.noise
    first = xp.linalg.norm(inverse @ (counted * root.means.value) / units)
    rounding = xp.linalg.norm(xp.abs(inverse) @ root.noise / units)

    def passes(state: tuple[Any, Any, Any]) -> Any:
        k, _, value = state
        limit, step = 0.75 / (k + 2), xp.linalg.norm(inverse @ value / units)
        shrinks = measurable | (step <= limit * first) | (step <= rounding)
        return shrinks & (_squared_length(yardstick, value) <= limit**2)

    def advance(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        k, theta, value = state
        theta = theta - inverse @ value
        value = measured(root.smooth, placed(theta, root.theta.dtype), "value").value
        return k + 1, theta, counted * value

    start = (jnp.int32(0) if xp is jnp else 0), fetched(root.theta), counted * root.means.value
    return passes(loop(lambda state: ~passes(state) & (state[0] < _CHORD_STEPS), advance, start))


def _last_digits(root: Root) -> np.ndarray:
    """How far typing θ out can move each entry. One that is near zero goes by the others."""
    size, units = np.abs(fetched(root.reported)), root.inverse.units
    return _TYPED * (size if root.basis is not None else units * np.max(size / units))
