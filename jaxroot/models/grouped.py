"""What the regressions on groups share, and conditional logistic regression for matched sets."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree, Scalar
from jaxroot.core.control import known
from jaxroot.core.pytrees import settings, static
from jaxroot.data.groups import Groups
from jaxroot.equations.base import Model
from jaxroot.equations.model import OfGroups
from jaxroot.models.checks import as_vector, check_each, is_flag
from jaxroot.models.linear import Regression
from jaxroot.models.parametric import Relative

_NEVER = -1e30  # the log of a chance of zero, whose derivatives stay finite
_FEW_CHOSEN = 16  # up to which a recursion over the rows is the quicker
# With a period of so many standard deviations, errors are below 1e-13.
_FREQUENCIES, _PERIOD = 24, 12


class OnGroups(Regression, OfGroups):
    """A regression whose unit is a group of rows."""

    takes: tuple[str, ...] = ("groups",)
    needs, is_keyed = ("groups",), True

    def n_columns(self, group: PyTree) -> int:
        return jax.eval_shape(parts_of, group)[0][0].shape[1]

    def prepare(self, rows: PyTree, whole: bool) -> PyTree:
        return rows  # which `arranged` checks, before they are padded

    def check_groups(self, y: Array, groups: Groups) -> bool:
        """Check the responses in rows that have some weight. False if they are traced."""
        if known(y) is None:
            return False
        if len(groups.members) < len(y):
            y = np.where(np.bincount(groups.members, minlength=len(y)), y, y[groups.members[-1]])
        self.check(y, True)
        return True


def parts_of(group: PyTree) -> tuple[tuple[Any, ...], Array]:
    """A group's X, y, offset and time, of which the last two may be None; and its mask."""
    rows, mask = group if isinstance(group, tuple | list) and len(group) == 2 else (None, group)
    if isinstance(rows, tuple | list) and len(rows) in (2, 3):
        rows = Regression().by_name(rows)
    keys = "X", "y", "offset", "time"
    if not isinstance(rows, Mapping) or not {"X", "y"} <= rows.keys() <= set(keys):
        raise TypeError(
            "This model takes its data as Grouped((X, y), ids) or Grouped((X, y, offset), ids); "
            'or with the rows as a dict with "X" and "y", and any of "offset" and "time".'
        )
    others = [None if rows.get(key) is None else as_vector(rows[key], key) for key in keys[1:]]
    return (rows["X"].reshape(len(mask), -1), *others), mask


@settings
@dataclass(frozen=True)
class ConditionalLogistic(OnGroups, Relative):
    most: int | None = static(None)  # cases in a set, or controls if those are fewer

    def with_loss(self, group: PyTree, theta: Array) -> tuple[Array, Array]:
        (X, y, offset, _), mask = parts_of(group)
        X = (X - X[0]).astype(theta.dtype)  # exactly zero in a column that the set shares
        eta = X @ theta if offset is None else X @ theta + (offset - offset[0]).astype(X.dtype)
        y = jnp.where(is_flag(y), y, jnp.nan).astype(X.dtype)
        # The controls say as much as the cases do, and the work grows with the number chosen.
        is_flipped = 2 * (mask @ y) > mask.sum()
        chosen, sign = mask * jnp.where(is_flipped, 1 - y, y), jnp.where(is_flipped, -1, 1)
        most = len(mask) // 2 if self.most is None else min(self.most, len(mask) // 2)
        given = sign * eta, chosen, mask
        loss, slopes = _by_inversion(*given) if most > _FEW_CHOSEN else _by_recursion(*given, most)
        # Under separation one set's rounding could cancel another's fading score, and pass for a
        # root. Adding a large number and taking it away turns both into zero.
        large = 32 * jnp.sqrt(mask @ X**2 + np.finfo(X.dtype).tiny)
        return self.penalised(theta, (large - sign * slopes @ X) - large, loss)

    def check(self, y: Array, whole: bool) -> None:
        check_each(y, is_flag, "A case is 1, and a control 0")

    def arranged(self, rows: PyTree, groups: Groups) -> Model:
        if not self.check_groups(y := parts_of((rows, groups.codes))[0][1], groups):
            return self
        cases = np.bincount(groups.codes[groups.members], y[groups.members], len(groups.labels))
        if not (most := int(np.minimum(cases, groups.sizes - cases).max())):
            raise ValueError("No group has both a case and a control, so nothing can be compared.")
        return replace(self, most=most)


