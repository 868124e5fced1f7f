"""Functions that take a random key."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.pytrees import has_any, map_each
from jaxroot.core.shuffle import Key, check_key, random_words
from jaxroot.equations.base import Model


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Keyed:
    function: Callable[..., PyTree]
    words: Array  # two random ones
    number: Array | None = None  # of the sample, which `for_sample` supplies

    def __call__(self, *args: PyTree) -> PyTree:
        if self.number is None:
            raise TypeError(
                "This keyed function was given no key. Pass it to jaxroot as H, or to `from_loss` "
                "or `stack`, with no function of yours round it. `Absorbed` data gives no keys."
            )
        # Threefry is a cipher, so keys that differ at all give independent streams.
        words = self.words ^ self.number.astype(jnp.uint32)
        return self.function(*args, jax.random.wrap_key_data(words, impl="threefry2x32"))


def keyed(f: Callable[..., PyTree], key: Key = 0) -> Keyed:
    """Give an H or a loss a random key: it is called as `f(row, θ, key)`, or `f(θ, key)`.

    Under SGD every sample of every step has a new key, as dropout needs. In a pass over all the
    rows, as in Newton's method or `sandwich`, each row keeps its own: that is the method of
    simulated moments. With `data=None` the keys are the samples, and SGD is Robbins–Monro.

    Args:
        f: The function. For a loss, write `from_loss(keyed(loss))`.
        key: A `jax.random.key` or a seed, from which all the keys are made.

    >>> H = jaxroot.keyed(lambda x, theta, key: x - theta * jax.random.exponential(key))
    >>> print(jaxroot.solve(H, np.full(10_000, 3.0), 1.0).theta.round())
    3.0
    """
    if isinstance(f, Model | Keyed) or not callable(f):
        given = "a model or another wrapper of jaxroot's" if callable(f) else type(f).__name__
        raise TypeError(
            f"keyed needs a function f(row, theta, key), not {given}. For a loss, write "
            "from_loss(keyed(loss))."
        )
    check_key(key)
    return Keyed(f, random_words(key))


def is_keyed(holder: PyTree) -> bool:
    """Whether a model holds any keyed function."""
    return has_any(Keyed, holder)


def for_sample(holder: PyTree, number: Array) -> PyTree:
    """A model whose keyed functions get the keys of the sample with this `number`.

    Several that were made from one seed get the same key, and so can share their draws.
    """
    return map_each(Keyed, lambda part: replace(part, number=number), holder)
