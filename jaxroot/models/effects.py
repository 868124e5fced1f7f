"""Average treatment effects, as stacks on rows (W, a, y): covariates, treatment and outcome."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.checks import RowError, check_choice
from jaxroot.core.control import insist, known, on_host
from jaxroot.core.pytrees import settings, static
from jaxroot.data.cpu import by_rows
from jaxroot.data.sparse import dense
from jaxroot.data.tables.table import read_table
from jaxroot.equations.estimable import BuiltIn
from jaxroot.models.arms import ArmMean, Censoring, Contrast, Learnt, Member, with_treatment
from jaxroot.models.checks import average, is_flag, like
from jaxroot.models.classifiers import Logistic
from jaxroot.models.generalised import GLM, glm
from jaxroot.models.regression import LeastSquares
from jaxroot.models.stacks import Stack, as_blocks

_ARMS = "treated", "untreated"
_AMONG = {"all": "ate", "treated": "att", "overlap": "ato"}
# Each contrast's entry in θ, and the link of the means whose difference it is.
_CONTRASTS = {
    "difference": ("ate", "identity"),
    "ratio": ("log_ratio", "log"),
    "odds_ratio": ("log_odds_ratio", "logit"),
}
# Overlap fails if too many rows have a rare chance of an arm, or if the weights leave Kish's
# effective size below a share of an arm. The sample's weights alone miss rows that it lacks.
_RARE, _MOST_EXTREME, _LEAST_EFFECTIVE = 0.01, 0.01, 0.1
_HELD = 2**20  # numbers in a block of rows
_CLIPPED = 1 + 1e-6  # so that a learner's chance that was clipped to a limit counts as beyond it


@settings
@dataclass(frozen=True)
class Effect(BuiltIn, Stack):
    link: str = static("identity")

    takes, needs = ("treatment", "observed"), ("treatment",)

    @property
    def is_penalised(self) -> bool:
        return any(_is_glm(x) and x.is_penalised for x in jax.tree.leaves(self, _is_glm))

    @property
    def has_weights(self) -> bool:
        return self._means[0].propensity is not None

    @property
    def _means(self) -> list[ArmMean]:
        return [self.blocks[arm].function for arm in _ARMS]  # type: ignore[attr-defined]

    def weights(self, theta: PyTree, data: PyTree) -> np.ndarray:
        """Each row's in the mean of its arm, less any sampling weight. A censored row's is zero."""
        table = read_table(data, lambda rows: self.prepare(rows, True), warn=False).on_host()
        step = _HELD // table.row_size + 1
        blocks = ([*map(dense, table[at : at + step].leaves)] for at in range(0, len(table), step))
        found = np.concatenate([by_rows(_weight, (self._means, theta), rows) for rows in blocks])
        return found if table.count is None else found * (table.count > 0)

    def with_intercept(self, intercept: bool) -> Self:
        def changed(part: PyTree) -> PyTree:
            return part.with_intercept(intercept) if _is_glm(part) else part

        return jax.tree.map(changed, self, is_leaf=_is_glm)

    def joined(self, rows: PyTree, columns: Mapping[str, Array]) -> PyTree:
        if "offset" in columns:
            raise ValueError("A treatment effect takes no `offset`.")
        if not columns:
            return rows
        treatment, observed = ([columns[role]] if role in columns else [] for role in self.takes)
        return rows[0], *treatment, *rows[1:], *observed

    def prepare(self, rows: PyTree, whole: bool) -> PyTree:
        self._check_parts(len(rows) if isinstance(rows, tuple | list) else 0)
        if len(rows) == 4:
            # A censored outcome may be NaN, and 1 is a response that every family allows.
            y = xp.where(rows[3].reshape(rows[2].shape) == 0, rows[2].dtype.type(1), rows[2])
            rows = like(rows, [*rows[:2], y, rows[3]])
        if known(flags := rows[1::2]) is not None:
            self._check_flags(whole, on_host(rows[2]).reshape(-1), *map(np.ravel, on_host(flags)))
        return super().prepare(rows, whole)

    def complete(self, row: PyTree, theta: PyTree) -> PyTree:
        if self.link != "identity" and isinstance(theta, Mapping | None):
            theta = dict.fromkeys(_ARMS, 0.5) | dict(theta or {})  # zero has no logarithm
        return super().complete(row, theta)

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        for arm in _ARMS:
            mean, most = float(theta[arm]), 1 if self.link == "logit" else np.inf
            if self.link != "identity" and (mean <= 0 or mean >= most):
                rule = "between 0 and 1" if most == 1 else "positive"
                return (
                    f"This contrast needs mean outcomes that are {rule}, but that of the {arm} is "
                    f'{mean:.3g}. Use contrast="difference".'
                )
        return super().cause(theta, blame, moments)

    def diagnose(self, theta: PyTree, moments: Callable[..., Array], n: float) -> tuple[str, ...]:
        """A warning if the arms do not overlap, so that a few rows carry most of the weight."""
        means = self._means
        if not (propensity := means[0].propensity) or means[0].among == "overlap":
            return ()

        def weights(row: PyTree) -> Array:
            each = jnp.stack([mean.weight(propensity, row, theta) for mean in means])
            members = jnp.stack([mean.member(row) for mean in means])
            return jnp.stack([members, each, each**2])

        shares, first, second = average(moments, weights).reshape(3, 2)
        sizes, effective = n * shares, n * first**2 / second
        # In an arm that is rare everywhere, chances are small and yet the weights are even.
        low, high = np.minimum(_RARE, shares / 10)
        low *= means[0].among == "all"  # no row stands in for those who are never treated

        def is_extreme(row: PyTree) -> Array:
            chance = propensity.mean((row[0], None), theta.get("propensity"))
            return jnp.minimum(chance - low * _CLIPPED, 1 - chance - high * _CLIPPED) < 0

        extreme = average(moments, is_extreme).item()
        if extreme <= _MOST_EXTREME and np.all(effective >= _LEAST_EFFECTIVE * sizes):
            return ()
        return (
            f"Warning: overlap fails, so the estimate may be biased and its interval too narrow. "
            f"{extreme:.1%} of the propensities are outside [{low:.2g}, {1 - high:.4g}], and the "
            f"effective sample size is {effective[0]:,.0f} of the {sizes[0]:,.0f} treated and "
            f"{effective[1]:,.0f} of the {sizes[1]:,.0f} untreated. Keep to the rows in which both "
            "treatments are likely.",
        )

    def _check_parts(self, parts: int) -> None:
        mean = self._means[0]
        if parts not in (3, 4) or (parts == 3 and mean.censoring):
            raise TypeError(
                "A treatment effect takes its data as (covariates, treatment, outcome), or with "
                "censoring as (covariates, treatment, outcome, observed). With a formula, give "
                "`observed=`."
            )
        if parts == 4 and mean.propensity and not mean.censoring:
            raise TypeError("To weight by the chance of being observed, pass `censoring=True`.")

    def _check_flags(self, whole: bool, y: Array, *given: Array) -> None:
        treated, *observed = given
        for what, flags in zip(("The treatment", "The flag `observed`"), given, strict=False):
            for row in np.flatnonzero(~is_flag(flags))[:1]:
                raise RowError(f"{what} must be 0 or 1, but is {flags[row]}", row, ".")
        if not whole:
            return
        if treated.min() == treated.max():
            raise ValueError("Every row has the same treatment, so there is nothing to compare.")
        if observed and observed[0].all():
            raise ValueError(
                "No outcome is censored, so pass only (covariates, treatment, outcome). If the "
                "censored rows were dropped for holding NaN, give their outcomes any number."
            )
        for arm, members in zip(_ARMS, (treated == 1, treated == 0), strict=True):
            self._check_arm(arm, y, members, members & (not observed or observed[0] == 1))

    def _check_arm(self, arm: str, y: Array, members: np.ndarray, seen: np.ndarray) -> None:
        if not seen.any():
            raise ValueError(f"Every outcome of the {arm} is censored.")
        censoring: Any = self.blocks.get("censoring")
        if censoring and seen[members].all() and not censoring.model.has_unique_root():
            raise ValueError(
                f"No outcome of the {arm} is censored, so the model of censoring has no finite "
                "root. Do without `censoring`, or give its model a slight penalty `l2`."
            )
        # A mean at an end would be solved for only to within rounding, whose logarithm is finite.
        for end in {"identity": (), "log": (0,), "logit": (0, 1)}[self.link]:
            message = (
                f"Every outcome of the {arm} is {end}, so this contrast has no finite logarithm. "
                'Use contrast="difference".'
            )
            insist(xp.any((y != end) & seen), functools.partial(ValueError, message))


@settings
@dataclass(frozen=True)
class Learning(Effect):
    """Its blocks read their models' predictions from W, where `cross_fitted` puts them."""

    learners: tuple[Any, ...] = ()  # of the treatment, the outcome and any censoring

    has_learners = True

    def prepare(self, rows: PyTree, whole: bool) -> PyTree:
        raise TypeError("Learners have to be cross-fitted, so pass this model to `estimate`.")

    def cross_fitted(self, rows: PyTree, weights: Array, predict: Callable[..., Array]) -> PyTree:
        effect, (propensity, outcome, censoring) = Effect(self.blocks, self.link), self.learners
        W, *rest = effect.prepare(rows, True)
        W, (treated, y, *observed) = W.reshape(len(W), -1), (1.0 * np.ravel(x) for x in rest)
        share, seen = np.average(treated, weights=weights), weights * np.prod(observed, axis=0)
        # A forest can give a chance of 0 or 1.
        low, high = np.minimum(_RARE, np.array([share, 1 - share]) / 10)
        columns = [np.clip(predict(propensity, W, treated, weights, "propensity"), low, 1 - high)]
        columns += [predict(outcome, W, y, seen * (treated == arm), "outcome") for arm in (1, 0)]
        if censoring is not None:
            given = np.column_stack([W, treated]), *observed, weights
            chance = predict(censoring, *given, "censoring")
            columns.append(np.maximum(chance, _RARE))
        return effect, (np.column_stack(columns), treated, y, *observed)


