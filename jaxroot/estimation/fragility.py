"""The fewest rows or clusters whose removal is found to overturn a result.

Leaving out some rows moves θ by about the negative sum of their influences (Broderick, Giordano and
Meager, 2020). Units go in that order, a few at a time, and a refit after each step ranks the rest.
"""

import bisect
import functools
from dataclasses import dataclass, replace

import numpy as np

from jaxroot.core.arrays import or_one
from jaxroot.core.checks import check_choice, check_level
from jaxroot.estimation.solved import Solved, observations_of, reweighted
from jaxroot.inference.reference import critical_value
from jaxroot.inference.result import Inference
from jaxroot.solving.solution import SolveError

_MOST = 0.5  # of the units: a result that outlasts the loss of so many is not fragile
_FIRST = 0.05  # of the units, beyond which a linear approximation is not trusted for one step


@dataclass(frozen=True, repr=False, eq=False)
class Fragility:
    """What `Estimate.fragility` found.

    Attributes:
        rows: The labels of the rows to leave out, as in `dropped`. None if no set was found.
        clusters: The ids of the clusters that those make up, if the fit has clusters.
        count: How many rows, or clusters, that is.
        share: The same, as a share of all of them.
        refit: The `Inference` without them.
    """

    rows: np.ndarray | None
    clusters: np.ndarray | None
    count: int | None
    share: float | None
    refit: Inference | None
    _text: str

    def __repr__(self) -> str:
        return self._text


def fragility(fit: Inference, solved: Solved, place: int, change: str, level: float) -> Fragility:
    check_choice(change, "change", ("sign", "significance"))
    check_level(level)
    data, name = solved.sample.prepared(), fit.names[place]
    if (influence := solved.influence(data)).problem.source.rows is None:
        raise ValueError("`fragility` fits again without some rows, so needs them in memory.")
    way = solved.clusters(data)
    codes = way.codes if way else np.arange(influence.problem.source.rows)
    side, was_significant = np.sign(fit._flat()[place]), fit._pvalue()[place] < 1 - level
    towards = 1 if change == "sign" or was_significant else -1  # zero

    def without(units: np.ndarray) -> tuple[Inference, Solved, object]:
        rows = reweighted(data, 1.0 * ~np.isin(codes, units))
        try:
            return *solved.again(rows), rows
        except (SolveError, ValueError) as error:
            error.add_note(f"This is the refit without the {len(units):,} most influential units.")
            raise

    def has_changed(found: Inference) -> bool:
        if change == "sign":
            return bool(side * found._flat()[place] <= 0)
        is_significant, is_beyond = found._pvalue()[place] < 1 - level, side * found._flat()[place]
        return bool(is_significant != was_significant or (was_significant and is_beyond <= 0))

    def ranked(found: Inference, state: Solved, rows: object) -> tuple[np.ndarray, int]:
        """The units that are left, best first, and how many should go next."""
        whole = state.influence(rows)
        blocks = replace(whole, bread=whole.bread[[place]]).rows()
        moves, counts = np.hstack([[x.leaves[0][:, 0] * x.count, x.count] for x in blocks])
        moves, left = np.bincount(codes, moves), np.flatnonzero(np.bincount(codes, counts))
        stderr, df = found._stderr()[place], found._reference.df_of(np.eye(len(fit.names))[[place]])
        reach = 0 if change == "sign" else np.ravel(critical_value(level, df))[0]
        gains = (towards * (side * moves - reach * moves**2 / (2 * or_one(stderr))))[left]
        order = np.argsort(-gains, kind="stable")
        gap = abs(side * found._flat()[place] - reach * np.nan_to_num(stderr))
        needed = np.searchsorted(np.cumsum(np.maximum(gains[order], 0)), gap / 2)
        return left[order], int(np.clip(needed, 1, max(_FIRST * len(left), 1)))

    removed = before = np.zeros(0, int)
    current = without(removed)
    if change != "sign" and not np.isclose(current[0]._stderr()[place], fit._stderr()[place], 1e-2):
        raise ValueError("A refit would count its observations otherwise. Fit with a `correction`.")
    order, count = ranked(*current)
    is_grouped = solved.sample.assembly.is_grouped
    total, kind = len(order), "clusters" if way else "groups" if is_grouped else "rows"
    while not has_changed(current[0]):
        if len(removed) + count > _MOST * total:
            text = f"No set of up to half the {kind} was found that changes the {change} of {name}."
            return Fragility(None, None, None, None, None, text)
        before, removed = removed, np.append(removed, order[:count])
        order, count = ranked(*(current := without(removed)))

    first = functools.cache(lambda count: without(removed[:count])[0])
    counts = range(len(before) + 1, len(removed))
    count = counts.start + bisect.bisect(counts, False, key=lambda k: has_changed(first(k)))
    refit, is_gone = replace(first(count), names=fit.names), np.isin(codes, removed[:count])
    rows = np.flatnonzero(is_gone[observations_of(data)])
    clusters = np.unique(way.ids[0][is_gone]) if way else None
    text = (
        f"Leaving out {count:,} of {total:,} {kind} ({count / total:.2%}) changes the {change} of "
        f"{name}: from {fit._flat()[place]:.4g} (p = {fit._pvalue()[place]:.2g}) to "
        f"{refit._flat()[place]:.4g} (p = {refit._pvalue()[place]:.2g})."
    )
    return Fragility(solved.sample.labels(rows), clusters, count, count / total, refit, text)
