"""The generalised method of moments, for more equations than parameters."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxroot.equations.equation import Equation
from jaxroot.equations.model import Model
from jaxroot.equations.problem import Means, precisely, refuse_wide
from jaxroot.equations.setup import Setup, set_up, trace_on_rows
from jaxroot.inference import dependence
from jaxroot.inference.algebra import Inverse, fetched, namespace, placed, transformed
from jaxroot.inference.clusters import Grouping, read_clusters
from jaxroot.inference.distributions import upper_tail
from jaxroot.inference.objective import Objective, measure_moments
from jaxroot.inference.result import Inference
from jaxroot.inference.root import refuse_singular
from jaxroot.inference.rows import Influence, check_order, total_weight
from jaxroot.inference.weighting import given_weight, inverse_root
from jaxroot.methods.base import check_count
from jaxroot.methods.newton import Newton
from jaxroot.numerics.control import is_traced, loop
from jaxroot.numerics.floats import epsilon, or_one
from jaxroot.solving.plans import run_method
from jaxroot.solving.progress import Limits, Watch
from jaxroot.solving.solve import _report
from jaxroot.solving.status import Status

COVARIANCES = ("updated", "last_weight", "sandwich")

_SCALINGS = 20  # the most rounds that the default first step takes
_ROUNDS = 200  # the most for steps="iterate"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class GMM(Inference):
    """An `Inference` with Hansen's test that all the moments are zero.

    Attributes:
        j_statistic: n·ḡᵀWḡ at the estimate.
        j_df: The number of moments less the number of parameters.
        j_pvalue: From χ²(j_df). NaN with no spare moments, since nothing is then tested.
        weight: The last step's W.
        steps: The number of steps taken.
    """

    j_statistic: Array
    j_df: Any
    j_pvalue: Array
    weight: Array
    steps: Any

    def _notes(self) -> list[str]:
        test = (
            f"J = {self.j_statistic:.4g} with {self.j_df} degrees of freedom, "
            f"p = {self.j_pvalue:.3g}."
        )
        return [test if self.j_df else "Just identified: there is no J test.", *super()._notes()]


@precisely
def gmm(
    moments: Any,
    data: Any,
    theta0: Any,
    *,
    weight: Any = None,
    steps: int | str = 2,
    center: bool = False,
    clusters: Any = None,
    lags: int | str | None = None,
    covariance: str = "updated",
    mesh: Any = None,
) -> GMM:
    """Minimise ḡᵀWḡ, where ḡ is the mean of `moments(row, θ)`, with W = S⁻¹ after the first step.

    A minimisation that fails raises `SolveError`. Under `jit` or `vmap` the results are NaN.

    Args:
        moments: One row's moments: any pytree with at least as many entries as θ.
        data: As for `solve`.
        theta0: Where to start: any pytree.
        weight: The first step's W. By default each moment is divided by its own root mean square,
            so that the answer depends on neither their units nor `theta0`.
        steps: How many times to minimise, or "iterate" to go on until θ stops moving.
        center: Whether to take ḡ from the moments in forming their covariance S.
        clusters: As for `sandwich`: S is then clustered.
        lags: As for `sandwich`: S is then Newey and West's.
        covariance: "updated" is (DᵀS⁻¹D)⁻¹/n with S at the estimate, and "last_weight" is
            (DᵀWD)⁻¹/n. "sandwich" holds for any W, and is always used after only one step.
        mesh: A `jax.sharding.Mesh` over whose devices the rows are shared out.

    >>> both = np.array([[1.0, 2.0], [2.0, 1.0], [4.0, 5.0], [5.0, 4.0]])  # two readings each
    >>> fit = jaxroot.gmm(lambda row, mean: row - mean, both, 0.0)
    >>> print(fit.theta.round(6), fit.j_df)
    3.0 1
    """
    _check_options(data, steps, covariance)
    dependence.check_lags(lags, clusters)
    setup, objective = _set_up(moments, data, theta0, mesh)
    size, dtype = objective.equation.function.graph.outputs[0].size, setup.layout.dtype
    first = None if weight is None else given_weight(weight, size)
    groupings = read_clusters(clusters, setup, data, mesh)
    objective, start = _constant((objective, setup.theta))
    objective = replace(objective, mass=total_weight(objective.source))
    means = measure_moments(objective, start)
    lags = dependence.choose_lags(lags, objective.source, means.n)
    spare = size - start.size
    plan = _Plan(setup, objective, groupings, lags, bool(center), first, steps if spare else 1)

    end = plan.run(start, means)
    xp, n, eps = namespace(end), means.n, epsilon(start)
    S, counts = plan.spread(end.theta, end.means)
    value, slopes = end.means.value, end.means.jacobian
    efficient = inverse_root(S, eps) if spare else end.whiten
    by_sandwich = plan.steps == 1 or covariance == "sandwich"
    whiten = efficient if covariance == "updated" and not by_sandwich else end.whiten
    information = (whiten @ slopes).T @ (whiten @ slopes)
    inverse = Inverse.of(information, eps)
    if xp is np and not inverse.exists:
        refuse_singular(setup, information)
    cov = (inverse.matrix + inverse.matrix.T) / 2 / n
    if by_sandwich:
        cov = transformed(inverse.matrix @ slopes.T @ whiten.T @ whiten, S / n, eps)

    ok = end.ok & inverse.exists
    j = n * xp.sum((end.whiten @ value) ** 2)
    if not spare:
        ok &= _is_root(end, eps)
    elif plan.steps == 1:
        # What an efficient step would leave: this is χ² whatever W was.
        basis = xp.linalg.qr(efficient @ slopes, mode="complete")[0][:, start.size :]
        j = n * xp.sum((efficient @ value @ basis) ** 2)

    def result(array: Any) -> Array:
        return placed(xp.where(ok, array, np.nan), dtype)

    return GMM(
        theta=setup.layout.unflatten(result(fetched(end.theta))),
        cov=result(cov),
        n=n,
        df=xp.min(xp.array(counts)) - 1.0 if counts else None,
        n_clusters=counts,
        names=setup.names,
        correction=f"{'iterated' if plan.steps == 'iterate' else f'{plan.steps}-step'} GMM",
        lags=lags,
        j_statistic=result(j if spare else 0.0),
        j_df=spare,
        j_pvalue=result(upper_tail(j, spare, None) if spare else np.nan),
        weight=result(end.whiten.T @ end.whiten),
        steps=end.steps,
    )


class _State(NamedTuple):
    theta: Array
    means: Means  # of the moments, at θ
    whiten: Any  # the root of the W that gave θ
    steps: Any  # those that are finished: the default first one takes several rounds
    rounds: Any
    still: Any  # whether the last round left θ where it was
    ok: Any


@dataclass(frozen=True)
class _Plan:
    setup: Setup
    objective: Objective
    groupings: list[Grouping]
    lags: int | None
    center: bool
    first: Any
    steps: Any

    def run(self, start: Array, means: Means) -> _State:
        xp, size = namespace(means, self.first), len(means.value)
        most = _ROUNDS if self.steps == "iterate" else self.steps

        def settled(state: _State) -> Any:
            return (state.steps > 1) & state.still & (self.steps == "iterate")

        zero, no = xp.zeros((), np.int32), xp.zeros((), bool)
        state = _State(start, means, xp.eye(size, dtype=means.n.dtype), zero, zero, no, ~no)
        end = loop(lambda s: s.ok & (s.steps < most) & ~settled(s), self._round, state)
        finished = settled(end) | (self.steps != "iterate")
        if not is_traced(finished) and not finished:
            raise ValueError(
                f"Iterated GMM has not settled after {_ROUNDS} steps, which suggests that the "
                "moments are weak or at odds. Use steps=2, and look at the J test."
            )
        return end._replace(ok=end.ok & finished)

    def spread(self, theta: Array, means: Means) -> tuple[Any, tuple[Any, ...]]:
        """S, the covariance of √n·ḡ; and the numbers of clusters."""
        if not (self.groupings or self.lags or self.center):
            return means.scatter, ()
        objective, dtype = self.objective, theta.dtype
        identity, centre = np.eye(len(means.value), dtype=dtype), self.center * means.value
        rows = Influence(objective.equation, theta, identity, objective.mass, placed(centre, dtype))  # type: ignore[arg-type]
        if self.groupings or self.lags:
            check_order(objective.source, rows, "`clusters`" if self.groupings else "`lags`")
        if not self.groupings:
            return means.n * dependence.of_rows(objective.source, rows, self.lags), ()
        total, counts = dependence.of_clusters(objective.source, rows, self.groupings)
        return means.n * total, counts

    def _round(self, state: _State) -> _State:
        xp, eps = namespace(state), epsilon(state.theta)
        whiten = self.first
        if whiten is None:
            whiten = xp.diag(or_one(xp.diagonal(state.means.scatter)) ** -0.5)
        if self.steps != 1 and (xp is jnp or state.steps):
            efficient = inverse_root(self.spread(state.theta, state.means)[0], eps)
            whiten = xp.where(state.steps > 0, efficient, whiten)
        theta, ok = self._minimise(state.theta, whiten)
        means = measure_moments(self.objective, theta)

        # The move in standard errors, beyond what rounding θ accounts for.
        scale = or_one(xp.sqrt(xp.diagonal(means.scatter) / means.n))
        rounding = 16 * eps * xp.abs(means.jacobian) @ xp.abs(fetched(theta))
        moved = xp.abs(means.jacobian @ (fetched(theta) - fetched(state.theta)))
        still = xp.all(moved <= 10 * eps**0.55 * scale + rounding)
        one_round = self.first is not None or len(whiten) == theta.size
        done = (state.steps > 0) | one_round | still | (state.rounds >= _SCALINGS)
        whiten = whiten.astype(state.whiten.dtype)
        return _State(theta, means, whiten, state.steps + done, state.rounds + 1, still, ok)

    def _minimise(self, start: Array, whiten: Any) -> tuple[Array, Any]:
        objective, method = replace(self.objective, whiten=placed(whiten, start.dtype)), Newton()
        outcome = run_method(method, objective, start, Limits(None, None, Watch(False)))
        status, notes = fetched((outcome.status, outcome.notes))
        ok = (status == Status.CONVERGED) & (notes["definite"] > 0) & (notes["sign"] > 0)
        if not is_traced(ok) and not ok:
            if status == Status.CONVERGED:
                raise ValueError(
                    "GMM stopped at a maximum or a saddle of its objective. Try another theta0."
                )
            _report(replace(self.setup, problem=objective), method, method, outcome, throw=True)
        return placed(outcome.theta, start.dtype), ok


def _is_root(end: _State, eps: float) -> Any:
    """With no spare moments, a minimum above zero is no answer."""
    xp, (n, value, _, slopes, scatter) = namespace(end), end.means
    rounding = 256 * eps * xp.abs(slopes) @ xp.abs(fetched(end.theta))
    is_root = xp.all(xp.abs(value) <= 0.01 * xp.sqrt(xp.diagonal(scatter) / n) + rounding)
    if xp is np and not is_root:
        raise ValueError(
            "There are as many moments as parameters, but their mean is not zero at the minimum "
            "that was found. There may be no root. If there is one, try another theta0."
        )
    return is_root


def _check_options(data: Any, steps: Any, covariance: Any) -> None:
    if data is None:
        raise ValueError("`gmm` needs data.")
    if not isinstance(steps, str):
        check_count(steps, "steps")
    elif steps != "iterate":
        raise ValueError(f'`steps` must be a whole number or "iterate", not {steps!r}.')
    if covariance not in COVARIANCES:
        raise ValueError(f"`covariance` must be one of {COVARIANCES}, not {covariance!r}.")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Square(Model):
    """A stand-in with θ's shape, through which `set_up` checks the data and θ₀ as for `solve`."""

    moments: Any

    def with_loss(self, row: Any, theta: Any) -> tuple[Any, None]:
        self.moments(row, theta)
        return theta, None


