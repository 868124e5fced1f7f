"""Parameters that are solved away before `solve` sees a problem, such as absorbed effects."""

from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree
from jaxroot.equations.base import Model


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

    def check_leverage(self, option: str, ways: Sequence[Array]) -> None:
        """Refuse an option that refits without a row or cluster, if they would move too."""

    def check_rows(self, option: str) -> None:
        """Refuse an option that reads the rows, if those are no longer the user's."""


class Reducible:
    """Data that turns a model on itself into an ordinary problem with fewer parameters."""

    def set_up(self, model: Model, theta: PyTree, mesh: Mesh | None) -> Any:
        """The `Setup` of that problem."""
        raise NotImplementedError
