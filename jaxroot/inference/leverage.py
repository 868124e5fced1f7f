"""Leverage for any H: a unit's influence ψ becomes (I − M)⁻ᵖψ, with p = ½ or 1.

M = A⁻¹Ω·w/Σw is the part of the Jacobian that a row or a cluster supplies. With p = 1 the result is
one Newton step towards the fit without it. In a GLM, ψ is an eigenvector of M and its eigenvalue is
the usual leverage. As M = LᵀR has a low rank, all is found from the small matrix m = RLᵀ.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxroot.core.arrays import Array, add_at, pick, xp
from jaxroot.core.control import frozen, in_float64, known, on_device, repeat, when
from jaxroot.core.floats import all_finite, epsilon, irregular, or_one
from jaxroot.core.jacobian import Jacobian
from jaxroot.data.slab import Batch
from jaxroot.equations.equation import Equation
from jaxroot.equations.nuisance import NuisanceLeverage
from jaxroot.equations.parameters import listed
from jaxroot.inference.algebra import inverses, matmul, square_roots, times, without
from jaxroot.inference.clusters import Grouping
from jaxroot.inference.influence import Influence, row_products
from jaxroot.inference.shares import Jacobians, Shares

POWERS = {"HC2": 0.5, "HC3": 1.0, "CR2": 0.5, "CR3": 1.0}

# With a penalty, or where a leverage is only approximate, one within this of 1 counts as 1.
NEARLY = 0.1
_PROBES = 8  # which take a leverage for a tenth of its size once in 10,000 rows
_SLIGHT, _AFFORDED = 2**28, 2**33  # multiplications that need no screening; and that are spent
_READ = 64  # what making a number of U or V costs, in multiplications


class Units(NamedTuple):
    """Some rows or clusters, in terms of θ. Their working covariances are LᵀN."""

    places: Array  # of rows, or the codes of clusters
    copies: Array
    influence: Array
    L: Array
    R: Array
    N: Array
    left: Array  # 1 less the leverage of absorbed effects
    m: Array
    alone: Array  # the projection on m's eigenvalue 1, if it has one

    def corrected(self, power: float, *stacks: Array) -> list[Array]:
        """(I − M)⁻ᵖ times each line of some stacks. A leverage of 1 is left as it is."""
        identity = np.eye(self.m.shape[1], dtype=self.m.dtype)
        rest = identity - self.alone
        B, left = identity - rest @ self.m, self.left[:, None, None]
        if power < 1:
            # With instruments a leverage can pass 1. Then there is no root, and p = 1 serves.
            root, exists = square_roots(B)
            B = B + xp.where(exists[:, None, None], root, 0)
        back = (inverses(B) @ rest).mT / left
        return [(x + x @ self.R.mT @ back @ self.L) / left**power for x in stacks]


class Screened(NamedTuple):
    """The units whose leverage is worth finding, and each unit's weight."""

    chosen: Array
    weight: Array
    copies: Array
    sampling: Array  # its mean over the total weight