def _set_up(moments: Any, data: Any, theta0: Any, mesh: Any) -> tuple[Setup, Objective]:
    if not callable(moments):
        raise TypeError(f"`moments` must be a function, not {type(moments).__name__}.")
    is_model = isinstance(moments, Model)
    setup = set_up(moments if is_model else _Square(moments), data, theta0, mesh)
    layout, schema = setup.layout, setup.data.schema

    def call(moments: Any, *args: Any) -> tuple[Array, Array]:
        leaves = jax.tree.leaves(moments(*args))
        if any(map(jnp.iscomplexobj, leaves)):
            raise TypeError("`moments` must return real numbers.")
        if (size := sum(map(np.size, leaves))) < layout.size:
            raise ValueError(f"{size} moments cannot determine {layout.size} parameters.")
        refuse_wide(size, layout.dtype, "`gmm`", "Use fewer moments.")
        return layout.flatten(leaves), jnp.zeros((), layout.dtype)

    function = trace_on_rows(setup.model if is_model else moments, schema, layout, call)
    objective = Objective(Equation(function, schema.sparse), setup.problem.source, {})
    return replace(setup, problem=objective), objective


def _constant(tree: Any) -> Any:
    """Differentiating the iterations would not give the derivative of their limit."""
    return jax.tree.map(lambda leaf: _undifferentiable(leaf) if is_traced(leaf) else leaf, tree)


@jax.custom_jvp
def _undifferentiable(value: Array) -> Array:
    return value


@_undifferentiable.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError("`gmm` works under jit and vmap, but cannot be differentiated.")