def ipw(
    propensity: Any = None,
    *,
    normalise: bool = True,
    among: str = "all",
    contrast: str = "difference",
    censoring: Any = None,
) -> Effect:
    """The average treatment effect by inverse probability weighting, on data (W, a, y).

    θ has the entries "ate", "treated" and "untreated" (the mean outcomes), and "propensity".

    Args:
        propensity: A binomial model of a given W; by default logistic, with an intercept.
        normalise: Whether each arm's weights are scaled to sum to one (Hájek's estimator) or
            not (Horvitz and Thompson's).
        among: "all"; "treated" for the effect on the treated, whose entry is "att"; or "overlap"
            for "ato", in which each row counts for e(1 − e), where e is its propensity.
        contrast: "difference" of the means; or "ratio" or "odds_ratio", whose entries are their
            logarithms, "log_ratio" and "log_odds_ratio".
        censoring: A binomial model of being observed given W and a, or True for a logistic one.
            The data is then (W, a, y, observed), and y is ignored where `observed` is 0.
    """
    models = _chance(propensity, "propensity"), [None] * 2, _censoring(censoring)
    return _effect(*models, among, contrast, bool(normalise))


def g_formula(outcome: Any = None, *, among: str = "all", contrast: str = "difference") -> Effect:
    """The average treatment effect by standardisation, on data (W, a, y) or (W, a, y, observed).

    `outcome` is a GLM of y given W, by default linear with an intercept. It is fitted to the
    observed rows of each arm. θ has the entries "ate", "treated", "untreated", "treated_outcome"
    and "untreated_outcome". `among` and `contrast` are as in `ipw`.
    """
    if among == "overlap":
        raise ValueError('among="overlap" needs a propensity. Use `ipw` or `aipw`.')
    return _effect(None, [_as_glm(outcome, "gaussian")] * 2, None, among, contrast)


