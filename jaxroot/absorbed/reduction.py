"""What is done once, before any slopes are tried: dropping rows, and centring the columns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxroot.absorbed.dummies import AnyDummies, blocks, like_kept, over_rows
from jaxroot.absorbed.index import Index
from jaxroot.absorbed.profile import Profile
from jaxroot.absorbed.projection import Projection
from jaxroot.core.arrays import Array, is_numpy, sum_by, xp
from jaxroot.core.control import add_up, frozen, loop
from jaxroot.core.floats import or_one
from jaxroot.equations.parameters import listed


class Reduced(NamedTuple):
    """Dropped rows keep their places, as copies of a row that is kept."""

    leaves: list[Array]
    kept: Array
    alone: Array  # the rows that were dropped as the only observation of a level
    noise: list[Array]  # the size at which each column of each matrix is only rounding


def weights_of(kept: Array, weight: Array) -> Array:
    """With a mean of 1 over the rows that are kept."""
    weight = kept * weight
    return weight * (kept.sum() / or_one(weight.sum()))


def reduce(
    leaves: list[Array], weight: Array, count: Array, dummies: AnyDummies, index: Index | None
) -> Reduced:
    """`leaves` are matrices from which the effects are removed, and with an `index`, y and offset.

    A column that they absorb comes out as zeros. So does the offset, but for the effects that go
    with slopes of zero.
    """
    present = frozen(weight) > 0
    if index is None:
        matrices, (kept, alone) = leaves, informative(dummies, present, count, present * np.int8(0))
    else:
        *matrices, y, offset = leaves
        eta, kept, alone = _start(*frozen((y, offset, weight, count)), dummies, frozen(index))
        # Where no start was found, the solver is to blame the effects, and not the data.
        eta = xp.where(xp.isfinite(eta), eta, frozen(offset))
        if not is_numpy(eta):  # the offset keeps its derivative
            eta = eta + (offset - frozen(offset))
        rest = [like_kept(y.copy(), kept), like_kept(eta, kept)]

    projection, found, noises = Projection(dummies, weights_of(kept, weight)), [], []
    for X in matrices:
        left = projection.residuals(X)
        rounding = 4 * np.finfo(X.dtype).eps if X.dtype.kind == "f" else 0
        noises.append(max(rounding, 1e-13) * xp.sqrt(projection.squares(frozen(X))))
        left *= xp.sqrt(projection.squares(frozen(left))) > noises[-1]
        found.append(like_kept(left, kept))
    return Reduced(found if index is None else found + rest, kept, alone, noises)


def informative(
    dummies: AnyDummies, kept: Array, count: Array, edges: Array
) -> tuple[Array, Array]:
    """The rows that stay; and which of the others went as the only observation of a level.

    A level also goes if all its rows have `edges` of +1, or all −1: its effect is then infinite.
    Dropping a level of one effect can leave a level of another in either state.
    """
    sizes = np.int8(1) if count is None else np.int8(1) + (frozen(count) > 1)

    def drop(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        kept, alone, going = state[0], state[1], xp.zeros_like(state[0])
        for levels in dummies.columns:
            cells = levels + dummies.size * (edges.astype(np.int32) + 1)
            low, middle, high = sum_by(
                cells, (kept * sizes).astype(np.int32), 3 * dummies.size
            ).reshape(3, -1)
            total = low + middle + high
            going |= kept & ((total == 1) | (total == xp.maximum(low, high)))[levels]
            alone = alone | kept & (total == 1)[levels]
        return kept & ~going, alone, going.any()

    return loop(lambda state: state[2], drop, (kept, xp.zeros_like(kept), np.True_))[:2]


def _start(
    y: Array, offset: Array, weight: Array, count: Array, dummies: AnyDummies, index: Index
) -> tuple[Array, Array, Array]:
    """Each row's η for slopes of zero, and the rows that have a finite one at any slopes."""
    edges = index.edges(y)
    kept, alone = informative(dummies, weight > 0, count, edges)
    profile = Profile(index.slopes, y, weights_of(kept, weight), dummies)
    level, guess = index.guess(y, profile.weight)
    # The effects can take whatever part of the offset would overflow the link.
    eta = (
        level
        + Projection(dummies, profile.weight).remove(offset[:, None].astype(weight.dtype))[0][:, 0]
    )
    eta = eta if guess is None else profile.towards(eta, guess)

    def settle(state: tuple[Array, ...]) -> tuple[Array, ...]:
        eta, kept, alone, _ = state
        found = profile._replace(weight=weights_of(kept, weight)).settle(eta, edges)
        kept, more = informative(dummies, kept & ~found.running, count, edges)
        return found.at.eta, kept, alone | more, found.running.any()

    return loop(lambda state: state[3] & state[1].any(), settle, (eta, kept, alone, np.True_))[:3]


def lost_combination(
    X: np.ndarray, noise: np.ndarray, weight: np.ndarray, dummies: AnyDummies, names: Sequence[str]
) -> str | None:
    """Describe any combination of what is left of the columns that is only rounding."""
    R = _triangle(X, weight)
    norms = np.linalg.norm(R, axis=0)
    _, sizes, axes = np.linalg.svd(R / norms)
    if sizes[-1] > max(1e-4, np.max(noise / norms)):
        return None
    # The weakest combination may be nothing but the errors of separate projections.
    shares = axes[-1] / norms
    left = Projection(dummies, weight).remove(X @ shares[:, None])[2]
    is_lost = left[0] <= np.linalg.norm(shares * noise)
    return f"a combination of {listed(names, axes[-1] ** 2)}" if is_lost else None


def _triangle(X: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """R with RᵀR = XᵀWX: from that matrix if it is well conditioned, and otherwise by QR."""
    width = X.shape[1]

    def scaled(rows: slice) -> np.ndarray:
        return X[rows] * np.sqrt(weight[rows, None])

    def part(run: slice) -> np.ndarray:
        return add_up(block.T @ block for block in map(scaled, blocks(run)))

    gram = add_up(over_rows(part, len(X), width))
    norms = np.sqrt(or_one(gram.diagonal()))
    if np.linalg.eigvalsh(gram / np.outer(norms, norms))[0] > 1e-10:
        return np.linalg.cholesky(gram).T
    R = np.zeros((width, width))
    for rows in blocks(slice(0, len(X))):
        R = np.linalg.qr(np.vstack([R, scaled(rows)]), "r")
    return R
