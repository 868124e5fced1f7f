"""What every picture needs: axes, a legend, text that stays text, and its arguments checked."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxroot import extras
from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.pytrees import theta_of
from jaxroot.inference.comparison import level_text

T = TypeVar("T")
Parameters = Sequence[str | int] | str | int | None

MOST_LINES = 10  # as many as matplotlib has colours
GUIDE = {"color": "0.6", "linewidth": 0.8, "zorder": 0}
CIRCLE = np.exp(2j * np.pi * np.linspace(0, 1, 361))


def axes(ax: Any, height: float = 4.0) -> Any:
    if ax is not None:
        return ax
    pyplot = extras.require("matplotlib.pyplot", "plot")
    return pyplot.subplots(figsize=(6.4, height), layout="constrained")[1]


def with_legend(ax: Any, place: str = "best") -> Any:
    if ax.get_legend_handles_labels()[0]:
        beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
        ax.legend(fontsize="small", **beside if place == "beside" else {"loc": place})
    return ax


def band(
    ax: Any, label: str, x: Array, ys: Array, step: str | None = None, marker: str = ""
) -> Any:
    """A line through `ys[0]`, shaded between any two ends that follow. Returns its colour."""
    style = "steps-post" if step else "default"
    (line,) = ax.plot(x, ys[0], marker + "-", label=label, drawstyle=style)
    if len(ys) > 1:
        ax.fill_between(x, *ys[1:], step=step, color=line.get_color(), alpha=0.15, linewidth=0)
    return line.get_color()


def plane(ax: Any, names: Sequence[str], index: list[int], root: PyTree) -> Any:
    """Finish a picture of two of the parameters, with a star at any `root`."""
    if root is not None:
        ax.plot(*flat(root, len(names))[index], "k*", markersize=11, label="root")
    ax.set(xlabel=text(names[index[0]]), ylabel=text(names[index[1]]))
    return with_legend(ax)


def mark_unknown(ax: Any, x: Array, y: Array, ends: Array) -> None:
    """A point with no bar would pass for an exact one."""
    for point in np.column_stack([x, y])[np.isnan(ends)]:
        ax.annotate("no interval", point, (5, 2), textcoords="offset points", fontsize="x-small")


def text(label: str) -> str:
    """Matplotlib reads $…$ as a formula, and hides a label that starts with an underscore."""
    return " " * label.startswith("_") + label.replace("$", r"\$")


def shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) and value % 1 else level_text(value)


def mark_values(ax: Any, places: Array, values: Sequence[Any]) -> None:
    """Ticks along the bottom, which are turned if their labels would overlap."""
    labels = [text(shown(value)) for value in values]
    ax.set_xticks(places, labels, rotation=90 * (len(labels) * max(map(len, labels)) > 60))


def offsets(count: int, width: float) -> np.ndarray:
    """To set the points of so many results side by side, within a `width`."""
    return width * (np.arange(count) - (count - 1) / 2) / count


def joined(*parts: str) -> str:
    """One label from the parts that are not empty."""
    return text(", ".join(filter(None, parts)))


def percent(level: float) -> str:
    return f"{100 * level:.6g}%"


def labelled(
    results: T | Mapping[str, T], kind: type[T], batch_axes: Callable[[T], int] = lambda _: 0
) -> dict[str, T]:
    found: Array = results if isinstance(results, Mapping) else {"": results}
    if not found:
        raise ValueError("There is nothing to draw.")
    for result in found.values():
        if not isinstance(result, kind):
            raise TypeError(
                f"Expected a jaxroot.{kind.__name__} or a dict of them, but got a "
                f"{type(result).__name__}."
            )
        if batch_axes(result):
            raise ValueError(
                "This is a batch of results. Pick one with jax.tree.map(lambda x: x[i], batch)."
            )
    return {str(label): result for label, result in found.items()}


def fits_of(results: T | Mapping[str, T], kind: type[T]) -> dict[str, T]:
    """`labelled`, for results with a covariance."""
    return labelled(results, kind, lambda fit: fit.cov.ndim - 2)  # type: ignore[attr-defined]


def choose(names: Sequence[str], parameters: Array, most: int) -> list[tuple[str, int]]:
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
            known = ", ".join(names[:MOST_LINES]) + ", …" * (len(names) > MOST_LINES)
            raise ValueError(f"There is no parameter {each!r} among {known}.")
    if not positions:
        raise ValueError("`parameters` is empty.")
    return [(names[position], position) for position in positions]


def pair(names: Sequence[str], parameters: Array) -> list[int]:
    if len(chosen := choose(names, parameters, 2)) != 2:
        raise ValueError(f"A plane needs two parameters, not {len(chosen)}.")
    return [index for _, index in chosen]


def flat(theta: PyTree, size: int | None = None) -> np.ndarray:
    theta = theta_of(theta)
    flat = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(theta)]).astype(float)
    if size not in (None, flat.size):
        raise ValueError(f"The root has {flat.size} parameters, but the picture needs {size}.")
    return flat


def flat_rows(thetas: PyTree) -> np.ndarray:
    """One flat θ for each entry along the leaves' first axis, of which there may be none."""
    leaves = map(np.asarray, jax.tree.leaves(thetas))
    return np.hstack([x.reshape(len(x), np.prod(x.shape[1:], dtype=int)) for x in leaves])
