"""A fit as one NumPy archive: a JSON document, and the arrays that it points to.

docs/reference/file-format.md describes it. A file of any earlier version must go on being read.
"""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import jax
import numpy as np

from jaxroot.absorbed.effects import Effects
from jaxroot.core.arrays import PyTree
from jaxroot.estimation.deferred import Deferred
from jaxroot.estimation.fitted import Fitted
from jaxroot.estimation.likelihood import Likelihood
from jaxroot.estimation.means import MEANS
from jaxroot.estimation.prediction import Predictor, flat
from jaxroot.estimation.saving.packing import Refusal, packed, unpacked
from jaxroot.models.survival import BaselineHazard
from jaxroot.solving.solution import Solution

FORMAT, VERSION = "jaxroot.Estimate", 2

_INFERENCE = "n", "df", "n_clusters", "residual", "correction", "lags", "remarks"
_GMM = "j_statistic", "j_df", "j_pvalue", "weight", "steps"
_COUNTS = "residual", "steps", "passes", "history"
_FITTED = "columns", "has_offset", "notes", "is_whole"
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError
_NONSENSE = LookupError, TypeError, ValueError, AttributeError, SyntaxError, RecursionError


def write(path: str | PathLike[str], members: Mapping[str, PyTree]) -> None:
    """`members` are the fields of an `Estimate`."""
    fitted, solution, law = members["_fitted"], members["solution"], members.get("_own_law")
    effects, baseline = fitted.effects(), fitted.baseline()
    document = {name: members[name] for name in _INFERENCE + _GMM if name in members}
    document |= {name: getattr(fitted, name) for name in _FITTED}
    document |= {
        "theta": _plain_theta(members["theta"]),
        "cov": members["cov"],
        "names": tuple(members["names"]),
        **dict(zip(Likelihood._fields, fitted.likelihood() or (None, 0, None), strict=True)),
        "effects": effects and _describe_effects(effects),
        "baseline": baseline and jax.tree.map(_plain_labels, baseline._asdict()),
        "satterthwaite": law and (law.own, law.U, law.S),
        "dropped": fitted.dropped.astype(str) if fitted.dropped.dtype == object else fitted.dropped,
        "predictor": _describe_predictor(fitted.predictor),
        "solution": solution and _describe_solution(solution),
        "formula": None,
    }
    if fitted.formula:
        from jaxroot.estimation.saving.formula import describe

        document["formula"] = describe(fitted.formula)
    arrays: dict[str, np.ndarray] = {}
    text = json.dumps({"format": FORMAT, "version": VERSION, "fit": packed(document, arrays)})
    # Nothing is written until all is known to fit the format.
    buffer = io.BytesIO()
    np.savez_compressed(buffer, document=np.frombuffer(text.encode(), np.uint8), **arrays)  # type: ignore[arg-type]
    Path(path).write_bytes(buffer.getvalue())


def read(path: str | PathLike[str], transforms: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """The fields of an `Estimate`."""
    contents = Path(path).read_bytes()
    try:
        arrays = dict(np.lib.npyio.NpzFile(io.BytesIO(contents), allow_pickle=False))
        header = json.loads(arrays["document"].tobytes())
        if header["format"] != FORMAT:
            raise ValueError(f"its format is {header['format']!r}")
        if header["version"] > VERSION:
            raise Refusal(
                f"{path} has version {header['version']} of the format, and this jaxroot reads up "
                f"to {VERSION}. Upgrade jaxroot to open it."
            )
        return _members(unpacked(header["fit"], arrays), transforms)
    except Refusal:
        raise
    except (*_DAMAGE, *_NONSENSE) as error:
        raise ValueError(
            f"{path} is damaged, or was not written by `Estimate.save` ({type(error).__name__}: "
            f"{error}). Copy or save it again."
        ) from error


def _plain_theta(theta: PyTree) -> PyTree:
    """θ as it is, unless it is built of the user's own classes; then as one vector."""
    containers = jax.tree.leaves(theta, is_leaf=lambda x: type(x) not in (dict, list, tuple))
    if all(isinstance(one, jax.Array) for one in containers):
        return theta
    return flat(theta).astype(jax.tree.leaves(theta)[0].dtype)


def _plain_labels(labels: np.ndarray) -> np.ndarray:
    """Python's own text and numbers as NumPy's. Other objects could not be matched again."""
    if labels.dtype != object:
        return labels
    if (plain := np.array(labels.tolist())).dtype == object or plain.tolist() != labels.tolist():
        raise TypeError(f"Labels such as {labels[0]!r} cannot be saved. Make them all text.")
    return plain


def _describe_effects(effects: Effects) -> dict[str, PyTree]:
    levels = {name: _plain_labels(labels) for name, labels in effects.levels.items()}
    return {"levels": levels, "values": effects.values, "free": effects.free}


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
    members |= {name: jax.device_put(document[name]) for name in ("theta", "cov")}
    size = len(document["names"])
    if (flat(members["theta"]).size, members["cov"].shape) != (size, (size, size)):
        raise ValueError("its estimates, covariance and names differ in size")
    if document["satterthwaite"]:
        from jaxroot.inference.variances.satterthwaite import Satterthwaite

        members["_own_law"] = Satterthwaite(*document["satterthwaite"])
    predictor, formula = Predictor(**document["predictor"]), document["formula"]
    if predictor.curve is not None or predictor.link not in (None, *MEANS):
        raise ValueError("its predictor is unknown")
    if formula:
        from jaxroot.estimation.saving.formula import restore

        formula = restore(formula, transforms)
    kept = {name: document[name] for name in _FITTED}
    if document["loglik"] is not None:
        kept["likelihood"] = Deferred(Likelihood(*map(document.get, Likelihood._fields)))  # type: ignore[arg-type]
    for name, kind in ("effects", Effects), ("baseline", BaselineHazard):
        kept[name] = Deferred(document.get(name) and kind(**document[name]))
    return members | {
        "names": document["names"],
        "solution": document["solution"] and _solution(document["solution"]),
        "_fitted": Fitted(predictor, formula, dropped=document["dropped"], **kept),
    }


def _solution(saved: Mapping[str, PyTree]) -> Solution:
    return Solution(
        **jax.device_put({name: saved[name] for name in ("theta", *_COUNTS)}),
        names=saved["names"],
        _status=np.int32(saved["status"]),
        _intervals=None,
        _choice=np.int32(-1),
        _method=saved["method"],
        _is_penalised=saved.get("resting", ((), False))[1],
        _at_bound=np.isin(np.arange(len(saved["names"])), saved.get("resting", ((),))[0]),
    )
