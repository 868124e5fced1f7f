"""How strong the instruments are, and tests of a coefficient that hold however weak they are.

Let a and p be the instruments' coefficients in regressions of the residual and of the endogenous
column. If the true coefficient is b above the estimate, a − b·p has a mean of zero. With one
instrument, testing that is Anderson and Rubin's score test. With more, Moreira's conditional
likelihood ratio gives the part of it that bears on b the most weight.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from jaxroot.core.arrays import Array, xp
from jaxroot.core.checks import check_level
from jaxroot.core.control import in_float64
from jaxroot.core.floats import epsilon, or_one
from jaxroot.core.tracing.graph import trace
from jaxroot.data.source import Source
from jaxroot.data.sparse import dense
from jaxroot.data.tables.table import Table
from jaxroot.equations.equation import Equation
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup
from jaxroot.inference.covariance import covariance
from jaxroot.inference.dependence import Dependence
from jaxroot.inference.reference import JointTest, Reference, Student, upper_tail
from jaxroot.inference.root import Root

# Below about this F, a 5% t test can reject too often (Lee, McCrary, Moreira and Porter, 2022).
STRONG = 100
_BLOCK = 2**20  # numbers that are factored at a time
_DENSE = 2**27  # numbers of a sparse design that are made dense, at most
_NODES = 48  # of the quadrature for a conditional p value
# Standard errors from the estimate, between which an interval's end is looked for.
_SEARCHED = np.concatenate([np.arange(0, 8, 0.125), np.geomspace(8, 1e8, 160)])


class ScoreTest(NamedTuple):
    """For one endogenous column, whose coefficient is measured in its standard errors."""

    a: Array
    p: Array
    covs: Array  # of a, of a with p, and of p
    df: Array

    def pvalues(self, b: Array) -> Array:
        """For the true coefficient being each of `b` above the estimate."""
        (aa, ap, pp), size, angle = self.covs, len(self.a), np.arctan(b)[:, None]
        cos, sin = np.cos(angle), np.sin(angle)
        g, h = cos * self.a - sin * self.p, sin * self.a + cos * self.p
        cos, sin = cos[:, None], sin[:, None]
        inverse = np.linalg.pinv(cos**2 * aa - 2 * cos * sin * ap + sin**2 * pp, hermitian=True)
        score = _form(g, inverse, g)
        if size == 1:
            return upper_tail(score, 1, self.df)
        # What h has that is independent of g says how strong the instruments are.
        cross = cos * sin * (aa - pp) + (cos**2 - sin**2) * ap
        h = h - (cross @ inverse @ g[:, :, None])[:, :, 0]
        left = sin**2 * aa + 2 * cos * sin * ap + cos**2 * pp - cross @ inverse @ cross
        strength = _form(h, np.linalg.pinv(left, hermitian=True), h)
        along = _form(g, inverse, h) ** 2 / _form(h, inverse, h)
        gap = score - strength
        ratio = np.maximum(gap + np.sqrt(gap**2 + 4 * along * strength), 0) / 2
        # The ratio exceeds x if χ²(1) + χ²(size − 1)·x/(x + strength) does.
        others = scipy.special.chdtri(size - 1, (np.arange(_NODES)[:, None] + 0.5) / _NODES)
        rest = np.maximum(ratio - others * ratio / or_one(ratio + strength), 0)
        return upper_tail(rest, 1, self.df).mean(axis=0)

    def last_accepted(self, side: float, level: float) -> float:
        """How many standard errors the values that are not rejected reach on one side."""
        (accepted,) = np.nonzero(self.pvalues(side * _SEARCHED) > 1 - level)
        if not len(accepted) or accepted[-1] == len(_SEARCHED) - 1:
            return np.inf if len(accepted) else 0.0
        low, high = _SEARCHED[accepted[-1] :][:2]
        return scipy.optimize.brentq(
            lambda b: self.pvalues(np.array([side * b]))[0] - 1 + level, low, high
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WeakInstruments(Reference):
    """Score tests for the estimates that are a multiple of one weakly identified coefficient."""

    others: Reference | None  # for the rest; None for t
    df: Array = None
    tests: Sequence[ScoreTest] = ()
    loadings: Array = None  # each estimate's on those coefficients, and whether it has any other

    @property
    def name(self) -> str:
        return self._others.name

    def of(self, matrix: Array) -> "WeakInstruments":
        others = self._others.of(matrix)
        loadings = np.column_stack(
            [matrix @ self.loadings[:, :-1], np.abs(matrix) @ self.loadings[:, -1]]
        )
        return WeakInstruments(self.others and others, others.df, self.tests, loadings)

    def df_of(self, matrix: Array) -> Array:
        return self._others.df_of(matrix)

    def pvalues(self, estimate: Array, stderr: Array) -> Array:
        found = np.array(self._others.pvalues(estimate, stderr))
        for i, test, sign in self._tested(stderr):
            found[i] = test.pvalues(-sign * estimate[i : i + 1] / stderr[i])[0]
        return found

    def reach(self, level: float, stderr: Array) -> tuple[Array, Array]:
        check_level(level)
        found = np.array(self._others.reach(level, stderr))
        for i, test, sign in self._tested(stderr):
            found[:, i] = [stderr[i] * test.last_accepted(side, level) for side in (-sign, sign)]
        return found[0], found[1]

    def joint_test(self, gap: Array, statistic: Array) -> JointTest:
        found = self._others.joint_test(gap, statistic)
        if len(gap) > 1 or not self._tested(statistic[None]):
            return found
        ((_, test, sign),) = self._tested(statistic[None])
        (pvalue,) = test.pvalues(-sign * np.sign(gap) * np.sqrt(statistic))
        return JointTest(pvalue, scipy.special.stdtrit(test.df, pvalue / 2) ** 2, test.df)

    @property
    def _others(self) -> Reference:
        return self.others or Student(in_float64(self.df))

    def _tested(self, stderr: Array) -> list[tuple[int, ScoreTest, float]]:
        uses = np.asarray(self.loadings) != 0
        places = np.flatnonzero((uses.sum(axis=1) == 1) & ~uses[:, -1] & (stderr > 0))
        return [
            (i, in_float64(self.tests[j]), np.sign(self.loadings[i, j]))
            for i, j in zip(places.tolist(), uses[places].argmax(axis=1), strict=True)
        ]


class Strength(NamedTuple):
    """Of the instruments for the column at `place`. It has a `test` if they are weak."""

    place: int
    f: float
    test: ScoreTest | None

    def remark(self, names: Sequence[str]) -> str:
        text = f"First-stage F for {names[self.place]}: {self.f:,.1f}."
        return text + bool(self.test) * (
            f" Below {STRONG} a t test can mislead, so its p value and interval are from the score "
            "test, and the interval may be lopsided or unbounded."
        )


def strengths(setup: Setup, root: Root, dependence: Dependence, stderr: Array) -> list[Strength]:
    """For each endogenous column of two-stage least squares."""
    model: Any = setup.model
    source, size = setup.problem.source, root.theta.size
    is_too_large = any(setup.problem.equation.sparse) and (source.rows or 0) * size > _DENSE
    if is_too_large or jax.process_count() > 1:
        return []

    def matrix(table: Table) -> np.ndarray:
        return model.side_by_side([np.asarray(dense(x)[:]) for x in table.leaves])

    R = _triangle(source, matrix)
    X, Z, noise = R[:, :size], R[:, size + 1 :], epsilon(root.theta) ** 0.7
    scales = or_one(np.linalg.norm(Z, axis=0))
    span, sizes, axes = np.linalg.svd(Z / scales, full_matrices=False)
    kept = sizes > noise * sizes[0]
    span, recoding = span[:, kept], axes[kept].T / sizes[kept] / scales[:, None]
    fitted = span.T @ R[:, : size + 1]  # in terms of orthonormal instruments
    left = np.linalg.norm(X - span @ fitted[:, :size], axis=0)

    def cov_of(outcome: Array, chosen: Array) -> tuple[Array, Array]:
        """Of chosen·γ, where γ is from the regression of a combination of [X y] on them."""
        weights = scipy.linalg.block_diag(outcome[:, None], recoding)
        problem = _regression(source, lambda table: matrix(table) @ weights, root, len(chosen.T))
        own = Root.at(problem, (fitted @ outcome).astype(root.theta.dtype))
        found = covariance(setup, own, dependence, "auto", chosen)
        cov = found.leverage_one.hide(chosen @ found.matrix @ chosen.T)
        return cov, np.min(found.df)

    found, theta = [], in_float64(root.reported)
    for place in np.flatnonzero((left > noise * np.linalg.norm(X, axis=0)) & (stderr > 0)).tolist():
        # The other columns take the instruments that they need, as in Sanderson and Windmeijer's F.
        others = np.delete(np.arange(size), place)
        Q, T = np.linalg.qr(fitted[:, others], mode="complete")
        chosen, column = Q[:, size - 1 :].T, np.eye(size + 1)[place] * stderr[place]
        column[others] = -np.linalg.solve(T[: size - 1], Q[:, : size - 1].T @ fitted @ column)
        p, (pp, df) = chosen @ fitted @ column, cov_of(column, chosen)
        f, test = p @ p / np.trace(pp), None
        if f < STRONG:
            residual = np.append(-theta, 1)
            aa, both = (cov_of(x, chosen)[0] for x in (residual, residual + column))
            covs = np.array([aa, (both - aa - pp) / 2, pp])
            test = _score_test(chosen @ fitted @ residual, p, covs, df)
        found += [Strength(place, f, test)] * bool(np.isfinite(f))
    return found


def with_score_tests(
    others: Reference | None, df: Array, found: Sequence[Strength], readout: Array
) -> Reference | None:
    """The reference distribution for readout·θ."""
    if not (weak := [one for one in found if one.test]):
        return others
    places = [one.place for one in weak]
    rest = np.abs(np.delete(readout, places, axis=1)).sum(axis=1)
    loadings = np.column_stack([readout[:, places], rest])
    return WeakInstruments(others, df, tuple(one.test for one in weak), loadings)  # type: ignore[misc]


def _score_test(a: Array, p: Array, covs: Array, df: Array) -> ScoreTest:
    size = len(a)
    if df < 4 * size:
        # So few degrees of freedom cannot show how the instruments' variances differ.
        covs = np.trace(covs, axis1=1, axis2=2)[:, None, None] * np.eye(size) / size
        return ScoreTest(a, p, covs, df)
    # As in Hotelling's test, since the inverse of an estimated covariance is too large.
    return ScoreTest(a, p, covs * df / (df - size + 1), df - size + 1)


def _triangle(source: Source, matrix: Callable[[Table], np.ndarray]) -> np.ndarray:
    """R, with RᵀR the weighted mean of the rows' squares. It keeps the digits that those lose."""
    found: list[Array] = []
    mass = 0.0
    for block in (block for part in source.parts() for block in _blocks(part.table)):
        weight = np.ones(len(block))
        for given in (block.count, block.sampling):
            weight = weight if given is None else weight * given
        found = [xp.linalg.qr(np.vstack([*found, matrix(block) * weight[:, None] ** 0.5]), "r")]
        mass += weight.sum()
    return found[0] / mass**0.5


def _blocks(table: Table) -> Iterator[Table]:
    table, step = table.on_host(), max(_BLOCK // table.row_size, 1)
    return (table[start : start + step] for start in range(0, len(table), step))


def _regression(
    source: Source, matrix: Callable[[Table], np.ndarray], root: Root, size: int
) -> Problem:
    """Least squares for the first column of a `matrix` on the others, with the rows' weights."""
    dtype = root.theta.dtype

    def columns(table: Table) -> Table:
        both = np.vstack([matrix(block).astype(dtype) for block in _blocks(table)])
        return replace(table, leaves=[np.ascontiguousarray(both[:, 1:]), both[:, 0].copy()])

    vector, number = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((size,), ()))
    equation = Equation(trace(_least_squares, [vector, number], vector), (False, False))
    return Problem(equation, source.map(columns))


def _least_squares(row: list[Array], theta: Array) -> tuple[Array, Array]:
    error = row[1] - row[0] @ theta
    return row[0] * error, error**2 / 2


def _form(left: Array, matrices: Array, right: Array) -> Array:
    return np.einsum("bi,bij,bj->b", left, matrices, right)
