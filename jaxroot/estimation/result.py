"""What `estimate` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike

import jax
import numpy as np

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.control import in_float64, on_device
from jaxroot.core.pytrees import static
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.precision import at_own_precision, for_caller, with_x64
from jaxroot.equations.estimable import LogLikelihood
from jaxroot.estimation import saving
from jaxroot.estimation.fitted import Bands, Deferred, Fitted
from jaxroot.estimation.fragility import Fragility, fragility
from jaxroot.estimation.prediction import Function
from jaxroot.estimation.solved import Solved
from jaxroot.inference.attribution import influence
from jaxroot.inference.bootstrap import Bootstrap, bootstrap
from jaxroot.inference.contrasts import picking, positions
from jaxroot.inference.gmm import GMM
from jaxroot.inference.joint import WaldTest
from jaxroot.inference.reference import critical_value
from jaxroot.inference.result import Inference
from jaxroot.inference.score import ScoreTest
from jaxroot.solving.solution import Solution

_NOTHING = Fitted()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Estimate(Inference):
    """An `Inference` that knows its model and its data.

    Attributes:
        solution: The `Solution`, with the solver's status and counts. None after `gmm` or `pool`,
            and with `Predicted`.
    """

    solution: Solution | None = None
    _fitted: Fitted | None = static(None)

    @property
    def dropped(self) -> np.ndarray:
        """The rows that were left out: pandas' labels, or else positions."""
        return self._fit.dropped.copy()

    @property
    def loglik(self) -> float | None:
        """The log-likelihood, with its constants, as R gives it.

        None if there is no likelihood, as with a bare H, a penalty, or counts that are not whole.
        """
        return found.loglik if (found := self._likelihood()) else None

    @property
    def aic(self) -> float | None:
        """−2·loglik + 2k. The k parameters include a dispersion, if there is one.

        None under sampling weights, which make `loglik` no likelihood of the sample.
        """
        if not (found := self._likelihood()) or found.free is None:
            return None
        return 2 * found.free - 2 * found.loglik

    @property
    def bic(self) -> float | None:
        """As `aic`, with k·log n. After a partial likelihood, n is the number of events."""
        if not (found := self._likelihood()) or found.free is None:
            return None
        return float(np.log(found.events or self.n) * found.free - 2 * found.loglik)

    @property
    @at_own_precision
    def effects(self) -> dict[str, PyTree]:
        """For each absorbed effect, a pandas Series of its levels' values."""
        import pandas

        if not (found := self._fit.effects()):
            return {}
        pairs = found.levels.items()
        return {k: pandas.Series(found.values[k], ids, name=k, copy=True) for k, ids in pairs}

    @precisely
    @at_own_precision
    def predict(
        self,
        new: PyTree = None,
        *,
        kind: str | Function = "mean",
        level: float | None = None,
        offset: Array = None,
    ) -> PyTree:
        """The mean of each row: an array, with a column for each class if there are classes.

        A Cox or conditional logistic model has no mean, so gives exp(η): the hazard or the odds,
        relative to those of a row of zeros.

        Args:
            new: A table, or with no formula a matrix X. A row with a missing value gives NaN. By
                default, the rows that were fitted.
            kind: "mean"; "linear" for the linear predictor; or a JAX function of that predictor,
                which is how a hand-written H gets a mean.
            level: If given, the result is a DataFrame of estimate, stderr, lower and upper. The
                interval is for the mean, not for a new observation.
            offset: The new rows' offset, unless it is a column of theirs.
        """
        fitted = self._single("predict")._fit
        if level is None:
            return fitted.predictions(self._root, new, kind, offset)
        return fitted.with_intervals(self._root, new, kind, offset, self._bands(level))

    @precisely
    @at_own_precision
    def residuals(
        self, new: PyTree = None, *, kind: str | Function = "mean", offset: Array = None
    ) -> np.ndarray:
        """Each outcome less its mean, for the fitted rows or a `new` table. See `predict`.

        For a Cox model they are the martingale residuals of the fitted rows.
        """
        return self._single("residuals")._fit.residuals(self._root, new, kind, offset)

    @precisely
    @at_own_precision
    def survival(
        self,
        new: PyTree = None,
        times: Array = None,
        *,
        offset: Array = None,
        level: float | None = None,
    ) -> PyTree:
        """After a survival model, each row's chance of outliving each of `times`, as a DataFrame.

        `new` and `offset` are as for `predict`. A Cox model's default `times` are its events'.
        With a `level`, the columns are estimate, stderr, lower and upper, each for all the times.
        """
        fitted, bands = self._single("survival")._fit, None if level is None else self._bands(level)
        return fitted.survival(self._root, new, times, offset, bands)

    @at_own_precision
    def baseline_hazard(self) -> PyTree:
        """A Cox model's cumulative hazard for a row of zeros at each event, as a DataFrame."""
        import pandas

        if not (found := self._fit.baseline()):
            raise ValueError("`baseline_hazard` needs a fit of models.cox.")
        strata = {} if found.strata is None else {"stratum": found.strata}
        return pandas.DataFrame({**strata, "time": found.time, "cumulative": found.cumulative})

    @precisely
    @at_own_precision
    def margins(
        self,
        variables: str | Sequence[str] | None = None,
        *,
        at: Mapping[str, PyTree] | None = None,
        kind: str | Function = "mean",
        data: PyTree = None,
    ) -> Inference:
        """Average effects on the mean, through every term that uses a variable.

        A number gives its slope, a factor each level against its base, and a 0/1 variable its
        change from 0 to 1. The errors are the delta method's, with the covariates held fixed.

        Args:
            variables: Names of columns. By default, all that the formula's terms use.
            at: Values to give some variables in every row. A list gives an effect for each.
            kind: As for `predict`.
            data: The rows to average over, with their weights. By default, the fitted ones.
        """
        formula, predictor = self._fit.needs_formula("`margins`"), self._fit.predictor
        from jaxroot.estimation.formulas.margins import Averager

        if predictor.curve:
            raise ValueError("`margins` needs a linear predictor. Compare `predict` at two values.")
        if predictor.is_relative and kind == "mean":
            raise ValueError(
                "This model has no mean. `summary(exponentiate=True)` gives its ratios."
            )
        mean = predictor.mean(kind)
        if formula.effects and kind != "linear" and (kind, predictor.link) != ("mean", "identity"):
            raise ValueError(
                "These margins depend on the absorbed effects, which have no standard errors. Use "
                'kind="linear", or give each level a coefficient with + C(name).'
            )
        whole = self._whole("`margins`")
        averager = Averager(formula, predictor, mean, whole.theta)
        frames = self._fit.frames("margins", data, None, "weights")
        found = averager.effects(frames, variables, {} if at is None else at)
        result = whole._linearised(
            on_device(found.values, self.cov.dtype), found.slopes, found.names
        )
        return replace(result, remarks=result.remarks + found.remarks)

    def wald(
        self, restriction: Array = None, value: PyTree = 0.0, *, term: str | list[str] | None = None
    ) -> WaldTest:
        """As `Inference.wald`. Or test all the columns of a `term`, such as "C(region)"."""
        if term is None:
            return super().wald(restriction, value)
        if restriction is not None:
            raise ValueError("Give a `restriction` or a `term`, not both.")
        columns = self._fit.needs_formula("`term`").columns_of(term)
        if (places := self._fit.predictor.places) is None or self._fit.predictor.curve:
            raise ValueError("This fit cannot tell which parameters a term has. List their names.")
        names = (self.solution or self).names
        chosen = [names[i] for i in places[columns].ravel() if i >= 0]
        return Inference.wald(self._having(chosen), chosen, value)

    @precisely
    @at_own_precision
    def score_test(self, restriction: Array, value: PyTree = 0.0) -> ScoreTest:
        """Test a linear hypothesis, such as "x = 0", by the equations that it leaves unsolved.

        Unlike `wald`, it holds however weakly the data identify the parameters that are tested. It
        uses the fit's clusters, lags or survey design. Any spare moments are tested too, and count
        in the degrees of freedom. The arguments are as for `wald`, but for a function.
        """
        whole, solved = self._solved("score_test")
        if callable(restriction):
            raise TypeError('`score_test` takes linear equations, such as "a - 2*b = 1".')
        matrix, constant = whole._restrictions(restriction, value)
        if np.size(value) not in (1, len(matrix)):
            raise ValueError(f"`value` must be one number, or {len(matrix)} of them.")
        whole._check_errors(np.flatnonzero(np.any(matrix, axis=0)))
        return solved.hypothesis(matrix).test(constant + np.ravel(value) + np.zeros(len(matrix)))

    @precisely
    @at_own_precision
    def score_interval(self, name: str | int, level: float = 0.95) -> list[tuple[float, float]]:
        """The values of a parameter that `score_test` does not reject, as (lower, upper) pieces.

        Under weak identification they may be unbounded. With spare moments there may be none,
        which says that the moments are at odds.
        """
        whole, solved = self._solved("score_interval")
        whole._check_errors(places := positions([name], whole.names))
        hypothesis = solved.hypothesis(picking(places, len(whole.names)))
        return hypothesis.interval(float(whole._stderr()[places[0]]), level)

    @precisely
    @at_own_precision
    def fragility(self, name: str | int, change: str = "sign", level: float = 0.95) -> Fragility:
        """The fewest rows or clusters found whose removal changes a parameter's "sign".

        With `change="significance"`, it is whether the interval at this `level` holds zero. A refit
        confirms the change. The count is an upper bound: another set may be smaller.
        """
        whole, solved = self._solved("fragility")
        (place,) = positions([name], whole.names)
        whole._check_errors([place] * (change != "sign"))
        found = fragility(whole, solved, place, change, level)
        return replace(found, refit=jax.device_get(found.refit))

    @at_own_precision
    def block(self, name: str) -> "Estimate":
        """One block of a stack that has a formula, as a fit that predicts, has margins and saves.

        Its covariance allows for the blocks that it reads.
        """
        if name not in (blocks := self._fit.blocks):
            raise ValueError(f"This fit holds formulas for the blocks {[*blocks]}, not {name!r}.")
        whole = self._whole("`block`")
        places = positions(name, whole.names, blocks=True)
        names = tuple(whole.names[place][len(name) + 1 :] for place in places)
        found = whole._linearised(whole.theta[name], picking(places, len(whole.names)), names)
        return Estimate(**vars(found), _fitted=blocks[name])

    @at_own_precision
    def bootstrap(self, **options: PyTree) -> Bootstrap:
        """`jaxroot.bootstrap` on this fit's rows and clusters, such as with `wild="webb"`."""
        sample = self._fit.training("bootstrap", "Call it on what `estimate` returns.")
        if self.solution is None or self.lags is not None:
            raise ValueError(
                "`bootstrap` draws rows or clusters, so is not for `lags`, `gmm` or `Predicted`."
            )
        if sample.assembly.design or self._fit.is_biased:
            raise ValueError("`bootstrap` would ignore a survey's design, or a learner's bias.")
        if "clusters" in options:
            raise TypeError("`bootstrap` draws the fit's own clusters. Give them to `estimate`.")
        data, clusters = sample.prepared(), sample.ids.get("clusters")
        found = bootstrap(sample.H, data, self.solution, clusters=clusters, **options)
        return replace(found, names=self.solution.names)

    @at_own_precision
    def influence(self, **options: PyTree) -> PyTree:
        """`jaxroot.influence` of each row that was fitted, such as with `correction="HC3"`."""
        sample = self._fit.training("influence", "Call it on what `estimate` returns.")
        if self.solution is None:
            raise ValueError("`influence` is not for `gmm` or `Predicted`.")
        return influence(sample.H, sample.prepared(), self.solution, **options)

    @at_own_precision
    def save(self, path: str | PathLike[str]) -> None:
        """Write one file for `jaxroot.load`. It holds no pickle, and not the fitted rows."""
        whole = self._single("save")._completed()
        saving.write(path, vars(whole) | {"_fitted": whole._fit})

    def __getitem__(self, name: str | list[str]) -> PyTree:
        return Inference.__getitem__(self._having(name if isinstance(name, list) else [name]), name)

    def __reduce__(self) -> tuple[PyTree, ...]:
        return _rebuilt, (jax.device_get(vars(self)),)

    @property
    def _fit(self) -> Fitted:
        return self._fitted or _NOTHING

    @property
    def _root(self) -> PyTree:
        """All of θ, even where the table is for some of it."""
        return (self.solution or self).theta

    @at_own_precision
    def _likelihood(self) -> LogLikelihood | None:
        return self._fit.likelihood()

    def _single(self, method: str) -> "Estimate":
        super()._single(method)
        return self

    @at_own_precision
    def _completed(self) -> "Estimate":
        """With the levels of large factors too, whose covariance is found on first use."""
        if not (self.solution and (whole := self._fit.whole())):
            return self
        notes = self._fit.notes[:-1]  # the last tells of those levels
        fitted = replace(self._fit, is_whole=True, whole=Deferred(), notes=notes)
        return replace(self, **vars(replace(whole, names=self.solution.names)), _fitted=fitted)

    def _having(self, names: PyTree) -> "Estimate":
        return self if all(name in self for name in names) else self._completed()

    def _whole(self, what: str) -> "Estimate":
        if not (whole := self._completed())._fit.is_whole:
            raise ValueError(f"{what} needs the covariance of all of θ, and this fit has part.")
        return whole._single("margins")

    def _solved(self, method: str) -> tuple["Estimate", Solved]:
        whole = self._single(method)._whole(f"`{method}`")
        if (solved := self._fit.solved) is None:
            raise ValueError(
                f"`{method}` needs the equations and the data, which this fit does not hold. Call "
                "it on what `estimate` or `gmm` returns, outside jit."
            )
        return whole, solved

    def _check_errors(self, places: Sequence[int]) -> None:
        for place in (place for place in places if not self._stderr()[place] > 0):
            raise ValueError(f"{self.names[place]} has no standard error. The table says why.")

    def _bands(self, level: float) -> Bands:
        whole = self._whole("An interval")
        cov, factored = in_float64((whole.cov, whole._factored))
        critical = float(critical_value(level, whole._reference.least_df()))
        is_robust, has_lags = self.correction != "model", self.lags is not None

        def critical_for(contrasts: Array) -> Array:
            df = whole._reference.df_of(contrasts)
            return np.broadcast_to(critical_value(level, df), len(contrasts))

        return Bands(cov, factored, critical, critical_for, is_robust, has_lags)

    def _title(self) -> str:
        formula = self._fit.formula
        return f"{formula.text}\n{super()._title()}" if formula else super()._title()

    def _notes(self) -> list[str]:
        return [*self._fit.notes, *super()._notes()]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class GMMEstimate(Estimate, GMM):
    """An `Estimate` with the J test of `gmm`."""


def load(path: str | PathLike[str], *, transforms: Mapping[str, PyTree] | None = None) -> Estimate:
    """Read what `Estimate.save` wrote. The result prints, tests and predicts.

    No code in the file is run: its formula may do arithmetic and call the built-in transforms, and
    is refused if it does anything else.

    Args:
        path: The file.
        transforms: Any other functions that the formula calls, by the names that it gives them,
            such as `{"logit": logit, "pd.cut": pd.cut}`.
    """
    return _rebuilt(saving.read(path, transforms or {}))


def _rebuilt(members: dict[str, PyTree]) -> Estimate:
    """From NumPy's arrays, which keep their digits whatever the flag is where they arrive."""
    with with_x64():
        members = members | jax.device_put({name: members[name] for name in ("theta", "cov")})
        if solution := members["solution"]:
            members["solution"] = replace(solution, theta=jax.device_put(solution.theta))
    return for_caller((GMMEstimate if "j_df" in members else Estimate)(**members))
