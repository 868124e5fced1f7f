"""Generalised estimating equations: Σ DᵀV⁻¹(y − μ) = 0 over groups, with a working correlation."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax.tree_util import Partial

from jaxroot.core.arrays import Array, PyTree, Scalar, xp
from jaxroot.core.checks import RowError, check_choice
from jaxroot.core.control import as_numbers, frozen, in_float64, known, select
from jaxroot.core.pytrees import Layout, settings, static
from jaxroot.data.groups import Groups
from jaxroot.equations.base import Model, RowFunction, Structure
from jaxroot.equations.estimable import MeanForm
from jaxroot.models import families
from jaxroot.models.checks import average
from jaxroot.models.generalised import GLM, glm
from jaxroot.models.grouped import OnGroups, parts_of

_MOST_TIMES = 30  # for which an unstructured correlation has 435 parameters
_NEARLY_SINGULAR = 0.02  # an eigenvalue of R, at which a search that failed was stopped by it


# The least that 1 + (m − 1)α is taken to be. A slightly negative α would make it zero for some m.
_FLOOR = 0.1


class Correlation:
    """R(α) among the rows of a group: independence, and what the others override.

    `waves` ranks each row's time, or is None. Residuals are zero in a group's padding.
    """

    def __init__(self, waves: Array | None, mask: Array, count: int) -> None:
        self.waves, self.mask, self.count = waves, mask, count

    @staticmethod
    def names(times: Sequence[str]) -> tuple[str, ...]:
        return ()

    @staticmethod
    def least_eigenvalue(alpha: np.ndarray) -> float:
        """Of R for a pair of rows, or for all the times if those are few."""
        return 1 - np.abs(alpha).max()

    def solve(self, alpha: Array, residuals: Array) -> Array:
        """R⁻¹r, up to a factor that all groups share. NaN unless R is positive definite."""
        return residuals

    def moments(self, alpha: Array, residuals: Array, scale: Array) -> Array:
        """Σ (rⱼrₖ − scale·Rⱼₖ) over the pairs of rows that each α is estimated from."""
        raise NotImplementedError


class Exchangeable(Correlation):
    @staticmethod
    def names(times: Sequence[str]) -> tuple[str, ...]:
        return ("correlation",)

    def solve(self, alpha: Array, residuals: Array) -> Array:
        size = self.mask.sum(dtype=alpha.dtype)
        mean = residuals.sum() / size
        inflation = jnp.maximum(1 + (size - 1) * alpha, _FLOOR)
        return residuals - mean + mean * jnp.sqrt(1 - alpha) ** 2 / inflation

    def moments(self, alpha: Array, residuals: Array, scale: Array) -> Array:
        size = self.mask.sum(dtype=alpha.dtype)
        products = residuals.sum() ** 2 - jnp.sum(residuals**2)
        return (products - size * (size - 1) * scale * alpha) / 2


class Autoregressive(Exchangeable):
    """Rⱼₖ is α to the power of the distance in waves, and α comes from neighbouring rows."""

    def solve(self, alpha: Array, residuals: Array) -> Array:
        order, link = self._links(alpha)
        ordered = residuals[order]
        precision = jnp.sqrt(1 - alpha**2) ** 2 / (1 - link**2)
        shocks = (ordered - link * jnp.roll(ordered, 1)) * precision
        found = shocks - jnp.roll(link * shocks, -1)
        return found if isinstance(order, slice) else found[jnp.argsort(order)]

    def moments(self, alpha: Array, residuals: Array, scale: Array) -> Array:
        order, link = self._links(alpha)
        return residuals[order][1:] @ residuals[order][:-1] - scale * link.sum()

    def _links(self, alpha: Array) -> tuple[Array | slice, Array]:
        """The rows in order of time, and the correlation of each with the one before."""
        follows = self.mask.at[0].set(False)
        if self.waves is None:
            return slice(None), follows * alpha
        order = jnp.lexsort((self.waves, ~self.mask))
        gaps = jnp.where(follows, self.waves[order] - jnp.roll(self.waves[order], 1), 1)
        return order, follows * jnp.where(gaps > 0, alpha**gaps, jnp.nan)


class Unstructured(Correlation):
    @staticmethod
    def names(times: Sequence[str]) -> tuple[str, ...]:
        return tuple(f"correlation[{j}, {k}]" for j, k in itertools.combinations(times, 2))

    @staticmethod
    def least_eigenvalue(alpha: np.ndarray) -> float:
        count = (math.isqrt(8 * len(alpha) + 1) + 1) // 2
        return np.linalg.eigvalsh(np.append(np.nan_to_num(alpha), 1)[_places(count)])[0]

    def solve(self, alpha: Array, residuals: Array) -> Array:
        at = self._indicators(alpha)
        whole = jnp.append(alpha, 1)[_places(self.count)]
        own = at @ whole @ at.T + jnp.diag(~self.mask)
        return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(own), True), residuals)

    def moments(self, alpha: Array, residuals: Array, scale: Array) -> Array:
        at, (j, k) = self._indicators(alpha), np.triu_indices(self.count, 1)
        by_time, seen = residuals @ at, at.sum(axis=0)
        return by_time[j] * by_time[k] - seen[j] * seen[k] * scale * alpha

    def _indicators(self, like: Array) -> Array:
        waves = jnp.arange(len(self.mask)) if self.waves is None else self.waves
        return ((waves[:, None] == jnp.arange(self.count)) & self.mask[:, None]).astype(like.dtype)


def _places(count: int) -> np.ndarray:
    """Where each entry of R is in α, with a 1 appended."""
    places, upper = np.full((count, count), count * (count - 1) // 2), np.triu_indices(count, 1)
    places[upper] = places.T[upper] = np.arange(len(upper[0]))
    return places


CORRELATIONS: dict[str, type[Correlation]] = {
    "independence": Correlation,
    "exchangeable": Exchangeable,
    "ar1": Autoregressive,
    "unstructured": Unstructured,
}


@settings
@dataclass(frozen=True)
class GEE(OnGroups):
    """θ is β, then the correlations, and then the scale. Under independence it is β alone."""

    rows: GLM  # for its family and link
    correlation: str = static("exchangeable")
    times: Array | None = None  # all the different times, in order
    time_names: tuple[str, ...] = static(())  # where each pair has a parameter
    anchor: Array | None = None  # the θ at which D and V are held, if `held`
    centre: Scalar = 0  # is taken from x in the slopes' equations, which moves no root
    held: Scalar = 0
    starting: Scalar = 0  # whether R is taken to be I. As numbers, these flags share one program.

    takes = "groups", "time"

    @property
    def link(self) -> str:  # type: ignore[override]
        return self.rows.link

    def with_loss(self, group: PyTree, theta: Array) -> tuple[Array, None]:
        (X, y, offset, time), mask = parts_of(group)
        working = theta if self.anchor is None else jnp.where(self.held, self.anchor, theta)
        size, working = X.shape[1] + self.intercept, working.astype(theta.dtype)
        errors, spread, _ = self._errors(X, y, offset, theta[:size])
        _, held_spread, slope = self._errors(X, y, offset, working[:size])
        R, alpha = self._among(time, mask), jnp.where(self.starting, 0, working[size:-1])
        score = mask * slope * R.solve(alpha, mask * errors / held_spread)
        value = [score.sum(keepdims=True)] * self.intercept + [score @ (X - self.centre)]
        if len(theta) > size:
            pearson, count, scale = mask * errors / spread, mask.sum(dtype=theta.dtype), theta[-1:]
            squares = jnp.sum(pearson**2)
            # A start of zeros has no scale, without which α would have no slope.
            own = jnp.where(self.starting, squares / count, scale)
            value += [R.moments(theta[size:-1], pearson, own), squares - count * scale]
        return jnp.concatenate(value), None

    def check(self, y: Array, whole: bool) -> None:
        self.rows.check(y, whole)

    def arranged(self, rows: PyTree, groups: Groups) -> Model:
        X, y, _, time = parts_of((rows, groups.codes))[0]
        self.check_groups(y, groups)
        if self.correlation != "independence" and groups.sizes.max() < 2:
            raise ValueError('Every group has one row, so use correlation="independence".')
        model, sizes = self, groups.sizes
        if time is not None and self.correlation in ("ar1", "unstructured"):
            times, waves = _waves(time, groups)
            model = replace(self, times=times)
        else:
            times = np.arange(sizes.max())
            waves = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        if self.correlation == "unstructured":
            model = replace(model, time_names=_checked_pairs(times, waves, groups))
        dtype = np.result_type(X.dtype, np.float32)
        is_short = jax.dtypes.canonicalize_dtype(dtype) == np.float32
        if self.correlation != "independence" and is_short:
            model = replace(model, centre=self._far_columns(frozen(X), groups).astype(dtype))
        size = X.shape[1] + self.intercept + len(model.labels())
        return replace(model, anchor=np.zeros(size, dtype))

    def anchored(self, theta: PyTree) -> Model:
        return replace(self, anchor=as_numbers(theta), held=1)

    def complete(self, group: PyTree, theta: PyTree) -> PyTree:
        size = (beta := self.n_columns(group) + self.intercept) + len(self.labels())
        theta = np.zeros(size) if theta is None else as_numbers(theta)
        if theta.shape == (beta,) != (size,):
            theta = jnp.concatenate([theta, jnp.zeros(size - beta - 1), jnp.ones(1)])
        if theta.shape != (size,):
            raise ValueError(f"θ must have shape {(size,)}, or β's {(beta,)}, not {theta.shape}.")
        return theta

    def calibrated(self, moments: Callable[..., Array]) -> Model:
        def sums(group: PyTree) -> Array:
            (_, y, *_), mask = parts_of(group)
            return jnp.stack([mask @ y, mask.sum(dtype=y.dtype)])

        if self.rows.is_convex:
            return self
        totals = average(moments, sums)
        return replace(self, rows=replace(self.rows, level=totals[:1] / totals[1:]))

    def labels(self, *_: PyTree) -> Sequence[str]:  # type: ignore[override]
        own = CORRELATIONS[self.correlation].names(self.time_names)
        return own + ("scale",) * bool(own)

    def structure(self, layout: Layout) -> Structure:
        """Start from the GLM's own start, if it has one, and then from independence."""
        own = self.rows.with_intercept(self.intercept).structure(layout)
        starts = [Partial(GEE._by_rows, self, start) for start in own.starts]
        if self.correlation != "independence":
            starts.append(Partial(lambda f, *args: (f(*args),), replace(self, starting=1)))
        return Structure(tuple(starts), jumps=False)

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        count = len(self.labels())
        kind, alpha = CORRELATIONS[self.correlation], np.asarray(theta)[len(theta) - count : -1]
        if not count or kind.least_eigenvalue(alpha) > _NEARLY_SINGULAR:
            return super().cause(theta, blame, moments)
        return (
            f"The {self.correlation} correlation that the residuals give is not positive definite, "
            "as happens when their variance changes with time or with the size of the group. Use a "
            'simpler one: correlation="independence" always has valid standard errors.'
        )

    def mean_form(self, theta: PyTree, names: Sequence[str], columns: Sequence[str]) -> MeanForm:
        """Only the `names` show how many pairs of times the data had."""
        if self.correlation != "independence":
            names = names[: -1 - max(sum(name.startswith("correlation[") for name in names), 1)]
        return super().mean_form(theta, names, columns)

    def coef(self, theta: PyTree, width: int) -> Array:
        # Only the fit knew how many times its data had.
        fits = (replace(self, time_names=("",) * count) for count in range(2, _MOST_TIMES + 1))
        if len(theta) - width - self.intercept not in (len(fit.labels()) for fit in fits):
            raise ValueError(f"X has {width} columns, unlike the fit's.")
        return as_numbers(theta)[: width + self.intercept]

    def _far_columns(self, X: Array, groups: Groups) -> Array:
        """The middle of each column, such as a year, that would cost A its digits in float32.

        The solver's own cure needs a symmetric A, which the scale's equation spoils.
        """
        some = in_float64(X[groups.members[:: len(groups.members) // 1000 + 1]])
        is_far = xp.abs(middle := some.mean(axis=0)) > 16 * some.std(axis=0)
        is_constant = select(is_far.any(), lambda: is_far & (X[0] == X).all(axis=0), is_far)
        return middle * (is_far & ~is_constant & (is_constant.any() | self.intercept))

    def _among(self, time: Array | None, mask: Array) -> Correlation:
        if self.correlation == "unstructured" and not self.time_names:
            raise TypeError("An unstructured correlation must see the whole of `Grouped` data.")
        if time is not None and self.times is not None:
            time = jnp.searchsorted(self.times, time)
        return CORRELATIONS[self.correlation](time, mask, len(self.time_names))

    def _errors(self, X: Array, y: Array, offset: Array, beta: Array) -> tuple[Array, Array, Array]:
        """y − μ, √V and μ′/√V, in forms that keep their digits where μ is near 0 or 1."""
        family = self.rows._family
        eta = self.shifted(X @ beta[int(self.intercept) :], beta, offset).astype(beta.dtype)
        y = jnp.where(family.allows(y), y, jnp.nan).astype(eta.dtype)
        if isinstance(family, families.Binomial):
            up, down = family.link.slopes(eta)  # μ′/μ and μ′/(1 − μ)
            slope = jnp.sqrt(jnp.maximum(up * down, float(jnp.finfo(y.dtype).tiny) ** 0.5))
            return (y * up - (1 - y) * down) / (up + down), slope / (up + down), slope
        mean, slope = families.slope(family.link.mean, eta)
        spread = jnp.sqrt(family.variance(mean))
        return y - mean, spread, slope / spread

    def _by_rows(self, function: RowFunction, group: PyTree, theta: Array) -> tuple[Array, Array]:
        """A GLM's equation and loss, summed over the rows. The rest of θ stays at zero."""
        (X, y, offset, _), mask = parts_of(group)
        beta, rest = jnp.split(theta, [X.shape[1] + self.intercept])
        values, losses = jax.vmap(function, (0, None))((X, y, offset), beta)
        return jnp.concatenate([mask @ values, -rest]), mask @ losses + rest @ rest / 2


def gee(
    family: str,
    link: str | None = None,
    *,
    correlation: str = "exchangeable",
    intercept: bool = False,
    alpha: float | None = None,
    power: float | None = None,
) -> GEE:
    """A GLM for correlated rows, on `Grouped((X, y), ids)` or `Grouped((X, y, offset), ids)`.

    The rows may also be a dict with "X" and "y", and any of "offset" and "time". With no times,
    a group's rows are taken to be in order. θ is the coefficients, then the correlations and the
    scale, which are moment estimates from the Pearson residuals.

    Args:
        family: As for `glm`.
        link: As for `glm`.
        correlation: "independence", "exchangeable", "ar1" or "unstructured".
        intercept: Whether θ starts with an intercept.
        alpha: As for `glm`.
        power: As for `glm`.
    """
    check_choice(correlation, "correlation", tuple(CORRELATIONS))
    return GEE(glm(family, link, alpha=alpha, power=power), correlation, intercept=bool(intercept))


def _waves(time: Array, groups: Groups) -> tuple[np.ndarray, np.ndarray]:
    """The different times in order, and each member's place among them."""
    if known(time) is None:
        raise TypeError("The times decide which rows are paired, so cannot be traced.")
    times, waves = np.unique(time[groups.members], return_inverse=True)
    exact = times if groups.times is None else np.unique(np.asarray(groups.times)[groups.members])
    cut = exact.astype(jax.dtypes.canonicalize_dtype(exact.dtype))
    for place in np.flatnonzero(cut[1:] <= cut[:-1])[:1]:
        raise ValueError(
            f"In 32 bits the time {exact[place + 1]} is no longer after {exact[place]}. Only their "
            "order counts, so pass np.unique(time, return_inverse=True)[1]; or give `estimate` "
            "the times as `time=`."
        )
    keys = groups.codes[groups.members] * len(times) + waves
    order = np.argsort(keys, kind="stable")
    for row in groups.members[order[1:][np.diff(keys[order]) == 0]][:1]:
        fault = f"Group {groups.name(row)} has the same time twice, the second"
        raise RowError(fault, row, '. Merge the two rows, or use correlation="exchangeable".')
    return times, waves


def _checked_pairs(times: np.ndarray, waves: np.ndarray, groups: Groups) -> tuple[str, ...]:
    labels = tuple(f"{time:.10g}" for time in times)
    if len(labels) > _MOST_TIMES:
        raise ValueError(
            f"An unstructured correlation has a parameter for each pair of times, and there are "
            f'{len(labels):,} times. The limit is {_MOST_TIMES}: use "ar1" or "exchangeable".'
        )
    seen = np.zeros((len(groups.labels), len(labels)), np.float32)
    seen[groups.codes[groups.members], waves] = 1
    for first, second in np.argwhere(seen.T @ seen == 0)[:1]:
        raise ValueError(
            f"No group has both the times {labels[first]} and {labels[second]}, so their "
            'correlation cannot be estimated. Merge some times, or use "ar1" or "exchangeable".'
        )
    return labels
