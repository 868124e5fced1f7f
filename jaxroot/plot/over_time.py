"""Coefficients as time goes by: an event study, and the check of a Cox model's."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxroot.data.precision import at_own_precision
from jaxroot.inference.contrasts import picking
from jaxroot.inference.reference import critical_value
from jaxroot.inference.result import Inference
from jaxroot.plot import drawing
from jaxroot.plot.curves import Fits
from jaxroot.plot.drawing import choose, flat, percent, text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxroot.estimation.result import Estimate

_DEGREE = 3  # of the curve through Schoenfeld's residuals
_FEW = 25  # periods that each get a tick


def event_study(
    fits: Fits, variable: str | None = None, *, level: float = 0.95, ax: "Axes | None" = None
) -> "Axes":
    """The effect in each period, with its own interval and a band that covers all at once.

    A hollow point at zero marks the base period. `variable` is the factor of periods. By default it
    is the one that has a named base, as `t` has in `treated:C(t, contr.treatment(-1))`.

    >>> table = {"t": [-1, 0, 1] * 3, "y": [1.0, 2.5, 3.1, 0.7, 2.0, 3.4, 1.2, 2.1, 2.6]}
    >>> text = "y ~ C(t, contr.treatment(-1))"
    >>> fit = jaxroot.estimate(jaxroot.models.least_squares(), table, formula=text)
    >>> ax = jaxroot.plot.event_study(fit)
    """
    from jaxroot.estimation.result import Estimate

    studies = {k: _periods(fit, variable) for k, fit in drawing.fits_of(fits, Estimate).items()}
    every = list(dict.fromkeys(x for *_, own, _ in studies.values() for x in own))
    is_numeric = not any(isinstance(x, str) for x in every)
    places = dict(zip(every, every if is_numeric else range(len(every)), strict=True))
    gap = np.diff(np.unique([*places.values()])).min()
    ax = drawing.axes(ax)
    for label, shift in zip(studies, drawing.offsets(len(studies), 0.7 * gap), strict=True):
        _, effects, periods, bases = studies[label]
        x = np.array([places[one] for one in periods if one not in bases]) + shift
        (dots,) = ax.plot(x, y := flat(effects), "o", markersize=4, label=text(label))
        colour, (lower, upper) = dots.get_color(), map(flat, effects.band(level))
        width = 0.6 * gap / len(studies)
        ax.bar(x, upper - lower, width, lower, color=colour, alpha=0.18, linewidth=0)
        ax.vlines(x, *map(flat, effects.interval(level)), color=colour)
        drawing.mark_unknown(ax, x, y, lower)
        x = np.array([places[one] for one in bases]) + shift
        ax.plot(x, 0 * x, "o", markersize=5, color=colour, markerfacecolor="white")
    ax.use_sticky_edges = False
    ax.axhline(0, **drawing.GUIDE)
    if len(every) <= _FEW or not is_numeric:
        drawing.mark_values(ax, [*places.values()], every)
    ax.set_xlabel(text(studies[label][0]))
    ax.set_ylabel(f"effect, with {percent(level)} interval\nand simultaneous band")
    return drawing.with_legend(ax)


def schoenfeld(
    fit: "Estimate", parameter: str | int = 0, *, level: float = 0.95, ax: "Axes | None" = None
) -> "Axes":
    """A Cox model's scaled Schoenfeld residuals, whose mean at each time is the coefficient then.

    Under proportional hazards, the curve through them stays near the line of the estimate. Times
    are spaced by the Kaplan–Meier curve, as in `proportional_hazards`.

    >>> table = {"years": [1, 2, 3, 4, 5, 6], "died": [1, 1, 0, 1, 1, 0], "drug": [0, 1] * 3}
    >>> fit = jaxroot.estimate(jaxroot.models.cox(), table, formula="Surv(years, died) ~ drug")
    >>> ax = jaxroot.plot.schoenfeld(fit, "drug")
    """
    from jaxroot.estimation.result import Estimate

    if not isinstance(fit, Estimate):
        raise TypeError(f"`schoenfeld` draws what `estimate` returns, not a {type(fit).__name__}.")
    found, ((name, _),) = fit._schoenfeld(), choose(fit.names, [parameter], 1)
    place, events = fit._place(name), found.weight.sum()
    inverse, beta = np.linalg.inv(found.information)[place], flat(fit._root)[place]
    scaled = beta + events * found.residuals @ inverse

    degree = min(_DEGREE, len(np.unique(found.g)) - 1)
    grid = np.linspace(found.g[0], found.g[-1], 101)
    design, at = (np.vander(g, degree + 1) for g in (found.g, grid))
    pulls = np.linalg.solve(design.T * found.weight @ design, design.T * found.weight)
    cov = pulls * (scaled - design @ (pulls @ scaled)) ** 2 @ pulls.T
    half = critical_value(level, None) * np.sqrt(np.sum(at @ cov * at, axis=1))
    ax, curve = drawing.axes(ax), at @ (pulls @ scaled)
    ax.plot(found.g, scaled, ".", color="0.55", markersize=3, rasterized=len(scaled) > 10_000)
    label = f"trend, with {percent(level)} interval"
    drawing.band(ax, label, grid, [curve, curve - half, curve + half])
    ax.axhline(beta, color="k", linestyle="--", linewidth=0.8, label="estimate")
    ticks = np.unique(np.searchsorted(found.g, grid[::20]).clip(max=len(scaled) - 1))
    ax.set_xticks(found.g[ticks], [f"{time:.4g}" for time in found.time[ticks]])
    ax.set(xlabel="time", ylabel=f"coefficient of {text(name)}")
    return drawing.with_legend(ax)


@at_own_precision
def _periods(fit: "Estimate", variable: str | None) -> tuple[str, Inference, list[Any], list[Any]]:
    """The variable, its effects, the periods in order, and those of them that are a base."""
    formula = fit._fit.needs_formula("`plot.event_study`")
    factors = [one for one in formula.factors.values() if one.levels]
    named = [one for one in factors if "treatment(" in one.expression.text.lower()] or factors
    if variable is not None:
        named = [one for one in factors if one.expression.labelled_column == variable]
    if not named or (variable is None and named[1:]):
        raise ValueError(
            "`plot.event_study` needs one factor of periods, as in "
            "treated:C(t, contr.treatment(-1)). Name its column as `variable`."
        )
    # Of a main effect and an interaction, the second holds the effects of the treatment.
    texts = {one.expression.text for one in named}
    block = max((x for x in formula.design.blocks if texts & {*x.term}), key=lambda x: len(x.term))
    coding = next(one for one in block.codings if one.factor in texts)
    factor = formula.factors[coding.factor]
    name = factor.expression.labelled_column or coding.factor
    columns = {dict(formula.parts[column]).get(name): column for column in block.names}
    if None in columns or len(columns) < len(block.names) or not {*block.names} <= {*fit.names}:
        raise ValueError(f"The fit must have one coefficient for each level of {name} but a base.")
    shown = {k: column for k, column in columns.items() if column not in formula.design.omitted}
    lost = [k for k, column in columns.items() if k not in shown and column in formula.design.bases]
    bases = [one for one in factor.levels or () if one not in columns] or lost
    places = [fit.names.index(column) for column in shown.values()]
    effects = fit._linearised(
        fit._flat()[places], picking(places, len(fit.names)), [*shown.values()]
    )
    return name, effects, [x for x in factor.levels or () if x in shown or x in bases], bases
