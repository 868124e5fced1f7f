"""What an l1 penalty keeps, and how well that predicts."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from jaxroot.plot import drawing
from jaxroot.plot.drawing import MOST_LINES, Parameters, choose, text
from jaxroot.solving.lasso_path import LassoPath

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType

_MOST_GREY = 1000


def lasso_path(
    path: LassoPath, parameters: Parameters = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Each slope as the penalty falls. After cross-validation, lines mark the penalties chosen.

    By default the first ten slopes to enter are named, and up to 1,000 more are drawn in grey.

    >>> X, y = np.array([[1.0, 0.0], [0.0, 1.0]]), np.array([4.0, 1.0])
    >>> path = jaxroot.lasso_path(jaxroot.models.least_squares(), (X, y), 10)
    >>> ax = jaxroot.plot.lasso_path(path)
    """
    if not isinstance(path, LassoPath):
        raise TypeError(f"Expected the result of `lasso_path`, not a {type(path).__name__}.")
    if parameters is None:
        entered = _in_order_of_entry(path)
        chosen = [(path.names[index], index) for index in entered[:MOST_LINES]]
    else:
        entered, chosen = [], choose(path.names, parameters, MOST_LINES)
    ax, rest = drawing.axes(ax), entered[MOST_LINES:][:_MOST_GREY]
    for name, index in chosen:
        ax.plot(path.l1, path.thetas[:, [index]].toarray(), linewidth=1.4, label=text(name))
    if rest:
        lines = ax.plot(path.l1, path.thetas[:, rest].toarray(), color="0.8", lw=0.6, zorder=1)
        lines[0].set_label(f"the next {len(rest):,} to enter")
    ax.axhline(0, **drawing.GUIDE)
    if path.loss is not None:
        _mark_choices(ax, path, "k", "")
    _penalty_axis(ax, "estimate")
    return drawing.with_legend(ax, "beside")


def cross_validation(
    paths: LassoPath | Mapping[str, LassoPath], *, ax: "Axes | None" = None
) -> "Axes":
    """The held-out loss as the penalty falls, give or take a standard error.

    >>> X = np.random.default_rng(0).normal(size=(40, 3))
    >>> path = jaxroot.lasso_path(jaxroot.models.least_squares(), (X[:, 1:], X[:, 0]), 5, folds=2)
    >>> ax = jaxroot.plot.cross_validation(path)
    """
    found = drawing.labelled(paths, LassoPath)
    held_out, ax = [path._held_out for path in found.values()], drawing.axes(ax)
    for (label, path), (loss, stderr) in zip(found.items(), held_out, strict=True):
        losses = loss, loss - stderr, loss + stderr
        _mark_choices(ax, path, drawing.band(ax, text(label), path.l1, losses, marker="."), label)
    _penalty_axis(ax, "held-out loss ± a standard error")
    return drawing.with_legend(ax)


def _in_order_of_entry(path: LassoPath) -> list[int]:
    """The slopes that are ever kept. Of those that enter together, the largest comes first."""
    used = np.unique(path.thetas.nonzero()[1])
    # Only an intercept is not penalised, and it comes first.
    used = used[path.thetas[[0]].count_nonzero() - path.kept[0] :]
    sizes = np.abs(path.thetas[:, used].toarray())
    entry = np.argmax(sizes > 0, axis=0)
    return used[np.lexsort((-sizes[entry, np.arange(len(used))], entry))].tolist()


def _mark_choices(ax: "Axes", path: LassoPath, colour: "ColorType", label: str) -> None:
    for name, place, style in ("simplest", path.simplest, ":"), ("best", path.best, "--"):
        legend = text(f"{label} {name}: keeps {path.kept[place]:,}".lstrip())
        ax.axvline(path.l1[place], color=colour, linestyle=style, linewidth=1, label=legend)


def _penalty_axis(ax: "Axes", ylabel: str) -> None:
    ax.set(xscale="log", xlabel="l1 penalty", ylabel=ylabel)
    ax.xaxis.set_inverted(True)
