"""Whether an estimate is Neyman-orthogonal to the columns that were learnt.

A sandwich takes a learnt η as data. That is valid if D = ∂ψ/∂η, the slope of a row's influence, has
a mean of zero given the covariates. So D is regressed on those, and on the learnt columns. No
learner is exact, so its residuals have a mean of their own, and they are controlled for.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy

from jaxroot.core.arrays import Array, or_one, sum_by
from jaxroot.estimation.designs.learning import Learnt
from jaxroot.estimation.sample import Sample
from jaxroot.estimation.solved import Solved, observations_of

_STEP = 1e-5  # of a column's spread
_UNMOVED = 1e-9  # of an influence: a change that rounding can make
# A parameter fails if the covariates explain so much of D's squares, and chance would not; or if
# they explain far more, since a few clusters can make nothing significant.
_EXPLAINED, _CHANCE, _PLAINLY = 0.02, 1e-4, 0.3
_ROWS_EACH = 20  # for each covariate that is tried
_BIN, _MOST_BINS = 60, 20  # the fewest rows from which a spread is found, and the most such groups
_RARE = 0.01  # the chance at which inverse weights are usually cut off


def failures(solved: Solved, learnt: Learnt, read: Callable[[dict], Sample]) -> dict[str, Array]:
    """For each learnt column, which parameters fail. `read` gives the sample with other columns."""
    solved = replace(solved, sample=read({}))  # with any rows that absorbed effects left out
    data = solved.sample.prepared()
    influence = solved.influence(data)
    way = next(iter(solved.dependence(influence, data)[1].ways), None)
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
        parts = (np.c_[x.weight, x.leaves[0]][np.isin(x.index, chosen)] for x in found.rows())
        return np.concatenate(list(parts))[slots]

    # Random signs keep a change from being centred away, or taken up by the Jacobian.
    signs = np.zeros(len(learnt.folds))
    signs[places] = np.random.default_rng(0).choice([-1, 1], count)[units]
    before, found = influences(solved.sample), {}
    values = {name: x[learnt.examined][examined] for name, x in learnt.columns.items()}
    residuals = [source.residuals[examined] for source in learnt.sources.values()]
    factors = [1, *(x for column in values.values() for x in _factors(column))]
    controls = np.nan_to_num([x * factor for x in residuals for factor in factors]).T
    root, codes = np.sqrt(before[:, :1]), way.codes[units[rows]] if way else slots
    for name, source in learnt.sources.items():
        step = _STEP * or_one(np.nanstd(column := learnt.columns[name])) * signs
        change = (influences(read({name: column + step})) - before)[:, 1:]
        change *= np.abs(change).max(axis=0) > _UNMOVED * np.abs(before[:, 1:]).max(axis=0)
        slopes = change * signs[places[rows], None] / or_one(root)
        others = (values[k] for k, other in learnt.sources.items() if other.reads <= source.reads)
        covariates = source.covariates[examined, : len(rows) // _ROWS_EACH]
        tried = np.column_stack([np.ones(len(rows)), *others, covariates])
        spread = _local_spread(slopes, values[name])
        given = slopes / spread, np.nan_to_num(tried) * root, controls * root / spread
        found[name] = _is_explained(*given, codes)
    return found


def _factors(column: np.ndarray) -> list[np.ndarray]:
    """What a residual may be multiplied by in D. A chance comes in through inverse weights."""
    if np.nanmin(column) < 0 or np.nanmax(column) > 1:
        return [column]
    chance = np.clip(column, _RARE, 1 - _RARE)
    return [column, *(x**-power for x in (chance, 1 - chance) for power in (1, 2))]


def _local_spread(slopes: np.ndarray, column: np.ndarray) -> np.ndarray:
    """Of D among rows with a like prediction. A few large weights would hide its mean elsewhere."""
    count = np.clip(len(column) // _BIN, 1, _MOST_BINS)
    bins = np.argsort(np.argsort(column)) * count // len(column)
    squares = np.sum(slopes**2 / or_one(np.sum(slopes**2, axis=0)), axis=1)
    return or_one(np.sqrt(np.bincount(bins, squares)))[bins, None]


def _is_explained(slopes: Array, tried: Array, controls: Array, codes: Array) -> np.ndarray:
    controls = _span(controls)
    left = slopes - controls @ (controls.T @ slopes)
    tried = _span(tried)
    tried = _span(tried - controls @ (controls.T @ tried))
    shares = np.sum((tried.T @ left) ** 2, axis=0) / or_one(np.sum(slopes**2, axis=0))
    fails = shares > _PLAINLY
    for place in np.flatnonzero((shares > _EXPLAINED) & ~fails):
        sums = _span(sum_by(codes, tried * left[:, [place]], codes.max() + 1))
        fails[place] = scipy.special.chdtrc(sums.shape[1], np.sum(sums.sum(axis=0) ** 2)) < _CHANCE
    return fails


def _span(columns: np.ndarray) -> np.ndarray:
    return scipy.linalg.orth(columns / or_one(np.linalg.norm(columns, axis=0)), 1e-7)
