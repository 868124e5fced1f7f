"""Parameters that are solved away before `solve` sees a problem, such as absorbed effects."""

from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree, Scalar
from jaxroot.equations.base import Model


class Nuisance:
    """What covariances must know of such parameters. This base class stands for none.

    `ways` holds an `inference.clusters.Grouping` for each way of clustering.
    """

    remarks: tuple[str, ...] = ()
    # Whether every term of a multiway covariance takes the G/(G − 1) of the smallest way.
    by_fewest_clusters = False

    def nested(self, clusters: Array) -> tuple[Array, ...]:
        """For each set of them, whether every one bears on a single cluster."""
        return ()

    def count(self, ways: Sequence[Any]) -> Scalar:
        """The degrees of freedom that they use up."""
        return 0

    def added_to(self, leverage: Any, root: Any, way: Any, rough: bool) -> Any:
        """A way's `Leverage`, or the rows', with theirs; or if `rough`, with a bound on it."""
        return leverage

    def as_columns(self, leverage: Any, root: Any, way: Any) -> Any:
        """For the wild bootstrap, a `Leverage` with a column for each that spans clusters."""
        return leverage

    def check_rows(self, option: str) -> None:
        """Refuse an option that reads the rows, if those are no longer the user's."""


class Reducible:
    """Data that turns a model on itself into an ordinary problem with fewer parameters."""

    def set_up(self, model: Model, theta: PyTree, mesh: Mesh | None) -> Any:
        """The `Setup` of that problem."""
        raise NotImplementedError
