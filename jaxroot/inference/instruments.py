"""How strong the instruments are, and tests of a coefficient that hold however weak they are.

Let a and p be the instruments' coefficients in regressions of the residual and of the endogenous
column. If the true coefficient is b above the estimate, a − b·p has a mean of zero. With one
instrument, testing that is Anderson and Rubin's score test. With more, Moreira's conditional
likelihood ratio gives the part of it that bears on b the most weight.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import scipy

from jaxroot.core.arrays import Array, Scalar, epsilon, or_one
from jaxroot.core.control import in_float64
from jaxroot.core.tracing.graph import trace
from jaxroot.data.sparse import dense
from jaxroot.data.tables.table import Table
from jaxroot.equations.equation import Equation
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup
from jaxroot.inference.algebra import dependent_columns, runs, transformed, triangle
from jaxroot.inference.covariance import Covariance, covariance
from jaxroot.inference.dependence import Dependence
from jaxroot.inference.reference import Curve, JointTest, Student, upper_tail
from jaxroot.inference.remarks import Remark, Remarks
from jaxroot.inference.result import Inference
from jaxroot.inference.root import Root

# Below about this F, a 5% t test can reject too often (Lee, McCrary, Moreira and Porter, 2022).
STRONG = 100
_BLOCK = 2**20  # numbers that are factored at a time
_DENSE = 2**27  # numbers of a sparse design that are made dense, at most
_NODES = 48  # of the quadrature for a conditional p value


class RobustTest(NamedTuple):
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


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class WeakInstruments(Student):
    """Score tests for the estimates that are a multiple of one weakly identified coefficient."""

    others: Student | None  # for the rest; None for t
    tests: Sequence[RobustTest]
    loadings: Array  # each estimate's on those coefficients, and whether it has any other

    @property
    def name(self) -> str:
        return self._others.name

    def df_of(self, matrix: Array) -> Scalar | None:
        return self._others.df_of(matrix)

    def of(self, matrix: Array) -> "WeakInstruments":
        others, own, rest = self._others.of(matrix), self.loadings[:, :-1], self.loadings[:, -1]
        loadings = np.column_stack([matrix @ own, np.abs(matrix) @ rest])
        return replace(self, df=others.df, others=self.others and others, loadings=loadings)

    def curves(self, stderr: Array) -> Iterator[tuple[int, Curve]]:
        uses = np.asarray(self.loadings) != 0
        for i in np.flatnonzero((uses.sum(axis=1) == 1) & ~uses[:, -1] & (stderr > 0)).tolist():
            a, p, covs, df = in_float64(self.tests[j := uses[i].argmax()])
            # For a negative multiple, b changes sign.
            sign = np.sign(self.loadings[i, j])
            signs = np.array([1, sign, 1])[:, None, None]
            yield i, RobustTest(a, sign * p, signs * covs, df).pvalues

    def joint_test(self, gap: Array, statistic: Array) -> JointTest:
        for i, curve in self.curves(statistic[None]) if len(gap) == 1 else ():
            (pvalue,) = curve(-np.sign(gap) * np.sqrt(statistic))
            df = self.tests[int(np.flatnonzero(self.loadings[i])[0])].df
            return JointTest(pvalue, scipy.special.stdtrit(df, pvalue / 2) ** 2, df)
        return self._others.joint_test(gap, statistic)

    @property
    def _others(self) -> Student:
        return self.others or Student(in_float64(self.df))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FirstStage(Inference):
    """An `Inference` for the regression of one endogenous column on all the instruments.

    Attributes:
        robust_f: The Wald statistic of the excluded instruments, over their number.
        effective_f: Montiel Olea and Pflueger's F, which is the better guide to the bias of
            two-stage least squares. With one excluded instrument the two are the same.
    """

    robust_f: Array
    effective_f: Array

    def _notes(self) -> Remarks:
        both = f"Robust F = {self.robust_f:,.2f}, and effective F = {self.effective_f:,.2f}."
        return Remarks([both]) + super()._notes()


def with_score_tests(
    rows: "Projected", root: Root, found: Covariance, chosen: Array | None
) -> tuple[Student | None, Remarks]:
    """The reference distribution for chosen·θ, and a remark for each endogenous column."""
    size, cov = root.theta.size, transformed(root.readout(), found.matrix, epsilon(root.theta))
    tests, remarks = {}, []
    for place, f, test in _strengths(rows, np.sqrt(np.abs(cov.diagonal()))):
        text = f"First-stage F for {rows.setup.names[place]}: {f:,.1f}."
        if test:
            tests[place] = test
            text += (
                f" Below {STRONG} a t test can mislead, so its p value and interval are from the "
                "score test, and the interval may be lopsided or unbounded."
            )
        remarks.append(Remark(text, ("strength",) if test else ("strength", "statistic")))
    readout = np.eye(size) if chosen is None else chosen
    rest = np.abs(np.delete(readout, [*tests], axis=1)).sum(axis=1)
    loadings = np.column_stack([readout[:, [*tests]], rest])
    weak = WeakInstruments(
        found.df, others=found.reference, tests=(*tests.values(),), loadings=loadings
    )
    return weak if tests else found.reference, Remarks(remarks)


def can_factor(setup: Setup) -> bool:
    """Whether the model has instruments, and this process can hold its rows as dense blocks."""
    numbers = (setup.problem.source.rows or 0) * setup.layout.size
    is_too_large = any(setup.problem.equation.sparse) and numbers > _DENSE
    return hasattr(setup.model, "instruments") and not is_too_large and jax.process_count() == 1


class Projected(NamedTuple):
    """[X y] in terms of orthonormal instruments, from the R of all the rows' [X y Z]."""

    setup: Setup  # at the root
    dependence: Dependence
    R: np.ndarray
    span: np.ndarray  # an orthonormal basis of its columns for Z
    recoding: np.ndarray  # from Z to that basis
    fitted: np.ndarray
    is_endogenous: np.ndarray

    @classmethod
    def of(cls, setup: Setup, dependence: Dependence, R: Array | None = None) -> Self:
        """The rows are read only if their `R` is not known yet."""
        R = _triangle(setup) if R is None else R
        size, noise = setup.theta.size, epsilon(setup.theta) ** 0.7
        X, Z = R[:, :size], R[:, size + 1 :]
        scales = or_one(np.linalg.norm(Z, axis=0))
        span, sizes, axes = np.linalg.svd(Z / scales, full_matrices=False)
        kept = sizes > noise * sizes[0]
        span, recoding = span[:, kept], axes[kept].T / sizes[kept] / scales[:, None]
        fitted = span.T @ R[:, : size + 1]
        left = np.linalg.norm(X - span @ fitted[:, :size], axis=0)
        is_endogenous = left > noise * np.linalg.norm(X, axis=0)
        return cls(setup, dependence, R, span, recoding, fitted, is_endogenous)

    @property
    def residual(self) -> np.ndarray:
        """As a combination of [X y]."""
        return np.append(-in_float64(self.setup.theta), 1)

    def regressed(self, outcome: Array, on: Array, at: Array, *rule: Any) -> Covariance:
        """Of the least squares of one combination of [X y] `on` several of the instruments.

        `at` is its root, and the `rule` is as `covariance` takes it.
        """
        weights = scipy.linalg.block_diag(outcome[:, None], self.recoding @ on)
        dtype = self.setup.theta.dtype

        def columns(table: Table) -> Table:
            parts = (_matrix(self.setup, block) @ weights for block in _blocks(table))
            both = np.vstack([part.astype(dtype) for part in parts])
            return replace(table, leaves=[np.ascontiguousarray(both[:, 1:]), both[:, 0].copy()])

        vector, number = (jax.ShapeDtypeStruct(shape, dtype) for shape in (at.shape, ()))
        equation = Equation(trace(_least_squares, [vector, number], vector), (False, False))
        problem = Problem(equation, self.setup.problem.source.map(columns))
        return covariance(self.setup, Root.at(problem, at.astype(dtype)), self.dependence, *rule)


