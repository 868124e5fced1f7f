"""Average effects of a variable, taken through every term that uses it."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxroot.core.arrays import Array, PyTree
from jaxroot.estimation.formulas.columns import as_series
from jaxroot.estimation.formulas.design import Design, Factor
from jaxroot.estimation.formulas.formula import Formula
from jaxroot.estimation.formulas.frame import Frame
from jaxroot.estimation.formulas.rows import depends_on_other_rows
from jaxroot.estimation.prediction import Mean, Predictor, along, flat, means

_STEP = 2.0**-17  # of a value's size
_JUMP = 1e-4  # the second difference, as a share of a column's size, that no smooth term has
_MOST_GROUPS = 1000
_HELD = 2**22  # numbers in the slopes of the effects that share one product with the design


class MarginalEffects(NamedTuple):
    names: tuple[str, ...]
    values: np.ndarray
    slopes: np.ndarray  # their Jacobian in θ
    remarks: tuple[str, ...]


@dataclass
class _Variable:
    """What a column holds, and so how it is moved: from level to level, or by a small step."""

    name: str
    levels: list[PyTree] = field(default_factory=list)  # the base first; none for a number
    least: float = np.inf
    most: float = -np.inf
    is_binary: bool = True
    fault: ValueError | None = None  # why it has no effect

    def add(self, frame: Frame, factors: Sequence[Factor]) -> None:
        column = frame[self.name]
        column = column.dropna() if column.hasnans else column
        if column.dtype.kind in "mM":
            self.fault = ValueError(f"`{self.name}` holds times. Add it as a column of numbers.")
        elif column.dtype.kind in "biuf":
            values = column.to_numpy(float)
            self.least, self.most = values.min(initial=self.least), values.max(initial=self.most)
            self.is_binary = self.is_binary and bool(((values == 0) | (values == 1)).all())
            self.levels = [0, 1] if column.dtype.kind == "b" else []
            valued = (f for f in factors if f.levels or self.name not in f.expression.optional)
            steps = (f for f in valued if f.levels or f.encode(frame).dtype == bool)
            self.fault = next((_jumps(self.name, factor) for factor in steps), None)
        else:
            self.is_binary, found = False, column.drop_duplicates().sort_values().tolist()
            levels = list(dict.fromkeys(self.levels + found))
            self.levels = levels if hasattr(column, "cat") else sorted(levels)

    def settle(self, formula: Formula) -> None:
        factors = formula.using(self.name)
        if own := [f for f in factors if f.levels and f.expression.labelled_column == self.name]:
            self.levels, self.is_binary = _base_first(formula, own[0]), False
        elif self.is_binary and self.least < self.most:
            self.levels = [0, 1]
        others = (f.expression for f in factors if f.expression.reads != "row")
        faults = (depends_on_other_rows(expression.text) for expression in others)
        self.fault = next(faults, None if self.levels else self.fault)

    def effects(self, contrast: str) -> list[str]:
        if contrast == "mean":
            return [f"{self.name}[{level}]" for level in self.levels] or [self.name]
        if self.is_binary or not self.levels:
            return [self.name]
        return [f"{self.name}[T.{level}]" for level in self.levels[1:]]


class _Sum(NamedTuple):
    """One effect in each row, and its slopes in η, along the whole design and along `change`."""

    value: np.ndarray
    slopes: np.ndarray
    columns: list[int]
    direct: np.ndarray  # summed over the rows, for each of `columns`


@dataclass(frozen=True)
class Averager:
    formula: Formula
    predictor: Predictor
    mean: Mean
    theta: PyTree
    contrast: str  # between a variable's levels; or "mean", for none

    def effects(
        self,
        frames: Iterable[Frame],
        names: str | Sequence[str] | None,
        at: Mapping[str, PyTree],
        by: Sequence[str],
    ) -> MarginalEffects:
        """`frames` is read twice."""
        variables, remarks = self._variables(frames, names)
        choices = choices_in(at, self.formula.using)
        settings = [dict(zip(at, one, strict=True)) for one in itertools.product(*choices.values())]
        totals: dict[tuple[PyTree, ...], Array] = {}
        masses: dict[tuple[PyTree, ...], float] = {}
        for frame in self._chunks(frames):
            for name in (name for s in settings for name in s if self._is_aliased(frame, s)):
                raise self.formula.not_estimable(f"Setting {name} in every row")
            for key, part in _groups(frame, by):
                weight = self.formula.weight(part)
                sums = [[*self._totals(self._set(part, s), variables, weight)] for s in settings]
                totals[key] = totals.get(key, 0) + np.array(sums)
                masses[key] = masses.get(key, 0) + weight.sum()
        keys = sorted(totals, key=lambda key: [(rank, isinstance(x, str), x) for rank, x in key])
        found = np.array([totals[key] / masses[key] for key in keys])
        found = _ratios(found, variables) if self.contrast == "ratio" else found
        varying = [name for name, values in choices.items() if values[1:]]
        labels = [
            ", ".join([effect, *output, *(f"{name}={setting[name]}" for name in varying), *group])
            for group in ([f"{k}={x}" for k, (_, x) in zip(by, key, strict=True)] for key in keys)
            for setting in settings
            for variable in variables
            for effect in variable.effects(self.contrast)
            for output in [[str(c)] for c in self.predictor.outputs(found.shape[3])] or [[]]
        ]
        if fixed := [f"{name} = {settings[0][name]}" for name in at if name not in varying]:
            remarks += (f"In every row, {' and '.join(fixed)}.",)
        found = found.reshape(len(labels), -1)
        return MarginalEffects(tuple(labels), found[:, 0], found[:, 1:], remarks)

    def _is_aliased(self, frame: Frame, setting: Mapping[str, PyTree]) -> bool:
        """Whether it takes the rows to where a column that was left out would matter."""
        if not self.formula.aliasing:
            return False
        moved = self.formula.gaps(self._set(frame, setting)) - self.formula.gaps(frame)
        return bool(np.any(np.abs(moved) > 1))

    def _weighted(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        return filter(len, (f.without(self.formula.weight(f) == 0) for f in filter(len, frames)))

    def _chunks(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Copies of the rows that count, in which a variable can be set."""
        return (part for whole in self._weighted(frames) for part in whole.chunks())

    def _variables(
        self, frames: Iterable[Frame], names: str | Sequence[str] | None
    ) -> tuple[list[_Variable], tuple[str, ...]]:
        """With no `names`, all the variables that have an effect, and remarks on the others."""
        absorbed = set(self.formula.effect_columns)
        chosen = [names] if isinstance(names, str) else names
        if chosen is None and self.contrast == "mean":
            if next(self._weighted(frames), None) is not None:
                return [_Variable("mean")], ()
            chosen = []
        if chosen is None:
            chosen = [name for name in self.formula.variables if name not in absorbed]
        for name in absorbed.intersection(chosen):
            raise ValueError(f"`{name}` is absorbed, so the fit has no error for its effect.")
        using = {name: self.formula.using(name) for name in chosen}
        variables, rows = list(map(_Variable, using)), 0
        for frame in self._weighted(frames):
            rows += len(frame)
            for variable in variables:
                variable.add(frame, using[variable.name])
        if not (rows and variables):
            raise ValueError("`margins` needs a variable, and some rows with no missing value.")
        for variable in variables:
            variable.settle(self.formula)
            variable.fault = variable.fault or self._fault(variable, frames)
            if variable.fault and (names is not None or len(variables) == 1):
                raise variable.fault
        remarks = [f"No effect is given for {v.name}. {v.fault}" for v in variables if v.fault]
        if not (variables := [variable for variable in variables if not variable.fault]):
            raise ValueError(" ".join(remarks))
        if flags := [one.name for one in variables if one.levels and one.is_binary]:
            remark = f"The effect is of a change from 0 to 1 for {', '.join(flags)}."
            remarks += [remark] * (self.contrast != "mean")
        return variables, tuple(remarks)

    def _fault(self, variable: _Variable, frames: Iterable[Frame]) -> ValueError | None:
        name, values = variable.name, variable.levels or [variable.least, variable.most]
        if self.contrast != "difference" and not variable.levels:
            return ValueError(
                f"`{name}` has no levels. For the mean at some of its values, write "
                f'margins(at={{"{name}": [...]}}, contrast="mean").'
            )
        if variable.least == variable.most and not variable.levels:
            values = [variable.least + 1]
        for frame in self._chunks(frames) if self.formula.aliasing else ():
            if any(self._is_aliased(frame, {name: value}) for value in values):
                return self.formula.not_estimable(f"The effect of {name}")
        return None

    def _set(self, frame: Frame, setting: Mapping[str, PyTree]) -> Frame:
        for name, value in setting.items():
            one = self.formula.as_fitted(name, as_series([value], name))
            frame = self.formula.setting(frame, name, one.repeat(len(frame)))
        return frame

    def _totals(
        self, frame: Frame, variables: Sequence[_Variable], weight: np.ndarray
    ) -> Iterator[np.ndarray]:
        """For each effect, a row for each mean: the weighted sum, then its gradient in θ."""
        rows, predictor = self.formula.encode(frame), self.predictor
        eta, design = predictor.eta(self.theta, rows), predictor.design(self.theta, rows.X)
        places, size = np.asarray(self.predictor.places), flat(self.theta).size
        sums = (one for v in variables for one in self._sums(frame, v, eta, weight))
        step = max(_HELD // (eta.size * eta.shape[1]), 1)
        while some := list(itertools.islice(sums, step)):
            slopes: Array = np.array([one.slopes for one in some])
            slopes *= weight.reshape(-1, 1, 1)
            flattened = np.moveaxis(slopes, 1, 0).reshape(len(frame), -1)
            products = (design.T @ flattened).reshape(-1, len(some), *slopes.shape[2:])
            for one, product in zip(some, products.swapaxes(0, 1), strict=True):
                product[one.columns] += one.direct
                gradient = np.zeros((size + 1, product.shape[1]))
                for output, own in enumerate(places.T):
                    gradient[own] += product[:, :, output]
                yield np.column_stack([weight @ one.value, gradient[:-1].T])

    def _sums(
        self, frame: Frame, variable: _Variable, eta: np.ndarray, weight: np.ndarray
    ) -> Iterator[_Sum]:
        if self.contrast == "mean" and not variable.levels:
            value, slopes = means(self.mean, eta)
            yield _Sum(value, slopes, [], np.zeros((0, *slopes.shape[1:])))
            return
        design, columns = self.formula.part_using(variable.name)
        # A column that is the offset too moves it, with a coefficient of 1.
        on_offset = np.arange(eta.shape[1]) < (1 if self.predictor.has_extras else np.inf)
        on_offset = on_offset * (variable.name == self.formula.offset)

        def direct(change: Array, slopes: Array) -> np.ndarray:
            weighted = (slopes.T * weight).T.reshape(len(frame), -1)
            return (change.T @ weighted).reshape(-1, *slopes.shape[1:])

        if not variable.levels:  # Σ μ′(η)·dη
            change = self._derivative(design, frame, variable)
            moved = change @ self._beta[columns] + on_offset
            _, slopes, bends = along(self.mean, eta, moved)
            value = np.einsum("nkj,nj->nk", slopes, moved)
            yield _Sum(value, bends, columns, direct(change, slopes))
            return
        actual = self._matrix(design, frame)

        def at(level: PyTree) -> tuple[np.ndarray, ...]:
            change = self._matrix(design, self._set(frame, {variable.name: level})) - actual
            moved = change @ self._beta[columns]
            if on_offset.any():
                moved = moved + np.outer(level - frame.numbers(variable.name), on_offset)
            value, slopes = means(self.mean, eta + moved)
            return value, slopes, direct(change, slopes)

        if self.contrast != "difference":
            yield from (_Sum(a, b, columns, own) for a, b, own in map(at, variable.levels))
            return
        base = at(variable.levels[0])
        for found in map(at, variable.levels[1:]):
            value, slopes, own = (a - b for a, b in zip(found, base, strict=True))
            yield _Sum(value, slopes, columns, own)

    def _derivative(self, design: Design, frame: Frame, variable: _Variable) -> Array:
        """Of the design, to second order. Steps go inwards, as a spline ends where the data do."""
        name, least, most = variable.name, variable.least, variable.most
        values, factors = frame[name].to_numpy(float, na_value=np.nan), self.formula.using(name)
        if all(factor.expression.is_column for factor in factors):  # so it is linear
            ones = pd.Series(np.ones(len(frame)))
            return self._matrix(design, self.formula.setting(frame, name, ones))
        span = (most - least) or abs(most) or 1.0
        # A power of two can be added without rounding.
        sizes = np.clip(np.nan_to_num(np.abs(values)), 1e-4 * span, span)
        step = _STEP * 2 ** np.floor(np.log2(sizes)) * np.where(values > (least + most) / 2, -1, 1)
        frames = [self.formula.setting(frame, name, pd.Series(values + k * step)) for k in range(3)]
        for factor in factors:
            actual, first, second, third = (1.0 * factor.encode(one) for one in (frame, *frames))
            bend = np.abs(first - 2 * second + third) + np.abs(first - actual)
            if not np.all(bend <= _JUMP * np.abs(first).max() + 1e-12):
                raise _jumps(name, factor)
        first, second, third = (self._matrix(design, one) for one in frames)
        return (4 * (second - first) - (third - first)) * (0.5 / step)[:, None]

    def _matrix(self, design: Design, frame: Frame) -> Array:
        return design.matrix(self.formula.factors, frame, np.float64)

    @functools.cached_property
    def _beta(self) -> np.ndarray:
        return self.predictor.beta(self.theta)


def choices_in(at: Mapping[str, PyTree], check: Callable[[str], object]) -> dict[str, list[PyTree]]:
    """A list of values for each variable, whose name must pass a `check`."""
    if not isinstance(at, Mapping):
        raise TypeError(f'`at` maps variables to values, as {{"age": [30, 40]}}, not {at!r}.')
    choices = {name: np.ravel(np.array(values, object)).tolist() for name, values in at.items()}
    for name, values in choices.items():
        check(name)
        if not values or pd.isna(values).any():
            raise ValueError(f"`at` needs a value for {name!r} that is not missing.")
    return choices


def _groups(frame: Frame, by: Sequence[str]) -> Iterator[tuple[tuple[PyTree, ...], Frame]]:
    """The rows of each combination. Its key has each value's place among categories, and it."""
    if not by:
        yield (), frame
        return
    for name in (name for name in by if frame[name].hasnans):
        raise ValueError(f"`{name}` is missing in some rows, so they belong to no group.")
    codes = frame.codes(by)
    if codes.max() >= _MOST_GROUPS:
        raise ValueError(f"`by` gives over {_MOST_GROUPS:,} groups. Bin {', '.join(by)} first.")
    for rows in np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1]):
        part = frame.take(rows).copy()
        firsts = (part[name].iloc[:1] for name in by)
        key = tuple((x.cat.codes[0] if hasattr(x, "cat") else 0, x.tolist()[0]) for x in firsts)
        yield key, part