def conditional_logistic(*, l2: ArrayLike = 0.0, l1: Scalar = 0.0) -> ConditionalLogistic:
    """Logistic regression within matched sets, on `Grouped((X, y), ids)` or with (X, y, offset).

    It maximises the exact conditional likelihood, for any number of cases in a set. Each set has
    an intercept of its own, which drops out. The penalties add (l2/2)·‖θ‖² + l1·‖θ‖₁ to the mean
    loss of a set.

    >>> x, y = np.array([1.0, 0, 1, 0, 0, 1]), np.array([1, 0, 1, 0, 1, 0])
    >>> pairs = jaxroot.Grouped((x, y), [1, 1, 2, 2, 3, 3])
    >>> print(np.exp(jaxroot.solve(jaxroot.models.conditional_logistic(), pairs).theta).round(6))
    [2.]
    """
    return ConditionalLogistic(l1=l1, l2=l2)


@jax.value_and_grad
def _by_recursion(odds: Array, chosen: Array, mask: Array, most: int) -> Array:
    """−log P(these rows are chosen | their number k) and its slopes, for k up to `most`."""
    count, present = chosen.sum().astype(int), jnp.where(mask, odds, _NEVER)
    if most <= 1:
        return jnp.where(count > 0, jax.nn.logsumexp(present), 0) - chosen @ odds

    def add_row(logs: Array, own: Array) -> tuple[Array, None]:
        return logs.at[1:].set(jnp.logaddexp(logs[1:], logs[:-1] + own)), None

    none = jnp.full(most + 1, _NEVER, odds.dtype).at[0].set(0)
    return lax.scan(add_row, none, present)[0][count] - chosen @ odds


def _by_inversion(odds: Array, chosen: Array, mask: Array) -> tuple[Array, Array]:
    """The same for any k, in time proportional to the rows.

    With any intercept, it is the logistic loss plus log P(k rows are chosen). With one that makes
    k the mean, a few values of the number's characteristic function φ give that chance.
    """
    odds = odds + _intercept(lax.stop_gradient(odds), chosen.sum(), mask)
    p, q = jax.nn.sigmoid(odds)[:, None], jax.nn.sigmoid(-odds)[:, None]
    variance = lax.stop_gradient(mask @ (p * q)[:, 0])
    period = jnp.maximum(2 * _FREQUENCIES - 1, _PERIOD * jnp.sqrt(variance))
    angles = 2 * np.pi / period * jnp.arange(1, _FREQUENCIES, dtype=odds.dtype)
    sines, drops = jnp.sin(angles), 2 * jnp.sin(angles / 2) ** 2  # the second is 1 − cos
    # A row's factor of φ is q + p·exp(i·angle), and its squared size is 1 less `lost`.
    lost = 2 * p * q * drops
    phase = mask @ (jnp.arctan2(p * sines, 1 - p * drops) - chosen[:, None] * angles)
    size = 2 * jnp.exp(mask @ jnp.log1p(-lost) / 2)
    real, imaginary = size * jnp.cos(phase), size * jnp.sin(phase)
    total = 1 + real.sum()
    loss = mask @ jax.nn.softplus((1 - 2 * chosen) * odds) + jnp.log(total / period)
    moves = p * q * ((p - q) * drops * real - sines * imaginary) / (1 - lost)
    slopes = (1 - chosen) * p[:, 0] - chosen * q[:, 0] + moves.sum(axis=1) / total
    return (chosen.sum() > 0) * loss, (chosen.sum() > 0) * mask * slopes


def _intercept(odds: Array, count: Array, mask: Array) -> Array:
    """Roughly, by bisection. A smooth sign leaves nothing that the solver would take for a jump."""

    def halve(level: Array, step: Array) -> tuple[Array, None]:
        return level + step * jnp.tanh(50 * (count - mask @ jax.nn.sigmoid(odds + level))), None

    reach = jnp.abs(odds).max() + float(np.log(len(odds)))
    steps = reach / 2 ** jnp.arange(1, 41, dtype=odds.dtype)
    return lax.scan(halve, jnp.zeros_like(reach), steps)[0]
