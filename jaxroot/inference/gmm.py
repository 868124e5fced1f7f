"""The generalised method of moments: the entry point, and the covariance and J test at its end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, Flag, PyTree, epsilon, xp
from jaxroot.core.checks import check_choice, check_count, refuse_wide
from jaxroot.core.control import Driver, frozen, in_float64, insist, on_device, when
from jaxroot.core.matrices import Jacobian
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.groups import is_grouped
from jaxroot.equations.base import Model
from jaxroot.equations.equation import Equation, Means
from jaxroot.equations.jumps.indicators import indicators_of
from jaxroot.equations.jumps.probing import jumping, jumps_anywhere
from jaxroot.equations.names import listed
from jaxroot.equations.nuisance import Reducible
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup, cross_moments, set_up, trace_on_rows
from jaxroot.inference.algebra import correlations, transformed
from jaxroot.inference.clusters import Clusters, Grouping
from jaxroot.inference.dependence import check_lags, read_dependence, read_lags
from jaxroot.inference.leverage import Leverage, LeverageOne, is_suspect, search
from jaxroot.inference.reference import upper_tail
from jaxroot.inference.remarks import Remarks
from jaxroot.inference.result import Inference
from jaxroot.inference.root import singular
from jaxroot.inference.weighting import (
    KeptMoments,
    Moments,
    Plan,
    given_weight,
    inverse_root,
)
from jaxroot.solving.nearness import centred_residual, judge, margin
from jaxroot.solving.solution import SolveError

_ROOT = 0.01  # the largest residual of a just-identified estimate


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class GMM(Inference):
    """An `Inference` with Hansen's test that all the moments are zero.

    Attributes:
        j_statistic: n·ḡᵀWḡ at the estimate.
        j_df: The number of independent moments less the number of parameters.
        j_pvalue: From χ²(j_df). NaN with no spare moments, since nothing is then tested.
        weight: The last step's W.
        steps: The number of steps taken.
    """

    j_statistic: Array
    j_df: Array | int
    j_pvalue: Array
    weight: Array
    steps: Array

    def _notes(self) -> Remarks:
        if not self.j_df:
            return Remarks(["Just identified: there is no J test."]) + super()._notes()
        test = f"J = {self.j_statistic:.4g} with {self.j_df} degrees of freedom"
        return Remarks.on("statistic", f"{test}, p = {self.j_pvalue:.3g}.") + super()._notes()


@precisely
def gmm(
    moments: Callable[..., PyTree],
    data: PyTree,
    theta0: PyTree,
    *,
    weight: ArrayLike | None,
    steps: int | Literal["iterate"],
    center: bool,
    lags: int | str | None,
    covariance: str,
    max_steps: int | None,
    mesh: Mesh | None,
    clusters: Clusters = None,
    time: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> GMM:
    """`jaxroot.gmm` on data as `solve` takes it. That function describes the arguments."""
    _check_options(data, steps, covariance, max_steps)
    check_lags(lags, clusters, time, groups, data)
    setup, size = set_up_moments(moments, data, theta0, mesh, (weight, clusters))
    first = _two_stage(setup) if weight is None else given_weight(weight, size)
    dependence = read_dependence(clusters, setup, data, mesh)
    is_smooth = _is_smooth(setup, setup.theta)
    start = Moments.at(setup.problem, frozen(setup.theta))
    dependence = read_lags(lags, time, groups, setup, data, mesh, start.means.n) or dependence
    steps = steps if size > setup.theta.size else 1
    plan = Plan(setup, dependence, bool(center), first, steps, max_steps)
    try:
        return _estimate(plan, start, "sandwich" if steps == 1 else covariance, is_smooth)
    except (ValueError, SolveError) as error:
        _blame_a_lone_unit(plan, start, error)
        raise


def _estimate(plan: Plan, start: Moments, covariance: str, ok: Flag) -> GMM:
    setup, dependence, end = plan.setup, plan.dependence, plan.run(start)
    (theta, means, _), (S, counts) = end.at, plan.spread(end.at)
    n, value, slopes, eps = means.n, means.value, means.jacobian, epsilon(theta)
    selection = KeptMoments.of(fixed := frozen(end.at))
    selection = selection._replace(kept=selection.kept & end.kept)
    ok &= end.ok & selection.confirm(frozen(setup.problem), fixed)
    has_spare = len(value) > theta.size
    efficient = inverse_root(S, selection.kept, eps) if has_spare else end.whiten
    whiten = efficient if covariance == "updated" else end.whiten

    information = (whiten @ slopes).T @ (whiten @ slopes)  # DᵀWD
    factored = Jacobian.of(information, eps)
    ok &= insist(factored.full_rank, lambda: singular(setup, information))
    bread = -factored.inverse @ slopes.T @ whiten.T @ whiten
    cov = (factored.inverse + factored.inverse.T) / 2 / n
    cov = transformed(bread, S / n, eps) if covariance == "sandwich" else cov

    ways, rounding = dependence.units, 128 * eps * xp.abs(slopes) @ xp.abs(in_float64(theta))
    suspect = is_suspect(ways[0], S / n, end.at.influence(setup.problem), means, rounding)
    lone = _lone(setup, fixed, bread, factored, ways, suspect | (len(ways) > 1))
    tested: Array | int = selection.kept.sum() - theta.size
    ok &= _is_smooth(setup, theta)  # a jump may have no size at the start
    ok &= when(tested == 0, lambda: _is_root(setup, fixed, selection.kept), np.True_)
    left = end.whiten @ value
    if has_spare and plan.steps == 1:
        # What an efficient step would leave: this is χ² whatever W was.
        basis, left = xp.linalg.qr(efficient @ slopes)[0], efficient @ value
        left = left - basis @ (left @ basis)
    j = n * left @ left
    # With no test, the tail's slope at zero would be infinite.
    tail = upper_tail(xp.where(tested > 0, j, 1), xp.maximum(tested, 1), None)

    def result(array: Array) -> Array:
        return on_device(array * xp.where(ok, 1, np.nan), theta.dtype)  # derivatives are spoilt too

    lags, remarks = dependence.lags, dependence.remarks
    if setup.problem.driver is Driver.HOST:  # where values can be looked at
        tested = int(tested)
        remarks = selection.remarks() + remarks + lone.remarks(setup.names, ways)
    return GMM(
        theta=setup.layout.unflatten(result(in_float64(theta))),
        cov=result(lone.hide(cov)),
        n=n,
        df=dependence.df(counts),
        n_clusters=counts,
        names=setup.names,
        correction=f"{'iterated' if plan.steps == 'iterate' else f'{plan.steps}-step'} GMM",
        lags=lags.count if lags else None,
        remarks=remarks,
        j_statistic=result(xp.where(tested > 0, j, 0)),
        j_df=tested,
        j_pvalue=result(xp.where(tested > 0, tail, np.nan)),
        weight=result(end.whiten.T @ end.whiten),
        steps=end.steps,
    )


def _lone(
    setup: Setup,
    at: Moments,
    bread: Array,
    information: Jacobian,
    ways: Sequence[Grouping | None],
    suspect: Array = np.True_,
) -> LeverageOne:
    """Which parameters rest on a single row or cluster."""
    leverage = Leverage.of(at.influence(setup.problem, bread), information, information.inverse)
    return search(ways, [suspect] * len(ways), lambda *_, **__: leverage, np.eye(len(bread)))


def _blame_a_lone_unit(plan: Plan, start: Moments, error: Exception) -> None:
    """A row that has a parameter to itself fits it exactly, and then gets an unbounded weight."""
    setup, ways, whiten = plan.setup, [None, *filter(None, plan.dependence.units)], start.scaling()
    slopes = whiten @ start.means.jacobian
    if setup.problem.driver is Driver.TRACED or not setup.problem.source.rows:
        return
    information = Jacobian.of(slopes.T @ slopes, epsilon(start.theta))
    if information.full_rank and len(slopes) > start.theta.size:
        lone = _lone(setup, start, -information.inverse @ slopes.T @ whiten, information, ways)
        if lone.blame >= 0:
            raise ValueError(
                f"{lone.culprit(ways)} alone determines {listed(setup.names, 1.0 * lone.touched)}, "
                "as with a dummy that nothing else has. It is fitted exactly, so a moment has no "
                "variance to weight it by. Drop it together with that parameter and moment."
            ) from error


def _is_smooth(setup: Setup, theta: Array) -> Flag:
    """Autodiff sees no jump, so would give the wrong D."""
    indicators, given = indicators_of(setup.problem.equation), frozen((setup.problem, theta))
    jumps = jumping(*given).any() if indicators.steps else np.False_
    jumps |= indicators.hidden and jumps_anywhere(*given)
    message = (
        "The moments jump as θ moves, and `gmm` needs their derivative. Replace each step with a "
        "sigmoid; or keep as many moments as parameters, and use `solve` and `sandwich`, which "
        "allow jumps."
    )
    return insist(~jumps, lambda: ValueError(message))


def _is_root(setup: Setup, at: Moments, kept: Array) -> Flag:
    """With no spare moments, a minimum above zero is no answer."""
    some, (n, value, _, slopes, meat) = xp.argsort(~kept, stable=True)[: at.theta.size], at.means
    means = Means(n, value[some], None, slopes[some], meat[some][:, some])
    check = judge(setup.problem, means, at.theta, at.theta)
    message = (
        "There are as many moments as parameters, but their mean is not zero at the minimum that "
        "was found. There may be no root. If there is one, try another theta0."
    )
    is_near = centred_residual(check, means.value) <= _ROOT
    return insist(is_near | (abs(means.value) <= margin(check)).all(), lambda: ValueError(message))


def _two_stage(setup: Setup) -> Array | None:
    """For a model with instruments, the root of the W that gives two-stage least squares."""
    if not (instruments := getattr(setup.model, "instruments", None)):
        return None

    def both(row: PyTree) -> tuple[Array, Array]:
        return (instruments(row, setup.layout.dtype),) * 2

    squares = in_float64(cross_moments(lambda _: setup.problem.source, setup.data.schema, both))
    matrix, spread = correlations(squares)
    inverse = xp.linalg.pinv(matrix, 20 * epsilon(setup.theta), hermitian=True)
    return given_weight(inverse / spread / spread[:, None], len(matrix))


def _check_options(data: PyTree, steps: int | str, covariance: str, max_steps: int | None) -> None:
    if data is None:
        raise ValueError("`gmm` needs data.")
    if is_grouped(data) or isinstance(data, Reducible):
        raise TypeError(
            "`gmm` takes rows, not Grouped or Absorbed data. For dependence within groups, give "
            "`clusters=`; for effects, give each level a dummy."
        )
    if not isinstance(steps, str):
        check_count(steps, "steps")
    elif steps != "iterate":
        raise ValueError(f'`steps` must be a whole number or "iterate", not {steps!r}.')
    check_choice(covariance, "covariance", ("updated", "last_weight", "sandwich"))
    if max_steps is not None:
        check_count(max_steps, "max_steps")


def _square(moments: Callable[..., PyTree], row: PyTree, theta: PyTree) -> PyTree:
    """A stand-in with θ's shape, through which `set_up` checks the data and θ₀ as for `solve`."""
    moments(row, theta)
    return theta


