"""What a formula's fit says as one variable, or time, moves."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from jaxroot.core.arrays import Array, PyTree
from jaxroot.data.precision import at_own_precision
from jaxroot.plot import drawing
from jaxroot.plot.drawing import flat, joined, percent, text
from jaxroot.plot.estimates import intervals
from jaxroot.theory.bounds import as_positive

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxroot.estimation.result import Estimate

Fits: TypeAlias = "Estimate | Mapping[str, Estimate]"
Curve = tuple[str, Sequence[Any], Array]  # a label, x, and y followed by any ends of its band

_FEW = 10  # values that are drawn as points with bars, and not as a line with a band
_MOST_TIMES = 1000
_PARTS = "estimate", "lower", "upper"


def predictions(
    fits: Fits,
    along: str,
    *,
    at: Mapping[str, PyTree] | None = None,
    level: float | None = 0.95,
    kind: Any = "mean",
    data: PyTree = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The predicted mean as one variable moves over its range, with a pointwise confidence band.

    Every other variable is held at its median or its commonest level, and the picture says so.

    Args:
        fits: What `estimate` returns for a formula.
        along: The variable that moves.
        at: Other values for any variables. A list gives a curve for each.
        level: Of the band. None draws no band.
        kind: As for `Estimate.predict`.
        data: A table to take the range and the medians from. By default, the fitted rows.
        ax: The axes to draw on.

    >>> table = {"dose": [1, 2, 3, 4, 5], "response": [3.1, 4.9, 7.3, 9.1, 10.5]}
    >>> fit = jaxroot.estimate(jaxroot.models.least_squares(), table, formula="response ~ dose")
    >>> ax = jaxroot.plot.predictions(fit, "dose")
    """
    from jaxroot.plot.grid import Grid, listed

    grid, curves = Grid.of("predictions", fits, at, data), list[Curve]()
    x, held = grid.along(along, 101), grid.held(along)
    for label, fit in grid.fits.items():
        for name, setting in grid.settings(along):
            rows, offset = grid.rows(fit, held | setting | {along: x}, len(x))
            found = fit.predict(rows, kind=kind, level=level, offset=offset)
            parts = np.array([found] if level is None else [found[part] for part in _PARTS])
            parts = parts.reshape(len(parts), len(x), -1)
            classes = fit._fit.predictor.outputs(parts.shape[2]) or [""]
            for output, ys in zip(classes, np.moveaxis(parts, 2, 0), strict=True):
                curves.append((joined(label, name, str(output)), x, ys))
    ax = _draw(curves, along, listed(held), ax)
    ax.set_ylabel(_with_level(_scale(fit, kind), level))
    return ax


