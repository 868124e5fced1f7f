"""How each variable is moved to find its effect: from level to level, or by a small step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxroot.core.arrays import Array, PyTree
from jaxroot.estimation.formulas.design import Design
from jaxroot.estimation.formulas.factor import Factor, depends_on_other_rows
from jaxroot.estimation.formulas.formula import Formula
from jaxroot.estimation.formulas.frame import Frame

_STEP = 2.0**-17  # of a value's size
_JUMP = 1e-4  # the second difference, as a share of a column's size, that no smooth term has


@dataclass(frozen=True)
class Variable:
    name: str
    levels: tuple[PyTree, ...]  # the base first; none for a number
    effects: tuple[str, ...]
    least: float = 0.0
    most: float = 0.0

    def derivative(self, formula: Formula, design: Design, frame: Frame) -> Array:
        """Of the design, to second order. Steps go inwards, as a spline ends where the data do."""
        values = frame[self.name].to_numpy(float)
        span = (self.most - self.least) or abs(self.most) or 1.0
        # A power of two can be added without rounding.
        step = _STEP * 2 ** np.floor(np.log2(np.clip(np.abs(values), 1e-4 * span, span)))
        step *= np.where(values > (self.least + self.most) / 2, -1, 1)
        frames = [formula.setting(frame, self.name, values + k * step) for k in range(3)]
        for factor in formula.using(self.name):
            first, second, third = (factor.encode(one) for one in frames)
            if not np.all(
                np.abs(first - 2 * second + third) <= _JUMP * np.abs(first).max() + 1e-12
            ):
                raise _jumps(self.name, factor)
        first, second, third = (design.matrix(formula.factors, one, np.float64) for one in frames)
        return (4 * (second - first) - (third - first)) * (0.5 / step)[:, None]


@dataclass
class _Seen:
    """What a column holds."""

    labels: set[PyTree] = field(default_factory=set)
    least: float = np.inf
    most: float = -np.inf
    is_binary: bool = True

    def add(self, column: PyTree) -> None:
        if column.dtype.kind not in "iuf":
            self.labels |= set(column.unique())
            return
        self.least, self.most = min(self.least, column.min()), max(self.most, column.max())
        self.is_binary = self.is_binary and bool(((column == 0) | (column == 1)).all())


def describe(
    formula: Formula, frames: Iterable[Frame], names: str | Sequence[str] | None
) -> tuple[list[Variable], tuple[str, ...]]:
    """With no `names`, all the variables that have an effect, and remarks on the others."""
    absorbed = {name for term in formula.effects for name in term}
    chosen = [names] if isinstance(names, str) else names
    if chosen is None:
        chosen = [name for name in formula.variables if name not in absorbed]
    for name in absorbed.intersection(chosen):
        raise ValueError(f"`{name}` is absorbed, so the fit has no error for its effect.")
    using = {name: formula.using(name) for name in chosen}
    seen, steps = {name: _Seen() for name in chosen}, set()
    for frame in filter(len, frames):
        for name, factors in using.items():
            seen[name].add(frame[name])
            steps |= {f for f in factors if f.levels or f.encode(frame).dtype == bool}
    if not any(one.labels or one.least <= one.most for one in seen.values()):
        raise ValueError("`margins` needs a variable, and some rows with no missing value.")

    variables, remarks = [], []
    for name, factors in using.items():
        variable = _variable(formula, name, seen[name])
        faults = [depends_on_other_rows(f.expression.text) for f in factors if not f.by_row]
        faults += [_jumps(name, f) for f in factors if f in steps and not variable.levels]
        if faults and (names is not None or len(using) == 1):
            raise faults[0]
        variables += [] if faults else [variable]
        remarks += [f"No effect is given for {name}. {fault}" for fault in faults[:1]]
    if not variables:
        raise ValueError(" ".join(remarks))
    if flags := [one.name for one in variables if one.levels and one.effects == (one.name,)]:
        remarks.append(f"The effect is of a change from 0 to 1 for {', '.join(flags)}.")
    return variables, tuple(remarks)


def _variable(formula: Formula, name: str, seen: _Seen) -> Variable:
    levels: Sequence[PyTree] = sorted(seen.labels)
    own = [f for f in formula.using(name) if f.levels and f.expression.labelled_column == name]
    if own:
        levels = _base_first(formula, own[0])
    elif levels and isinstance(levels[0], bool | np.bool_):
        return Variable(name, (False, True), (name,))
    elif not levels and seen.is_binary and seen.least < seen.most:
        return Variable(name, (0, 1), (name,))
    elif not levels:
        return Variable(name, (), (name,), float(seen.least), float(seen.most))
    return Variable(name, tuple(levels), tuple(f"{name}[T.{level}]" for level in levels[1:]))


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
