"""Whether an estimate is Neyman-orthogonal to the columns that were learnt.

A sandwich takes a learnt η as data. That is valid if D = ∂ψ/∂η, the slope of a row's influence, has
a mean of zero given the covariates. Otherwise ψ lacks the term E[D | covariates]·r, where r is the
learner's residual (Newey, 1994). So D is scaled by the spread of r, and compared with ψ.

In a doubly robust or partialled-out equation, D is a sum of residuals times functions of the
covariates. That is algebra, which shows however poor the learners are. Any other D is orthogonal
only by a property of the data, such as a randomised treatment, so is regressed on the covariates.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy

from jaxroot.core.arrays import Array, or_one, sum_by
from jaxroot.estimation.designs.learning import Column, Learnt
from jaxroot.estimation.sample import Sample
from jaxroot.estimation.solved import Solved, observations_of

_STEP = 1e-5  # of a column's spread
_UNMOVED = 1e-9  # of an influence: a change that rounding can make
_ROWS_EACH = 20  # for each covariate that is tried
_RARE, _NEVER = 0.01, 1e-6  # chances: where inverse weights are usually cut off, and must be
_NOISE = 15  # over n, the share of D's squares that a sample mean, such as an intercept, can add
# A missing term with a slighter share of ψ's variance is harmless. A larger one fails if chance
# would not explain it; or if it is plain, and D rests on too few rows or clusters for any test.
_SLIGHT, _CHANCE, _PLAIN, _FEW = 0.01, 1e-3, 0.1, 20


def failures(solved: Solved, learnt: Learnt, read: Callable[[dict], Sample]) -> dict[str, Array]:
    """For each learnt column, which parameters fail. `read` gives the sample with other columns."""
    solved = replace(solved, sample=read({}))  # with any rows that absorbed effects left out
    data = solved.sample.prepared()
    influence = solved.influence(data)
    way = solved.clusters(data)
    count = influence.problem.source.rows or 0
    units = np.arange(count)[observations_of(data)]
    places = solved.sample.missing_rows.kept(len(units))
    _, examined, rows = np.intersect1d(learnt.examined, places, return_indices=True)
    chosen, slots = np.unique(units[rows], return_inverse=True)

    def influences(sample: Sample) -> np.ndarray:
        """Of the examined rows, after their weights."""
        found = replace(solved, sample=sample).influence(sample.prepared())
        if found.problem.source.rows != count:
            raise ValueError("A slight change in a learnt column leaves some rows with no value.")
        blocks = replace(found, bread=influence.bread).rows()
        parts = ((x.index, np.c_[x.weight, x.leaves[0] * x.count[:, None]]) for x in blocks)
        return np.concatenate([part[np.isin(index, chosen)] for index, part in parts])[slots]

    # Random signs keep a change from being centred away, or taken up by a first stage.
    signs = np.zeros(len(learnt.folds))
    signs[places] = np.random.default_rng(0).choice([-1, 1], count)[units]
    before, slopes = influences(solved.sample), {}
    kept = before[:, 0] > 0
    for name, column in learnt.columns.items():
        step = _STEP * or_one(np.nanstd(column)) * signs
        change = (influences(read({name: column + step})) - before)[:, 1:]
        change *= np.abs(change) > _UNMOVED * np.abs(before[:, 1:]).max(axis=0)
        slopes[name] = change / step[places[rows], None]
        # Where H clips a column, it does not use what was learnt.
        if (used := (values := column[places[rows]])[change.any(axis=1)]).size:
            kept &= ~((values < used.min()) | (values > used.max()))

    found = {name: own.any(axis=0) for name, own in slopes.items()}
    names = [name for name, moves in found.items() if moves.any()]
    if not (names and kept.any()):
        return found
    sources = {name: learnt.sources[name].at(examined[kept]) for name in names}
    root, codes = np.sqrt(before[kept, :1]), (way.codes[units[rows]] if way else slots)[kept]
    scales = or_one(np.linalg.norm(before[kept, 1:] / root, axis=0))
    residuals = _span(root * _residual_terms([*sources.values()]))
    for name, source in sources.items():
        D, spread = slopes[name][kept] / root / scales, _spread(source)
        D, left = D * spread, (D - residuals @ (residuals.T @ D)) * spread
        others = (other.values for other in sources.values() if other.reads <= source.reads)
        tried = np.column_stack([*_covariates(source), *others])
        tried = _span(np.nan_to_num(tried) * root / spread)
        found[name] = np.array([_fails(*x, tried, codes) for x in zip(D.T, left.T, strict=True)])
    return found


def _covariates(source: Column) -> list[np.ndarray]:
    rows = len(source.values)
    return [np.ones(rows), *source.covariates.T[: rows // _ROWS_EACH]]


def _is_chance(values: np.ndarray) -> bool:
    return not np.any((values < 0) | (values > 1))


def _residual_terms(sources: list[Column]) -> np.ndarray:
    """Each residual times what may multiply it in D. A chance comes in through inverse weights."""
    factors = _covariates(max(sources, key=lambda source: source.covariates.shape[1]))
    for values in (source.values for source in sources):
        chance = np.clip(values, _NEVER, 1 - _NEVER)
        inverses = [x**-power for x in (chance, 1 - chance) for power in (1, 2)]
        factors += [values, *inverses * _is_chance(values)]
    return np.nan_to_num([source.residuals * x for source in sources for x in factors]).T


def _spread(source: Column) -> np.ndarray:
    """Of r in each row. Where only some rows are learnt from, they stand in for the rest."""
    values, share = source.values[:, None], np.mean(~np.isnan(source.residuals))
    shape = np.fmax(values * (1 - values), _RARE) if _is_chance(values) else np.ones_like(values)
    variance = or_one(np.mean(np.nan_to_num(source.residuals) ** 2)) / or_one(share) ** 2
    return np.sqrt(variance * shape / shape.mean())


def _fails(D: Array, left: Array, tried: Array, codes: Array) -> bool:
    """For one parameter, whose ψ has a norm of 1. `left` is what the residuals leave of D."""
    if left @ left <= (_SLIGHT + _NOISE / len(D)) * np.minimum(D @ D, 1):
        return False
    squares = np.bincount(codes, D**2)
    is_untestable = squares.sum() ** 2 < _FEW * np.sum(squares**2)  # by Kish's effective size
    if is_untestable and np.sum((D @ tried) ** 2) > _PLAIN:
        return True
    # A poor learner's residuals have a mean of their own. If they are most of D, that is no fault
    # of H; and if not, taking them away would only bring it in.
    own = left if 2 * left @ left < D @ D else D
    axes = _span(sum_by(codes, tried * own[:, None], int(codes.max()) + 1))
    pvalue = scipy.special.chdtrc(axes.shape[1], np.sum(axes.sum(axis=0) ** 2))
    return pvalue < _CHANCE and np.sum((own @ tried) ** 2) > _SLIGHT


def _span(columns: np.ndarray) -> np.ndarray:
    return scipy.linalg.orth(columns / or_one(np.linalg.norm(columns, axis=0)), 1e-7)
