"""The bare recursion, with no stopping rule."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxroot.core.arrays import Array, PyTree, all_finite, xp
from jaxroot.core.checks import check_count
from jaxroot.core.control import Driver, frozen, insist, known, loop, on_host, surely
from jaxroot.core.counter import Counter
from jaxroot.core.pytrees import HasTheta, static
from jaxroot.core.shuffle import LONGEST_EPOCH, Cursor
from jaxroot.core.status import Status
from jaxroot.core.tracing.programs import compiled, precisely
from jaxroot.data.sampler import drawn
from jaxroot.data.slab import power_of_two
from jaxroot.equations.faults import find_bad_row
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup, set_up
from jaxroot.methods.base import FullBatch, Method
from jaxroot.methods.fixed_point import FixedPoint
from jaxroot.methods.sgd import SGD
from jaxroot.methods.stochastic import State, Stochastic, Trail
from jaxroot.solving.placing import on_best_device, on_callers_mesh
from jaxroot.solving.run import Task, begin, enter, in_one_program, iteration
from jaxroot.solving.solve import check_method, trains
from jaxroot.solving.status import RUNNING, Run
from jaxroot.solving.stochastic.checking import affordable
from jaxroot.solving.stochastic.tuning import checker_for, tune
from jaxroot.solving.stochastic.updates import Updater

_TRAIL_NUMBERS = 2**16  # that are fetched to the host at a time
_WORTH_A_STOP = 2**20  # numbers in the iterates between two that are kept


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
    samples: Array | None = None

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
    H: Any,
    data: PyTree,
    theta0: PyTree,
    method: Method,
    steps: int,
    *,
    every: int = 1,
    mesh: Mesh | None = None,
) -> Path:
    """Run `steps` updates of `method`, and keep every `every`-th iterate.

    Nothing is checked: an unstable recursion runs off to infinity, as it would on paper. A method
    that averages shows its average. With a `mesh`, its devices share each batch or each pass.

    >>> x = np.array([1.0, 3.0])
    >>> H = lambda x, theta: x - theta
    >>> print(jaxroot.iterate(H, x, 0.0, jaxroot.FixedPoint(0.5), 4, every=2).theta)
    [1.5   1.875]
    """
    check_count(steps, "steps", least=0)
    check_count(every, "every")
    if every > steps > 0:
        raise ValueError(f"`every` is {every}, so none of the {steps} iterates would be kept.")
    setup = set_up(H, data, theta0, mesh, trains(method))
    bound = check_method(method, setup.problem).bind(setup.layout)
    if not isinstance(bound, Stochastic | FullBatch):
        raise TypeError(f"{bound.name} is not a recursion that `iterate` can run.")
    counts: Any = {"kept": int(steps // every), "every": int(every)}
    try:
        np.empty((counts["kept"], setup.layout.size), setup.layout.dtype)
    except MemoryError as error:
        too_many = f"{counts['kept']:,} iterates do not fit in memory. Raise `every`."
        raise ValueError(too_many) from error
    with on_best_device(setup.given(bound), bound) as placed:
        path = on_callers_mesh(functools.partial(_path, **counts), placed, bound)
    path = path.astype(setup.layout.dtype, copy=False)
    is_broken = surely(~all_finite(path[-1:]))
    if is_broken and (fault := find_bad_row(setup, setup.theta)) and fault.in_data:
        raise ValueError(fault.message)
    made, unflatten = np.arange(every, steps + 1, every), setup.layout.parameters
    samples = made * bound.batch_size if isinstance(bound, Stochastic) else None
    return Path(unflatten(path), made, setup.names, unflatten(setup.theta), samples)


def _path(setup: Setup, method: Method, *, kept: int, every: int) -> Array:
    problem, run = setup.problem, _stochastic_path if method.stochastic else _full_batch_path
    if problem.driver is Driver.HOST and _is_bare(method) and (small := in_one_program(problem)):
        return on_host(
            compiled(_full_batch_path)(small, method, setup.theta, kept=kept, every=every)
        )
    return enter(run, problem, method, setup.theta, kept=kept, every=every)


def _is_bare(method: Method) -> bool:
    return isinstance(method, FixedPoint) and method.step is not None


def _full_batch_path(
    problem: Problem, method: Any, start: Array, *, kept: int, every: int
) -> Array:
    """The (kept, d) flat iterates. Each kind of state begins with θ."""
    task = Task(method, start, 0.0, np.iinfo(np.int32).max)

    def bare(_: object, state: tuple[Array, Array]) -> tuple[Array, Array]:
        theta, count = state
        return method.update(theta, problem.measure(theta).value, count), count + 1

    def searched(_: object, state: tuple[Array, Run]) -> tuple[Array, Run]:
        # Trials are not updates. A method that has halted stays where it is.
        run = loop(
            lambda run: (run.halt == RUNNING) & (run.view.steps == state[1].view.steps),
            functools.partial(iteration, problem, task),
            state[1],
        )
        return run.view.point.theta, run

    def stretch(state: PyTree) -> tuple[PyTree, Array]:
        state = problem.driver.repeat(every, bare if _is_bare(method) else searched, state)
        return state, state[0]

    first = start, np.int32(0) if _is_bare(method) else begin(problem, task)
    return problem.driver.scan(stretch, first, kept).reshape(kept, start.size)


def _stochastic_path(
    problem: Problem, method: Stochastic, start: Array, *, kept: int, every: int
) -> Array:
    """The (kept, d) flat estimates. They are NaN after the run has left the floats."""
    steps = kept * every
    endless, sample = (
        replace(problem, source=drawn(problem.source, method.key, samples))
        for samples in (LONGEST_EPOCH, None)
    )
    updater = Updater(endless, method, steps)
    with contextlib.closing(updater.batches):
        if isinstance(method, SGD) and method.tunes_itself:
            method, start = _tuned(*frozen((method, sample, start)), updater)
        if updater.on_host:
            return _in_stretches(updater, method, method.init(start), kept, every)
        state = _trailed(method.init(start), kept, every)
        trail = updater.run(method, state, Cursor(), Counter.of(steps), exactly=steps)[0].trail
        assert trail
        return trail.estimates


def _in_stretches(
    updater: Updater, method: Stochastic, state: State, kept: int, every: int
) -> Array:
    """A long path is not sent to the device and back with each slab."""
    path, cursor = np.full((kept, state.theta.size), np.nan, state.theta.dtype), Cursor()
    # Lazy updates never form θ, and keeping every iterate costs more than a few stops do.
    stops = updater.lazy_form(method) or every * state.theta.size >= _WORTH_A_STOP or kept == 1
    size = 1 if stops else power_of_two(_TRAIL_NUMBERS // state.theta.size)
    for first in range(0, kept, size):
        last, state = min(first + size, kept), state if stops else _trailed(state, size, every)
        state, cursor = updater.run(method, state, cursor, Counter.of(last * every))
        if state.trail:
            path[first:last] = state.trail.estimates[: last - first]
        elif state.sound:
            path[first] = method.result(state)
    return path


def _trailed(state: State, rows: int, every: int) -> State:
    blank = xp.full_like(state.theta, np.nan, shape=(rows, state.theta.size))
    return state._replace(trail=Trail(blank, np.int64(every), state.count))


def _tuned(method: SGD, problem: Problem, start: Array, updater: Updater) -> tuple[SGD, Array]:
    """The first epoch's recursion, and the pilot's root, from which it starts."""
    checker = checker_for(affordable(problem), start, is_tuned=True)
    first, start, _, pilot, _ = tune(method, checker.problem, checker.start, updater)
    solved = pilot is None or insist(
        pilot.ok,
        lambda: ValueError(
            f"SGD cannot choose its own step, since no root was found ({Status(int(pilot.status))}"
            "). Give it a step, or call `solve` to learn more."
        ),
    )
    return first, xp.where(solved, start, np.nan)