def aipw(
    propensity: Any = None,
    outcome: Any = None,
    *,
    among: str = "all",
    contrast: str = "difference",
    censoring: Any = None,
) -> Effect:
    """The doubly robust combination of `ipw` and `g_formula`, with the entries of both.

    Any of its models may be a scikit-learn learner. `estimate` then cross-fits them all, in five
    folds or in those of a `CrossFitted` table, and θ has no entries for them. A learnt propensity
    is kept 0.01 from 0 and 1, or a tenth of an arm's share if that is less.
    """
    learners = (
        propensity if _is_learner(propensity) else _chance(propensity, "propensity"),
        outcome if _is_learner(outcome) else _as_glm(outcome, "gaussian"),
        censoring if _is_learner(censoring) else _censoring(censoring),
    )
    if not any(map(_is_learner, learners)):
        return _effect(learners[0], [learners[1]] * 2, learners[2], among, contrast)
    columns = Learnt(0), (Learnt(1), Learnt(2)), None if learners[2] is None else Learnt(3)
    effect = _effect(*columns, among, contrast)
    return Learning(effect.blocks, effect.link, learners)


def _effect(
    propensity: GLM | Learnt | None,
    outcomes: Sequence[GLM | Learnt | None],
    censoring: GLM | Learnt | None,
    among: str,
    contrast: str,
    normalise: bool = True,
) -> Effect:
    """With a model of the outcome for each arm. One that was learnt needs no block."""
    check_choice(among, "among", tuple(_AMONG))
    check_choice(contrast, "contrast", tuple(_CONTRASTS))
    name, link = _CONTRASTS[contrast]
    name = _AMONG[among] if name == "ate" else name
    blocks: dict[str, Callable[..., PyTree]] = {name: Contrast(name, link)}
    if isinstance(propensity, GLM):
        blocks["propensity"] = propensity.on(0, 1)
    if isinstance(censoring, GLM):
        blocks["censoring"] = Censoring.of(censoring, (with_treatment, 3))
    for arm, outcome in zip(_ARMS, outcomes, strict=True):
        blocks[arm] = ArmMean(propensity, outcome, censoring, Member(arm), normalise, among)
        if isinstance(outcome, GLM):
            blocks[f"{arm}_outcome"] = outcome.on(0, 2, weight=Member(arm))
    return Effect(as_blocks(blocks), link)


