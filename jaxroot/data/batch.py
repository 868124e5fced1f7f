"""The unit of work that data sources hand to equations."""

from typing import Any, NamedTuple

from jax import Array


class Batch(NamedTuple):
    """Some rows. Padding repeats real rows at a count of zero: a masked NaN would still spread."""

    leaves: list[Any]  # arrays or `SparseRows`, in the order of the data's pytree
    count: Array  # type: ignore[assignment]  # how many observations each row stands for
    sampling: Array | None  # sampling weights
    index: Array  # type: ignore[assignment]  # each row's place in the arrays that it came from

    @property
    def weight(self) -> Array:
        """What multiplies H in a sum."""
        return self.count if self.sampling is None else self.count * self.sampling

    @property
    def variance_weight(self) -> Array:
        """What multiplies HHᵀ in a sum."""
        return self.count if self.sampling is None else self.count * self.sampling**2
