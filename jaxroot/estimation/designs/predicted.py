"""Inference with predicted values (Chen and Chen, 2000), from three ordinary fits.

θ̂ is from the checked rows. γ̂ is the same fit with the guesses in their place, on those rows, and γ̂′
is that on all the rows. γ̂′ − γ̂ has a mean of zero, so θ̂ less its regression on that gap is
consistent, and varies less. The regression is of the rows' influences.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import scipy

from jaxroot.absorbed.data import Absorbed
from jaxroot.core.arrays import Array, PyTree, Scalar, or_one
from jaxroot.core.control import in_float64, on_device
from jaxroot.equations.model import as_model
from jaxroot.estimation.arrays import ArraySample
from jaxroot.estimation.designs.columns import complete, frame_of
from jaxroot.estimation.designs.learning import splits
from jaxroot.estimation.fitted import Deferred
from jaxroot.estimation.formulas.frame import Frame
from jaxroot.estimation.omitting import T
from jaxroot.estimation.result import Estimate
from jaxroot.estimation.sample import NameOrArray
from jaxroot.estimation.solved import Minimised, Solved, observations_of, reweighted
from jaxroot.inference.algebra import correlations
from jaxroot.inference.influence import Influence
from jaxroot.inference.remarks import Remarks, warning
from jaxroot.inference.result import Inference
from jaxroot.inference.sandwich import sandwich
from jaxroot.inference.score import Hypothesis
from jaxroot.solving.solution import SolveError

_SAME = 1e-8  # of the estimates' variances: a gap that varies less is rounding
_CHANCE = 1e-4  # the p value below which the checked rows are called unlike the rest
_WEAK = 10  # the first-stage F below which influences do not describe an estimate
_NOT_RANDOM = (
    "the guesses fit differently in the checked rows than in all (p = {:.1g}), so those "
    "do not look like a random sample. If their chances differed, give `probability=`."
)
_PART_OF_A_GROUP = (
    "Some group has both checked and unchecked rows. A group's equation depends on how many rows "
    "it has, so the checked ones are no sample of the whole. Check whole groups; or fit a model "
    "of single rows, with the groups as `clusters=`."
)


@dataclass(frozen=True, eq=False)
class Guesses:
    columns: Mapping[str, pd.Series]  # by the name of what each predicts
    weights: np.ndarray  # of the checked rows, and zero in the others
    is_weighted: bool

    @classmethod
    def of(cls, table: PyTree, pairs: Mapping[str, str], probability: NameOrArray | None) -> Self:
        if not pairs or not all(isinstance(guess, str) for guess in pairs.values()):
            raise TypeError(
                'Name each predicted column and its guess: Predicted(table, y="guess").'
            )
        frame, columns = Frame.read(table, [*pairs, *pairs.values()]), {}
        is_checked = np.all([frame[name].notna() for name in pairs], axis=0)
        if not is_checked.any():
            raise ValueError(
                f"There are no checked rows: none has a value of {' and '.join(pairs)}."
            )
        for name, guess in pairs.items():
            values, kind = complete(frame, guess), frame[name].dtype
            has_levels = (
                isinstance(kind, pd.CategoricalDtype) and values.isin(kind.categories).all()
            )
            columns[name] = values.astype(kind) if has_levels else values
        if probability is None:
            return cls(columns, 1.0 * is_checked, False)
        frame, names = frame_of(table, {"probability": probability})
        chances = frame.numbers(names["probability"])
        for row in np.flatnonzero(~((chances > 0) & (chances <= 1)))[:1]:
            raise ValueError(
                f"`probability` must be above 0 and at most 1, but is {chances[row]:g} in row "
                f"{frame.label(row)!r}."
            )
        return cls(columns, is_checked / chances, True)

    def model(self, H: PyTree, checked: Estimate) -> PyTree:
        """H for the guesses, which for a binary outcome may be chances."""
        own, formula = checked._fit.sample.H, checked._fit.formula  # type: ignore[union-attr]
        outcomes = formula.outcome.factors if formula else ()
        guessed = [self.columns.get(name) for one in outcomes for name in one.expression.columns]
        has_chances = any(x is not None and x.dtype.kind == "f" and (x % 1).any() for x in guessed)
        return own.for_outcome("successes") if own.is_binomial and has_chances else H

    def corrected(self, checked: T, fit_guesses: Callable[[], T], units: ArraySample) -> T:
        """`units` has the table's rows, with the ids and frequencies that a covariance needs."""

        def alone(reason: str) -> T:
            remark = warning(f"this is the fit to the checked rows alone, since {reason}.")
            return replace(checked, remarks=remark + checked.remarks)

        if not np.isfinite(checked.cov).any():
            return alone("that has no standard errors")
        stages = (checked._report("instruments") or {}).get("stages", {})
        if any(stage["effective_f"] < _WEAK for stage in stages.values()):
            return alone("the instruments are too weak in them to show what the guesses add")
        try:
            guessed = fit_guesses()
        except SolveError as error:
            return alone(f"it cannot be made with the guesses. {str(error).rstrip('.')}")
        except (TypeError, ValueError) as error:
            error.add_note(f"This is the fit with guesses in place of {', '.join(self.columns)}.")
            raise
        if not np.isfinite(guessed.cov).any():
            return alone("that to the guesses has no standard errors")

        own, other = (_Part.of(fit, len(self.weights)) for fit in (checked, guessed))
        if len(other.fit.names) > len(own.fit.names):
            extra = ", ".join([name for name in other.fit.names if name not in own.fit][:3])
            raise ValueError(f"No checked row determines {extra}. Check more, or merge levels.")
        if splits(1 * (self.weights[other.rows] > 0), other.observations):
            raise ValueError(_PART_OF_A_GROUP)
        options = {"lags": own.solved.options.get("lags"), "repair": True}
        found, solved = Corrected(units, None, options, own, other, self.weights).combined()

        effects = own.data.ids if isinstance(own.data, Absorbed) else {}
        fitted = found._fit.at(found.theta, {name: ids[:0] for name, ids in effects.items()})
        reports = {name: one for name, one in fitted.reports.items() if name == "clusters"}
        fitted = replace(fitted, solved=solved, likelihood=Deferred(), reports=reports)
        # The guesses need not have the levels of the outcome.
        notes = checked._fit.notes.about("outcome") + other.fit._fit.notes.without("outcome")
        fitted = replace(fitted, dropped=guessed.dropped, notes=notes)
        return replace(found, solution=None, _fitted=fitted)


