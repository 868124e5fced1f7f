"""The bare recursion, with no stopping rule."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxroot.equations.problem import Problem, precisely
from jaxroot.equations.setup import set_up
from jaxroot.methods.base import FullBatch, Method, check_count
from jaxroot.methods.fixed_point import FixedPoint
from jaxroot.numerics.arrays import Array
from jaxroot.numerics.control import is_traced, loop, on_host
from jaxroot.solving import driver
from jaxroot.solving.messages import find_bad_row
from jaxroot.solving.solve import check_method


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class Path:
    """Iterates: each leaf of `theta` has a leading axis, with one entry for each of `steps`."""

    theta: Any
    steps: Array
    names: Sequence[str] = field(metadata={"static": True})

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.steps) != 1 or not len(self.steps):
            return f"Path(theta={self.theta!r})"
        last = jax.tree.map(lambda leaf: np.asarray(leaf)[-1], self.theta)
        return f"Path of {len(self.steps):,} iterates; after {self.steps[-1]:,} updates, θ = {last}"


def iterate(H: Any, data: Any, theta0: Any, method: Method, steps: int, *, every: int = 1) -> Path:
    """Run `steps` updates of `method` as one `lax.scan`, and keep every `every`-th iterate.

    Nothing is checked: an unstable recursion runs off to infinity, as it would on paper.

    >>> x = np.array([1.0, 3.0])
    >>> H = lambda x, theta: x - theta
    >>> print(jaxroot.iterate(H, x, 0.0, jaxroot.FixedPoint(0.5), 4, every=2).theta)
    [1.5   1.875]
    """
    check_count(steps, "steps", least=0)
    check_count(every, "every")
    if every > steps > 0:
        raise ValueError(f"`every` is {every}, so none of the {steps} iterates would be kept.")
    setup = set_up(H, data, theta0)
    bound = check_method(method).bind(setup.layout)
    path = run_path(bound, setup.problem, setup.theta, int(steps // every), int(every))
    if not is_traced(path) and not np.all(np.isfinite(np.asarray(path)[-1:])):
        message, bad_data = find_bad_row(setup, setup.theta) or ("", False)
        if bad_data:
            raise ValueError(message)
    return Path(setup.layout.unflatten(path), np.arange(every, steps + 1, every), setup.names)


@functools.singledispatch
def run_path(method: Any, problem: Problem, start: Array, kept: int, every: int) -> Array:
    """The (kept, d) flat iterates. Each family of methods registers its own way."""
    raise TypeError(f"{method.name} is not a recursion that `iterate` can run.")


@run_path.register
def _full_batch(method: FullBatch, problem: Problem, start: Array, kept: int, every: int) -> Array:
    if problem.source.compiled:
        return _compiled_path(method, problem, start, kept, every)
    return _path(on_host(method), replace(problem, hosted=True), on_host(start), kept, every)


@precisely
def _path(method: FullBatch, problem: Problem, start: Array, kept: int, every: int) -> Array:
    scan = lax.scan if problem.source.compiled else _python_scan
    state, update = _recursion(method, problem, start)

    def stretch(state: Any, _: None) -> tuple[Any, Array]:
        state = scan(lambda state, _: (update(state), None), state, length=every)[0]
        return state, state[0]

    return scan(stretch, state, length=kept)[1].reshape(kept, start.size)


_compiled_path = jax.jit(_path, static_argnums=(3, 4))


def _recursion(method: FullBatch, problem: Problem, start: Array) -> tuple[Any, Callable[..., Any]]:
    """A state that begins with θ, and one update of it."""
    if isinstance(method, FixedPoint) and method.step is not None:

        def bare(state: tuple[Array, Array]) -> tuple[Array, Array]:
            theta, count = state
            return method.update(theta, problem.value(theta), count), count + 1

        return (start, np.int32(0)), bare
    task = driver.Task(method, start, 0.0, np.iinfo(np.int32).max)

    def searched(state: tuple[Array, driver.Run]) -> tuple[Array, driver.Run]:
        # Trials are not updates. A method that has halted stays where it is.
        run = loop(
            lambda run: (run.halt == driver.RUNNING) & (run.view.steps == state[1].view.steps),
            functools.partial(driver.turn, problem, task),
            state[1],
        )
        return run.view.point.theta, run

    return (start, driver.begin(problem, task)), searched


def _python_scan(step: Callable[..., Any], state: Any, length: int) -> tuple[Any, Array]:
    outputs = []
    for _ in range(length):
        state, output = step(state, None)
        outputs += [] if output is None else [output]
    return state, np.array(outputs)
