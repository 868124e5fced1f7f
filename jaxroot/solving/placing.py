"""Where a solve on the host does its work: on which device, and in which of θ's coordinates."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import jax
import numpy as np

from jaxroot.core.arrays import PyTree
from jaxroot.core.control import Driver, on_host
from jaxroot.core.meshes import on_any_mesh
from jaxroot.data.memory import in_one_piece
from jaxroot.data.sharded import Sharded
from jaxroot.data.slab import on_cpu
from jaxroot.equations.basis import Subspace, row_span, used_columns
from jaxroot.equations.setup import Setup
from jaxroot.methods.base import Method
from jaxroot.methods.stochastic import Stochastic
from jaxroot.solving.progress import Limits
from jaxroot.solving.run import enter
from jaxroot.solving.search import find_root
from jaxroot.solving.status import Outcome
from jaxroot.solving.stochastic import lazy
from jaxroot.solving.strategy import Automatic

T = TypeVar("T")

ON_THE_HOST = "The updates ran on the host's CPU, since each is too small to fill the accelerator."
_NO_CPU = (
    "Each update is too small to fill the accelerator, and would run far faster on the CPU, which "
    'JAX_PLATFORMS leaves out. Add it, as in "cuda,cpu", or raise `batch_size`.'
)
_COPIES = 3  # of the rows: whole, in slabs for the checks, and in a new order

# A CPU works through this many numbers while a card starts the kernels of one update.
_FILLS_A_CARD = 2**13
_SPARSE_ROW = 2**7  # numbers, at a guess


@contextlib.contextmanager
def on_best_device(setup: Setup, method: Method) -> Iterator[Setup]:
    """`setup` with its rows where a stochastic method does best, and otherwise as it is.

    That is the CPU for small updates, which is then JAX's default device.
    """
    problem, equation = setup.problem, setup.problem.equation
    if problem.driver is Driver.TRACED or on_cpu() or not method.stochastic:
        yield setup
        return
    width = _SPARSE_ROW if any(equation.sparse) and lazy.suits(method) else equation.rows_width
    is_small = isinstance(method, Stochastic) and method.batch_size * width < _FILLS_A_CARD
    if is_small and not _has_cpu():
        warnings.warn(_NO_CPU, stacklevel=5)
    if not (is_small and _has_cpu()):  # the accelerator shuffles rows that it holds whole
        yield replace(setup, problem=replace(problem, source=in_one_piece(problem.source, _COPIES)))
        return
    with jax.default_device(jax.devices("cpu")[0]):
        source = setup.data.place(setup.layout.dtype, Driver.HOST)
        equation, structure = on_host((equation, problem.structure))
        yield replace(
            setup, problem=replace(problem, equation=equation, structure=structure, source=source)
        )


def narrowest(setup: Setup, method: Method) -> Subspace:
    """The fewest parameters on which `method` takes the same steps, and a good start for them."""
    if setup.problem.region:
        return Subspace(setup)
    Q = getattr(method, "Q", 1.0)
    is_even = np.ndim(Q) == 0 and not callable(Q)
    is_even &= not any(getattr(method, name, None) for name in ("projection", "optimizer"))
    found = (is_even and used_columns(setup)) or Subspace(setup)
    if isinstance(method, Automatic) and not setup.theta.any() and (span := row_span(found.setup)):
        root = enter(find_root, span.setup.problem, span.setup.theta, method, limits=Limits())
        if root.ok:
            return found._replace(setup=replace(found.setup, theta=span.widen(root.theta)))
    return found


def widened(outcome: Outcome, subspace: Subspace) -> Outcome:
    intervals = outcome.intervals
    if intervals and intervals.random_scale is not None:
        intervals = intervals._replace(random_scale=subspace.widen(intervals.random_scale))
    theta, blame = map(subspace.widen, (outcome.theta, outcome.blame))
    return outcome._replace(theta=theta, blame=blame, intervals=intervals)


def _has_cpu() -> bool:
    return "cpu" in (jax.config.jax_platforms or "cpu")


def on_callers_mesh(function: Callable[..., T], setup: Setup, *args: PyTree) -> T:
    """`function(setup, *args)`, whatever mesh the caller has spread traced arrays over."""
    if setup.problem.driver is Driver.HOST or isinstance(setup.problem.source, Sharded):
        return function(setup, *args)

    def of_arrays(inputs: PyTree) -> T:
        problem, theta, model, args = inputs
        return function(replace(setup, problem=problem, theta=theta, model=model), *args)

    return on_any_mesh(of_arrays, (setup.problem, setup.theta, setup.model, args))