class _Part(NamedTuple):
    """One of the fits."""

    fit: PyTree
    solved: Solved
    data: PyTree
    rows: np.ndarray  # their positions in the table

    @classmethod
    def of(cls, fit: Estimate, total: int) -> "_Part":
        whole, solved = fit._solved("Predicted")
        lost = solved.sample.missing_rows
        return cls(whole, solved, solved.sample.prepared(), lost.kept(total - len(lost.dropped)))

    @property
    def observations(self) -> np.ndarray:
        return np.arange(len(self.rows))[observations_of(self.data)]

    @property
    def places(self) -> np.ndarray:
        """Of each observation in the table. A group's is that of its first row."""
        return self.rows[np.unique(self.observations, return_index=True)[1]]

    def again(self, factors: np.ndarray) -> "_Part":
        data = reweighted(self.data, factors[self.places])
        return _Part(*self.solved.again(data), data, self.rows)

    def influences(self, total: int) -> np.ndarray:
        found, places = np.zeros((total, len(self.fit.cov))), self.places
        for block in self.solved.influence(self.data).rows():
            found[places[block.index]] = block.leaves[0]
        return found


@dataclass(frozen=True, eq=False)
class Corrected(Solved):
    """Its `sample` is the rows' influences, so that its error is that of their mean."""

    checked: _Part
    guessed: _Part
    weights: np.ndarray

    def again(self, data: PyTree) -> tuple[Inference, Self]:
        factors = np.zeros(len(self.weights))
        factors[self._rows] = data.sampling
        parts = {"checked": self.checked.again(factors), "guessed": self.guessed.again(factors)}
        return replace(self, sample=replace(self.sample, data=data), **parts).combined()  # type: ignore[type-var, arg-type]

    def influence(self, data: PyTree) -> Influence:
        return super().influence(self.sample.prepared())

    def hypothesis(self, matrix: np.ndarray, n: Scalar) -> Hypothesis:
        """The checked rows' own, since weak identification would spoil the regression."""
        return self.checked.solved.hypothesis(matrix, self.checked.fit.n)

    def combined(self) -> tuple[PyTree, Self]:
        fit, size, data = self.checked.fit, len(self.checked.fit.cov), self.sample.prepared()
        counts = data.sampling * (1 if data.frequency is None else data.frequency)
        gap, influences = self._gap(counts)
        influences = np.hstack([self.checked.influences(len(self.weights)), influences])[self._rows]
        influences = influences * counts.sum() - counts @ influences
        data, zero = replace(data, data=influences), np.zeros(influences.shape[1])
        V = in_float64(sandwich(_about_mean, data, zero, **self.sample.ids, **self.options).cov)

        # Uncorrelated combinations of the gaps, of variance one, and θ̂'s slopes on them.
        sizes, axes = np.linalg.eigh((V := np.nan_to_num(V))[size:, size:])
        axes = axes[:, sizes > _SAME] / np.sqrt(sizes[sizes > _SAME])
        slopes, gap, before = V[:size, size:] @ axes, gap @ axes, V.diagonal()[:size]

        # As in any regression, slopes that are estimated add noise and hide some. A parameter that
        # would gain less than that keeps the estimate from the checked rows.
        checks = min(counts @ (self.weights[self._rows] > 0), float(fit.n))
        units = min([checks, *map(float, fit.n_clusters)])
        spare = units - len(gap)
        cost = (units - 1) * (units - 2) / ((spare - 1) * (spare - 2)) if spare > 2 else np.inf
        left = np.maximum(1 - np.sum(slopes**2, axis=1) / or_one(before), 0)
        gains = (left < 1 / cost) & np.isfinite(fit._stderr())
        ratios = np.sqrt(np.where(gains, cost, 1) * np.where(gains, left, 1))
        readout = np.hstack([np.eye(size), -(gains[:, None] * slopes) @ axes.T])
        # The checked rows' own errors have allowed for leverage, and these keep that.
        stderr = fit._stderr() * ratios
        cov = correlations(readout @ V @ readout.T)[0] * np.outer(stderr, stderr)

        gain = (
            f"{checks:,.0f} observations were checked. With the guesses, standard errors are "
            f"{ratios.min():.2f} to {ratios.max():.2f} times those of these alone."
        )
        remarks = Remarks([gain])
        if len(gap) and (pvalue := scipy.special.chdtrc(len(gap), gap @ gap / cost)) < _CHANCE:
            remarks += warning(_NOT_RANDOM.format(pvalue))
        found = replace(
            fit,
            theta=fit._shaped(fit._flat() - gains * (slopes @ gap)),
            cov=on_device(cov, fit.cov.dtype),
            n=self.guessed.fit.n,
            n_clusters=self.guessed.fit.n_clusters,
            remarks=remarks + fit.remarks.without("strength"),
            _own_reference=None,
            _factored=None,
        )
        data = replace(data, data=influences @ readout.T)
        sample = replace(self.sample, H=as_model(_about_mean), data=data)  # type: ignore[type-var]
        return found, replace(self, sample=sample, root=np.zeros(size))

    def __reduce__(self) -> tuple[PyTree, ...]:
        return type(None), ()  # a result is pickled without the guesses

    @property
    def _rows(self) -> np.ndarray:
        return self.sample.missing_rows.kept(len(self.sample.prepared().sampling))

    def _gap(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """γ̂′ − γ̂ and each row's influence on it, in standard errors."""
        every, weights = self.guessed, self.weights
        influences, some = every.influences(len(weights)), None
        # Absorbed effects and GMM's weight would differ on fewer rows, and so would γ̂'s limit. Its
        # linear approximation holds them fixed. That serves too where γ̂ has no root.
        if not (isinstance(every.data, Absorbed) or isinstance(every.solved, Minimised)):
            with contextlib.suppress(SolveError, ValueError):
                some = every.again(weights)
        if some:
            gap = every.fit._flat() - some.fit._flat()
            influences -= some.influences(len(weights))
        else:
            influences *= 1 - weights[:, None] / np.average(weights[self._rows], weights=counts)
            gap = counts @ influences[self._rows]
        # Guesses that the model fits exactly have only rounding for a standard error.
        own = dict(zip(self.checked.fit.names, self.checked.fit._stderr(), strict=True))
        stderr = np.maximum((some or every).fit._stderr(), [own.get(x, 0) for x in every.fit.names])
        scales = np.nan_to_num(1 / or_one(stderr))
        return gap * scales, influences * scales


def _about_mean(row: Array, mean: Array) -> Array:
    return row - mean