def margins(
    fits: Fits,
    variables: str | Sequence[str] | None = None,
    *,
    along: str | None = None,
    at: Mapping[str, PyTree] | None = None,
    level: float = 0.95,
    kind: Any = "mean",
    data: PyTree = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Average marginal effects with their intervals: one to a row, or as curves `along` a variable.

    At each point of a curve, every row is given that value and keeps its others. `variables`, `at`,
    `kind` and `data` are as for `Estimate.margins`.

    >>> table = {"dose": [1, 2, 3, 4, 5], "cases": [1, 3, 2, 7, 12]}
    >>> fit = jaxroot.estimate(jaxroot.models.poisson(), table, formula="cases ~ dose")
    >>> ax = jaxroot.plot.margins(fit, "dose", along="dose")
    """
    from jaxroot.plot.grid import Grid, listed

    grid, curves = Grid.of("margins", fits, at, data), list[Curve]()
    held = listed({k: values[0] for k, values in grid.at.items() if k != along and not values[1:]})
    measure = _with_level(
        f"average effect on {_scale(next(iter(grid.fits.values())), kind)}", level
    )
    if along is None:
        effects = {
            k: fit.margins(variables, at=at, kind=kind, data=data) for k, fit in grid.fits.items()
        }
        ax = intervals(effects, level=level, ax=ax)
        _caption(ax, measure, held)
        return ax
    x = grid.along(along, 21)
    for label, fit in grid.fits.items():
        for name, setting in grid.settings(along):
            found = fit.margins(variables, at=setting | {along: x}, kind=kind, data=data)
            parts = np.reshape([flat(y) for y in (found, *found.interval(level))], (3, len(x), -1))
            for effect, ys in zip(found.names, np.moveaxis(parts, 2, 0), strict=False):
                curves.append(
                    (joined(label, effect.removesuffix(f", {along}={x[0]}"), name), x, ys)
                )
    ax = _draw(curves, along, held, ax)
    ax.axhline(0, **drawing.GUIDE)
    ax.set_ylabel(measure)
    return ax


def survival(
    fits: Fits,
    *,
    at: Mapping[str, PyTree] | None = None,
    until: float | None = None,
    level: float | None = 0.95,
    data: PyTree = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The chance of outliving each time, with a pointwise confidence band.

    `at`, `level` and `data` are as for `predictions`. The curves run `until` a time, by default the
    last in the data. A Cox model's never go beyond that.

    >>> table = {"years": [1, 2, 3, 4, 5, 6], "died": [1, 1, 0, 1, 1, 0], "drug": [0, 1] * 3}
    >>> fit = jaxroot.estimate(jaxroot.models.cox(), table, formula="Surv(years, died) ~ drug")
    >>> ax = jaxroot.plot.survival(fit, at={"drug": [0, 1]})
    """
    from jaxroot.plot.grid import Grid, listed

    grid, curves = Grid.of("survival", fits, at, data), list[tuple[Curve, bool]]()
    for formula in (fit._fit.needs_formula("") for fit in grid.fits.values() if at is None):
        if formula.strata and not formula.factors:  # the strata are all that there is to compare
            grid.at[formula.strata] = sorted(set(grid.columns[formula.strata][0].tolist()))
    held = grid.held(None)
    for label, fit in grid.fits.items():
        times, step = _times(fit, until, data)
        for name, setting in grid.settings(None):
            rows, offset = grid.rows(fit, held | setting, 1)
            found = fit.survival(rows, times, level=level, offset=offset)
            parts = [found] if level is None else [found[part] for part in _PARTS]
            curves.append(((joined(label, name), times, np.array(parts)[:, 0]), step))
    ax = drawing.axes(ax)
    for curve, step in curves:
        drawing.band(ax, *curve, step)
    _caption(ax, "time", listed(held))
    ax.set_ylabel(_with_level("chance of no event yet", level))
    return drawing.with_legend(ax)


@at_own_precision
def _times(fit: "Estimate", until: float | None, data: PyTree) -> tuple[np.ndarray, bool]:
    """Where to read a survival curve, and whether it moves in steps."""
    outcome = fit._fit.needs_formula("`plot.survival`").outcome
    if outcome.kind != "times":
        raise ValueError("`plot.survival` needs a fit of models.cox, aft or kaplan_meier.")
    frames = fit._fit.frames("survival", data, None, "outcome")
    last = max(outcome.encode(frame)[0][:, -2].max() for frame in frames if len(frame))
    end = last if until is None else as_positive("until", until)
    if not (baseline := fit._fit.baseline()):
        return np.linspace(1e-9 * end, end, 201), False  # zero has no log
    end = min(end, max(last, baseline.time.max()))
    times = np.unique(np.append(baseline.time[baseline.time < end], [0, end]))
    return times if len(times) <= _MOST_TIMES else np.linspace(0, end, _MOST_TIMES), True


def _draw(curves: Sequence[Curve], along: str, held: str, ax: "Axes | None") -> "Axes":
    ax, x = drawing.axes(ax), curves[0][1]
    if is_line := len(x) > _FEW and np.array(x).dtype.kind in "iuf":
        for label, _, ys in curves:
            drawing.band(ax, label, np.sort(x), np.array(ys)[:, np.argsort(x)])
    else:
        shifts = drawing.offsets(len(curves), 0.4)
        for shift, (label, _, (y, *ends)) in zip(shifts, curves, strict=True):
            places = np.arange(len(x)) + shift
            (dots,) = ax.plot(places, y, "o", markersize=4, label=label)
            if ends:
                ax.vlines(places, ends[0], ends[1], color=dots.get_color())
                drawing.mark_unknown(ax, places, y, ends[0])
        drawing.mark_values(ax, range(len(x)), x)
        ax.set_xlim(-0.5, len(x) - 0.5)
    _caption(ax, text(along), held)
    return drawing.with_legend(ax, "best" if is_line else "beside")


def _caption(ax: "Axes", xlabel: str, held: str) -> None:
    """The values that are held go under the axis, which leaves the title to the user."""
    label = ax.set_xlabel(xlabel)
    if held:
        words = textwrap.fill(f"at {held}", 70, max_lines=4, placeholder=" …")
        below = ax.annotate(text(words), (0.5, 0), (0, -4), label, "offset points")
        below.set(ha="center", va="top", fontsize="small", color="0.4")


def _scale(fit: "Estimate", kind: Any) -> str:
    """What is predicted."""
    outcome = fit._fit.needs_formula("A picture").outcome
    if kind != "mean":
        return "linear predictor" if kind == "linear" else "predicted value"
    if fit._fit.predictor.is_relative:
        return "relative hazard" if outcome.kind == "times" else "relative odds"
    if outcome.kind == "times":
        return "mean time"
    name = outcome.factors[0].expression.labelled_column or outcome.factors[0].expression.text
    return f"{'mean' if outcome.kind == 'numbers' else 'chance of'} {text(name)}"


def _with_level(label: str, level: float | None) -> str:
    return label if level is None else f"{label}\nwith {percent(level)} interval"