def _weight(shared: tuple[list[ArmMean], PyTree], row: PyTree) -> Array:
    means, theta = shared
    return jnp.add(*(x.weight(x.propensity, row, theta) for x in means if x.propensity))


def _is_learner(model: Any) -> bool:
    return hasattr(model, "fit")


def _is_glm(part: PyTree) -> bool:
    return isinstance(part, GLM)


def _chance(model: Any, name: str) -> GLM:
    model = _as_glm(model, "binomial")
    if model.outcome != "shares":
        raise ValueError(f"`{name}` must be logistic or another binomial model.")
    return model


def _censoring(model: Any) -> GLM | None:
    return _chance(None if model is True else model, "censoring") if model else None


def _as_glm(model: Any, default: str) -> GLM:
    if model is None:
        return glm(default, intercept=True)
    if isinstance(model, LeastSquares) or (isinstance(model, Logistic) and not model.classes):
        family = "binomial" if model.link == "logit" else "gaussian"
        return glm(family, l1=model.l1, l2=model.l2, intercept=model.intercept)
    if _is_learner(model):
        raise TypeError(
            "Only `aipw` takes learners: no other effect is orthogonal to their errors."
        )
    if not isinstance(model, GLM):
        raise TypeError(
            "The models of a treatment effect come from least_squares(), logistic() without "
            f"`classes`, poisson() or glm(), not {model!r}. For others, use jaxroot.stack."
        )
    return model
