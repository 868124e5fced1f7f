"""A fit as one NumPy archive: a JSON document, and the arrays that it points to.

docs/reference/file-format.md describes it. A file of any earlier version must go on being read.
"""

import contextlib
import os
import re
from collections.abc import Mapping
from os import PathLike

import jax
import numpy as np
import scipy

from jaxroot.absorbed.effects import Effects
from jaxroot.core.arrays import PyTree
from jaxroot.data.io import archive
from jaxroot.equations.estimable import LogLikelihood
from jaxroot.estimation.fitted import Deferred, Fitted
from jaxroot.estimation.prediction import Predictor, flat
from jaxroot.inference.algebra import Factored
from jaxroot.inference.instruments import RobustTest, WeakInstruments
from jaxroot.inference.reference import Satterthwaite, Student, UnitTerms
from jaxroot.inference.remarks import Remark, Remarks, Topic
from jaxroot.models.survival import BaselineHazard
from jaxroot.solving.solution import Solution

_FORMAT = archive.Format(
    name="jaxroot.Estimate",
    version=4,
    key="document",
    source="`Estimate.save`",
    cure="Copy or save it again.",
)

_INFERENCE = "n", "df", "n_clusters", "residual", "correction", "lags", "remarks"
_GMM = "j_statistic", "j_df", "j_pvalue", "weight", "steps"
_COUNTS = "residual", "steps", "passes", "history"
_FITTED = "columns", "has_offset", "notes", "is_whole", "omitted"
_FORMULA = "text", "adds_intercept", "offset", "weights", "effects", "slopes", "strata", "types"
_EXPRESSION = "text", "columns", "is_column", "state", "optional", "is_exact"
# For a file that lacks `topics`: how the releases that wrote those worded each.
_OLD_WORDING: dict[Topic, str] = {
    "warning": "Warning",
    "absorbed": "Absorbed:",
    "strength": "First-stage F",
    "statistic": r"First-stage F for .*: [\d,.]+$",
}


def write(path: str | PathLike[str], members: Mapping[str, PyTree]) -> None:
    """`members` are the fields of an `Estimate`."""
    fitted, solution = members["_fitted"], members["solution"]
    effects, baseline, dropped = fitted.effects(), fitted.baseline(), fitted.dropped
    document = {name: members[name] for name in _INFERENCE + _GMM if name in members}
    document |= {name: getattr(fitted, name) for name in _FITTED}
    document |= {
        "theta": _plain_theta(members["theta"]),
        "cov": members["cov"],
        "factored": members["_factored"] and tuple(members["_factored"]),
        "names": tuple(members["names"]),
        "topics": [one.topics for one in Remarks(members["remarks"]).records],
        **dict(zip(LogLikelihood._fields, fitted.likelihood() or (None, 0, None), strict=True)),
        "effects": effects and _describe_effects(effects),
        "baseline": baseline and jax.tree.map(_plain_labels, baseline._asdict()),
        **_describe_reference(members["_own_reference"]),
        "dropped": np.array([*map(str, dropped)], str) if dropped.dtype == object else dropped,
        "reports": {name: one() for name, one in fitted.reports.items()},
        "predictor": _describe_predictor(fitted.predictor),
        "solution": solution and _describe_solution(solution),
        "formula": fitted.formula and _describe_formula(fitted.formula),
    }
    arrays: dict[str, np.ndarray] = {}
    header = _FORMAT.header(fit=archive.packed(document, arrays))
    archive.write(path, header | arrays, os.urandom(4).hex(), compressed=True)