def first_stages(
    rows: Projected, options: Mapping[str, Any], names: Sequence[str]
) -> dict[str, Any]:
    """As plain data: the "stages" by column, and Hansen's "j" with its degrees of freedom."""
    model: Any = (setup := rows.setup).model
    size, eps = setup.theta.size, epsilon(setup.theta)
    Z, fitted = rows.R[:, size + 1 :], rows.fitted
    own = setup.data.schema.columns[2] or [f"z[{i}]" for i in range(len(Z.T) - model.intercept)]
    labels = np.array([*names[: model.intercept], *own])
    redundant = dependent_columns(Z, eps**0.7 * np.linalg.norm(Z, axis=0))
    kept = np.delete(np.arange(len(labels)), [*redundant])
    Q, T = np.linalg.qr(Z[:, kept])
    inverse = np.linalg.solve(T, Q.T @ rows.span)  # from the orthonormal instruments to those kept
    excluded = _complement(fitted[:, :size][:, ~rows.is_endogenous])
    # A first stage has no likelihood to trust, and `gmm` makes no correction.
    correction = options.get("correction", "HC0").replace("model", "auto")
    adjust, chosen = options.get("cluster_adjust"), np.r_[inverse, excluded]
    stages, count = {}, len(kept)
    for place in np.flatnonzero(rows.is_endogenous).tolist():
        at, column = fitted[:, place], np.eye(size + 1)[place]
        found = rows.regressed(column, np.eye(len(at)), at, correction, chosen, adjust)
        cov = found.leverage_one.hide(transformed(chosen, in_float64(found.matrix), eps))
        p, V = excluded @ at, cov[count:, count:]
        stages[names[place]] = {
            "names": tuple(labels[kept].tolist()),
            "theta": inverse @ at,
            "cov": cov[:count, :count],
            "df": np.asarray(found.df)[:count] if np.ndim(found.df) else found.df,
            "correction": found.correction,
            "robust_f": _wald(p, V, eps) / len(p),
            "effective_f": p @ p / np.trace(V),
        }
    if not len(spare := _complement(fitted[:, :size])):
        return {"stages": stages, "j": None}
    # The moments that the fit leaves free, with their covariance at its own residuals.
    V = rows.regressed(rows.residual, spare.T, np.zeros(len(spare)), "HC0").matrix
    return {"stages": stages, "j": (_wald(spare @ fitted @ rows.residual, V, eps), len(spare))}


