"""How a method gets to the root, or fails to."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxroot.core.arrays import PyTree
from jaxroot.core.checks import check_choice
from jaxroot.plot import drawing
from jaxroot.plot.drawing import MOST_LINES, Parameters, choose, flat, flat_rows, joined, text
from jaxroot.solving.iterate import Path
from jaxroot.solving.solution import Solution
from jaxroot.theory.bounds import as_positive
from jaxroot.theory.stability import Stability

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The points crowd round 1, since that is all that is seen of a large disc.
_EDGE = np.exp(1j * np.pi * np.linspace(-1, 1, 721) ** 3)
_VIEW = 4  # a disc is cut off if it is this many times as wide as the largest |λ|


def convergence(
    solutions: Solution | Mapping[str, Solution], *, ax: "Axes | None" = None
) -> "Axes":
    """The residual against the passes over the data.

    >>> fit = jaxroot.solve(lambda x, theta: x - jnp.exp(theta), np.array([1.0, 3.0]), 0.0)
    >>> ax = jaxroot.plot.convergence(fit)
    """
    found = drawing.labelled(solutions, Solution, lambda solution: np.ndim(solution.residual))
    ax = drawing.axes(ax)
    for label, solution in found.items():
        points = np.asarray(solution.history[:, :2], np.asarray(solution.residual).dtype)
        # After a failure, the last residual is in other units: far from a root, Σ grows with G.
        if solution.ok or not np.isfinite(points).any():
            points = np.vstack([points, [solution.passes, solution.residual]])
        passes, residual = points[np.isfinite(points).all(axis=1)].T
        # An exact root has no place on a log scale, so it is drawn at the level of rounding.
        floor = np.min(residual[residual > 0], initial=np.finfo(points.dtype).eps)
        label = text(label or solution.method) + ("" if solution.ok else f" ({solution.status})")
        ax.plot(passes, np.maximum(residual, floor), ".-", label=label)
    ax.set(xlabel="passes over the data", ylabel="residual, in standard errors", yscale="log")
    if ax.get_xscale() == "linear":
        ax.locator_params("x", integer=True)
    return drawing.with_legend(ax)


def iterates(
    paths: Path | Mapping[str, Path],
    parameters: Parameters = None,
    *,
    root: PyTree = None,
    axis: str = "updates",
    start: bool = False,
    ax: "Axes | None" = None,
) -> "Axes":
    """Parameters as a recursion moves them, with a level line for each at the `root`.

    `axis` is "updates", or "samples" for the samples consumed, on which stochastic runs with
    different batch sizes overlay. With `start`, each line begins at θ₀.

    >>> H, x = lambda x, theta: x - theta, np.array([1.0, 3.0])
    >>> path = jaxroot.iterate(H, x, 0.0, jaxroot.SGD(0.1, batch_size=2), 20)
    >>> ax = jaxroot.plot.iterates(path, root=2.0, axis="samples", start=True)
    """
    check_choice(axis, "axis", ("updates", "samples"))
    found = drawing.labelled(paths, Path, lambda path: np.ndim(path.steps) - 1)
    chosen = {label: choose(path.names, parameters, MOST_LINES) for label, path in found.items()}
    rows = {label: _rows(path, start) for label, path in found.items()}
    if axis == "samples" and any(path.samples is None for path in found.values()):
        raise ValueError('Only a stochastic method counts its samples. Use axis="updates".')
    ax = drawing.axes(ax)
    for label, path in found.items():
        counts = path.samples if axis == "samples" else path.steps
        counts = np.append(0, counts) if start else counts
        for name, index in chosen[label]:
            legend = joined(label, "" if label and len(chosen[label]) == 1 else name)
            ax.plot(counts, rows[label][:, index], linewidth=1.2, label=legend)
    if root is not None:
        for _, index in chosen[label]:
            ax.axhline(flat(root, len(path.names))[index], linestyle="--", **drawing.GUIDE)
    ax.set_xlabel("samples consumed" if axis == "samples" else "updates")
    ax.set_ylabel(text(name) if len(chosen[label]) == 1 else "value")
    return drawing.with_legend(ax)


def trajectory(
    paths: Path | Mapping[str, Path],
    parameters: Parameters = (0, 1),
    *,
    root: PyTree = None,
    start: bool = False,
    ax: "Axes | None" = None,
) -> "Axes":
    """Iterates in the plane of two parameters. A ring marks the first, and a star the `root`.

    With `start`, the first is θ₀.

    >>> G = lambda theta: jnp.array([[-1.0, 2.0], [-2.0, -1.0]]) @ theta
    >>> path = jaxroot.iterate(G, None, np.ones(2), jaxroot.FixedPoint(0.2), 20)
    >>> ax = jaxroot.plot.trajectory(path, root=np.zeros(2), start=True)
    """
    found = drawing.labelled(paths, Path, lambda path: np.ndim(path.steps) - 1)
    chosen = {label: drawing.pair(path.names, parameters) for label, path in found.items()}
    ax = drawing.axes(ax)
    for label, path in found.items():
        x, y = _rows(path, start)[:, chosen[label]].T
        style = ".-" if len(x) <= 200 else "-"
        (line,) = ax.plot(x, y, style, linewidth=0.8, markersize=4, label=text(label))
        ax.plot(x[:1], y[:1], "o", color=line.get_color(), markerfacecolor="none", markersize=9)
    return drawing.plane(ax, path.names, chosen[label], root)


def spectrum(
    report: Stability, step: ArrayLike | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """The eigenvalues λ of QA, and the disc |1 + step·λ| < 1 that must hold them all.

    `step` is a number or several, and by default the best. A small step has a huge disc, of which
    only the part round the eigenvalues is in view. With no stable step, the left half-plane is
    shaded: it is what the discs fill as the step shrinks.

    >>> G = lambda theta: jnp.array([[-1.0, 2.0], [-2.0, -1.0]]) @ theta
    >>> ax = jaxroot.plot.spectrum(jaxroot.stability(G, None, np.zeros(2)), [0.01, 0.2, 0.5])
    """
    if not isinstance(report, Stability):
        raise TypeError(f"Expected the result of `stability`, not a {type(report).__name__}.")
    if step is None:
        step = [report.best_step] if report.best_step else []
    steps = [as_positive("step", each) for each in np.ravel(step)]
    ax, values = drawing.axes(ax), report.eigenvalues
    far = np.abs(values).max() or 1
    for each in steps:
        edge = (_EDGE - 1) / each
        label = f"step {each:.3g}: rate {_rate_text(float(report.rate(each)))}"
        # Points that are given later do not count towards the limits of the axes.
        (line,) = ax.plot(0, 0, linewidth=1.2, label=label)
        line.set_data(edge.real, edge.imag)
        ax.fill(0, 0, color=line.get_color(), alpha=0.08)[0].set_xy(line.get_xydata())
        fits = 2 / each <= _VIEW * far
        ax.update_datalim(line.get_xydata() if fits else far * np.array([[-1, -0.5], [0.2, 0.5]]))
    if not steps:
        x, y = 1.3 * far * np.array([[0, -1, -1, 0], [1, 1, -1, -1]])
        ax.fill(x, y, alpha=0.08, label="can be stable")
    ax.plot(values.real, values.imag, "kx", label="eigenvalues of QA")
    ax.axhline(0, **drawing.GUIDE)
    ax.axvline(0, **drawing.GUIDE)
    ax.set(xlabel="real part", ylabel="imaginary part")
    ax.set_aspect("equal", adjustable="datalim")
    # Left to itself the legend settles in the middle of the disc, on top of the eigenvalues.
    return drawing.with_legend(ax, "upper left")


def _rate_text(rate: float) -> str:
    """Near 1, the side that it is on matters more than its digits."""
    if 0 < abs(rate - 1) < 1e-3:
        return f"1 {'+' if rate > 1 else '−'} {abs(rate - 1):.2g}"
    return f"{rate:.4g}"


def _rows(path: Path, start: bool) -> np.ndarray:
    """One flat θ for each iterate."""
    if not isinstance(start, bool | np.bool_):
        raise TypeError("`start` is True or False. A path knows its own θ₀.")
    if start and path.start is None:
        raise ValueError("This path does not hold its θ₀. Run `iterate` again.")
    rows = flat_rows(path.theta)
    return np.vstack([flat(path.start), rows]) if start else rows