class Leverage(NamedTuple):
    rows: Jacobians
    bread: Array  # −A⁻¹, or for GMM its left inverse
    mass: Array
    metric: Array  # a positive definite matrix in which θ's directions are of like size
    units: Array
    margin: Array  # how near to 1 a leverage counts as 1
    absorbed: Array = None  # each unit's leverage from effects that are not among the columns

    @classmethod
    def of(
        cls,
        rows: Jacobians,
        influence: Influence,
        jacobian: Jacobian,
        cov: Callable[[], Array] | None = None,
    ) -> "Leverage":
        eps, inverse = epsilon(rows.theta), -jacobian.sign * jacobian.inverse
        metric = when(~jacobian.definite, cov, inverse) if cov else inverse
        margin = xp.maximum(eps**0.5, 3 * eps * jacobian.condition)
        bread, mass = in_float64((influence.bread, influence.mass))
        return cls(rows, bread, mass, *frozen((metric, jacobian.units, margin)))

    def with_nuisance(self, nuisance: NuisanceLeverage, design: Array, sign: Array) -> "Leverage":
        """With the leverage of absorbed effects, which left this `design`."""
        if nuisance.columns is None:
            # A row that the effects fit exactly has nothing left to correct.
            each = xp.where(nuisance.each < 1 - epsilon(self.rows.theta) ** 0.5, nuisance.each, 0)
            return self._replace(absorbed=each, margin=self.margin if nuisance.is_exact else NEARLY)
        Z, size, extra = nuisance.columns, self.rows.size, nuisance.columns.shape[1]
        rows = self.rows.then(
            _with_columns, in_float64(design), Z, nuisance.weight * self.mass, sign
        )
        is_extra = (np.arange(size + extra) >= size).astype(Z.dtype)
        return self._replace(
            rows=rows._replace(size=size + extra),
            bread=xp.pad(self.bread, (0, extra)) + sign * np.diag(is_extra),
            units=xp.pad(self.units, (0, extra)) + is_extra,
        )

    def widened(self, readout: Array) -> Array:
        """With zeros for the columns of any effects."""
        return xp.pad(readout, [(0, 0), (0, self.rows.size - readout.shape[1])])

    def frozen(self) -> "Leverage":
        """For a search, which has no derivative."""
        source, equation, smooth, theta = frozen(self.rows[:4])
        rows = self.rows._replace(source=source, equation=equation, smooth=smooth, theta=theta)
        return Leverage(rows, *frozen(self[1:]))

    def of_units(self, way: Grouping | None, chosen: Array = None) -> Iterator[Units]:
        """For the `chosen` clusters of a way, or rows; by default for all."""
        found = self.rows.of_clusters(way, chosen) if way else self.rows.of_rows(chosen)
        return (self._in_theta(*one) for one in found)

    def screened(self, way: Grouping | None, floor: float, n: Array = None) -> Screened | None:
        """The units whose M may be more than `floor` from their share of I, the largest first.

        None if it is as quick to look at them all. `n` stands in for the rows of a stream.
        """
        rows, size, rank = self.rows.source.rows or n, len(self.bread), self.rows.rank
        each = rank * size * (_READ + 6 * size)
        if way:
            members = -(-len(way.codes) // way.size)
            rows, each, rank = way.size, each * members, min(rank * members, size)
        each += 60 * (rank > 1) * (rank + 8) ** 3
        if (rows and rows * each <= _SLIGHT) or size > self.rows.theta.size:
            return None
        parts, weight, copies, sampling, lengths = self.frozen()._probed()
        if way:
            total = functools.partial(add_at, np.zeros(way.size, weight.dtype), way.codes)
            parts = xp.stack([total(part * copies) for part in parts.T], axis=1)
            weight = total(weight)
            copies = 1.0 * (weight > 0)
            parts = parts - weight[:, None] / self.mass * lengths
        share = weight / self.mass / xp.maximum(copies, 1)
        # Large clusters differ from their share by chance, which changes no variance.
        sizes = xp.sqrt(xp.einsum("np,np->n", parts, parts) / _PROBES) - xp.minimum(share, 0.02) / 2
        sizes = sizes if self.absorbed is None else sizes / (1 - self.absorbed)
        sizes = xp.where(share > 0.25, 1, sizes) * (weight > 0)
        # All that may have leverage 1 get a look, unless each row costs as much as a cluster.
        most = max(int(_AFFORDED / each), 2 * size if way or rank < size else 8)
        return Screened(_largest(sizes, floor, most, size), weight, copies, sampling)

    def _probed(self) -> tuple[Array, ...]:
        """Each row's gᵀMg for some random g, in the metric's coordinates, and its weights."""
        metric, bread, mass = self.metric, self.bread, self.mass
        source, _, smooth, theta, *_ = self.rows
        spread = or_one(xp.sqrt(xp.abs(xp.diagonal(metric))))
        identity = np.eye(len(metric), dtype=metric.dtype)
        factor = xp.linalg.cholesky(metric / spread / spread[:, None] + self.margin * identity)
        factor = spread[:, None] * xp.where(all_finite(factor), factor, identity)
        probes = np.random.default_rng(0).normal(size=(_PROBES, len(metric))).astype(metric.dtype)
        left = -probes @ xp.linalg.solve(factor, bread) / mass
        given = (on_device(x, theta.dtype) for x in (left, probes @ factor.T))
        reader = Partial(_probe, smooth, theta, *given)
        blocks = (block for _, block in source.each_row(reader, _PROBES * smooth.value_width))
        parts, copies, sampling = (xp.concatenate(x) for x in zip(*blocks, strict=True))
        weight = in_float64(copies * sampling)
        return parts, weight, in_float64(copies), weight @ sampling / mass, (probes**2).sum(axis=1)

    def _in_theta(self, places: Array, shares: Shares) -> Units:
        bread = self.bread.T / self.mass
        L = times(shares.U, bread)
        N = times(shares.N, bread) if bread.shape[0] == bread.shape[1] else L  # GMM needs none
        # Lines of one length keep m free of units.
        lengths = frozen(or_one(xp.abs(L / self.units).max(axis=2, keepdims=True)))
        L, R, N = L / lengths, -shares.V * lengths, N * lengths
        left = xp.ones_like(shares.copies)
        left = left if self.absorbed is None else 1 - pick(self.absorbed, places)
        m = R @ L.mT * ((shares.copies > 0) / left)[:, None, None]
        large = xp.any(xp.abs(m).sum(axis=2) > 0.5)  # which bounds its eigenvalues
        alone = when(large, lambda: _projection(frozen(m), self.margin), xp.zeros_like(m))
        return Units(places, shares.copies, shares.value @ bread, L, R, N, left, m, alone)


def lone_directions(units: Units, scale: Array) -> Array:
    """For each unit, an eigenvector of M for the eigenvalue 1, of size 1 in `scale`; or zeros."""
    mix = units.alone @ irregular(np.ones(units.m.shape[1], units.m.dtype))
    vectors = frozen(xp.einsum("gk,gkd->gd", mix, units.L)) / scale
    return vectors / or_one(xp.abs(vectors).max(axis=1, keepdims=True))


def _with_columns(
    design: Array, Z: Array, weight: Array, sign: Array, places: Array, rows: Shares
) -> Shares:
    """Each row's H = x̂·s gains Z·s. So its Ω = −w·x̂x̃ᵀ is first factored in that very way."""
    x, z = pick(design, places), pick(Z, places)
    curvature = (sign * pick(weight, places) / or_one(rows.copies))[:, None]

    def along(vectors: Array, directions: Array) -> Array:
        return xp.sum(vectors * directions, -1, keepdims=True) / or_one(
            xp.sum(directions**2, -1, keepdims=True)
        )

    left = -xp.sum(along(rows.V, x[:, None]) * rows.U, axis=1)
    value = xp.hstack([rows.value, along(rows.value, left) * curvature * z])
    U, V = xp.hstack([left, curvature * z])[:, None], -xp.hstack([x, z])[:, None]
    return rows._replace(value=value, U=U, V=V, N=V * rows.sampling[:, None, None])


def _projection(m: Array, margin: Array) -> Array:
    """On the eigenvectors whose eigenvalues λ are within `margin` of 1."""
    identity = np.eye(m.shape[1], dtype=m.dtype)
    # Its eigenvalues are δ²/(δ² + (1 − λ)²), which McWeeny's iteration takes to 0 or 1.
    rough = xp.real(1j * margin * inverses((1 + 1j * margin) * identity - m)).astype(m.dtype)

    def sharpen(_: int, near: Array) -> Array:
        return near @ near @ (3 * identity - 2 * near)

    is_near = xp.trace(rough, axis1=1, axis2=2)[:, None, None] > 0.5
    found = when(is_near.any(), functools.partial(repeat, 8, sharpen, rough * is_near), 0 * rough)
    return xp.where(xp.abs(xp.trace(found, axis1=1, axis2=2))[:, None, None] > 0.5, found, 0)


def _probe(equation: Equation, theta: Array, left: Array, right: Array, batch: Batch) -> Array:
    sampling = jnp.ones_like(batch.count) if batch.sampling is None else batch.sampling
    sampling = jnp.where(batch.count > 0, sampling, 0)
    each = jax.vmap(functools.partial(row_products, equation, theta, batch), out_axes=1)
    return each(left, right) * sampling[:, None], batch.count, sampling


def _largest(sizes: Array, floor: float, most: int, width: int) -> Array:
    """The places of those above `floor`. A traced program has room for a fixed number."""
    if known(sizes) is None:
        return jnp.argsort(-sizes)[: min(most, 256 + 2 * width)]
    above = np.flatnonzero(sizes > floor)
    return np.sort(above[np.argsort(-sizes[above])[:most]])


_SUSPECT = 0.1  # a leverage that screening puts below this is not 1


class LeverageOne(NamedTuple):
    """The results whose variance the data cannot estimate, and the unit that is most to blame.

    That unit's M has an eigenvalue of 1. Its noise moves θ along the eigenvector and leaves no
    residual, so every sandwich and bootstrap misses it. An exact fit or an equation with no noise
    leaves no residual either, but all the rows share its leverage.
    """

    touched: Array = np.False_
    blame: Array = -1  # how many results that unit touches; −1 if no unit has leverage 1
    unit: Array = -1
    way: Grouping | None = None  # unless it is a row
    nearly: bool = False  # whether a leverage near 1 was enough

    @classmethod
    def among(
        cls, units: Units, leverage: Leverage, readout: Array, way: Grouping | None
    ) -> "LeverageOne":
        """The results are readout·θ."""
        vectors = lone_directions(units, leverage.units)
        readout = frozen(readout) * leverage.units
        readout = readout / or_one(xp.abs(readout).max(axis=1))[:, None]
        moved = xp.abs(matmul(vectors, readout.T)) > xp.minimum(10 * leverage.margin, 0.1)
        blame = xp.where(xp.any(vectors != 0, axis=1), moved.sum(axis=1), -1)
        return cls(moved.any(axis=0), blame.max(), pick(units.places, blame.argmax()), way)

    @property
    def found(self) -> Array:
        """Whether any unit has leverage 1, even if it touches no result."""
        return self.blame >= 0

    @property
    def culprit(self) -> str:
        return f"Cluster {self.way.label(self.unit)}" if self.way else f"Row {self.unit}"

    def joined(self, other: "LeverageOne") -> "LeverageOne":
        is_worse = other.blame > self.blame
        return LeverageOne(
            self.touched | other.touched,
            xp.maximum(self.blame, other.blame),
            xp.where(is_worse, other.unit, self.unit)[()],
            other.way if known(is_worse) else self.way,
            self.nearly or other.nearly,
        )

    def hide(self, cov: Array) -> Array:
        return without(cov, self.touched | np.zeros(len(cov), bool))

    def remarks(self, names: Sequence[str]) -> tuple[str, ...]:
        if not known(xp.any(self.touched)):
            return ()
        size = f"above {1 - NEARLY}: it almost" if self.nearly else "1: it"
        return (
            f"Warning: the variance of {listed(names, 1.0 * self.touched)} cannot be estimated, "
            f"and is NaN. {self.culprit} has leverage {size} alone determines some combination of "
            "the parameters, so its residuals say nothing of its noise.",
        )


def is_suspect(cov: Array, mean: Array, rounding: Array, eps: float) -> Array:
    """Whether some combination of a sum may come from one term, whose square is its variance.

    This needs no pass over the data, and clears nearly every fit.
    """
    cov, mean, rounding = frozen((cov, mean, rounding))
    spread = or_one(xp.sqrt(xp.diagonal(cov)))
    rest = (cov - xp.outer(mean, mean) - xp.diag(rounding**2)) / spread / spread[:, None]
    factor = xp.linalg.cholesky(rest - 100 * eps * np.eye(len(cov), dtype=rest.dtype))
    return ~xp.isfinite(factor).all()


def search(leverage: Leverage, way: Grouping | None, suspect: Array, readout: Array) -> LeverageOne:
    """Look at the clusters of a `way`, or at the rows, if they are `suspect`."""
    nothing, readout = LeverageOne(np.zeros(len(readout), bool)), leverage.widened(readout)

    def look() -> tuple[Array, ...]:
        screened = (fixed := leverage.frozen()).screened(way, _SUSPECT)
        found = fixed.of_units(way, screened and screened.chosen)
        return joined([nothing, *(LeverageOne.among(x, fixed, readout, way) for x in found)])[:3]

    return LeverageOne(*when(suspect, look, nothing[:3]), way)  # type: ignore[call-arg]


def joined(findings: Iterable[LeverageOne]) -> LeverageOne:
    return functools.reduce(LeverageOne.joined, findings)