def read(path: str | PathLike[str], transforms: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """The fields of an `Estimate`, with NumPy's arrays."""
    with _FORMAT.reading(path) as arrays:
        return _members(archive.unpacked(_FORMAT.header_of(arrays)["fit"], arrays), transforms)


def _plain_theta(theta: PyTree) -> PyTree:
    """θ as it is, unless it is built of the user's own classes; then as one vector."""
    containers = jax.tree.leaves(theta, is_leaf=lambda x: type(x) not in (dict, list, tuple))
    if all(isinstance(one, jax.Array | np.ndarray | np.generic) for one in containers):
        return theta
    return flat(theta).astype(jax.tree.leaves(theta)[0].dtype)


def _plain_labels(labels: np.ndarray) -> np.ndarray:
    """Python's own text and numbers as NumPy's. Other objects could not be matched again."""
    if labels.dtype != object:
        return labels
    if (plain := np.array(labels.tolist())).dtype == object or plain.tolist() != labels.tolist():
        raise TypeError(f"Labels such as {labels[0]!r} cannot be saved. Make them all text.")
    return plain


def _describe_reference(reference: PyTree) -> dict[str, PyTree]:
    tests = None
    if isinstance(reference, WeakInstruments):
        tests, reference = (reference.loadings, *map(tuple, reference.tests)), reference.others
    return {
        "satterthwaite": reference and reference.terms and tuple(reference.terms),
        "df_bound": reference and (reference.W, reference.B),
        "df_basis": reference and reference.basis,
        "score_tests": tests,
    }


def _reference(document: Mapping[str, PyTree]) -> Student | None:
    df, terms, bound = document["df"], document["satterthwaite"], document.get("df_bound")
    W, B = bound or (None, None)
    terms, basis = terms and UnitTerms(*terms), document.get("df_basis")
    found = Satterthwaite(df, W, B, terms, basis) if terms or bound else None
    if not document.get("score_tests"):
        return found
    loadings, *tests = document["score_tests"]
    return WeakInstruments(
        df, others=found, tests=(*map(RobustTest._make, tests),), loadings=loadings
    )


def _remarks(document: Mapping[str, PyTree]) -> Remarks:
    texts = document["remarks"]
    old = [tuple(k for k, x in _OLD_WORDING.items() if re.match(x, text)) for text in texts]
    return Remarks(Remark(*pair) for pair in zip(texts, document.get("topics", old), strict=True))


def _describe_effects(effects: Effects) -> dict[str, PyTree]:
    levels = {name: _plain_labels(labels) for name, labels in effects.levels.items()}
    return vars(effects) | {"levels": levels}


def _describe_predictor(predictor: Predictor) -> dict[str, PyTree]:
    if predictor.curve:  # which is code
        predictor = Predictor(None)
    return {name: value for name, value in vars(predictor).items() if name != "curve"}


def _describe_solution(solution: Solution) -> dict[str, PyTree]:
    return {name: getattr(solution, name) for name in _COUNTS} | {
        "theta": _plain_theta(solution.theta),
        "names": tuple(solution.names),
        "status": int(solution.status),
        "method": solution.method,
        "resting": (tuple(solution._places_at_bounds), solution._is_penalised),
    }


def _members(document: dict[str, PyTree], transforms: Mapping[str, PyTree]) -> dict[str, PyTree]:
    members = {name: document[name] for name in _INFERENCE + _GMM * ("j_df" in document)}
    members |= {name: document[name] for name in ("theta", "cov")}
    size = len(document["names"])
    if (flat(members["theta"]).size, members["cov"].shape) != (size, (size, size)):
        raise ValueError("its estimates, covariance and names differ in size")
    if document.get("factored"):
        members["_factored"] = basis, inner = Factored(*document["factored"])
        if basis.shape != (size, len(inner)) or inner.shape != (len(inner),) * 2:
            raise ValueError("its covariance and the factors of that differ in size")
    members |= {"_own_reference": _reference(document), "remarks": _remarks(document)}
    predictor, formula = Predictor(**document["predictor"]), document["formula"]
    if predictor.curve is not None or not predictor.model:
        raise ValueError("its predictor is unknown")
    formula = formula and _formula(formula, transforms)
    kept = {name: document[name] for name in _FITTED if name in document}
    kept["notes"] = Remarks(document["notes"])
    kept["reports"] = {name: Deferred(one) for name, one in document.get("reports", {}).items()}
    if document["loglik"] is not None:
        kept["likelihood"] = Deferred(LogLikelihood(*map(document.get, LogLikelihood._fields)))  # type: ignore[arg-type]
    for name, kind in ("effects", Effects), ("baseline", BaselineHazard):
        kept[name] = Deferred(document.get(name) and kind(**document[name]))
    return members | {
        "names": document["names"],
        "solution": document["solution"] and _solution(document["solution"]),
        "_fitted": Fitted(predictor, formula, dropped=document["dropped"], **kept),
    }


def _solution(saved: Mapping[str, PyTree]) -> Solution:
    history = np.asarray(saved["history"])  # before version 3, it has two columns
    history = np.pad(history, [(0, 0), (0, 4 - history.shape[1])], constant_values=np.nan)
    saved = {**saved, "history": history}
    return Solution(
        **{name: saved[name] for name in ("theta", *_COUNTS)},
        names=saved["names"],
        _status=np.int32(saved["status"]),
        _intervals=None,
        _choice=np.int32(-1),
        _method=saved["method"],
        _is_penalised=saved.get("resting", ((), False))[1],
        _at_bound=np.isin(np.arange(len(saved["names"])), saved.get("resting", ((),))[0]),
    )


def _describe_formula(formula: PyTree) -> dict[str, PyTree]:
    def coding(one: PyTree) -> dict[str, PyTree]:
        matrix = one.matrix.tocoo()
        entries = {"values": matrix.data, "rows": matrix.row, "columns": matrix.col}
        return entries | {
            "factor": one.factor,
            "labels": one.labels,
            "shape": matrix.shape,
            "base": one.base,
        }

    outcome, blocks, aliasing = formula.outcome, formula.design.blocks, formula.aliasing
    effects = aliasing and aliasing.effects and _describe_effects(aliasing.effects)
    return {name: getattr(formula, name) for name in _FORMULA} | {
        "outcome": list(map(_describe_factor, outcome.factors)),
        "outcome_kind": outcome.kind,
        "trials": outcome.trials,
        "omitted": formula.design.omitted,
        "aliasing": aliasing and aliasing._asdict() | {"effects": effects},
        "factors": list(map(_describe_factor, formula.factors.values())),
        "blocks": [{"term": one.term, "codings": list(map(coding, one.codings))} for one in blocks],
    }


def _describe_factor(factor: PyTree) -> dict[str, PyTree]:
    expression, constants = factor.expression, {}
    for name, value in expression.outside.items():
        with contextlib.suppress(TypeError):  # a function, which `load` must be given again
            archive.packed(value, {})
            constants[name] = value
    kept = {name: getattr(expression, name) for name in _EXPRESSION}
    kept |= {"constants": constants, "functions": sorted(expression.outside.keys() - constants)}
    return kept | {"levels": factor.levels, "by_row": expression.reads == "row"}


def _formula(saved: Mapping[str, PyTree], transforms: Mapping[str, PyTree]) -> PyTree:
    # These import pandas and formulaic, which a fit with no formula does without.
    from jaxroot.estimation.formulas.design import Coding, Design, Factor, TermBlock
    from jaxroot.estimation.formulas.expression import Expression
    from jaxroot.estimation.formulas.formula import Aliasing, Formula
    from jaxroot.estimation.formulas.outcome import Response

    def factor(one: Mapping[str, PyTree]) -> Factor:
        # A file that does not say otherwise was fitted on columns that had been made floats.
        kept: PyTree = {"is_exact": False} | {key: one[key] for key in _EXPRESSION if key in one}
        kept["outside"] = {} if one["is_column"] else {**one["constants"], **transforms}
        expression = Expression(**kept, reads="row" if one["by_row"] else "order")
        # A function of the user's that hid a built-in transform must not give way to it.
        hidden = (name for name in one["functions"] if name not in transforms)
        if unknown := expression.first_unsafe() or next(hidden, None):
            raise archive.Refusal(
                f"The saved formula's `{one['text']}` uses `{unknown}`, which is not a known "
                "transform, and `load` runs no code from a file. Give a function of yours as "
                "`transforms={name: function}`; otherwise, fit again with that term as a column."
            )
        return Factor(expression, one["levels"])

    def coding(one: Mapping[str, PyTree]) -> Coding:
        entries = one["values"], (one["rows"], one["columns"])
        return Coding(
            one["factor"],
            one["labels"],
            scipy.sparse.csr_array(entries, one["shape"]),
            one.get("base"),
        )

    outcomes = tuple(map(factor, saved["outcome"]))
    blocks = (TermBlock(one["term"], tuple(map(coding, one["codings"]))) for one in saved["blocks"])
    if aliasing := saved.get("aliasing"):
        effects = aliasing["effects"] and Effects(**aliasing["effects"])
        aliasing = Aliasing(**aliasing | {"effects": effects})
    return Formula(
        outcome=Response(outcomes, saved["outcome_kind"], saved["trials"]),
        factors={one["text"]: factor(one) for one in saved["factors"]},
        design=Design(tuple(blocks), saved.get("omitted", ())),
        aliasing=aliasing,
        **{name: saved[name] for name in _FORMULA if name in saved},
    )
