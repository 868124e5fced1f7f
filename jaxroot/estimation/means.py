"""Each model's mean, as a function of one row's vector η, under the name that a file gives it.

Where the mean has parameters of its own, such as a scale, they are further entries of η.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxroot.core.arrays import Array
from jaxroot.models.families import LINKS
from jaxroot.models.likelihoods.censored import NOISES, aft, tobit
from jaxroot.models.likelihoods.ordinal import ordered

Function: TypeAlias = Callable[[Array], Array]


class Mean(NamedTuple):
    function: Function
    scale: str | None = None  # the link on whose scale intervals are taken, if not on that of η
    has_extras: bool = False


def _softmax(eta: Array) -> Array:
    return jax.nn.softmax(jnp.pad(eta, (1, 0)))


def _zero_inflated(eta: Array) -> Array:
    return jnp.exp(eta[0]) * jax.nn.sigmoid(-eta[1])


def _ordered(link: str) -> Mean:
    return Mean(lambda eta: ordered(link).expected(eta[0], {"thresholds": eta[1:]}), "logit", True)


def _lifetime(name: str) -> Mean:
    return Mean(lambda eta: aft(name).expected(eta[0], {"scale": eta[1]}), "log", True)


@functools.cache
def censored(lower: float, upper: float) -> Mean:
    model = tobit(lower, upper)
    return Mean(lambda eta: model.expected(eta[0], {"scale": eta[1]}), None, True)


@functools.lru_cache(maxsize=16)
def of_first(function: Function) -> Function:
    """A function of x·β alone, for an η with further entries."""
    return lambda eta: function(eta[:1])


MEANS: dict[str, Mean] = {
    **{name: Mean(link.mean) for name, link in LINKS.items()},
    "softmax": Mean(_softmax, "logit"),
    "full_softmax": Mean(jax.nn.softmax, "logit"),
    "relative": Mean(jnp.exp),  # a hazard or odds, against that of a row of zeros
    "tobit": censored(-jnp.inf, jnp.inf),
    "zero_inflated": Mean(_zero_inflated, "log", True),
    **{f"ordered_{link}": _ordered(link) for link in ("logit", "probit")},
    **{name: _lifetime(name) for name in NOISES},
}
