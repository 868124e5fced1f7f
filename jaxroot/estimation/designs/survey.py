"""From a survey's columns to its checked weights and design."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxroot.core.arrays import PyTree
from jaxroot.estimation.designs.columns import complete, flags, frame_of
from jaxroot.estimation.formulas.frame import Frame
from jaxroot.estimation.sample import NameOrArray
from jaxroot.inference.survey import Design, Replicated, Stratified

_UNLIKE = 2  # the most by which the replicates' mean total may differ from the weights', as a ratio
_SCALES = (
    "Replicate weights need their `scale`, which the survey's guide gives. With R replicates it is "
    "(R − 1)/R for a jackknife, 1/R for BRR, 1/(R·(1 − ρ)²) for Fay's method, 4/R for successive "
    "differences and 1/(R − 1) for a bootstrap."
)


@dataclass(frozen=True, eq=False)
class Sampling:
    design: Design
    weights: np.ndarray  # zero outside the domain
    units: np.ndarray | None  # each row's primary unit, unless it is one itself
    weights_column: str | None  # if it holds those very weights

    @classmethod
    def of(
        cls,
        table: PyTree,
        given: Mapping[str, NameOrArray | None],
        replicates: Sequence[str] | None,
        scale: ArrayLike | None,
    ) -> Self:
        frame, names = frame_of(table, given)
        if not len(frame):
            raise ValueError("The table has no rows.")
        inside = flags(table, "subset", given["subset"]) if "subset" in names else None
        if inside is not None and not inside.any():
            raise ValueError("`subset` is false in every row, so the domain is empty.")
        units, design = None, None
        if replicates is None:
            if scale is not None:
                raise ValueError("`scale` goes with `replicates`.")
            units, design = _stratified(frame, names)
        elif clash := sorted(names.keys() & {"strata", "psu", "fpc"}):
            raise ValueError(f"Replicate weights carry the design, so take no `{clash[0]}`.")
        elif "weights" not in names:
            raise ValueError("`replicates` need the `weights` of the full sample too.")

        weights = np.ones(len(frame))
        if "weights" in names:
            weights = np.nan_to_num(_weights(frame, names["weights"], inside).astype(float))
        elif design and "fpc" in names:
            weights = 1 / design.fractions[design.stratum[slice(None) if units is None else units]]
        if not (weights := weights * (1 if inside is None else inside)).any():
            raise ValueError("Every row of the survey, or of its `subset`, has a weight of zero.")
        named = given["weights"] if isinstance(given["weights"], str) and inside is None else None
        return cls(design or _replicated(table, weights, replicates, scale), weights, units, named)

    @property
    def roles(self) -> dict[str, NameOrArray]:
        """As `estimate` takes them. The ids go with the rows that it keeps."""
        ids = np.arange(len(self.weights)) if self.units is None else self.units
        return {"weights": self.weights_column or self.weights, "clusters": ids}


def _weights(frame: Frame, name: str, inside: np.ndarray | None) -> np.ndarray:
    """In the column's own type, so that they need no copy. Outside the domain they may be NaN."""
    complete(frame if inside is None else frame.without(~inside), name)
    return frame.weights(name, kind if isinstance(kind := frame[name].dtype, np.dtype) else float)


def _stratified(frame: Frame, names: Mapping[str, str]) -> tuple[np.ndarray | None, Stratified]:
    """Each row's unit, and the design."""
    codes, strata = np.zeros(len(frame), int), ["The sample"]
    if "strata" in names:
        codes, found = pd.factorize(complete(frame, names["strata"]))
        strata = [f"Stratum {label!r}" for label in found.tolist()]
    units, labels, stratum = None, None, codes
    if "psu" in names:
        own, found = pd.factorize(complete(frame, names["psu"]))
        _, firsts, units = np.unique(codes * len(found) + own, True, True)
        stratum, labels = codes[firsts], np.asarray(found)[own[firsts]]
        if len(firsts) > len(found):  # ids repeat, so only a stratum tells them apart
            pairs = zip(frame[names["strata"]].iloc[firsts], labels, strict=True)
            labels = np.array([f"{outer}:{inner}" for outer, inner in pairs], object)

    sizes, fractions = np.bincount(stratum), np.zeros(len(strata))
    if "fpc" in names:
        complete(frame, names["fpc"])
        each, population = frame.numbers(names["fpc"]), np.zeros(len(strata))
        population[codes] = each
        for row in np.flatnonzero(each != population[codes])[:1]:
            raise ValueError(f"{strata[codes[row]]} has more than one value of `fpc`.")
        are_shares = np.all((population > 0) & (population <= 1))
        for place in np.flatnonzero((population < sizes) & ~are_shares)[:1]:
            raise ValueError(
                f"{strata[place]} has {sizes[place]:,} primary units, but `fpc` gives it a smaller "
                f"population: {population[place]:g}."
            )
        fractions = population if are_shares else sizes / population
    for place in np.flatnonzero((sizes == 1) & (fractions < 1))[:1]:
        raise ValueError(
            f"{strata[place]} has only one primary unit, which cannot show its variance. Merge it "
            "with a similar stratum. To analyse some of the rows, keep them all and give `subset=`."
        )
    return units, Stratified(stratum=stratum, fractions=fractions, labels=labels)


def _replicated(
    table: PyTree, weights: np.ndarray, names: PyTree, scale: ArrayLike | None
) -> Replicated:
    names = [] if isinstance(names, str) else list(names)
    if not all(isinstance(name, str) for name in names) or len(set(names)) < max(len(names), 2):
        raise ValueError("`replicates` must be a list of two or more different columns' names.")
    if scale is None:
        raise ValueError(_SCALES)
    scales = np.asarray(scale, float)
    if scales.shape not in ((), (len(names),)) or not np.all((scales > 0) & np.isfinite(scales)):
        raise ValueError(f"`scale` must be one positive number, or {len(names)} of them.")
    frame, inside = Frame.read(table, names), None if weights.all() else weights > 0
    replicates = {name: _weights(frame, name, inside) for name in names}
    totals = [x.sum(where=weights > 0, dtype=float) for x in replicates.values()]
    ratio = np.mean(totals) / weights.sum()
    if not 1 / _UNLIKE < ratio < _UNLIKE:
        raise ValueError(
            f"The replicate weights are on average {ratio:.3g} times the `weights`. If they are "
            "factors, multiply each by the weights first."
        )
    return Replicated(weights=weights, replicates=replicates, scales=scales + np.zeros(len(names)))
