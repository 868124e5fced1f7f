"""`estimate`, `gmm` and `lasso_path`: from a table or arrays to a result."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxroot.absorbed.data import Absorbed
from jaxroot.core.arrays import PyTree
from jaxroot.core.control import known
from jaxroot.data.precision import for_caller, precision_for, with_x64
from jaxroot.data.stream import Stream
from jaxroot.data.tables.frames import column_names
from jaxroot.equations.model import as_model
from jaxroot.estimation.arrays import ArraySample
from jaxroot.estimation.fitted import Fitted
from jaxroot.estimation.fitting import fit_with_errors
from jaxroot.estimation.omitting import T, omitting, with_omitted
from jaxroot.estimation.reading import Reading, Request, callers_scope
from jaxroot.estimation.reports import with_reports
from jaxroot.estimation.result import Estimate, GMMEstimate
from jaxroot.estimation.sample import Annotated, Assembly, MissingRows, NameOrArray, Sample
from jaxroot.estimation.solved import Minimised
from jaxroot.inference.clusters import Clusters
from jaxroot.inference.gmm import GMM
from jaxroot.inference.gmm import gmm as minimise
from jaxroot.inference.sandwich import check_options, sandwich
from jaxroot.methods.base import Method
from jaxroot.solving import lasso_path as path

_NO_EFFECTS = (
    "`gmm` cannot absorb effects. Give each level a coefficient: + C(name), or dummies in X. With "
    "instruments, models.two_stage_least_squares absorbs them."
)


def estimate(
    H: PyTree,
    data: PyTree,
    theta0: PyTree = None,
    *,
    formula: str | None = None,
    weights: NameOrArray | None = None,
    frequency: NameOrArray | None = None,
    offset: NameOrArray | None = None,
    groups: NameOrArray | None = None,
    strata: NameOrArray | None = None,
    time: NameOrArray | None = None,
    missing: str = "drop",
    method: Method | None = None,
    tol: float | None = None,
    trials: NameOrArray | None = None,
    treatment: NameOrArray | None = None,
    observed: NameOrArray | None = None,
    bounds: tuple[PyTree, PyTree] | None = None,
    **covariance: PyTree,
) -> Estimate:
    """Solve, check the root and find its covariance, for a result that prints as a table.

    An argument with a value for each row, such as `weights` or `clusters`, takes a column's name
    or an array. `clusters` also takes a list of them.

    A formula is fitted in float64, and arrays at their own precision, whatever JAX's x64 flag says.
    With the flag off, float64 results are NumPy arrays. Under `jit`, `vmap` or `grad` it decides.

    Args:
        H: One row's equation, or a built-in model. With a formula, a row is (x, y), followed by
            the instruments z and by the offset if there are any.
        data: With a formula, a pandas, polars or Arrow table, or a `Stream` of them. Otherwise,
            whatever `solve` takes. A `Survey`, `CrossFitted` or `Predicted` table serves for a
            formula, or for an H that reads `row["name"]`.
        theta0: Where to start. With a formula, by default a zero for each column of the design.
        formula: Such as "y ~ age + I(age**2) + C(region)", or "y ~ w + [x ~ z]" for instruments.
            "y ~ x | firm + year" absorbs effects, and "Surv(time, event) ~ x" is for survival
            times. It decides whether there is an intercept.
        weights: Sampling weights.
        frequency: How many observations each row stands for.
        offset: A term of the linear predictor whose coefficient is 1.
        groups: Each row's unit, for `lags`. Without `lags`, H sees a group at a time, as `Grouped`
            describes and as `models.gee` and `models.conditional_logistic` need.
        strata: For a Cox model, which then has a baseline hazard for each.
        time: Each row's period, for `lags` or `models.gee`.
        missing: "drop" to leave out the rows that lack a value, or "raise" to refuse them.
        method: As for `solve`.
        tol: As for `solve`.
        trials: For a logistic or binomial model, the trials whose successes the outcome counts.
        treatment: For a treatment effect, 1 in the treated rows and 0 in the others.
        observed: For a treatment effect, 0 in the rows whose outcome is censored.
        bounds: As for `solve`. With a formula, each side may also be a dict by parameters' names.
        **covariance: For `sandwich`: `correction`, `clusters`, `lags` and so on. Here the
            `correction` is by default "auto", which allows for leverage and for few clusters.

    >>> table = {"dose": [1, 2, 3, 4, 5], "response": [3.1, 4.9, None, 9.1, 10.9]}
    >>> fit = jaxroot.estimate(jaxroot.models.least_squares(), table, formula="response ~ dose")
    >>> print(fit.theta.round(2), fit.dropped, fit.predict({"dose": [6]}).round(2))
    [1.06 1.98] [2] [12.94]
    """
    if isinstance(H, str) or isinstance(theta0, str):
        raise TypeError('A formula is given by keyword: estimate(model, data, formula="y ~ x").')
    H = as_model(H)
    # `cluster_adjust` is a factor on the plain formula.
    covariance.setdefault(
        "correction", "auto" if covariance.get("cluster_adjust") is None else "HC0"
    )
    _check_covariance(covariance)
    roles = {"weights": weights, "frequency": frequency, "offset": offset, "trials": trials}
    roles |= {"clusters": covariance.pop("clusters", None), "groups": groups, "time": time}
    roles |= {"strata": strata, "treatment": treatment, "observed": observed}
    mesh, lags = covariance.get("mesh"), covariance.get("lags")
    request = Request(H, data, theta0, formula, roles, missing, lags, mesh, callers_scope())
    fitter = functools.partial(fit_with_errors, method, tol, bounds, covariance)
    is_designed = isinstance(data, Annotated) or H.has_formulas or H.has_learners
    with with_x64() if is_designed else precision_for(data, formula):
        if is_designed:
            fit = _designed(request, fitter, covariance)
        else:
            fit = omitting(fitter, request.without_unread().read())
        if isinstance(data, Stream) or not H.is_built_in:
            fit._fit.complete()  # now, since the files, or what H closes over, may change
        fit = with_omitted(fit)
    return for_caller(fit)


def gmm(
    moments: Callable[..., PyTree],
    data: PyTree,
    theta0: PyTree = None,
    *,
    weight: ArrayLike | None = None,
    steps: int | str = 2,
    center: bool = False,
    clusters: Clusters = None,
    lags: int | str | None = None,
    covariance: str = "updated",
    max_steps: int | None = None,
    mesh: Mesh | None = None,
    time: NameOrArray | None = None,
    groups: NameOrArray | None = None,
    formula: str | None = None,
    weights: NameOrArray | None = None,
    frequency: NameOrArray | None = None,
    offset: NameOrArray | None = None,
    missing: str | None = None,
) -> GMMEstimate:
    """Minimise ḡᵀWḡ, where ḡ is the mean of `moments(row, θ)`, with W = S⁻¹ after the first step.

    A minimisation that fails raises `SolveError`. Under `jit` or `vmap` the results are NaN.
    They can be differentiated with respect to the data, `weight`, and what `moments` closes over.

    Args:
        moments: One row's moments: any pytree with at least as many entries as θ.
        data: As for `estimate`.
        theta0: Where to start: any pytree. With a formula, by default zeros.
        weight: The first step's W. By default each moment is divided by its own root mean square,
            so that the answer depends on neither their units nor `theta0`. For least squares with
            instruments, the moments are z·(y − x·θ), and the first step is two-stage least squares.
        steps: How many times to minimise, or "iterate" to go on until θ stops moving.
        center: Whether to take ḡ from the moments in forming their covariance S.
        clusters: As for `sandwich`: S is then clustered.
        lags: As for `sandwich`: S is then Newey and West's.
        covariance: "updated" is (DᵀS⁻¹D)⁻¹/n with S at the estimate, and "last_weight" is
            (DᵀWD)⁻¹/n. "sandwich" holds for any W, and is always used after only one step.
        max_steps: The most Newton steps in each minimisation.
        mesh: A `jax.sharding.Mesh` over whose devices the rows are shared out.
        time: For `lags`, as in `sandwich`.
        groups: For `lags`, as in `sandwich`.
        formula: As for `estimate`. With instruments, a row is (x, y, z).
        weights: Sampling weights. These, and the ids above, may be names of columns.
        frequency: How many observations each row stands for.
        offset: The last part of each row.
        missing: "drop" or "raise". By default, rows are dropped only if there is a formula.

    >>> both = np.array([[1.0, 2.0], [2.0, 1.0], [4.0, 5.0], [5.0, 4.0]])  # two readings each
    >>> fit = jaxroot.gmm(lambda row, mean: row - mean, both, 0.0)
    >>> print(fit.theta.round(6), fit.j_df)
    3.0 1
    """
    if isinstance(data, Absorbed):
        raise TypeError(_NO_EFFECTS)
    roles = {"weights": weights, "frequency": frequency, "offset": offset}
    ids: dict[str, PyTree] = {"clusters": clusters, "groups": groups, "time": time}
    options: dict[str, PyTree] = {"weight": weight, "steps": steps, "center": center, "lags": lags}
    options |= {"covariance": covariance, "max_steps": max_steps, "mesh": mesh}
    is_bare = all(one is None for one in (formula, missing, *roles.values()))
    is_designed = isinstance(data, Annotated)
    missing = missing or ("raise" if formula is None and not is_designed else "drop")
    given = formula, roles | ids, missing, lags, mesh, callers_scope()
    request = Request(moments, data, theta0, *given, may_group=False)
    fitter = functools.partial(_gmm, moments, options)
    with with_x64() if is_designed else precision_for(data, formula):
        if is_designed:
            fit = _designed(request, fitter, {})
        elif is_bare and not _has_names(ids.values(), data):
            data = request.without_unread().table
            found = minimise(moments, data, theta0, **ids, **options)
            # The rows are not copied. A later use checks that θ is still their minimum.
            sample = ArraySample(None, data, ids, Assembly(()), MissingRows(False), False)
            fit = _minimised(found, None, sample, moments, options)
        else:
            fit = omitting(fitter, request.without_unread().read())
        fit = with_omitted(fit)
    return for_caller(fit)


def lasso_path(
    model: PyTree,
    data: PyTree,
    l1: int | Sequence[float] = 50,
    *,
    ratio: float | None = None,
    folds: int | NameOrArray | None = None,
    seed: int = 0,
    bounds: PyTree = None,
    tol: float = 1e-4,
    mesh: Mesh | None = None,
    formula: str | None = None,
    weights: NameOrArray | None = None,
    frequency: NameOrArray | None = None,
    offset: NameOrArray | None = None,
    groups: NameOrArray | None = None,
    strata: NameOrArray | None = None,
    missing: str | None = None,
) -> path.LassoPath:
    """Fit a built-in regression under each of many l1 penalties. Its `l2` is the same for all.

    `formula`, `weights`, `frequency`, `offset`, `groups` and `strata` are as for `estimate`.

    Args:
        model: A regression with a loss, and with no `l1` of its own.
        data: As for `estimate`.
        l1: The penalties; or how many, evenly spaced in logs from the least that keeps no slope.
        ratio: The last of those over the first. By default 0.001, or 0.01 with fewer rows than
            parameters.
        folds: To cross-validate, a number of random folds; or each row's fold, or their column.
        seed: For the random folds.
        bounds: As for `estimate`.
        tol: The largest residual to accept, in standard errors.
        mesh: A `jax.sharding.Mesh` over whose devices the rows are shared out.
        missing: "drop" or "raise". By default, rows are dropped only if there is a formula.

    >>> X, y = np.array([[1.0, 0.0], [0.0, 1.0]]), np.array([4.0, 1.0])
    >>> path = jaxroot.lasso_path(jaxroot.models.least_squares(), (X, y), [1.0, 0.25])
    >>> print(path.thetas.toarray().round(6))
    [[2.  0. ]
     [3.5 0.5]]
    """
    roles = {"weights": weights, "frequency": frequency, "offset": offset}
    roles |= {"groups": groups, "strata": strata}
    options: dict[str, PyTree] = {"ratio": ratio, "seed": seed, "tol": tol, "mesh": mesh}
    if groups is not None and "groups" not in as_model(model).needs:
        raise ValueError("This model takes no `groups`. To hold out whole groups, use `folds`.")
    with precision_for(data, formula):
        if all(one is None for one in (formula, missing, *roles.values())):
            return path.lasso_path(model, data, l1, folds=folds, bounds=bounds, **options)

        # As clusters do, the rows' folds go with the rows that are dropped, and with their groups.
        roles["clusters"] = folds if isinstance(folds, str) or np.ndim(folds) else None
        missing = missing or ("raise" if formula is None else "drop")
        scope = callers_scope()
        reading = Request(model, data, None, formula, roles, missing, None, mesh, scope).read()
        sample, folds = reading.sample, reading.sample.ids.get("clusters", folds)
        folds = folds[0] if isinstance(folds, tuple) and len(folds) == 1 else folds
        with reading.counting_rows():
            rows = sample.prepared()
            bounds = reading.bounds(bounds, rows, mesh)
            found = path.lasso_path(sample.H, rows, l1, folds=folds, bounds=bounds, **options)
    return replace(found, names=reading.names(found.names), _notes=sample.missing_rows.notes)


def _check_covariance(options: Mapping[str, PyTree]) -> None:
    """Before the solve, which may be long."""
    taken = inspect.signature(sandwich).parameters
    for name in options:
        if name not in taken or taken[name].kind is not inspect.Parameter.KEYWORD_ONLY:
            takes = ", ".join(list(taken)[3:])
            raise TypeError(f"`estimate` has no argument `{name}`. Its covariance takes {takes}.")
    checked = "correction", "clusters", "lags", "cluster_adjust"
    check_options(*(options.get(name, taken[name].default) for name in checked))


def _designed(request: Request, fit: Callable[[Reading], T], covariance: dict[str, PyTree]) -> T:
    from jaxroot.estimation.designs.request import Designed  # which imports pandas and formulaic

    return Designed.of(request).fitted(functools.partial(omitting, fit), covariance)


def _gmm(moments: PyTree, options: Mapping[str, PyTree], reading: Reading) -> GMMEstimate:
    if reading.formula and reading.formula.effects:
        raise ValueError(_NO_EFFECTS)
    sample = reading.sample
    moments = sample.H if sample.H.is_built_in else moments
    with reading.counting_rows():
        found = minimise(moments, sample.prepared(), reading.start, **sample.ids, **options)
    found = replace(sample.renumbered(found), names=reading.names(found.names))
    fitted = reading.fitted(reading.predictor(found.theta, found.names))
    return _minimised(found, fitted, fitted.sample, moments, options)


def _minimised(
    found: GMM,
    fitted: Fitted | None,
    sample: Sample | None,
    moments: PyTree,
    options: Mapping[str, PyTree],
) -> GMMEstimate:
    if sample and known(found):
        root, weight = for_caller((found.theta, found.weight))
        solved = Minimised(sample, root, {**options, "mesh": None}, moments, weight)
        fitted = with_reports(fitted or Fitted(), solved, found, found.names, None)
    return GMMEstimate(**vars(found), _fitted=fitted)


def _has_names(ids: Iterable[PyTree], data: PyTree) -> bool:
    columns = list(data) if isinstance(data, dict) else column_names(data) or ()
    ways = (way for one in ids for way in (one[:6] if isinstance(one, list | tuple) else [one]))
    return any(isinstance(way, str) and way in columns for way in ways)