def _strengths(rows: Projected, stderr: Array) -> Iterator[tuple[int, float, RobustTest | None]]:
    """Each endogenous column's place and first-stage F; and its test, if the F is small."""
    fitted, residual, size = rows.fitted, rows.residual, len(stderr)

    def cov_of(outcome: Array, chosen: Array) -> tuple[Array, Array]:
        """Of chosen·γ, where γ is from the regression of a combination of [X y]."""
        found = rows.regressed(outcome, np.eye(len(fitted)), fitted @ outcome, "auto", chosen)
        return found.leverage_one.hide(chosen @ found.matrix @ chosen.T), np.min(found.df)

    for place in np.flatnonzero(rows.is_endogenous & (stderr > 0)).tolist():
        # The other columns take the instruments that they need, as in Sanderson and Windmeijer's F.
        others = np.delete(np.arange(size), place)
        Q, T = np.linalg.qr(fitted[:, others], mode="complete")
        chosen, column = Q[:, size - 1 :].T, np.eye(size + 1)[place] * stderr[place]
        column[others] = -np.linalg.solve(T[: size - 1], Q[:, : size - 1].T @ fitted @ column)
        p, (pp, df) = chosen @ fitted @ column, cov_of(column, chosen)
        if (f := p @ p / np.trace(pp)) < STRONG:
            aa, both = (cov_of(x, chosen)[0] for x in (residual, residual + column))
            covs = np.array([aa, (both - aa - pp) / 2, pp])
            yield place, f, _score_test(chosen @ fitted @ residual, p, covs, df)
        elif np.isfinite(f):
            yield place, f, None


def _score_test(a: Array, p: Array, covs: Array, df: Array) -> RobustTest:
    size = len(a)
    if df < 4 * size:
        # So few degrees of freedom cannot show how the instruments' variances differ.
        covs = np.trace(covs, axis1=1, axis2=2)[:, None, None] * np.eye(size) / size
        return RobustTest(a, p, covs, df)
    # As in Hotelling's test, since the inverse of an estimated covariance is too large.
    return RobustTest(a, p, covs * df / (df - size + 1), df - size + 1)


def _triangle(setup: Setup) -> Array:
    """R, for which RᵀR is the weighted mean of the rows' squares."""
    masses = []

    def weighted(table: Table) -> Array:
        weights = np.ones(len(table)) if table.weight is None else in_float64(table.weight)
        masses.append(weights.sum())
        return _matrix(setup, table) * weights[:, None] ** 0.5

    blocks = (block for part in setup.problem.source.parts() for block in _blocks(part.table))
    return triangle(map(weighted, blocks)) / np.sqrt(sum(masses))


def _blocks(table: Table) -> Iterator[Table]:
    return map(table.on_host().__getitem__, runs(len(table), _BLOCK // table.row_size))


def _matrix(setup: Any, table: Table) -> np.ndarray:
    """Some rows' [X y Z]."""
    return setup.model.side_by_side([np.asarray(dense(x)[:]) for x in table.leaves])


def _least_squares(row: list[Array], theta: Array) -> tuple[Array, Array]:
    error = row[1] - row[0] @ theta
    return row[0] * error, error**2 / 2


def _form(left: Array, matrices: Array, right: Array) -> Array:
    return np.einsum("bi,bij,bj->b", left, matrices, right)


def _complement(columns: np.ndarray) -> np.ndarray:
    """Orthonormal rows for all the directions that some independent columns lack."""
    return np.linalg.qr(columns, mode="complete")[0][:, columns.shape[1] :].T


def _wald(value: np.ndarray, cov: np.ndarray, eps: float) -> float:
    """NaN if there are too few clusters to test so many."""
    if not np.isfinite(cov).all() or np.linalg.eigvalsh(cov)[0] <= 100 * eps * np.trace(cov):
        return np.nan
    return float(value @ np.linalg.solve(cov, value))
