"""Estimates, how certain they are, and the rows that they lean on."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxroot.core.arrays import PyTree
from jaxroot.core.checks import check_count
from jaxroot.data.groups import is_grouped
from jaxroot.data.precision import at_own_precision
from jaxroot.data.weighted import Weighted
from jaxroot.inference.result import Inference
from jaxroot.plot import drawing
from jaxroot.plot.drawing import Parameters, choose, flat, flat_rows, percent, text
from jaxroot.theory.bounds import as_positive

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxroot.estimation.result import Estimate

_MOST_INTERVALS = 100


def intervals(
    results: Inference | Mapping[str, Inference],
    parameters: Parameters = None,
    *,
    level: float = 0.95,
    ax: "Axes | None" = None,
) -> "Axes":
    """Estimates with their confidence intervals, one parameter to a row.

    >>> fit = jaxroot.estimate(lambda x, theta: x - theta, np.array([1.0, 2.0, 6.0]), 0.0)
    >>> ax = jaxroot.plot.intervals(fit, level=0.9)
    """
    found = drawing.fits_of(results, Inference)
    chosen = {label: choose(r.names, parameters, _MOST_INTERVALS) for label, r in found.items()}
    ends = {label: result.interval(level) for label, result in found.items()}
    # Results share a row where they share a name. So that none is hidden, repeats do not.
    keys = {
        label: [(name, [n for n, _ in pairs[:i]].count(name)) for i, (name, _) in enumerate(pairs)]
        for label, pairs in chosen.items()
    }
    rows = list(dict.fromkeys(key for each in keys.values() for key in each))
    ax = drawing.axes(ax, height=1.4 + len(rows) * (0.2 + 0.08 * len(found)))
    for shift, (label, result) in zip(drawing.offsets(len(found), 0.6), found.items(), strict=True):
        index = [index for _, index in chosen[label]]
        centre, lower, upper = (flat(x)[index] for x in (result, *ends[label]))
        y = [rows.index(key) + shift for key in keys[label]]
        (dots,) = ax.plot(centre, y, "o", markersize=3, label=text(label))
        ax.hlines(y, lower, upper, color=dots.get_color())
        drawing.mark_unknown(ax, centre, y, lower)
    ax.axvline(0, **drawing.GUIDE)
    ax.set_yticks(range(len(rows)), [text(name) for name, _ in rows])
    ax.set(xlabel=f"estimate and {percent(level)} interval", ylim=(len(rows) - 0.5, -0.5))
    return drawing.with_legend(ax, "beside")


def ellipse(
    results: Inference | ArrayLike | Mapping[str, Inference | ArrayLike],
    parameters: Parameters = (0, 1),
    *,
    level: float = 0.95,
    root: PyTree = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The joint confidence region of two parameters: the values that `wald` does not reject.

    A result may also be a covariance matrix, such as a `stationary_cov`. Its ellipse is centred on
    the `root`, and holds the share `level` of a normal distribution.

    >>> ax = jaxroot.plot.ellipse(np.array([[2.0, 1.0], [1.0, 1.0]]), root=np.zeros(2))
    """
    level = as_positive("level", level, below=1)
    given: Any = results if isinstance(results, Mapping) else {"": results}
    results = {label: _about(root, each) for label, each in given.items()}
    found: dict[str, Inference] = drawing.fits_of(results, Inference)
    chosen = {label: drawing.pair(result.names, parameters) for label, result in found.items()}
    ax = drawing.axes(ax)
    for label, result in found.items():
        index = chosen[label]
        cov, centre = np.asarray(result.cov, float)[np.ix_(index, index)], flat(result)[index]
        # The quantile of χ² with 2 degrees of freedom, or twice that of F(2, df).
        square = -2 * np.log1p(-level)
        if result.df is not None:
            df = float(np.broadcast_to(result.df, len(result.names))[index].min())
            square = df * np.expm1(square / df)
        spread = np.sqrt(np.diagonal(cov))
        lag = np.arccos(np.clip(cov[0, 1] / (spread.prod() or 1), -1, 1))
        edge = np.outer([1, np.exp(1j * lag)], drawing.CIRCLE).real
        x, y = centre[:, None] + np.sqrt(square) * spread[:, None] * edge
        (line,) = ax.plot(x, y, label=text(label or f"{percent(level)} region"))
        ax.fill(x, y, color=line.get_color(), alpha=0.08)
        ax.plot(*centre, "+", color=line.get_color())
    return drawing.plane(ax, result.names, index, root)


