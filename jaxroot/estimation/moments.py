"""`gmm`, on the data that `estimate` takes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from jax.sharding import Mesh

from jaxroot.absorbed.data import Absorbed
from jaxroot.core.arrays import Array, PyTree
from jaxroot.data.precision import for_caller, precision_for
from jaxroot.data.tables.frames import column_names
from jaxroot.estimation.arrays import without_unread
from jaxroot.estimation.reading import Reading, callers_scope
from jaxroot.estimation.result import GMMEstimate
from jaxroot.inference.gmm import gmm as minimise

_NO_EFFECTS = (
    "`gmm` cannot absorb effects. Give each level a coefficient: + C(name), or dummies in X. With "
    "instruments, models.two_stage_least_squares absorbs them."
)


def gmm(
    moments: PyTree,
    data: PyTree,
    theta0: PyTree = None,
    *,
    weight: Array = None,
    steps: int | str = 2,
    center: bool = False,
    clusters: PyTree = None,
    lags: int | str | None = None,
    covariance: str = "updated",
    max_steps: int | None = None,
    mesh: Mesh | None = None,
    time: Array = None,
    groups: Array = None,
    formula: str | None = None,
    weights: Array = None,
    frequency: Array = None,
    offset: Array = None,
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
    ids = {"clusters": clusters, "groups": groups, "time": time}
    options = {"weight": weight, "steps": steps, "center": center, "lags": lags}
    options |= {"covariance": covariance, "max_steps": max_steps, "mesh": mesh}
    is_bare = all(one is None for one in (formula, missing, *roles.values()))
    missing, scope = missing or ("raise" if formula is None else "drop"), callers_scope()
    with precision_for(data, formula):
        if formula is None:
            data = without_unread(moments, data, theta0, roles | ids, is_grouped=False)
        if is_bare and not _has_names(ids.values(), data):
            fit = GMMEstimate(**vars(minimise(moments, data, theta0, **ids, **options)))
        else:
            given = moments, data, formula, roles | ids, missing, lags, mesh, scope
            fit = _fit(Reading.of(*given, may_group=False), theta0, options)
    return for_caller(fit)


def _fit(reading: Reading, theta0: PyTree, options: Mapping[str, PyTree]) -> GMMEstimate:
    if reading.formula and reading.formula.effects:
        raise ValueError(_NO_EFFECTS)
    sample, start = reading.sample, reading.start(theta0)
    with reading.counting_rows():
        found = minimise(sample.H, sample.prepared(), start, **sample.ids, **options)
    found = replace(found, names=reading.names(found.names, theta0))
    fitted = reading.fitted(reading.predictor(found.theta, found.names), found.remarks)
    return GMMEstimate(**vars(found), _fitted=fitted)


def _has_names(ids: Iterable[PyTree], data: PyTree) -> bool:
    columns = list(data) if isinstance(data, dict) else column_names(data) or ()
    ways = (way for one in ids for way in (one[:6] if isinstance(one, list | tuple) else [one]))
    return any(isinstance(way, str) and way in columns for way in ways)
