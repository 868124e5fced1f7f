"""Control flow that is Python's on concrete values and JAX's on traced ones.

Code written with these serves both drivers. On the host, a branch that is not taken costs nothing.
"""

import enum
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxroot.core.arrays import Array, DType, Flag, PyTree, Scalar, is_numpy

T = TypeVar("T")
State = TypeVar("State", bound=tuple[Any, ...])

_BLOCK = 2**14


class Driver(enum.Enum):
    """What runs a method's loop: Python, with NumPy's algebra, or `lax.while_loop`."""

    HOST = enum.auto()
    TRACED = enum.auto()

    @classmethod
    def for_inputs(cls, *inputs: PyTree) -> "Driver":
        # Under `jit` or in a loop's body, even a constant is traced.
        return cls.TRACED if is_traced((inputs, jax.device_put(0))) else cls.HOST

    def repeat(self, times: Array | int, body: Callable[[Any, T], T], state: T) -> T:
        if self is Driver.TRACED:
            return lax.fori_loop(0, times, body, state)
        for count in range(times):
            state = body(count, state)
        return state

    def scan(self, step: Callable[[T], tuple[T, Array]], state: T, length: int) -> Array:
        """The outputs of so many steps, stacked."""
        if self is Driver.TRACED:
            return lax.scan(lambda state, _: step(state), state, length=length)[1]
        outputs = []
        for _ in range(length):
            state, output = step(state)
            outputs.append(output)
        return np.array(outputs)

    def on_demand(
        self, function: Callable[[Array], Array], inputs: Array
    ) -> Callable[[int, int], Array]:
        """`function` of a range of the `inputs`. A trace works out all, to compile it once."""
        if self is Driver.HOST:
            return lambda start, stop: np.stack([function(one) for one in inputs[start:stop]])
        results = lax.map(function, inputs)
        return lambda start, stop: results[start:stop]

    def add_up(self, part: Callable[[Array | int], T], count: Array | int) -> T:
        """The sum of `part(k)` for k below `count`. `part(0)` must be zero if `count` is."""
        if self is Driver.HOST:
            return add_up(map(part, range(max(int(count), 1))))
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, 0))
        return self.repeat(count, lambda k, sums: add_compensated(sums, part(k)), (zeros, zeros))[0]

    def loop(self, go_on: Callable[[T], Flag], body: Callable[[T], T], state: T) -> T:
        if self is Driver.HOST:
            return loop(go_on, body, state)
        return lax.while_loop(go_on, lambda state: typed_as(body(state), state), state)

    def do_while(
        self, body: Callable[[State], State], go_on: Callable[[State], Flag], state: State
    ) -> State:
        """Run `body` once, and again while `go_on`. Fields that it only sets may start as None."""
        if self is Driver.HOST:
            return loop(go_on, body, body(state))
        # A first run outside the loop would be compiled a second time.
        shapes = jax.eval_shape(body, state)
        blanks = jax.tree.map(jnp.zeros_like, shapes)
        filled = [b if part is None else part for part, b in zip(state, blanks, strict=True)]

        def iteration(carry: tuple[Flag, State]) -> tuple[Flag, State]:
            state = body(carry[1])
            return go_on(state), typed_as(state, shapes)

        first = np.True_, typed_as(type(state)(*filled), shapes)
        return lax.while_loop(lambda carry: carry[0], iteration, first)[1]


def is_traced(tree: PyTree) -> bool:
    if isinstance(tree, np.generic | np.ndarray | bool):
        return False
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def loop(go_on: Callable[[T], Flag], body: Callable[[T], T], state: T) -> T:
    # A first run outside a traced loop would be compiled a second time.
    while not (is_traced(state) or is_traced(flag := go_on(state))):
        if not flag:
            return state
        state = body(state)
    return Driver.TRACED.loop(go_on, body, state)


def repeat(times: int, body: Callable[[Any, T], T], state: T) -> T:
    return (Driver.TRACED if is_traced(state) else Driver.HOST).repeat(times, body, state)


