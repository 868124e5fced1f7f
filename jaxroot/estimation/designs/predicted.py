"""Inference with predicted values (Chen and Chen, 2000), as a stack of three fits.

θ̂ is from the checked rows. γ̂ is the same fit with the guesses in their place, on those rows, and γ̂′
is that on all the rows. γ̂′ − γ̂ has a mean of zero, so θ̂ less its regression on that difference is
consistent, and varies less.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import jax
import numpy as np
import pandas as pd
import scipy

from jaxroot.core.arrays import Array, PyTree, or_one
from jaxroot.core.control import in_float64
from jaxroot.core.pytrees import Layout
from jaxroot.data.weighted import Weighted
from jaxroot.estimation.arrays import ArraySample
from jaxroot.estimation.designs.columns import Spread, complete, frame_of, joined
from jaxroot.estimation.formulas.frame import Frame
from jaxroot.estimation.reading import Reading
from jaxroot.estimation.solved import Solved
from jaxroot.inference.result import Inference
from jaxroot.models.stacks import stack

_SAME = 1e-8  # of γ̂'s variance: a difference γ̂′ − γ̂ that varies less is rounding
_CHANCE = 1e-4  # the p value below which the checked rows are called unlike the rest
_NOT_RANDOM = (
    "Warning: the guesses fit differently in the checked rows than in all (p = {:.1g}), so those "
    "do not look like a random sample. If their chances differed, give `probability=`."
)


@dataclass(frozen=True, eq=False)
class Guesses:
    columns: Mapping[str, pd.Series]  # by the name of what each predicts
    weights: np.ndarray  # of the checked rows, and zero in the others

    @classmethod
    def of(cls, table: PyTree, pairs: Mapping[str, str], probability: Array) -> Self:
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
            return cls(columns, 1.0 * is_checked)
        frame, names = frame_of(table, {"probability": probability})
        chances = frame.numbers(names["probability"])
        for row in np.flatnonzero(~((chances > 0) & (chances <= 1)))[:1]:
            raise ValueError(
                f"`probability` must be above 0 and at most 1, but is {chances[row]:g} in row "
                f"{frame.label(row)!r}."
            )
        return cls(columns, is_checked / chances)

    def stacked(
        self, read: Callable[..., Reading], table: PyTree, theta0: PyTree
    ) -> tuple["Corrected", Reading]:
        """The three fits at their starts, and the reading of the checked rows."""
        true = read(table, missing="drop")
        H, outcomes = true.sample.H, true.formula.outcome.factors if true.formula else ()
        guessed = [self.columns.get(name) for one in outcomes for name in one.expression.columns]
        has_chances = any(x is not None and x.dtype.kind == "f" and (x % 1).any() for x in guessed)
        model = {"H": H.for_outcome("successes")} if H.is_binomial and has_chances else {}
        guess = read(joined(table, self.columns), **model)

        lost = guess.sample.missing_rows
        places = lost.kept(len(self.weights) - len(lost.dropped))
        own, other = (Spread.of(one, theta0, places, "`Predicted`") for one in (true, guess))
        if len(other.names) > len(own.names):
            extra = ", ".join([name for name in other.names if name not in own.names][:3])
            raise ValueError(f"No checked row determines {extra}. Check more, or merge levels.")
        weights = self.weights[places] * (own.weights > 0)
        H = stack(
            checked=own.H.on("true", weight="checked"),
            guess_all=other.H.on("guess"),
            guess_checked=other.H.on("guess", weight="checked"),
        ).named(checked=own.names, guess_all=other.names, guess_checked=other.names)
        rows = {"true": own.rows, "guess": other.rows, "checked": weights}
        data = Weighted(rows, sampling=other.weights)
        data = replace(data, frequency=getattr(guess.sample.prepared(), "frequency", None))
        sample = ArraySample(H, data, guess.sample.id_roles, guess.sample.assembly, lost, True)
        start = {"checked": own.start, "guess_all": other.start, "guess_checked": other.start}
        return Corrected(sample, start, {}), true


@dataclass(frozen=True, eq=False)
class Corrected(Solved):
    def again(self, data: PyTree) -> tuple[Inference, Self]:
        joint, solved = super().again(data)
        size = Layout.of(joint.theta["checked"]).size
        own, everywhere, checked = np.split(
            np.eye(len(joint.cov)), [size, (len(joint.cov) + size) // 2]
        )

        spread = or_one(np.sqrt(joint._cov_of(checked).diagonal()))
        gaps = (everywhere - checked) / spread[:, None]
        gaps = gaps[np.isfinite(joint._cov_of(gaps).diagonal())]
        sizes, axes = np.linalg.eigh(joint._cov_of(gaps))
        gaps = (axes[:, sizes > _SAME] / np.sqrt(sizes[sizes > _SAME])).T @ gaps  # uncorrelated
        slopes = np.nan_to_num(joint._cov_of(np.vstack([own, gaps]))[:size, size:])

        # As in any regression, slopes that are estimated add noise and hide some. A parameter that
        # would gain less than that keeps the estimate from the checked rows.
        rows, units = self._counts(data)
        spare = units - len(gaps)
        cost = (units - 1) * (units - 2) / ((spare - 1) * (spare - 2)) if spare > 2 else np.inf
        before = joint._cov_of(own).diagonal()
        gains = before - np.sum(slopes**2, axis=1) < before / cost
        readout = own - gains[:, None] * slopes @ gaps
        theta = Layout.of(joint.theta["checked"]).unflatten(
            (readout @ joint._flat()).astype(joint.cov.dtype)
        )
        names = tuple(name.partition(".")[2] for name in joint.names[:size])
        found = joint._linearised(
            theta, np.where(gains, np.sqrt(cost), 1)[:, None] * readout, names
        )

        ratios = np.sqrt(in_float64(found.cov).diagonal() / or_one(before))
        remarks = [
            f"{rows:,} rows were checked. With the guesses, standard errors are "
            f"{np.nanmin(ratios):.2f} to {np.nanmax(ratios):.2f} times those of these rows alone."
        ]
        distance = np.sum((gaps @ joint._flat()) ** 2) / cost
        if len(gaps) and (pvalue := scipy.special.chdtrc(len(gaps), distance)) < _CHANCE:
            remarks.append(_NOT_RANDOM.format(pvalue))
        df = joint.df[:size] if np.ndim(joint.df) else joint.df
        found = replace(found, df=df, _own_reference=None, remarks=(*remarks, *joint.remarks))
        return found, replace(solved, readout=readout)

    def _counts(self, data: Weighted) -> tuple[int, int]:
        """The checked rows, and the independent units that they are in."""
        is_checked = (data.data["checked"] > 0) & (data.sampling > 0)
        rows = int(is_checked.sum() if data.frequency is None else is_checked @ data.frequency)
        ways = jax.tree.leaves(self.sample.roles.get("clusters"))
        return rows, min((len(pd.unique(np.asarray(x)[is_checked])) for x in ways), default=rows)
