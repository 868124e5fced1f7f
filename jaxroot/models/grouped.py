"""What the regressions on groups share, and conditional logistic regression for matched sets."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.checks import RowError
from jaxroot.core.control import known
from jaxroot.core.pytrees import settings, static
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.groups import Groups
from jaxroot.equations.base import Model
from jaxroot.equations.model import OfGroups
from jaxroot.equations.setup import set_up
from jaxroot.models.forms import Form
from jaxroot.models.linear import LinearModel, Relative

_MOST_TIMES = 30  # for which an unstructured correlation has 435 parameters
_NEVER = -1e30  # the log of a chance of zero, whose derivatives stay finite
_FEW_CHOSEN = 16  # up to which a recursion over the rows is the quicker
# With a period of so many standard deviations, errors are below 1e-13.
_FREQUENCIES, _PERIOD = 24, 12


def by_name(rows: PyTree) -> Mapping[str, PyTree]:
    """The dict for (X, y) or (X, y, offset)."""
    names = "X", "y", "offset"
    return rows if isinstance(rows, Mapping) else dict(zip(names, rows, strict=False))


def parts_of(group: PyTree) -> tuple[tuple[Any, ...], Array]:
    """A group's X, y, offset and time, of which the last two may be None; and its mask."""
    rows, mask = group if isinstance(group, tuple | list) and len(group) == 2 else (None, ())
    if isinstance(rows, tuple | list) and len(rows) in (2, 3):
        rows = by_name(rows)
    keys = "X", "y", "offset", "time"
    if not isinstance(rows, Mapping) or not {"X", "y"} <= rows.keys() <= set(keys):
        raise TypeError(
            "This model takes its data as Grouped((X, y), ids) or Grouped((X, y, offset), ids); "
            'or with the rows as a dict with "X" and "y", and any of "offset" and "time".'
        )
    others = [rows.get(key) for key in keys[1:]]
    for name, values in zip(keys[1:], others, strict=True):
        if values is not None and values.size != len(mask):
            raise ValueError(f"{name} must be one value for each row, not shape {values.shape}.")
    others = [x if x is None else x.reshape(-1) for x in others]
    return (rows["X"].reshape(len(mask), -1), *others), mask


def present_only(values: Array, groups: Groups) -> Array:
    """With a value that counts in each row of weight zero, so that no check blames those."""
    if known(values) is None or len(groups.members) == len(values):
        return values
    found = np.full_like(values, values[groups.members[-1]])
    found[groups.members] = values[groups.members]
    return found


def places_in_groups(groups: Groups) -> np.ndarray:
    """For each member, how many of its group come before it."""
    sizes = groups.sizes
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def refuse_repeats(waves: np.ndarray, groups: Groups) -> None:
    keys = groups.codes[groups.members] * (waves.max() + 1) + waves
    order = np.argsort(keys, kind="stable")
    for row in groups.members[order[1:][np.diff(keys[order]) == 0]][:1]:
        fault = f"Group {groups.name(row)} has the same time twice, the second"
        raise RowError(fault, row, '. Merge the two rows, or use correlation="exchangeable".')


def keeps_order(times: np.ndarray) -> np.ndarray:
    """For sorted times, whether each stays above the one before in the precision that H sees."""
    cut = times.astype(jax.dtypes.canonicalize_dtype(times.dtype))
    return cut[1:] > cut[:-1]


def refuse_merging(groups: Groups) -> None:
    if groups.times is None:
        return
    times = np.unique(np.asarray(groups.times)[groups.members])
    for place in np.flatnonzero(~keeps_order(times))[:1]:
        raise ValueError(
            f"In 32 bits the time {times[place + 1]} is no longer after {times[place]}. Only their "
            "order counts, so pass np.unique(time, return_inverse=True)[1]; or give `estimate` "
            "the times as `time=`."
        )


def checked_pairs(times: np.ndarray, waves: np.ndarray, groups: Groups) -> tuple[str, ...]:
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


@settings
@dataclass(frozen=True)
class ConditionalLogistic(Relative, OfGroups):
    most: int | None = static(None)  # cases in a set, or controls if those are fewer

    form = Form("none", "numbers", ("groups",), ("groups",), by_name, lambda model: "relative")

    def with_loss(self, group: PyTree, theta: Array) -> tuple[Array, Array]:
        (X, y, offset, _), mask = parts_of(group)
        X = (X - X[0]).astype(theta.dtype)  # exactly zero in a column that the set shares
        eta = X @ theta if offset is None else X @ theta + (offset - offset[0]).astype(X.dtype)
        y = jnp.where((y == 0) | (y == 1), y, jnp.nan).astype(X.dtype)
        # The controls say as much as the cases do, and the work grows with the number chosen.
        is_flipped = 2 * (mask @ y) > mask.sum()
        chosen, sign = mask * jnp.where(is_flipped, 1 - y, y), jnp.where(is_flipped, -1, 1)
        most = len(mask) // 2 if self.most is None else min(self.most, len(mask) // 2)
        given = sign * eta, chosen, mask
        loss, slopes = _by_inversion(*given) if most > _FEW_CHOSEN else _by_recursion(*given, most)
        return self.penalised(theta, -sign * slopes @ X, loss)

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

    def x_of(self, unit: PyTree) -> Array:
        return np.empty(jax.eval_shape(parts_of, unit)[0][0].shape[1])

    @precisely
    def loglik(self, theta: PyTree, data: PyTree) -> float:
        """The conditional log-likelihood."""
        setup = set_up(replace(self, l1=None, l2=0.0), data, theta)
        return -float(setup.problem.sums(setup.theta, "loss").loss)


def conditional_logistic(*, l2: float = 0.0, l1: float = 0.0) -> ConditionalLogistic:
    """Logistic regression within matched sets, on `Grouped((X, y), ids)` or with (X, y, offset).

    It maximises the exact conditional likelihood, for any number of cases in a set. Each set has
    an intercept of its own, which drops out. The penalties add (l2/2)·‖θ‖² + l1·‖θ‖₁ to the mean
    loss of a set.

    >>> x, y = np.array([1.0, 0, 1, 0, 0, 1]), np.array([1, 0, 1, 0, 1, 0])
    >>> pairs = jaxroot.Grouped((x, y), [1, 1, 2, 2, 3, 3])
    >>> print(np.exp(jaxroot.solve(jaxroot.models.conditional_logistic(), pairs).theta).round(6))
    [2.]
    """
    checked = LinearModel(l1=l1, l2=l2)
    return ConditionalLogistic(l1=checked.l1, l2=checked.l2)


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
