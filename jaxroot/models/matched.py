"""Conditional logistic regression: which rows of a set are its cases, given how many are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.checks import RowError
from jaxroot.core.control import known
from jaxroot.core.layout import Layout
from jaxroot.core.programs import precisely
from jaxroot.core.pytrees import settings, static
from jaxroot.data.groups import Groups
from jaxroot.equations.base import Likelihood, Model, Structure
from jaxroot.equations.model import OfGroups
from jaxroot.equations.setup import set_up
from jaxroot.models.linear import LinearModel
from jaxroot.models.visits import parts_of, present_only

_NEVER = -1e30  # the log of a chance of zero, whose derivatives stay finite


@settings
@dataclass(frozen=True)
class ConditionalLogistic(OfGroups):
    l2: Array = 0.0
    most: int | None = static(None)  # cases in a set, or controls if those are fewer

    def with_loss(self, group: PyTree, theta: Array) -> tuple[Array, Array]:
        (X, y, offset, _), mask = parts_of(group)
        X = (X - X[0]).astype(theta.dtype)  # exactly zero in a column that the set shares
        eta = X @ theta if offset is None else X @ theta + (offset - offset[0]).astype(X.dtype)
        y = jnp.where((y == 0) | (y == 1), y, jnp.nan).astype(X.dtype)
        # The controls say as much as the cases do, and the work grows with the number chosen.
        is_flipped = 2 * (mask @ y) > mask.sum()
        chosen, sign = mask * jnp.where(is_flipped, 1 - y, y), jnp.where(is_flipped, -1, 1)
        most = len(mask) // 2 if self.most is None else min(self.most, len(mask) // 2)

        def loss(eta: Array) -> Array:
            odds = jnp.where(mask, sign * eta, _NEVER)
            return _log_choices(odds, chosen.sum().astype(int), most) - chosen @ (sign * eta)

        value, slopes = jax.value_and_grad(loss)(eta)
        return -slopes @ X - self.l2 * theta, value + self.l2 / 2 * theta @ theta

    def arranged(self, rows: PyTree, groups: Groups) -> Model:
        y = present_only(parts_of((rows, groups.codes))[0][1], groups)
        if known(y) is None:
            return self
        for row in np.flatnonzero((y != 0) & (y != 1))[:1]:
            raise RowError(f"y must be 1 for a case and 0 for a control, but is {y[row]}", row, ".")
        cases = np.bincount(groups.codes[groups.members], y[groups.members], len(groups.labels))
        if not (most := int(np.minimum(cases, groups.sizes - cases).max())):
            raise ValueError("No group has both a case and a control, so nothing can be compared.")
        return replace(self, most=most)

    def complete(self, group: PyTree, theta: PyTree) -> PyTree:
        return LinearModel().complete(_one_row(group), theta)

    def names(self, group: PyTree, columns: Sequence[Sequence[str] | None]) -> Sequence[str]:
        return LinearModel().names(_one_row(group), columns)

    def structure(self, layout: Layout) -> Structure:
        return Structure(unique=LinearModel(l2=self.l2).has_unique_root(), jumps=False)

    def likelihood(self) -> Likelihood:
        return Likelihood(self.l2)

    def linear_predictor(self, theta: PyTree, X: Array, offset: Array = None) -> Array:
        """η for each row of X. Only its differences within a set mean anything."""
        return LinearModel().linear_predictor(theta, X, offset)

    @precisely
    def loglik(self, theta: PyTree, data: PyTree) -> float:
        """The conditional log-likelihood."""
        setup = set_up(replace(self, l2=0.0), data, theta)
        return -float(setup.problem.sums(setup.theta, "loss").loss)


def conditional_logistic(*, l2: float = 0.0) -> ConditionalLogistic:
    """Logistic regression within matched sets, on `Grouped((X, y), ids)` or with (X, y, offset).

    It maximises the exact conditional likelihood, for any number of cases in a set. Each set has
    an intercept of its own, which drops out. `l2` adds (l2/2)·‖θ‖² to the mean loss of a set.

    >>> x, y = np.array([1.0, 0, 1, 0, 0, 1]), np.array([1, 0, 1, 0, 1, 0])
    >>> pairs = jaxroot.Grouped((x, y), [1, 1, 2, 2, 3, 3])
    >>> print(np.exp(jaxroot.solve(jaxroot.models.conditional_logistic(), pairs).theta).round(6))
    [2.]
    """
    return ConditionalLogistic(LinearModel(l2=l2).l2)


def _one_row(group: PyTree) -> tuple[np.ndarray]:
    return (np.empty(jax.eval_shape(parts_of, group)[0][0].shape[1]),)


def _log_choices(odds: Array, count: Array, most: int) -> Array:
    """log Σ exp(sum of `odds` over a subset), over all subsets of `count` rows."""
    if most <= 1:
        return jnp.where(count > 0, jax.nn.logsumexp(odds), 0)

    def add_row(logs: Array, own: Array) -> tuple[Array, None]:
        return logs.at[1:].set(jnp.logaddexp(logs[1:], logs[:-1] + own)), None

    none = jnp.full(most + 1, _NEVER, odds.dtype).at[0].set(0)
    return lax.scan(add_row, none, odds)[0][count]