def _ratios(means: np.ndarray, variables: Sequence[_Variable]) -> np.ndarray:
    """Each level's over its base's. Levels run along axis 2, and a value leads its gradient."""
    if not np.all(means[..., 0] > 0):
        raise ValueError('A ratio needs means that are positive. Use contrast="difference".')
    found = []
    for own in np.split(means, np.cumsum([len(one.levels) for one in variables])[:-1], axis=2):
        relative = own / own[..., :1]
        changes = relative[:, :, 1:] - relative[:, :, :1]
        changes[..., 0] = 1
        found.append(changes * own[:, :, 1:, :, :1] / own[:, :, :1, :, :1])
    return np.concatenate(found, axis=2)


def _base_first(formula: Formula, factor: Factor) -> list[PyTree]:
    """The base is the level that has no column, if there is one."""
    levels = list(factor.levels or ())
    codings = (coding for block in formula.design.blocks for coding in block.codings)
    matrices = (coding.matrix for coding in codings if coding.factor == factor.expression.text)
    bases = (row for matrix in matrices for row in np.flatnonzero(abs(matrix).sum(axis=1) == 0))
    return [levels.pop(next(bases, 0)), *levels]


def _jumps(name: str, factor: Factor) -> ValueError:
    return ValueError(
        f"`{factor.expression.text}` jumps as {name} moves, so it has no derivative. Compare "
        "`predict` at two values, or make that term a column of its own."
    )
