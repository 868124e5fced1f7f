"""Finding the columns of a design that earlier ones, or the absorbed effects, determine."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxroot.absorbed.effects import Effects
from jaxroot.absorbed.levels import Levels, dummies_for, factors_of
from jaxroot.absorbed.projection import Projection
from jaxroot.core.checks import WIDE
from jaxroot.estimation.formulas.formula import Aliasing
from jaxroot.estimation.formulas.frame import Frame
from jaxroot.estimation.formulas.sample import FormulaSample
from jaxroot.inference.algebra import dependent_columns, runs, triangle

_EPS = np.finfo(float).eps
# An exact combination is zero but for the rounding of its columns' values, which goes by their
# size; and that of the algebra, which goes by their spread, since they are centred first.
_STORED, _FACTORED, _PROJECTED = 4 * _EPS, 200 * _EPS, 1e-12
_DEPARTS = 1e-7  # the share of the columns' spread by which a new row may miss the relation
_HELD, _PRODUCTS = 2**24, 2**38  # numbers in a block of rows; and multiplications in all


def without_collinear(sample: FormulaSample) -> FormulaSample | None:
    """The sample with no such column. None if it has none, or nothing else."""
    given, formula, names = sample, sample.formula, sample.formula.design.names
    rows = sum(map(len, sample.frames))
    if not 0 < len(names) <= WIDE or rows * len(names) ** 2 > _PRODUCTS:
        return None
    if formula.effects:  # the rows that the effects fit exactly do not count
        sample = replace(sample, frames=sample.without(sample.prepared().dropped(sample.H)).frames)
    # A baseline hazard or a conditional likelihood removes a constant from each stratum or group.
    has_levels = sample.H.constant == "none" and sample.in_memory
    sets = [sample.roles[role][0] for role in ("strata", "groups") if role in sample.roles]
    effects = formula.effects or tuple((name,) for name in sets * has_levels)
    absorbing = replace(formula, effects=effects)
    has_constant = bool(formula.adds_intercept or effects or sample.H.constant == "none")

    frame = next(_counted(sample))
    factors = factors_of(absorbing.effect_ids(frame), np.ones(len(frame), bool))
    origin = formula.design.row_maker(formula.factors, frame, float)(slice(1))[0] * has_constant
    R, size, spread = _triangle(sample, origin, factors)
    rounding = _STORED * size + (_PROJECTED if effects else _FACTORED) * spread

    # A base level that the formula names goes before any other level, and an endogenous column
    # before any instrument.
    exogenous = set(sample.instruments[0].names if sample.instruments else names)
    order = np.lexsort([np.isin(names, formula.design.bases), [x not in exogenous for x in names]])
    found = dependent_columns(R[:, order], rounding[order])
    if not found or (len(found) == len(names) and not formula.adds_intercept):
        return None
    omitted = tuple(names[place] for place in sorted(order[[*found]]))
    relations = np.array([*found.values()])[:, np.argsort(order)]

    misses = np.abs(relations) @ (_DEPARTS * spread + 100 * rounding) / np.sqrt(rows)
    mixing = np.random.default_rng(0).uniform(1, 2, len(found))
    direction = mixing / np.where(misses > 0, misses, _DEPARTS) @ relations
    levels = None
    if effects:
        gaps = formula.design.matrix(formula.factors, frame, float) @ direction - origin @ direction
        levels = Effects.of(factors, np.ones(len(frame), bool), gaps)
    aliasing = Aliasing(direction, float(origin @ direction), effects, levels)
    formula = replace(formula, design=replace(formula.design, omitted=omitted), aliasing=aliasing)
    instruments = sample.instruments
    instruments = instruments and (replace(instruments[0], omitted=omitted), instruments[1])
    return replace(given, formula=formula, instruments=instruments)


def _counted(sample: FormulaSample) -> Iterator[Frame]:
    return filter(len, (frame.without(~frame.counted) for frame in sample.frames))


def _triangle(
    sample: FormulaSample, origin: np.ndarray, factors: list[Levels]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """R for what the effects leave of X − origin; and the norms of X's columns, and of those."""
    formula, squares = sample.formula, np.zeros((2, len(origin)))

    def blocks() -> Iterator[np.ndarray]:
        for frame in _counted(sample):
            make = formula.design.row_maker(formula.factors, frame, float)
            for rows in [slice(None)] if factors else runs(len(frame), _HELD // len(origin)):
                X = make(rows)
                squares[0] += np.einsum("nd,nd->d", X, X)
                X -= origin
                squares[1] += np.einsum("nd,nd->d", X, X)
                if factors:  # the second projection removes the error of the first
                    projection = Projection(dummies_for(factors), np.ones(len(X)))
                    X = projection.residuals(projection.residuals(X))
                yield X

    R = triangle(blocks())
    return R, np.sqrt(squares[0]), np.sqrt(squares[1])
