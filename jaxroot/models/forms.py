"""What a model tells `estimate` of itself: the columns that it takes, and its mean."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from jaxroot.core.arrays import Array, PyTree

Function: TypeAlias = Callable[[Array], Array]


@dataclass(frozen=True)
class Form:
    """A model's class attribute `form`. The defaults describe a regression on rows (x, y).

    A model may also have `mean_places(places, names)`, if its mean is not of x·θ alone or not of
    all of θ; `glm`, a model with the same loss and a `density`; and `diagnose(θ, moments, n)`.

    Attributes:
        intercept: "own" if the model adds it; "column" if x must hold a 1; "none" if something
            else stands for it, so that factors lose a level all the same.
        outcome: "classes" and "ranks" are labels, and "times" are Surv(...).
        takes: The columns that it reads beside the formula's.
        needs: Those of them that it cannot do without.
        keyed: If its rows are a dict, makes that of a tuple.
        link: Gives the name of a model's mean in `MEANS`, if it has one.
        has_start: Whether it needs no θ₀.
        is_binary: Whether y is an event, which every value but 1 lacks.
        has_instruments: Whether the third part of a row is those, and not an offset.
        has_curve: Whether its mean is `curve(x, θ)`, and not that of a linear predictor.
    """

    intercept: Literal["own", "column", "none"] = "own"
    outcome: Literal["numbers", "classes", "ranks", "times", "any"] = "numbers"
    takes: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    keyed: Callable[[PyTree], Mapping[str, PyTree]] | None = None
    link: Callable[[PyTree], str] | None = lambda model: "identity"
    has_start: bool = True
    is_binary: bool = False
    has_instruments: bool = False
    has_curve: bool = False

    @property
    def is_built_in(self) -> bool:
        return self.outcome != "any"


HAND_WRITTEN = Form("column", "any", ("groups",), link=None, has_start=False)


class Mean(NamedTuple):
    """A function of one row's vector η. Its own parameters, such as a scale, follow x·β in η."""

    function: Function
    scale: str | None = None  # the link on whose scale intervals are taken, if not on that of η
    has_extras: bool = False
    is_relative: bool = False  # a hazard or odds against that of a row of zeros, so no true mean
    errors: PyTree = None  # if y is a time, the `ErrorDistribution` of its log
    between: Callable[[float, float], "Mean"] | None = None  # the same mean with other limits


# Each model's module adds its own. Saved fits hold these names, so none may be changed or removed.
MEANS: dict[str, Mean] = {}


def with_extras(places: np.ndarray, extras: np.ndarray) -> np.ndarray:
    """`places` with an output for each of `extras`, whose constant term is in a last row."""
    whole = np.full((len(places) + 1, 1 + len(extras)), -1)
    whole[:-1, :1], whole[-1, 1:] = places, extras
    return whole