def when(flag: Flag, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if `flag`, else `otherwise`."""
    if not is_traced(flag):
        return compute() if flag else otherwise
    otherwise = jax.tree.map(jnp.asarray, otherwise)

    def computed() -> T:
        return choose(flag, typed_as(compute(), otherwise), otherwise)

    return lax.cond(_in_any_member(flag), computed, lambda: otherwise)


@jax.custom_batching.custom_vmap
def _in_any_member(flag: Flag) -> Flag:
    """Under `vmap`, `lax.cond` runs both sides unless all the members share its flag."""
    return flag


@_in_any_member.def_vmap
def _over_members(size: int, batched: PyTree, flags: Array) -> tuple[Flag, bool]:
    return _in_any_member(flags.any()), False


def select(flag: Flag, compute: Callable[[], T], otherwise: T) -> T:
    """`when`, for work so slight that a traced program does better to do it anyway."""
    return choose(flag, compute(), otherwise) if possibly(flag) else otherwise


def choose(flag: Flag, yes: T, no: T) -> T:
    """`jnp.where` over two pytrees."""
    if not is_traced(flag):
        return yes if flag else no
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(flag, a, b), yes, no)


def once(tree: T) -> T:
    """For values with many readers, in each of which XLA would compile them afresh."""
    return on_tracers(lax.optimization_barrier, tree)


def surely(flag: Flag) -> bool:
    """Whether `flag` is known now to be true."""
    return not is_traced(flag) and bool(flag)


def possibly(flag: Flag) -> bool:
    """Whether `flag` may turn out to be true."""
    return is_traced(flag) or bool(flag)


def largest(sizes: Array, floor: Scalar, most: int | None = None, room: int | None = None) -> Array:
    """The places of the `most` largest `sizes` that are above `floor`.

    A traced program has a fixed shape, so takes as many as it has `room` for, whatever the floor.
    """
    most = len(sizes) if most is None else most
    if is_traced(sizes):
        most = min(most, room or most)
        return np.arange(len(sizes)) if most >= len(sizes) else jnp.argsort(-sizes)[:most]
    above = np.flatnonzero(sizes > floor)
    return above if len(above) <= most else np.sort(above[np.argsort(-sizes[above])[:most]])


def insist(holds: Flag, error: Callable[[], Exception]) -> Flag:
    """Raise unless `holds`. A traced flag cannot raise, so is returned to spoil the result."""
    if not possibly(holds):
        raise error()
    return holds


def known(value: T) -> T | None:
    """A user's value, if it can be checked or printed now."""
    return None if is_traced(value) else value


def on_host(tree: T) -> T:
    """Concrete arrays and numbers as NumPy's, on which small arithmetic compiles nothing."""
    return tree if is_traced(tree) else jax.tree.map(_as_numpy, tree)


def as_numbers(value: object) -> Array:
    """An array from what a user typed, in which some entries may be traced."""
    return (jnp if is_traced(value) else np).asarray(value)


def in_float64(tree: T) -> T:
    """Concrete arrays as NumPy's float64; traced ones as they are."""
    return tree if is_traced(tree) else jax.tree.map(lambda x: np.asarray(x, np.float64), tree)


def on_device(array: Array, dtype: DType) -> Array:
    """An array for a user to keep. It shares no memory with `array`."""
    if is_traced(array):
        return array.astype(jax.dtypes.canonicalize_dtype(dtype))
    return placed(np.array(array, dtype), dtype)


def placed(tree: T, dtype: DType) -> T:
    """`jax.device_put`, unless `dtype` is float64 and x64 is off: NumPy then keeps the digits."""
    return jax.device_put(tree) if jax.dtypes.canonicalize_dtype(dtype) == dtype else tree


def on_tracers(function: Callable[[Array], Array], tree: T) -> T:
    return jax.tree.map(lambda leaf: function(leaf) if is_traced(leaf) else leaf, tree)


def frozen(tree: T) -> T:
    """`lax.stop_gradient`, which leaves concrete values as they are."""
    return on_tracers(lax.stop_gradient, tree)


def following(value: Array, live: Array) -> Array:
    """A `value` that was found from frozen inputs, with the derivative of `live`."""
    return value + (live - lax.stop_gradient(live)) if is_traced(live) else value


def typed_as(tree: T, like: PyTree) -> T:
    """NumPy widens more readily than JAX, and a loop's state must keep its types."""

    def cast(leaf: Array, old: Array) -> Array:
        dtype = jnp.result_type(old)
        return leaf if getattr(leaf, "dtype", None) == dtype else jnp.asarray(leaf, dtype)

    return jax.tree.map(cast, tree, like)


def add_up(parts: Iterable[T]) -> T:
    """A sum on the host, in float64. Each part is fetched only once the next has been started."""
    parts = iter(parts)
    pending, total = next(parts), None
    for part in parts:
        total, pending = _plus(total, pending), part
    if total is None:
        return on_host(pending)
    return jax.tree.map(
        lambda x, like: x.astype(like.dtype, copy=False), _plus(total, pending), pending
    )


def in_blocks(function: Callable[..., T], *args: PyTree) -> T:
    """For a function that sums over vectors of one length: NumPy takes a cacheful at a time."""
    tree: PyTree
    leaves, tree = jax.tree.flatten(args)
    if is_traced(leaves):
        return function(*args)

    def block(start: int) -> T:
        parts = [leaf[start : start + _BLOCK] if np.ndim(leaf) else leaf for leaf in leaves]
        return function(*tree.unflatten(parts))

    return add_up(map(block, range(0, max(map(np.size, leaves)), _BLOCK)))


def by_blocks(function: Callable[..., T], spent: Array, *arrays: Array) -> T:
    """`function(spent, *arrays)`, whose results have a row for each of theirs.

    NumPy takes a cacheful at a time, and writes the first result over `spent`.
    """
    arrays = spent, *arrays
    step = max(2 * _BLOCK // max(math.prod(x.shape[1:]) for x in arrays), 1)
    if not is_numpy(arrays) or (rows := len(spent)) <= step:
        return function(*arrays)
    whole = None
    for start in range(0, rows, step):
        parts, tree = jax.tree.flatten(function(*(x[start : start + step] for x in arrays)))
        whole = whole or [spent, *(np.empty((rows, *x.shape[1:]), x.dtype) for x in parts[1:])]
        for target, part in zip(whole, parts, strict=True):
            target[start : start + step] = part
    return jax.tree.unflatten(tree, whole or [])


def differentiable_root(
    equation: Callable[[Array], Array], root: Array, invert: Callable[[Array], Array]
) -> Array:
    """A `root` that was found from frozen inputs, as a function of what `equation` closes over.

    `invert` solves a linear system with the equation's Jacobian there, which must be symmetric.
    """
    if is_numpy(root):
        return root

    def undo(linear: Callable[[Array], Array], target: Array) -> Array:
        return lax.custom_linear_solve(linear, target, lambda _, b: invert(b), symmetric=True)

    return lax.custom_root(equation, lax.stop_gradient(root), lambda _, found: found, undo)


def add_compensated(running: tuple[T, T], part: T) -> tuple[T, T]:
    """Kahan's sum, as (total, error): it keeps float32 accurate over any number of parts."""
    total, error = running
    part = jax.tree.map(jnp.subtract, part, error)
    new = jax.tree.map(jnp.add, total, part)
    return new, jax.tree.map(lambda new, old, part: (new - old) - part, new, total, part)


def _plus(total: PyTree, part: PyTree) -> PyTree:
    part = in_float64(part) if _has_floats(part) else on_host(part)
    return part if total is None else jax.tree.map(lambda a, b: a + b, total, part)


def _has_floats(tree: PyTree) -> bool:
    return any(leaf.dtype.kind == "f" for leaf in jax.tree.leaves(tree))


def _as_numpy(leaf: object) -> object:
    is_number = isinstance(leaf, int | float) or (
        isinstance(leaf, jax.Array) and isinstance(leaf.dtype, np.dtype)  # a random key is none
    )
    if isinstance(leaf, jax.Array):
        leaf.block_until_ready()  # raises if memory ran out, where reading the buffer would abort
    return np.asarray(leaf)[()] if is_number else leaf
