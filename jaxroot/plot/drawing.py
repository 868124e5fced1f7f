"""What every picture needs: axes, a legend, text that stays text, and its arguments checked."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxroot import extras
from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.pytrees import theta_of
from jaxroot.inference.comparison import level_text
from jaxroot.inference.contrasts import positions

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType

T = TypeVar("T")
Parameters = Sequence[str | int] | str | int | None

MOST_LINES = 10  # as many as matplotlib has colours
GUIDE: dict[str, Any] = {"color": "0.6", "linewidth": 0.8, "zorder": 0}
CIRCLE = np.exp(2j * np.pi * np.linspace(0, 1, 361))


def axes(ax: "Axes | None", height: float = 4.0) -> "Axes":
    if ax is not None:
        return ax
    pyplot = extras.require("matplotlib.pyplot", "plot")
    return pyplot.subplots(figsize=(6.4, height), layout="constrained")[1]


def with_legend(ax: "Axes", place: str = "best") -> "Axes":
    if ax.get_legend_handles_labels()[0]:
        beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
        ax.legend(fontsize="small", **beside if place == "beside" else {"loc": place})
    return ax


def band(
    ax: "Axes", label: str, x: ArrayLike, ys: ArrayLike, steps: bool = False, marker: str = ""
) -> "ColorType":
    """A line through `ys[0]`, shaded between any two ends that follow. Returns its colour."""
    style = "steps-post" if steps else "default"
    colour = ax.plot(x, ys[0], marker + "-", label=label, drawstyle=style)[0].get_color()
    if len(ys) > 1:
        ax.fill_between(
            x, ys[1], ys[2], step="post" if steps else None, color=colour, alpha=0.15, lw=0
        )
    return colour


def plane(ax: "Axes", names: Sequence[str], index: list[int], root: PyTree) -> "Axes":
    """Finish a picture of two of the parameters, with a star at any `root`."""
    if root is not None:
        ax.plot(*flat(root, len(names))[index], "k*", markersize=11, label="root")
    ax.set(xlabel=text(names[index[0]]), ylabel=text(names[index[1]]))
    return with_legend(ax)


def mark_unknown(ax: "Axes", x: ArrayLike, y: ArrayLike, ends: Array) -> None:
    """A point with no bar would pass for an exact one."""
    for point in np.column_stack([x, y])[np.isnan(ends)]:
        ax.annotate("no interval", point, (5, 2), textcoords="offset points", fontsize="x-small")


def text(label: str) -> str:
    """Matplotlib reads $…$ as a formula, and hides a label that starts with an underscore."""
    return " " * label.startswith("_") + label.replace("$", r"\$")


def shown(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) and value % 1 else level_text(value)


def mark_values(ax: "Axes", places: Sequence[float], values: Sequence[object]) -> None:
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
    found: Mapping[str, T] = results if isinstance(results, Mapping) else {"": results}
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


def choose(names: Sequence[str], parameters: Parameters, most: int) -> list[tuple[str, int]]:
    """The name and flat position of each parameter that is asked for."""
    if parameters is None:
        if len(names) > most:
            raise ValueError(f"{len(names):,} parameters are too many: choose with `parameters`.")
        parameters = range(len(names))
    return [(names[place], place) for place in positions(parameters, names)]


def pair(names: Sequence[str], parameters: Parameters) -> list[int]:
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
