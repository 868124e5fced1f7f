"""The entry point, its checks, and the covariance and J test at the estimate."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.checks import check_count, refuse_wide
from jaxroot.core.control import (
    Driver,
    frozen,
    in_float64,
    insist,
    known,
    on_device,
    possibly,
)
from jaxroot.core.floats import epsilon
from jaxroot.core.jacobian import Jacobian
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.groups import is_grouped
from jaxroot.equations.base import Model
from jaxroot.equations.equation import Equation
from jaxroot.equations.nuisance import Reducible
from jaxroot.equations.setup import Setup, cross_moments, set_up, trace_on_rows
from jaxroot.inference.algebra import correlations, transformed
from jaxroot.inference.clusters import read_clusters
from jaxroot.inference.dependence import Dependence
from jaxroot.inference.gmm.objective import (
    KeptMoments,
    Objective,
    given_weight,
    inverse_root,
    measure_moments,
)
from jaxroot.inference.gmm.steps import (
    Plan,
    attach_derivative,
    blaming_lone_rows,
    is_root,
    is_smooth,
    leverage_one,
)
from jaxroot.inference.influence import total_weight
from jaxroot.inference.lags import check_lags, read_lags
from jaxroot.inference.reference import upper_tail
from jaxroot.inference.result import Inference
from jaxroot.inference.root import singular

COVARIANCES = ("updated", "last_weight", "sandwich")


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
    j_df: Array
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
    data: PyTree,
    theta0: PyTree,
    *,
    weight: Array = None,
    steps: int | str = 2,
    center: bool = False,
    clusters: Any = None,
    lags: int | str | None = None,
    covariance: str = "updated",
    max_steps: int | None = None,
    mesh: Mesh | None = None,
    time: Array = None,
    groups: Array = None,
) -> GMM:
    """`jaxroot.gmm` on data as `solve` takes it. That function describes the arguments."""
    _check_options(data, steps, covariance)
    check_lags(lags, clusters, time, groups, data)
    if max_steps is not None:
        check_count(max_steps, "max_steps")
    setup, objective = _set_up(moments, data, theta0, mesh, (weight, clusters))
    size, dtype = objective.equation.function.graph.outputs[0].size, setup.layout.dtype
    first = _two_stage(setup) if weight is None else given_weight(weight, size)
    groupings = read_clusters(clusters, setup, data, mesh)
    objective = replace(objective, mass=total_weight(objective.source))
    # Differentiating the iterations would not give the derivative of their limit.
    fixed, start = frozen((objective, setup.theta))
    smooth = is_smooth(fixed, start)
    means = measure_moments(fixed, start)
    timing = read_lags(lags, time, groups, setup, data, mesh, means.n)
    spare = size - start.size
    dependence, steps = Dependence(groupings, timing), steps if spare else 1
    plan = Plan(setup, objective, dependence, bool(center), first, steps, max_steps)

    search = replace(plan, objective=fixed, first=frozen(first))
    with blaming_lone_rows(search, start, means):
        end = found = search.run(start, means)
    if objective.driver is Driver.TRACED:
        end = attach_derivative(plan, start, found)
    n, eps = end.means.n, epsilon(start)
    S, counts = plan.spread(end.theta, end.means)
    value, slopes = end.means.value, end.means.jacobian
    selection = KeptMoments.of(found.means, eps)
    selection = selection._replace(kept=selection.kept & end.kept)
    confirmed = selection.confirm(fixed, found.theta, found.means)
    by_sandwich = plan.steps == 1 or covariance == "sandwich"
    with blaming_lone_rows(search, start, means):
        efficient = inverse_root(S, selection.kept, eps) if spare else end.whiten
        whiten = efficient if covariance == "updated" and not by_sandwich else end.whiten
        information = (whiten @ slopes).T @ (whiten @ slopes)
        factored = Jacobian.of(information, eps)
        insist(factored.full_rank, lambda: singular(setup, information))
    cov = (factored.inverse + factored.inverse.T) / 2 / n
    bread = -factored.inverse @ slopes.T @ whiten.T @ whiten
    if by_sandwich:
        cov = transformed(bread, S / n, eps)
    lone = leverage_one(search, found, *frozen((S / n, bread, factored)))

    # A jump may have no size at the start.
    ok = end.ok & confirmed & factored.full_rank & smooth & is_smooth(fixed, found.theta)
    j = n * xp.sum((end.whiten @ value) ** 2)
    tested = selection.kept.sum() - start.size
    if possibly(tested == 0):
        ok &= (tested > 0) | is_root(fixed, found, selection.kept)
    if spare and plan.steps == 1:
        # What an efficient step would leave: this is χ² whatever W was.
        basis, left = xp.linalg.qr(efficient @ slopes)[0], efficient @ value
        j = n * xp.sum((left - basis @ (left @ basis)) ** 2)

    # With no test, the tail's slope at zero would be infinite.
    tail = upper_tail(xp.where(tested > 0, j, 1), xp.maximum(tested, 1), None)

    def result(array: Array) -> Array:
        return on_device(array * xp.where(ok, 1, np.nan), dtype)  # which spoils derivatives too

    timed = timing.remarks if timing else ()
    return GMM(
        theta=setup.layout.unflatten(result(in_float64(end.theta))),
        cov=result(lone.hide(cov)),
        n=n,
        df=xp.min(xp.array(counts)) - 1.0 if counts else timing and timing.df,
        n_clusters=counts,
        names=setup.names,
        correction=f"{'iterated' if plan.steps == 'iterate' else f'{plan.steps}-step'} GMM",
        lags=timing.count if timing else None,
        remarks=(*selection.remarks(), *timed, *lone.remarks(setup.names)),
        j_statistic=result(xp.where(tested > 0, j, 0)),
        j_df=tested if known(tested) is None else int(tested),
        j_pvalue=result(xp.where(tested > 0, tail, np.nan)),
        weight=result(end.whiten.T @ end.whiten),
        steps=end.steps,
    )


def _two_stage(setup: Setup) -> Array:
    """For a model with instruments, the root of the W that gives two-stage least squares."""
    if not (instruments := getattr(setup.model, "instruments", None)):
        return None

    def both(row: PyTree) -> tuple[Array, Array]:
        return (instruments(row, setup.layout.dtype),) * 2

    squares = in_float64(cross_moments(lambda _: setup.problem.source, setup.data.schema, both))
    matrix, spread = correlations(squares)
    inverse = xp.linalg.pinv(matrix, 20 * epsilon(setup.theta), hermitian=True)
    return given_weight(inverse / spread / spread[:, None], len(matrix))


def _check_options(data: PyTree, steps: Any, covariance: Any) -> None:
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
    if covariance not in COVARIANCES:
        raise ValueError(f"`covariance` must be one of {COVARIANCES}, not {covariance!r}.")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Square(Model):
    """A stand-in with θ's shape, through which `set_up` checks the data and θ₀ as for `solve`."""

    moments: Any

    def with_loss(self, row: PyTree, theta: PyTree) -> tuple[PyTree, None]:
        self.moments(row, theta)
        return theta, None


def _set_up(
    moments: Any, data: PyTree, theta0: PyTree, mesh: Mesh | None, settings: PyTree
) -> tuple[Setup, Objective]:
    if not callable(moments):
        raise TypeError(f"`moments` must be a function, not {type(moments).__name__}.")
    is_model = isinstance(moments, Model)
    setup = set_up(moments if is_model else _Square(moments), data, theta0, mesh)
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
        moments = jax.tree_util.Partial(lambda model, *args: model.moments(*args), moments)
    function = trace_on_rows(moments, schema, layout, call, unblock_gradients=True)
    source = setup.given(function, settings).problem.source
    objective = Objective(Equation(function, schema.sparse), source)
    return replace(setup, problem=objective), objective
