"""Average effects of a variable, taken through every term that uses it."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxroot.core.arrays import Array, PyTree
from jaxroot.estimation.formulas.design import Design
from jaxroot.estimation.formulas.formula import Formula
from jaxroot.estimation.formulas.frame import Frame
from jaxroot.estimation.formulas.variables import Variable, describe
from jaxroot.estimation.prediction import Linear, Predictor, along, flat, means
from jaxroot.models.forms import Mean


class Effects(NamedTuple):
    names: tuple[str, ...]
    values: np.ndarray
    slopes: np.ndarray  # their Jacobian in θ
    remarks: tuple[str, ...]


@dataclass(frozen=True)
class Averager:
    """Every sum here is a matrix with a row for each mean: the value, then its gradient in θ."""

    formula: Formula
    predictor: Predictor
    mean: Mean
    theta: PyTree

    def effects(
        self,
        frames: Iterable[Frame],
        names: str | Sequence[str] | None,
        at: Mapping[str, PyTree],
    ) -> Effects:
        """`frames` is read twice."""
        variables, remarks = describe(self.formula, frames, names)
        settings = self._settings(at)
        totals: Array = 0.0
        mass = 0.0
        for frame in (part for whole in frames for part in whole.chunks()):
            weight = self.formula.weight(frame)
            sums = [list(self._sums(self._set(frame, one), variables, weight)) for one in settings]
            totals, mass = totals + np.array(sums), mass + weight.sum()
        varying = [name for name, values in at.items() if np.size(values) > 1]
        labels = [
            ", ".join([effect, *output, *(f"{name}={setting[name]}" for name in varying)])
            for setting in settings
            for variable in variables
            for effect in variable.effects
            for output in [[str(c)] for c in self.predictor.outputs(totals.shape[2])] or [[]]
        ]
        if fixed := [f"{name} = {settings[0][name]}" for name in at if name not in varying]:
            remarks += (f"In every row, {' and '.join(fixed)}.",)
        totals = totals.reshape(len(labels), -1) / mass
        return Effects(tuple(labels), totals[:, 0], totals[:, 1:], remarks)

    def _settings(self, at: Mapping[str, PyTree]) -> list[dict[str, PyTree]]:
        if not isinstance(at, Mapping):
            raise TypeError(f'`at` maps variables to values, as {{"age": [30, 40]}}, not {at!r}.')
        choices = [np.ravel(np.array(values, object)).tolist() for values in at.values()]
        for name, values in zip(at, choices, strict=True):
            self.formula.using(name)
            if not values or any(value is None or value != value for value in values):
                raise ValueError(f"`at` needs a value for {name!r} that is not missing.")
        return [dict(zip(at, some, strict=True)) for some in itertools.product(*choices)]

    def _set(self, frame: Frame, setting: Mapping[str, PyTree]) -> Frame:
        for name, value in setting.items():
            frame = self.formula.setting(frame, name, value)
        return frame

    def _sums(
        self, frame: Frame, variables: Sequence[Variable], weight: np.ndarray
    ) -> Iterator[np.ndarray]:
        linear = self.predictor.linear(self.theta, self.formula.encode(frame))
        for variable in variables:
            design, columns = self.formula.part_using(variable.name)
            if not variable.levels:
                change = variable.derivative(self.formula, design, frame)
                yield self._slope(linear, change, columns, weight)
                continue
            actual = self._matrix(design, frame)
            frames = (self._set(frame, {variable.name: level}) for level in variable.levels)
            changes = (self._matrix(design, one) - actual for one in frames)
            base, *others = (self._level(linear, change, columns, weight) for change in changes)
            yield from (other - base for other in others)

    def _matrix(self, design: Design, frame: Frame) -> Array:
        return design.matrix(self.formula.factors, frame, np.float64)

    def _level(self, linear: Linear, change: Array, columns: Array, weight: Array) -> np.ndarray:
        """Σ μ(η), once the design's `columns` have had `change` added."""
        value, slopes = means(self.mean, linear.eta + self._moved(change, columns))
        return self._total(value, weight, (linear.design, slopes), (change, slopes), columns)

    def _slope(self, linear: Linear, change: Array, columns: Array, weight: Array) -> np.ndarray:
        """Σ μ′(η)·dη, where `change` is the derivative of the design's `columns`."""
        moved = self._moved(change, columns)
        _, slopes, bends = along(self.mean, linear.eta, moved)
        value = np.einsum("nkj,nj->nk", slopes, moved)
        return self._total(value, weight, (linear.design, bends), (change, slopes), columns)

    def _moved(self, change: Array, columns: Array) -> np.ndarray:
        return change @ self.predictor.beta(self.theta)[columns]

    def _total(
        self, value: Array, weight: Array, whole: PyTree, part: PyTree, columns: Array
    ) -> np.ndarray:
        """`whole` and `part` each pair a design with the value's slopes along it."""
        assert self.predictor.places is not None
        gradient = np.zeros((flat(self.theta).size + 1, value.shape[1]))
        for (design, slopes), chosen in (whole, slice(None)), (part, columns):
            for output, places in enumerate(self.predictor.places[chosen].T):
                gradient[places] += design.T @ (weight[:, None] * slopes[:, :, output])
        return np.column_stack([weight @ value, gradient[:-1].T])
