"""Generalised estimating equations: Σ DᵀV⁻¹(y − μ) = 0 over groups, with a working correlation."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax.tree_util import Partial

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.checks import check_choice
from jaxroot.core.control import as_numbers, known
from jaxroot.core.layout import Layout, theta_of
from jaxroot.core.pytrees import settings, static
from jaxroot.data.groups import Groups
from jaxroot.equations.base import Model, RowFunction, Structure
from jaxroot.equations.model import OfGroups
from jaxroot.models import families
from jaxroot.models.forms import Form
from jaxroot.models.generalised import GLM, glm
from jaxroot.models.grouped import (
    by_name,
    checked_pairs,
    parts_of,
    places_in_groups,
    present_only,
    refuse_merging,
    refuse_repeats,
)

# The least that 1 + (m − 1)α is taken to be. A slightly negative α would make it zero for some m.
_FLOOR = 0.1


class Correlation:
    """R(α) among the rows of a group: independence, and what the others override.

    `waves` ranks each row's time, or is None. Residuals are zero in a group's padding.
    """

    def __init__(self, waves: Array, mask: Array, count: int) -> None:
        self.waves, self.mask, self.count = waves, mask, count

    @staticmethod
    def names(times: Sequence[str]) -> tuple[str, ...]:
        return ()

    @staticmethod
    def can_have(extras: int) -> bool:
        """Whether so many parameters can follow the coefficients."""
        return extras == 0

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

    @staticmethod
    def can_have(extras: int) -> bool:
        return extras == 2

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
        return found if self.waves is None else found[jnp.argsort(order)]

    def moments(self, alpha: Array, residuals: Array, scale: Array) -> Array:
        order, link = self._links(alpha)
        return residuals[order][1:] @ residuals[order][:-1] - scale * link.sum()

    def _links(self, alpha: Array) -> tuple[Array, Array]:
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
    def can_have(extras: int) -> bool:
        return extras > 1 and math.isqrt(8 * extras - 7) ** 2 == 8 * extras - 7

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
class GEE(OfGroups):
    """θ is β, then the correlations, and then the scale. Under independence it is β alone."""

    regression: GLM
    correlation: str = static("exchangeable")
    times: Array = None  # all the different times, in order
    labels: tuple[str, ...] = static(())  # of the times, where each pair has a parameter
    anchor: Array = None  # the θ at which D and V are held, if `held`
    centre: Array = 0  # is taken from x in the slopes' equations, which moves no root
    held: Array = 0
    starting: Array = 0  # whether R is taken to be I. As numbers, these flags compile nothing anew.

    form = Form(
        takes=("groups", "time"),
        needs=("groups",),
        keyed=by_name,
        link=lambda model: model.regression.link,
    )

    def with_loss(self, group: PyTree, theta: Array) -> tuple[Array, None]:
        (X, y, offset, time), mask = parts_of(group)
        working = theta if self.anchor is None else jnp.where(self.held, self.anchor, theta)
        size, working = X.shape[1] + self.regression.intercept, working.astype(theta.dtype)
        errors, spread, _ = self._errors(X, y, offset, theta[:size])
        _, held_spread, slope = self._errors(X, y, offset, working[:size])
        R, alpha = self._among(time, mask), jnp.where(self.starting, 0, working[size:-1])
        score = mask * slope * R.solve(alpha, mask * errors / held_spread)
        value = [score.sum(keepdims=True)] * self.regression.intercept + [score @ (X - self.centre)]
        if len(theta) > size:
            pearson, count, scale = mask * errors / spread, mask.sum(dtype=theta.dtype), theta[-1:]
            squares = jnp.sum(pearson**2)
            # A start of zeros has no scale, without which α would have no slope.
            own = jnp.where(self.starting, squares / count, scale)
            value += [R.moments(theta[size:-1], pearson, own), squares - count * scale]
        return jnp.concatenate(value), None

    def arranged(self, rows: PyTree, groups: Groups) -> Model:
        X, y, _, time = parts_of((rows, groups.codes))[0]
        self.regression.recode(present_only(y, groups), True)
        if self.correlation != "independence" and groups.sizes.max() < 2:
            raise ValueError('Every group has one row, so use correlation="independence".')
        waves, labels = places_in_groups(groups), None
        model = self
        if time is not None and self.correlation in ("ar1", "unstructured"):
            if known(time) is None:
                raise TypeError("The times decide which rows are paired, so cannot be traced.")
            labels, waves = np.unique(time[groups.members], return_inverse=True)
            refuse_merging(groups)
            refuse_repeats(waves, groups)
            model = replace(self, times=labels)
        if self.correlation == "unstructured":
            labels = np.arange(waves.max() + 1) if labels is None else labels
            model = replace(model, labels=checked_pairs(labels, waves, groups))
        dtype = np.result_type(X.dtype, np.float32)
        is_short = jax.dtypes.canonicalize_dtype(dtype) == np.float32
        if self.correlation != "independence" and is_short and known(X) is not None:
            some = X[groups.members[:: len(groups.members) // 1000 + 1]]
            model = replace(model, centre=self._far_columns(X, some).astype(dtype))
        return replace(model, anchor=np.zeros(X.shape[1] + len(model._extras()), dtype))

    def anchored(self, theta: PyTree) -> Model:
        return replace(self, anchor=as_numbers(theta), held=1)

    def complete(self, group: PyTree, theta: PyTree) -> PyTree:
        width = jax.eval_shape(parts_of, group)[0][0].shape[1]
        size, beta = width + len(self._extras()), width + self.regression.intercept
        theta = np.zeros(size) if theta is None else as_numbers(theta)
        if theta.shape == (beta,) != (size,):
            theta = jnp.concatenate([theta, jnp.zeros(size - beta - 1), jnp.ones(1)])
        if theta.shape != (size,):
            raise ValueError(f"θ must have shape {(size,)}, or β's {(beta,)}, not {theta.shape}.")
        return theta

    def calibrated(self, moments: Callable[..., Array]) -> Model:
        def of_rows(function: Callable[..., PyTree]) -> Array:
            def sums(group: PyTree) -> tuple[Array, Array]:
                (_, y, *_), mask = parts_of(group)
                return jnp.ones(1, int), jnp.stack([mask @ y, mask.sum(dtype=y.dtype)])

            totals = moments(sums)
            return totals[:, :1] / totals[:, 1:]  # a GLM asks only for the mean of y

        regression: Any = self.regression.calibrated(of_rows)
        return replace(self, regression=regression)

    def names(self, group: PyTree, columns: Sequence[Sequence[str] | None]) -> Sequence[str]:
        width = jax.eval_shape(parts_of, group)[0][0].shape[1]
        extras = self._extras()[self.regression.intercept :]
        return (*self.regression.names([np.empty(width)], columns), *extras)

    def structure(self, layout: Layout) -> Structure:
        """Start from the GLM's own start, if it has one, and then from independence."""
        starts = [Partial(GEE._by_rows, self, f) for f in self.regression.structure(layout).starts]
        if self.correlation != "independence":
            starts.append(Partial(lambda f, *args: (f(*args),), replace(self, starting=1)))
        return Structure(tuple(starts), jumps=False)

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        count = len(self._extras()) - self.regression.intercept
        kind, alpha = CORRELATIONS[self.correlation], np.asarray(theta)[len(theta) - count : -1]
        if not count or kind.least_eigenvalue(alpha) > 0.02:
            return None
        return (
            f"The {self.correlation} correlation that the residuals give is not positive definite, "
            "as happens when their variance changes with time or with the size of the group. Use a "
            'simpler one: correlation="independence" always has valid standard errors.'
        )

    def mean_places(self, places: np.ndarray, names: Sequence[str]) -> np.ndarray:
        """Those of β. Only the `names` show how many pairs of times the data had."""
        if self.correlation == "independence":
            return places
        return places[: -1 - max(sum(name.startswith("correlation[") for name in names), 1)]

    def linear_predictor(self, theta: PyTree, X: Array, offset: Array = None) -> Array:
        """η for each row of X."""
        return self.regression.linear_predictor(self._beta(theta, X), X, offset)

    def predict(self, theta: PyTree, X: Array, offset: Array = None) -> Array:
        """The mean response for each row of X."""
        return self.regression.predict(self._beta(theta, X), X, offset)

    def _beta(self, theta: PyTree, X: Array) -> Array:
        names = getattr(theta, "names", ())
        theta = as_numbers(theta_of(theta))
        size = (np.shape(X)[1:] or (1,))[0] + self.regression.intercept
        if not CORRELATIONS[self.correlation].can_have(len(theta) - size):
            raise ValueError(f"X has {size - self.regression.intercept} columns, unlike the fit's.")
        self.regression._check_columns(names[:size], X)
        return theta[:size]

    def _far_columns(self, X: np.ndarray, some: np.ndarray) -> np.ndarray:
        """A value from each column, such as a year, that would cost A its digits in float32.

        The solver's own cure needs a symmetric A, which the scale's equation spoils.
        """
        middle, spread = np.median(some := some.astype(float), axis=0), some.std(axis=0)
        is_far = np.abs(middle) > 16 * spread
        constant = [j for j in np.flatnonzero(is_far) if np.all(X[:, j] == X[0, j])]
        is_far[constant] = False
        return middle * is_far * bool(self.regression.intercept or constant)

    def _extras(self) -> tuple[str, ...]:
        """The parameters that are not slopes."""
        own = CORRELATIONS[self.correlation].names(self.labels)
        return ("intercept",) * self.regression.intercept + own + ("scale",) * bool(own)

    def _among(self, time: Array, mask: Array) -> Correlation:
        if self.correlation == "unstructured" and not self.labels:
            raise TypeError("An unstructured correlation must see the whole of `Grouped` data.")
        if time is not None and self.times is not None:
            time = jnp.searchsorted(self.times, time)
        return CORRELATIONS[self.correlation](time, mask, len(self.labels))

    def _errors(self, X: Array, y: Array, offset: Array, beta: Array) -> tuple[Array, Array, Array]:
        """y − μ, √V and μ′/√V, in forms that keep their digits where μ is near 0 or 1."""
        model, family = self.regression, self.regression._family
        eta = model._shift(X @ beta[int(model.intercept) :], beta, offset).astype(beta.dtype)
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
        beta, rest = jnp.split(theta, [X.shape[1] + self.regression.intercept])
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
    return GEE(glm(family, link, intercept=intercept, alpha=alpha, power=power), correlation)
