"""A function of θ: its value, its Jacobian, and names for its entries."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.checks import refuse_wide
from jaxroot.core.control import insist, known, on_host
from jaxroot.core.floats import all_finite
from jaxroot.core.layout import Layout
from jaxroot.equations.parameters import names_of
from jaxroot.inference.hypotheses.naming import Directory


def linearised(
    function: Callable[[PyTree], PyTree], theta: PyTree, names: Sequence[str]
) -> tuple[PyTree, Array]:
    """`function(θ)`, and its Jacobian in flat order."""
    if not callable(function):
        raise TypeError(f"`delta` needs a function of θ, not {type(function).__name__}.")

    def flat_function(flat: Array, unravel: Array) -> tuple[Array, PyTree]:
        value = jax.tree.map(jnp.asarray, _call(function, _ByName(unravel(flat), flat, names)))
        flat_value = ravel_pytree(value)[0]
        real = all(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(value))
        if not (real and flat_value.size):
            raise TypeError("The function must return real numbers that vary smoothly with θ.")
        refuse_wide(flat_value.size, flat.dtype, "The delta method", "Return fewer values.")
        return flat_value, jax.tree.map(lambda x: x.astype(flat.dtype), value)

    slopes, value = jax.jacfwd(flat_function, has_aux=True)(*ravel_pytree(theta))
    finite = xp.all(xp.array([all_finite(x) for x in jax.tree.leaves(on_host((value, slopes)))]))
    insist(finite, lambda: ValueError("The function or its derivative is NaN or infinite at θ."))
    return value, slopes


def derived_names(
    value: Layout, slopes: Array, theta: Layout, names: Sequence[str]
) -> Sequence[str]:
    """Entries that each transform one parameter keep its name, unless they have new keys."""
    if known(slopes) is not None:
        uses = np.asarray(slopes) != 0
        if value == theta and not (uses & ~np.eye(len(uses), dtype=bool)).any():
            return names
        one_to_one = (uses.sum(axis=1) == 1).all() and uses.sum(axis=0).max() == 1
        if one_to_one and value.tree.num_nodes == 1:
            return tuple(names[place] for place in uses.argmax(axis=1))
    return names_of(value)


class _ByName:
    """A stand-in for θ that can also be indexed by the parameters' names."""

    def __init__(self, theta: PyTree, flat: Array, names: Sequence[str]) -> None:
        self.theta, self._flat, self._names = theta, flat, names
        self.was_used = False

    def __getitem__(self, key: PyTree) -> PyTree:
        keys = key if isinstance(key, list) else [key]
        is_own = isinstance(key, str) and isinstance(self.theta, Mapping) and key in self.theta
        if is_own or not all(isinstance(one, str) for one in keys):
            return self.theta[key]
        self.was_used, directory = True, Directory(self._names)
        places = np.array([directory[name] for name in keys])
        return self._flat[places if keys is key else places[0]]


def _call(function: Callable[[PyTree], PyTree], by_name: _ByName) -> PyTree:
    """Nothing can be a JAX array and take names too, so a function gets θ itself if it can."""
    try:
        return function(by_name.theta)
    except (TypeError, LookupError, ValueError) as error:
        first = error
    try:
        return function(by_name)
    except Exception as error:
        if by_name.was_used:
            raise
        if "string" in str(first) and "_ByName" in str(error):
            first.add_note("A function that picks parameters by name cannot also use θ whole.")
    raise first
