"""The bare recursion, with no stopping rule."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.checks import check_count
from jaxroot.core.control import Driver, known, loop, on_host
from jaxroot.core.layout import HasTheta, Layout
from jaxroot.core.pytrees import static
from jaxroot.core.tracing.programs import compiled, precisely
from jaxroot.equations.faults import find_bad_row
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import set_up
from jaxroot.methods.base import FullBatch, Method
from jaxroot.methods.fixed_point import FixedPoint
from jaxroot.methods.stochastic import Stochastic
from jaxroot.solving.placing import on_best_device
from jaxroot.solving.run import RUNNING, Run, Task, begin, enter, in_one_program, iteration
from jaxroot.solving.solve import check_method
from jaxroot.solving.stochastic.path import stochastic_path


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class Path(HasTheta):
    """Iterates: each leaf of `theta` has a leading axis, with one entry for each of `steps`.

    Where a θ is wanted, it stands for its `last` iterate.

    Attributes:
        start: The θ₀ that the run was given.
        samples: The samples consumed by each of `steps`. None for a full-batch method.
    """

    theta: PyTree
    steps: Array
    names: Sequence[str] = static()
    start: PyTree = None
    samples: Array = None

    @property
    def last(self) -> PyTree:
        """The last iterate that was kept, with the structure of θ₀."""
        axis = np.ndim(self.steps) - 1  # a batch from `vmap` has its own axes in front
        if not np.shape(self.steps)[-1]:
            raise ValueError("This Path holds no iterates, so it cannot serve as a θ.")
        return jax.device_put(jax.tree.map(lambda x: xp.take(x, -1, axis), on_host(self.theta)))

    _point = last

    def __repr__(self) -> str:
        if known(self) is None or np.ndim(self.steps) != 1 or not len(self.steps):
            return f"Path(theta={self.theta!r})"
        last = jax.tree.map(lambda leaf: np.asarray(leaf)[-1], self.theta)
        return f"Path of {len(self.steps):,} iterates; after {self.steps[-1]:,} updates, θ = {last}"


@precisely
def iterate(
    H: Any, data: PyTree, theta0: PyTree, method: Method, steps: int, *, every: int = 1
) -> Path:
    """Run `steps` updates of `method`, and keep every `every`-th iterate.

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
    bound = check_method(method, setup.problem).bind(setup.layout)
    _check_room(steps // every, setup.layout)
    with on_best_device(setup.given(bound), bound) as placed:
        problem, counts = placed.problem, {"kept": int(steps // every), "every": int(every)}
        path = enter(_path, problem, bound, setup.theta, **counts)
    path = path.astype(setup.layout.dtype, copy=False)
    is_broken = problem.driver is Driver.HOST and not np.all(np.isfinite(path[-1:]))
    if is_broken and (fault := find_bad_row(setup, setup.theta)) and fault.in_data:
        raise ValueError(fault.message)
    made, unflatten = np.arange(every, steps + 1, every), setup.layout.unflatten
    samples = made * bound.batch_size if isinstance(bound, Stochastic) else None
    return Path(unflatten(path), made, setup.names, unflatten(setup.theta), samples)


def _check_room(kept: int, layout: Layout) -> None:
    try:
        np.empty((kept, layout.size), layout.dtype)
    except MemoryError as error:
        raise ValueError(f"{kept:,} iterates do not fit in memory. Raise `every`.") from error


def _path(problem: Problem, method: Method, start: Array, *, kept: int, every: int) -> Array:
    """The (kept, d) flat iterates."""
    if isinstance(method, Stochastic):
        return stochastic_path(method, problem, start, kept, every)
    if not isinstance(method, FullBatch):
        raise TypeError(f"{method.name} is not a recursion that `iterate` can run.")
    is_bare = isinstance(method, FixedPoint) and method.step is not None
    if is_bare and problem.driver is Driver.HOST and (small := in_one_program(problem)):
        return on_host(compiled(_path)(small, method, start, kept=kept, every=every))
    state, update = (_bare if is_bare else _searched)(method, problem, start)  # type: ignore[operator]

    def stretch(state: PyTree) -> tuple[PyTree, Array]:
        state = problem.driver.repeat(every, lambda _, state: update(state), state)
        return state, state[0]

    return problem.driver.scan(stretch, state, kept).reshape(kept, start.size)


def _bare(method: Any, problem: Problem, start: Array) -> tuple[PyTree, Callable[..., PyTree]]:
    """A state that begins with θ, and one update of it."""

    def update(state: tuple[Array, Array]) -> tuple[Array, Array]:
        theta, count = state
        return method.update(theta, problem.measure(theta).value, count), count + 1

    return (start, np.int32(0)), update


def _searched(
    method: FullBatch, problem: Problem, start: Array
) -> tuple[PyTree, Callable[..., PyTree]]:
    task = Task(method, start, 0.0, np.iinfo(np.int32).max)

    def update(state: tuple[Array, Run]) -> tuple[Array, Run]:
        # Trials are not updates. A method that has halted stays where it is.
        run = loop(
            lambda run: (run.halt == RUNNING) & (run.view.steps == state[1].view.steps),
            functools.partial(iteration, problem, task),
            state[1],
        )
        return run.view.point.theta, run

    return (start, begin(problem, task)), update
