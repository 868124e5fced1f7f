"""Models that can have an l1 penalty. It has no slope at zero, so it is no part of H."""

from jaxroot.core.arrays import Array
from jaxroot.core.layout import Layout
from jaxroot.equations.base import Model
from jaxroot.equations.parts import Selectable


class Shrinkable(Selectable):
    """`solve` takes the penalty off. With it on, H refuses to be evaluated, so none ignores it."""

    l1: Array  # None if there is no penalty

    def refuse_l1(self) -> None:
        if self.l1 is not None:
            raise ValueError(
                "A model with `l1` has no smooth equation, so works only when it is passed to "
                "`solve` by itself. Choose columns with it there, and use them here without `l1`."
            )

    def without_l1(self) -> Model:
        raise NotImplementedError

    def slopes(self, layout: Layout) -> slice:
        """The places in a flat θ that are penalised."""
        raise NotImplementedError

    def centrable(self, layout: Layout) -> slice | None:
        # Where x also enters the odds of an extra zero, a second intercept would have to move.
        slopes = self.slopes(layout)
        return slopes if slopes.start and getattr(self, "inflating", ()) == () else None


def split_l1(H: Model) -> tuple[Model, Array]:
    """A smooth model, and the penalty that was taken off it, if any."""
    is_penalised = isinstance(H, Shrinkable) and H.l1 is not None
    return (H.without_l1(), H.l1) if is_penalised else (H, None)  # type: ignore[attr-defined]
