"""Pictures of results. Needs matplotlib.

Each function draws on `ax`, or on a new figure, and returns the axes. To compare several results,
pass a dict from labels to results. `parameters` are names, or positions in `ravel_pytree` order.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxroot import extras
from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.layout import Estimate
from jaxroot.inference.result import Inference
from jaxroot.solving.iterate import Path
from jaxroot.solving.solution import Solution
from jaxroot.theory.bounds import as_positive
from jaxroot.theory.stability import Stability

__all__ = ["convergence", "ellipse", "intervals", "iterates", "spectrum", "trajectory"]

T = TypeVar("T")
Parameters = Sequence[str | int] | str | int | None

_MOST_LINES, _MOST_INTERVALS = 10, 100
_GUIDE = {"color": "0.6", "linewidth": 0.8, "zorder": 0}
_CIRCLE = np.exp(2j * np.pi * np.linspace(0, 1, 361))


def convergence(solutions: Solution | Mapping[str, Solution], *, ax: Any = None) -> Any:
    """The residual against the passes over the data."""
    found = _labelled(solutions, Solution)
    for solution in found.values():
        _need_single(np.ndim(solution.residual) == 0)
    ax = _axes(ax)
    for label, solution in found.items():
        points = np.asarray(solution.history, np.asarray(solution.residual).dtype)
        # After a failure, the last residual is in other units: far from a root, Σ grows with G.
        if solution.ok or not np.isfinite(points).any():
            points = np.vstack([points, [solution.passes, solution.residual]])
        passes, residual = points[np.isfinite(points).all(axis=1)].T
        # An exact root has no place on a log scale, so it is drawn at the level of rounding.
        floor = np.min(residual[residual > 0], initial=np.finfo(points.dtype).eps)
        label = _text(label or solution.method) + ("" if solution.ok else f" ({solution.status})")
        ax.plot(passes, np.maximum(residual, floor), ".-", label=label)
    ax.set(xlabel="passes over the data", ylabel="residual, in standard errors", yscale="log")
    if ax.get_xscale() == "linear":
        ax.locator_params("x", integer=True)
    return _with_legend(ax)


def iterates(
    paths: Path | Mapping[str, Path],
    parameters: Parameters = None,
    *,
    root: PyTree = None,
    ax: Any = None,
) -> Any:
    """Parameters against the number of updates, with a level line for each at the `root`."""
    found = _labelled(paths, Path)
    chosen = {label: _chosen(path.names, parameters, _MOST_LINES) for label, path in found.items()}
    ax = _axes(ax)
    for label, path in found.items():
        values = _rows(path)
        for name, index in chosen[label]:
            parts = [label] if label and len(chosen[label]) == 1 else filter(None, [label, name])
            ax.plot(path.steps, values[:, index], linewidth=1.2, label=_text(", ".join(parts)))
    if root is not None:
        for _, index in chosen[label]:
            ax.axhline(_flat(root, len(path.names))[index], linestyle="--", **_GUIDE)
    ax.set(xlabel="updates", ylabel=_text(name) if len(chosen[label]) == 1 else "value")
    return _with_legend(ax)


def trajectory(
    paths: Path | Mapping[str, Path],
    parameters: Parameters = (0, 1),
    *,
    root: PyTree = None,
    ax: Any = None,
) -> Any:
    """Iterates in the plane of two parameters. A ring marks the first, and a star the `root`."""
    found = _labelled(paths, Path)
    chosen = {label: _pair(path.names, parameters) for label, path in found.items()}
    ax = _axes(ax)
    for label, path in found.items():
        names, index = chosen[label]
        x, y = _rows(path)[:, index].T
        style = ".-" if len(x) <= 200 else "-"
        (line,) = ax.plot(x, y, style, linewidth=0.8, markersize=4, label=_text(label))
        ax.plot(x[:1], y[:1], "o", color=line.get_color(), markerfacecolor="none", markersize=9)
    if root is not None:
        ax.plot(*_flat(root, len(path.names))[index], "k*", markersize=11, label="root")
    ax.set(xlabel=_text(names[0]), ylabel=_text(names[1]))
    return _with_legend(ax)


def spectrum(report: Stability, step: Array = None, *, ax: Any = None) -> Any:
    """The eigenvalues λ of QA, and the disc |1 + step·λ| < 1 that must hold them all.

    `step` is a number or several, and by default the best. With no stable step, the left
    half-plane is shaded: it is what the discs fill as the step shrinks.
    """
    if not isinstance(report, Stability):
        raise TypeError(f"Expected the result of `stability`, not a {type(report).__name__}.")
    if step is None:
        step = [report.best_step] if report.best_step else []
    steps = [as_positive("step", each) for each in np.ravel(step)]
    ax, values = _axes(ax), report.eigenvalues
    for each in steps:
        edge = (_CIRCLE - 1) / each
        label = f"step {each:.3g}: rate {report.rate(each):.4g}"
        (line,) = ax.plot(edge.real, edge.imag, linewidth=1.2, label=label)
        ax.fill(edge.real, edge.imag, color=line.get_color(), alpha=0.08)
    if not steps:
        far = 1.3 * np.abs(values).max() or 1
        ax.fill([0, -far, -far, 0], [far, far, -far, -far], alpha=0.08, label="can be stable")
    ax.plot(values.real, values.imag, "kx", label="eigenvalues of QA")
    ax.axhline(0, **_GUIDE)
    ax.axvline(0, **_GUIDE)
    ax.set(xlabel="real part", ylabel="imaginary part")
    ax.set_aspect("equal", adjustable="datalim")
    # Left to itself the legend settles in the middle of the disc, on top of the eigenvalues.
    return _with_legend(ax, "upper left")


def intervals(
    results: Inference | Mapping[str, Inference],
    parameters: Parameters = None,
    *,
    level: float = 0.95,
    ax: Any = None,
) -> Any:
    """Estimates with their confidence intervals, one parameter to a row."""
    found = _labelled(results, Inference)
    for result in found.values():
        _need_single(result.cov.ndim == 2)
    chosen = {label: _chosen(r.names, parameters, _MOST_INTERVALS) for label, r in found.items()}
    ends = {label: result.interval(level) for label, result in found.items()}
    # Results share a row where they share a name. So that none is hidden, repeats do not.
    keys = {
        label: [(name, [n for n, _ in pairs[:i]].count(name)) for i, (name, _) in enumerate(pairs)]
        for label, pairs in chosen.items()
    }
    rows = list(dict.fromkeys(key for each in keys.values() for key in each))
    ax = _axes(ax, height=1.4 + len(rows) * (0.2 + 0.08 * len(found)))
    for number, (label, result) in enumerate(found.items()):
        index = [index for _, index in chosen[label]]
        centre, lower, upper = (_flat(x)[index] for x in (result, *ends[label]))
        shift = 0.6 * (number - (len(found) - 1) / 2) / len(found)
        y = [rows.index(key) + shift for key in keys[label]]
        (dots,) = ax.plot(centre, y, "o", markersize=3, label=_text(label))
        ax.hlines(y, lower, upper, color=dots.get_color())
    ax.axvline(0, **_GUIDE)
    ax.set_yticks(range(len(rows)), [_text(name) for name, _ in rows])
    ax.set(xlabel=f"estimate and {100 * level:.6g}% interval", ylim=(len(rows) - 0.5, -0.5))
    return _with_legend(ax)


def ellipse(
    results: Inference | Mapping[str, Inference],
    parameters: Parameters = (0, 1),
    *,
    level: float = 0.95,
    ax: Any = None,
) -> Any:
    """The joint confidence region of two parameters: the values that `wald` does not reject."""
    found, level = _labelled(results, Inference), as_positive("level", level, below=1)
    for result in found.values():
        _need_single(result.cov.ndim == 2)
    chosen = {label: _pair(result.names, parameters) for label, result in found.items()}
    ax = _axes(ax)
    for label, result in found.items():
        names, index = chosen[label]
        cov, centre = np.asarray(result.cov, float)[np.ix_(index, index)], _flat(result)[index]
        # The quantile of χ² with 2 degrees of freedom, or twice that of F(2, df).
        square = -2 * np.log1p(-level)
        if result.df is not None:
            df = float(np.broadcast_to(result.df, len(result.names))[index].min())
            square = df * np.expm1(square / df)
        spread = np.sqrt(np.diagonal(cov))
        lag = np.arccos(np.clip(cov[0, 1] / (spread.prod() or 1), -1, 1))
        edge = np.outer([1, np.exp(1j * lag)], _CIRCLE).real
        x, y = centre[:, None] + np.sqrt(square) * spread[:, None] * edge
        (line,) = ax.plot(x, y, label=_text(label or f"{100 * level:.6g}% region"))
        ax.fill(x, y, color=line.get_color(), alpha=0.08)
        ax.plot(*centre, "+", color=line.get_color())
    ax.set(xlabel=_text(names[0]), ylabel=_text(names[1]))
    return _with_legend(ax)


def _axes(ax: Any, height: float = 4.0) -> Any:
    if ax is not None:
        return ax
    pyplot = extras.require("matplotlib.pyplot", "plot")
    return pyplot.subplots(figsize=(6.4, height), layout="constrained")[1]


def _with_legend(ax: Any, place: str = "best") -> Any:
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small", loc=place)
    return ax


def _text(label: str) -> str:
    """Matplotlib reads $…$ as a formula, and hides a label that starts with an underscore."""
    return " " * label.startswith("_") + label.replace("$", r"\$")


def _labelled(results: T | Mapping[str, T], kind: type[T]) -> dict[str, T]:
    found: Array = results if isinstance(results, Mapping) else {"": results}
    if not found:
        raise ValueError("There is nothing to draw.")
    for result in found.values():
        if not isinstance(result, kind):
            raise TypeError(
                f"Expected a jaxroot.{kind.__name__} or a dict of them, but got a "
                f"{type(result).__name__}."
            )
    return {str(label): result for label, result in found.items()}


def _need_single(is_single: bool) -> None:
    if not is_single:
        raise ValueError(
            "This is a batch of results. Pick one with jax.tree.map(lambda x: x[i], batch)."
        )


def _chosen(names: Sequence[str], parameters: Array, most: int) -> list[tuple[str, int]]:
    """The name and flat position of each parameter that is asked for."""
    if parameters is None:
        if len(names) > most:
            raise ValueError(f"{len(names):,} parameters are too many: choose with `parameters`.")
        parameters = range(len(names))
    positions = []
    for each in [parameters] if np.ndim(parameters) == 0 else parameters:
        if isinstance(each, str) and each in names:
            positions.append(names.index(each))
        elif isinstance(each, int | np.integer) and -len(names) <= each < len(names):
            positions.append(int(each))
        else:
            known = ", ".join(names[:_MOST_LINES]) + ", …" * (len(names) > _MOST_LINES)
            raise ValueError(f"There is no parameter {each!r} among {known}.")
    if not positions:
        raise ValueError("`parameters` is empty.")
    return [(names[position], position) for position in positions]


def _pair(names: Sequence[str], parameters: Array) -> tuple[list[str], list[int]]:
    chosen = _chosen(names, parameters, 2)
    if len(chosen) != 2:
        raise ValueError(f"A plane needs two parameters, not {len(chosen)}.")
    return [name for name, _ in chosen], [index for _, index in chosen]


def _rows(path: Path) -> np.ndarray:
    """One flat θ for each iterate."""
    _need_single(np.ndim(path.steps) == 1)
    leaves = map(np.asarray, jax.tree.leaves(path.theta))
    return np.hstack([x.reshape(len(x), np.prod(x.shape[1:], dtype=int)) for x in leaves])


def _flat(theta: PyTree, size: int | None = None) -> np.ndarray:
    theta = theta.theta if isinstance(theta, Estimate) else theta
    flat = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(theta)]).astype(float)
    if size not in (None, flat.size):
        raise ValueError(f"The root has {flat.size} parameters, but the path has {size}.")
    return flat
