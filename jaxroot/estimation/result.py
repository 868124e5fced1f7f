"""What `estimate` returns."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.checks import check_choice
from jaxroot.core.control import on_device
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.precision import at_own_precision, for_caller, with_x64
from jaxroot.estimation import saving
from jaxroot.estimation.fragility import Fragility, fragility
from jaxroot.estimation.prediction import Function
from jaxroot.estimation.with_fit import WithFit
from jaxroot.inference.attribution import influence
from jaxroot.inference.bootstrap import Bootstrap, bootstrap
from jaxroot.inference.contrasts import picking, positions
from jaxroot.inference.gmm import GMM
from jaxroot.inference.instruments import FirstStage
from jaxroot.inference.joint import WaldTest
from jaxroot.inference.ratios import Ratios
from jaxroot.inference.reference import upper_tail
from jaxroot.inference.result import Inference, Restriction
from jaxroot.inference.score import ScoreTest

if TYPE_CHECKING:
    import pandas


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Estimate(WithFit):
    """An `Inference` that knows its model and its data.

    Attributes:
        solution: The `Solution`, with the solver's status and counts. None after `gmm` or `pool`,
            and with `Predicted`.
    """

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
    def effects(self) -> dict[str, "pandas.Series"]:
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
        offset: ArrayLike | None = None,
    ) -> "Array | pandas.DataFrame":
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
        segments = self._single("predict")._fit.segments("predict", new, offset)
        if level is None:
            return self._fit.predictions(self._root, segments, kind)
        return self._fit.with_intervals(self._whole("An interval"), segments, kind, level)

    @precisely
    @at_own_precision
    def residuals(
        self, new: PyTree = None, *, kind: str | Function = "mean", offset: ArrayLike | None = None
    ) -> "Array | pandas.DataFrame":
        """Each outcome less its mean, for the fitted rows or a `new` table. See `predict`.

        For a Cox model they are the martingale residuals of the fitted rows. `kind="schoenfeld"`
        gives a DataFrame of Schoenfeld's instead, with a row for each event, indexed by its time.
        """
        if kind == "schoenfeld" and new is None and offset is None:
            import pandas

            found, names = self._schoenfeld(), list(self._estimated().names)
            return pandas.DataFrame(found.residuals, pandas.Index(found.time, name="time"), names)
        return self._single("residuals")._fit.residuals(self._root, new, kind, offset)

    @precisely
    @at_own_precision
    def survival(
        self,
        new: PyTree = None,
        times: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
        level: float | None = None,
    ) -> "pandas.DataFrame":
        """After a survival model, each row's chance of outliving each of `times`, as a DataFrame.

        `new` and `offset` are as for `predict`. A Cox model's default `times` are its events'.
        With a `level`, the columns are estimate, stderr, lower and upper, each for all the times.
        """
        segments = self._single("survival")._fit.segments("survival", new, offset, "strata")
        whole = self if level is None else self._whole("An interval")
        return self._fit.survival(self._root, segments, times, whole, level)

    @at_own_precision
    def baseline_hazard(self) -> "pandas.DataFrame":
        """A Cox model's cumulative hazard for a row of zeros at each event, as a DataFrame."""
        import pandas

        if not (found := self._fit.baseline()):
            raise ValueError("`baseline_hazard` needs a fit of models.cox.")
        strata = {} if found.strata is None else {"stratum": found.strata}
        return pandas.DataFrame({**strata, "time": found.time, "cumulative": found.cumulative})

    def proportional_hazards(self) -> "pandas.DataFrame":
        """After a Cox model, tests that each term's effect is constant over time, and then all.

        A DataFrame of statistic, df and pvalue, as R's `cox.zph` gives with its defaults.
        """
        import pandas

        found = self._needed("hazards", "proportional_hazards", "models.cox with no penalty")
        frame = pandas.DataFrame(found).set_index("term")[["statistic", "df"]]
        tests = zip(frame["statistic"].to_numpy(), frame["df"], strict=True)
        return frame.assign(pvalue=[upper_tail(x, df, None) for x, df in tests])

    def first_stage(self) -> dict[str, FirstStage]:
        """For each endogenous column, its regression on the instruments, with this fit's errors."""
        found = self._needed("instruments", "first_stage", "least squares with instruments")
        shared = {name: getattr(self, name) for name in ("n", "n_clusters", "lags")}
        return {k: FirstStage(**copy.deepcopy(x), **shared) for k, x in found["stages"].items()}

    @property
    @precisely
    @at_own_precision
    def weights(self) -> np.ndarray:
        """After `ipw` or `aipw`, each fitted row's weight in its arm, less any sampling weight."""
        self._needed("balance", "weights", "models.ipw or models.aipw")
        sample = self._fit.training("weights", "Take them from what `estimate` returns.")
        return sample.H.weights(self._root, sample.prepared())

    def balance(self) -> "pandas.DataFrame":
        """After `ipw` or `aipw`, a DataFrame that compares the arms on each covariate.

        It has their weighted means, and their difference before and after weighting. Both
        differences are in units of the arms' pooled standard deviation before it.
        """
        import pandas

        found = self._needed("balance", "balance", "models.ipw or models.aipw")
        values = np.vstack([found["means"], found["differences"]]).T
        columns = ["treated", "untreated", "smd_before", "smd_after"]
        return pandas.DataFrame(values, list(found["names"]), columns)

    @precisely
    @at_own_precision
    def margins(
        self,
        variables: str | Sequence[str] | None = None,
        *,
        at: Mapping[str, PyTree] | None = None,
        kind: str | Function = "mean",
        data: PyTree = None,
        by: str | Sequence[str] | None = None,
        contrast: str = "difference",
    ) -> Inference:
        """Average effects on the mean, through every term that uses a variable.

        A number gives its slope, a factor each level against its base, and a 0/1 variable its
        change from 0 to 1. The errors are the delta method's, with the covariates held fixed.

        Args:
            variables: Names of columns. By default, all that the formula's terms use.
            at: Values to give some variables in every row. A list gives an effect for each.
            kind: As for `predict`.
            data: The rows to average over, with their weights. By default, the fitted ones.
            by: Columns, for an average over the rows of each of their values.
            contrast: "difference" or "ratio" of the mean at each level and at the base. "mean"
                gives those adjusted means themselves; or with no `variables`, the overall mean.
        """
        check_choice(contrast, "contrast", ("difference", "ratio", "mean"))
        formula, predictor = self._fit.needs_formula("`margins`"), self._fit.predictor
        from jaxroot.estimation.formulas.margins import Averager

        if predictor.curve:
            raise ValueError("`margins` needs a linear predictor. Compare `predict` at two values.")
        self._fit.needs_coefficients()
        if predictor.is_relative and kind == "mean":
            raise ValueError(
                "This model has no mean. `summary(exponentiate=True)` gives its ratios."
            )
        mean = predictor.mean(kind)
        is_linear = kind == "linear" or (kind, predictor.link) == ("mean", "identity")
        if formula.effects and not (is_linear and contrast == "difference"):
            raise ValueError(
                "These margins depend on the absorbed effects, which have no standard errors. Use "
                'differences with kind="linear", or give each level a coefficient with + C(name).'
            )
        whole = self._whole("`margins`")
        averager = Averager(formula, predictor, mean, whole.theta, contrast)
        by = [by] if isinstance(by, str) else list(by or ())
        frames = self._fit.frames("margins", data, None, "weights", by=by)
        found = averager.effects(frames, variables, {} if at is None else at, by)
        values = on_device(found.values, self.cov.dtype)
        result = whole._linearised(values, found.slopes, found.names)
        result = replace(result, remarks=result.remarks + found.remarks)
        return Ratios(**vars(result)) if contrast == "ratio" else result

    def wald(
        self,
        restriction: Restriction | None = None,
        value: PyTree = 0.0,
        *,
        term: str | list[str] | None = None,
    ) -> WaldTest:
        """As `Inference.wald`. Or test all the columns of a `term`, such as "C(region)"."""
        if term is None:
            tested = self._estimated() if restriction is None else self
            return Inference.wald(tested, restriction, value)
        if restriction is not None:
            raise ValueError("Give a `restriction` or a `term`, not both.")
        columns = self._fit.needs_formula("`term`").columns_of(term)
        if (places := self._fit.predictor.places) is None or self._fit.predictor.curve:
            raise ValueError("This fit cannot tell which parameters a term has. List their names.")
        if not columns:
            raise ValueError(f"{term} was left out as collinear, so has no estimate to test.")
        names = (self.solution or self._estimated()).names
        chosen = [names[i] for i in places[columns].ravel() if i >= 0]
        return Inference.wald(self._having(chosen), chosen, value)

    @precisely
    @at_own_precision
    def score_test(self, restriction: ArrayLike, value: PyTree = 0.0) -> ScoreTest:
        """Test a linear hypothesis, such as "x = 0", by the equations that it leaves unsolved.

        Unlike `wald`, it holds however weakly the data identify the parameters that are tested. It
        uses the fit's clusters, lags or survey design. Any spare moments are tested too, and count
        in the degrees of freedom. The arguments are as for `wald`, but for a function.
        """
        whole, solved = self._solved("score_test")
        if callable(restriction):
            raise TypeError('`score_test` takes linear equations, such as "a - 2*b = 1".')
        matrix, constant = self._solved_for(restriction, value)
        if np.size(value) not in (1, len(matrix)):
            raise ValueError(f"`value` must be one number, or {len(matrix)} of them.")
        whole._check_errors(np.flatnonzero(np.any(matrix, axis=0)).tolist())
        value = constant + np.ravel(value) + np.zeros(len(matrix))
        return solved.hypothesis(matrix, self.n).test(value)

    @precisely
    @at_own_precision
    def score_interval(self, name: str | int, level: float = 0.95) -> list[tuple[float, float]]:
        """The values of a parameter that `score_test` does not reject, as (lower, upper) pieces.

        Under weak identification they may be unbounded. With spare moments there may be none,
        which says that the moments are at odds.
        """
        whole, solved = self._solved("score_interval")
        whole._check_errors(places := [self._place(name)])
        hypothesis = solved.hypothesis(picking(places, len(whole.names)), self.n)
        return hypothesis.interval(float(whole._stderr()[places[0]]), level)

    @precisely
    @at_own_precision
    def fragility(self, name: str | int, change: str = "sign", level: float = 0.95) -> Fragility:
        """The fewest rows or clusters found whose removal changes a parameter's "sign".

        With `change="significance"`, it is whether the interval at this `level` holds zero. A refit
        confirms the change. The count is an upper bound: another set may be smaller.
        """
        whole, solved = self._solved("fragility")
        place = self._place(name)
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
        return replace(sample.renumbered(found), names=self.solution.names)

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

    def __reduce__(self) -> tuple[PyTree, ...]:
        return _rebuilt, (jax.device_get(vars(self)),)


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
