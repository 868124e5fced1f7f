"""Bounds on θ and an l1 penalty, under which an optimum may lie at a kink and not at a root.

θ is optimal if its smallest subgradient is zero. That is G less the slope of the penalty, on a side
to which the parameter is free to move. Away from every kink, it is the equation G = 0.
"""

from typing import NamedTuple

from jaxroot.core.arrays import Array, xp


class Region(NamedTuple):
    """Each has an entry for every parameter."""

    lower: Array
    upper: Array
    l1: Array | None = None  # None if there is no penalty
    signs: Array | None = None  # that turn G to point the way that θ should move, once known

    def clip(self, theta: Array) -> Array:
        return xp.clip(theta, self.lower, self.upper)

    def at_bound(self, theta: Array) -> Array:
        return (theta == self.lower) | (theta == self.upper)

    def at_kink(self, theta: Array) -> Array:
        at_bound = self.at_bound(theta)
        return at_bound if self.l1 is None else at_bound | ((theta == 0) & (self.l1 > 0))

    def oriented(self, value: Array) -> Array:
        """G, or the rows of a matrix, with `signs` applied."""
        return value if self.signs is None else (value.T * self.signs).T

    def descent(self, theta: Array, value: Array) -> Array:
        """Minus the smallest subgradient."""
        up = down = self.oriented(value)
        if self.l1 is not None:
            up = up - xp.where(theta >= 0, self.l1, -self.l1)
            down = down - xp.where(theta > 0, self.l1, -self.l1)
        return xp.maximum(up, 0) * (theta < self.upper) + xp.minimum(down, 0) * (theta > self.lower)

    def slope(self, theta: Array, descent: Array) -> Array:
        """Of the penalty, on the side to which each parameter would move."""
        if self.l1 is None:
            return xp.zeros_like(theta)
        return self.l1 * xp.sign(xp.where(theta == 0, descent, theta))

    def box(self, slope: Array) -> "Region":
        """The part of the region in which the penalty has this slope."""
        lower = xp.where(slope > 0, xp.maximum(self.lower, 0), self.lower)
        return Region(lower, xp.where(slope < 0, xp.minimum(self.upper, 0), self.upper))

    def face(self, theta: Array, value: Array | None = None) -> "Face":
        """Through θ. Given G there, a parameter that is about to leave its kink counts as free."""
        descent = xp.zeros_like(theta) if value is None else self.descent(theta, value)
        kink = xp.where(
            theta == self.lower, self.lower, xp.where(theta == self.upper, self.upper, 0)
        )
        return Face(~self.at_kink(theta) | (descent != 0), self.slope(theta, descent), kink)


class Face(NamedTuple):
    """A smooth equation with the same root: G = slope where θ is free, and θ = kink elsewhere."""

    free: Array
    slope: Array
    kink: Array

    def value(self, theta: Array, value: Array) -> Array:
        return xp.where(self.free, value - self.slope, self.kink - theta)

    def restricted(self, matrix: Array, others: float) -> Array:
        """A matrix, or its diagonal, with `others` on the diagonal where θ is not free."""
        if matrix.ndim == 1:
            return xp.where(self.free, matrix, others)
        fill = xp.diag(xp.full_like(matrix[0], others))
        return xp.where(self.free & self.free[:, None], matrix, fill)
