"""Parameters that are solved away before `solve` sees a problem, such as absorbed effects."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree
from jaxroot.equations.base import Model


class NuisanceLeverage(NamedTuple):
    """Their part in the hat matrix: as `columns` of the design, or as a number for `each` unit."""

    columns: Array = None  # Z, with ZᵀWZ = I
    weight: Array = None  # W: each row's curvature, times its share of the total weight
    each: Array = None
    is_exact: bool = True


class Nuisance:
    """What covariances must know of such parameters. This base class stands for none.

    `ways` holds each row's cluster, as a code from zero, for each way of clustering.
    """

    remarks: tuple[str, ...] = ()
    # Whether every term of a multiway covariance takes the G/(G − 1) of the smallest way.
    by_fewest_clusters = False

    def count(self, ways: Sequence[Array]) -> int:
        """The degrees of freedom that they use up."""
        return 0

    def leverage(
        self, theta: Array, design: Callable[[], Array], way: Any, may_add_columns: bool
    ) -> NuisanceLeverage | None:
        """For the clusters of a `way`, or else for the rows. None if they add to no leverage."""
        return None

    def check_nested(self, option: str, ways: Sequence[Array]) -> None:
        """Refuse an option that gives clusters new outcomes, if others' fits would move too."""

    def check_rows(self, option: str) -> None:
        """Refuse an option that reads the rows, if those are no longer the user's."""


class Reducible:
    """Data that turns a model on itself into an ordinary problem with fewer parameters."""

    def set_up(self, model: Model, theta: PyTree, mesh: Mesh | None) -> Any:
        """The `Setup` of that problem."""
        raise NotImplementedError