def set_up_moments(
    moments: Any, data: PyTree, theta0: PyTree, mesh: Mesh | None = None, settings: PyTree = ()
) -> tuple[Setup, int]:
    """With the moments for its equation; and their number."""
    if not callable(moments):
        raise TypeError(f"`moments` must be a function, not {type(moments).__name__}.")
    is_model = isinstance(moments, Model)
    setup = set_up(moments if is_model else Partial(_square, moments), data, theta0, mesh)
    layout, schema = setup.layout, setup.data.schema

    def call(moments: Any, *args: PyTree) -> tuple[Array, Array]:
        leaves = jax.tree.leaves(moments(*args))
        if any(map(jnp.iscomplexobj, leaves)):
            raise TypeError("`moments` must return real numbers.")
        if (size := sum(map(np.size, leaves))) < layout.size:
            raise ValueError(f"{size} moments cannot determine {layout.size} parameters.")
        refuse_wide(size, layout.dtype, "`gmm`", "Use fewer moments.")
        return layout.flatten(leaves), jnp.zeros((), layout.dtype)

    moments = setup.model if is_model else moments
    if is_model and hasattr(moments, "instruments"):
        moments = Partial(lambda model, *args: model.moments(*args), moments)
    function = trace_on_rows(moments, schema, layout, call, unblock_gradients=True)
    source = setup.given(function, settings).problem.source
    problem = Problem(Equation(function, schema.sparse), source)
    return replace(setup, problem=problem), function.graph.outputs[0].size
