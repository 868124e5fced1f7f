"""Where θ may go, and what it pays for going there.

θ is optimal if no parameter feels a pull. That is G less the slope of the penalty, on a side to
which the parameter is free to move. Away from every corner, it is the equation G = 0.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxroot.core.arrays import PyTree
from jaxroot.core.layout import Layout
from jaxroot.data.tables.table import is_typed_out
from jaxroot.equations.parameters import listed
from jaxroot.equations.setup import Setup


class Region(NamedTuple):
    """Each has an entry for every parameter."""

    lower: np.ndarray
    upper: np.ndarray
    l1: np.ndarray

    @classmethod
    def of(cls, setup: Setup, bounds: PyTree, l1: float) -> "Region":
        layout, bounds = setup.layout, (None, None) if bounds is None else bounds
        if not isinstance(bounds, tuple | list) or len(bounds) != 2:
            raise TypeError("`bounds` must be a pair (lower, upper), each a number or like θ.")
        lower = _flat(bounds[0], layout, -np.inf, "lower")
        upper = _flat(bounds[1], layout, np.inf, "upper")
        if (empty := ~(lower <= upper) | (lower == np.inf) | (upper == -np.inf)).any():
            raise ValueError(
                f"`bounds` leave no value for {listed(setup.names, 1.0 * empty)}: a lower bound "
                "must not be above its upper one. For no bound, give None or infinity, not NaN."
            )
        weights = np.zeros(layout.size)
        if l1:
            weights[setup.model.slopes(layout)] = l1 * setup.penalty_scale  # type: ignore[attr-defined]
        return cls(lower, upper, weights)

    def part(self, places: np.ndarray) -> "Region":
        return Region(*(values[places] for values in self))

    def clip(self, theta: np.ndarray) -> np.ndarray:
        return np.clip(theta, self.lower, self.upper)

    def at_bound(self, theta: np.ndarray) -> np.ndarray:
        return (theta == self.lower) | (theta == self.upper)

    def at_corner(self, theta: np.ndarray) -> np.ndarray:
        return self.at_bound(theta) | ((theta == 0) & (self.l1 > 0))

    def pull(self, theta: np.ndarray, value: np.ndarray) -> np.ndarray:
        up = value - np.where(theta >= 0, self.l1, -self.l1)
        down = value - np.where(theta > 0, self.l1, -self.l1)
        return np.maximum(up, 0) * (theta < self.upper) + np.minimum(down, 0) * (theta > self.lower)

    def cell(self, theta: np.ndarray, pull: np.ndarray) -> "Region":
        """The box round θ in which the penalty is linear, with its slope there for `l1`."""
        slope = self.l1 * np.sign(np.where(theta == 0, pull, theta))
        lower = np.where(slope > 0, np.maximum(self.lower, 0), self.lower)
        return Region(lower, np.where(slope < 0, np.minimum(self.upper, 0), self.upper), slope)


def _flat(bound: PyTree, layout: Layout, default: float, side: str) -> np.ndarray:
    """A number stands for all that is under it in θ. None, or a key left out, is no bound."""

    def spread(bound: PyTree, like: PyTree) -> list[np.ndarray]:
        if isinstance(bound, dict) and isinstance(like, dict) and bound.keys() <= like.keys():
            return [x for key in sorted(like) for x in spread(bound.get(key), like[key])]
        is_leaf = isinstance(like, jax.ShapeDtypeStruct)
        if bound is None or _is_number(bound) or is_leaf:
            if bound is None or is_typed_out(bound) or isinstance(bound, list):
                filled = np.frompyfunc(lambda one: default if one is None else one, 1, 1)
                bound = filled(np.array(bound, object))
            values = np.asarray(bound, float)
            return [np.broadcast_to(values, x.shape).ravel() for x in jax.tree.leaves(like)]
        tree: PyTree
        parts, tree = jax.tree.flatten(like, is_leaf=lambda part: part is not like)
        given = type(like)(bound) if {type(like), type(bound)} == {list, tuple} else bound
        return [
            x for pair in zip(tree.flatten_up_to(given), parts, strict=True) for x in spread(*pair)
        ]

    like = layout.tree.unflatten([jax.ShapeDtypeStruct(s, layout.dtype) for s in layout.shapes])
    try:
        # Rounded as θ is, so that θ can equal it.
        return np.concatenate(spread(bound, like)).astype(layout.dtype).astype(float)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"The {side} bound must be a number, None, or match θ, whose shape is "
            f"{layout.tree.unflatten(layout.shapes)}: {error}"
        ) from error


def _is_number(value: PyTree) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()