def influence(
    fit: "Estimate",
    parameter: str | int,
    *,
    named: int = 5,
    correction: str = "HC0",
    ax: "Axes | None" = None,
) -> "Axes":
    """How far one estimate would move if each row were left out, in its standard errors.

    The `named` rows that move it most are in the legend: by label after a formula, and otherwise by
    position. Where the observations are groups, each point is a group. A row with a frequency
    weight loses one copy. The move is to first order; `correction="HC3"` allows for leverage too.

    >>> fit = jaxroot.estimate(lambda x, theta: x - theta, np.array([1.0, 2.0, 6.0]), 0.0)
    >>> print(jaxroot.plot.influence(fit, 0, named=1).get_legend_handles_labels()[1])
    ['position 2']
    """
    from jaxroot.estimation.result import Estimate

    if not isinstance(fit, Estimate) or fit.solution is None:
        raise TypeError("`influence` draws what `estimate` returns. Call that in place of `solve`.")
    drawing.fits_of(fit, Estimate)
    check_count(named, "named", least=0)
    fit = fit._whole("`influence`")
    ((name, place),) = choose(fit.names, [parameter], 1)
    if not (stderr := flat(fit.stderr)[place]) > 0:
        raise ValueError(f"{name} has no standard error to measure by. The fit's table says why.")
    sample = fit._fit.training("influence", "Draw what `estimate` returns.")
    found = flat_rows(fit.influence(correction=correction))
    moves = -found[:, place] / (float(fit.n) * stderr)
    unit, labels = _units(fit, sample, len(moves))
    ax = drawing.axes(ax)
    ax.plot(moves, ".", color="0.45", markersize=3, rasterized=len(moves) > 10_000)
    # Names beside the points would overlap, since such rows often lie together.
    for row in np.argsort(-np.abs(moves))[:named]:
        ax.plot(row, moves[row], "o", markersize=6, label=text(f"{unit} {labels[row]}"))
    ax.axhline(0, **drawing.GUIDE)
    ax.locator_params("x", integer=True, nbins=6)
    ax.set_xlabel(f"{'group' if unit == 'group' else 'row'} left out, in the fit's order")
    ax.set_ylabel(f"change in {text(name)}, in standard errors")
    return drawing.with_legend(ax, "beside")


def _about(root: PyTree, result: Inference | ArrayLike) -> Inference:
    """A covariance matrix, as a result that is centred on the root."""
    if not isinstance(result, np.ndarray | jax.Array | list):
        return result
    if root is None:
        raise ValueError("A covariance matrix has no centre. Give one as `root=`.")
    cov, centre = np.asarray(result, float), flat(root)
    if cov.shape != (centre.size, centre.size):
        raise ValueError(f"The root has {centre.size} parameters, but the matrix is {cov.shape}.")
    bound = np.sqrt(np.abs(np.outer(cov.diagonal(), cov.diagonal())))
    is_sound = (np.abs(cov) <= 1.001 * bound) & (np.abs(cov - cov.T) <= 0.001 * bound)
    if not (is_sound.all() and (cov.diagonal() >= 0).all()):
        raise ValueError("A covariance must be finite and symmetric, with no negative variance.")
    names = getattr(root, "names", None) or [f"theta[{i}]" for i in range(centre.size)]
    return Inference(theta=centre, cov=cov, n=np.nan, names=names, correction="")


@at_own_precision
def _units(fit: "Estimate", sample: PyTree, count: int) -> tuple[str, Sequence[Any]]:
    """What an observation is, and the label of each."""
    if is_grouped(data := sample.prepared(lazily=True)):
        return "group", (data.data if isinstance(data, Weighted) else data).labels
    if fit._fit.formula:
        return "row", [label for frame in sample.frames for label in frame.labels]
    return "position", sample.missing_rows.kept(count).tolist()
