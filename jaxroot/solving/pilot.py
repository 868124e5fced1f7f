"""A first sample of the rows, enlarged until it has a root that it determines well."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxroot.data.batch import Batch
from jaxroot.data.resident import weigh
from jaxroot.data.span import Span, joined
from jaxroot.data.walk import LONGEST_EPOCH
from jaxroot.equations.equation import Equation
from jaxroot.equations.problem import Problem, precisely
from jaxroot.methods.newton import Newton
from jaxroot.numerics.control import is_traced, loop, on_host
from jaxroot.numerics.floats import irregular, or_one
from jaxroot.numerics.scatter import Scatter
from jaxroot.solving.inspection import Check, inspect
from jaxroot.solving.progress import Limits, Watch
from jaxroot.solving.routes import find_root
from jaxroot.solving.status import Status

T = TypeVar("T", bound=tuple[Any, ...])

# The most numbers of a stream that are held for a pilot.
HELD_NUMBERS = 2**26


class Pilot(NamedTuple):
    samples: Any
    start: Array  # for the next try
    read: Any  # samples, counted once for each pass over them
    enough: Any = None  # the root is well determined, or there are no more rows to add
    status: Any = None
    blame: Any = None
    check: Check = None  # type: ignore[assignment]
    rarity: Any = None  # one sample in this many informs the least-known direction of θ


class Prefix:
    """The start of a pass, held so that it can be summed over again and again."""

    def __init__(self, walks: Iterator[Any]) -> None:
        self.walks, self.held = walks, [next(walks)]
        self.ended = self.full = False

    @property
    def samples(self) -> Any:
        return sum(on_host(walk.length) for walk in self.held)

    def hold(self, samples: Any) -> Any:
        """Read on until more than `samples` are held. Returns whether no more can be."""
        while not self.ended and (is_traced((samples, self.samples)) or self.samples <= samples):
            if sum(leaf.size for leaf in jax.tree.leaves(self.held[1:])) > HELD_NUMBERS:
                self.full = True
                return np.True_
            walk = next(self.walks, None)
            self.held += [] if walk is None else [walk]
            self.ended = walk is None
        return self.samples <= samples

    def split(self, samples: Any, traced: bool = False) -> tuple[Any, list[Span]]:
        """The first `samples` as a source, and the rest of what is held."""
        first, rest = [], []
        for walk in self.held:
            cut = _least(samples, walk.length)
            first.append(Span(walk, np.int32(0), cut))
            rest.append(Span(walk, cut, walk.length))
            samples = samples - on_host(cut)
        return joined(first, traced), rest


def find_pilot(
    problem: Problem,
    prefix: Prefix,
    start: Array,
    samples: int | None,
    informative: int,
    whole: bool = False,
) -> Pilot:
    """Solve on four times as many samples until `informative` ones bear on every direction.

    With `whole`, the problem's own rows stand in for a prefix that is full.
    """

    def attempt(pilot: Pilot) -> Pilot:
        last = prefix.hold(pilot.samples)
        part = replace(problem, source=prefix.split(pilot.samples, is_traced(inputs))[0])
        part = problem if whole else part
        limits = Limits(0.25, _steps(last), Watch())
        found = find_root(part, pilot.start, Newton(), limits)
        check = inspect(part, found.theta, start, None)
        sums = part.source.total(
            _fourth_moments, part.equation, found.theta, check.view.scatter, width=width
        )
        used = _least(pilot.samples, prefix.samples)
        outcome = found.status, found.blame, found.passes
        return _review(pilot, start, used, last, informative, check, sums, *outcome)

    width = problem.equation.rows_width
    inputs = problem, start, prefix.held
    samples = min(samples or max(1024, 64 * problem.size), LONGEST_EPOCH)
    pilot = Pilot(np.int32(samples), start, np.float32(0))
    return repeat(attempt, lambda pilot: ~on_host(pilot.enough), pilot, inputs)


def repeat(body: Callable[[T], T], go_on: Callable[[T], Any], state: T, inputs: Any) -> T:
    """Run `body` once, and again while `go_on`. Fields of `state` that it only sets may be None."""
    if not is_traced((state, inputs)):
        return loop(go_on, body, body(state))
    # A first run outside the loop would be compiled a second time.
    shapes = jax.eval_shape(body, state)
    blanks = jax.tree.map(jnp.zeros_like, shapes)
    filled = [blank if part is None else part for part, blank in zip(state, blanks, strict=True)]

    def cast(state: T) -> T:
        return jax.tree.map(lambda leaf, shape: jnp.asarray(leaf, shape.dtype), state, shapes)

    def turn(carry: tuple[Any, T]) -> tuple[Any, T]:
        state = body(carry[1])
        return go_on(state), cast(state)

    return lax.while_loop(lambda carry: carry[0], turn, (True, cast(type(state)(*filled))))[1]


@jax.jit
def _least(first: Any, second: Any) -> Array:
    return jnp.minimum(first, second).astype(jnp.int32)


def _steps(last: Any) -> Any:
    """A small pilot that is slow to converge is better enlarged."""
    return 30 + (Newton.max_steps - 30) * last.astype(np.int32)


def _fourth_moments(batch: Batch, equation: Equation, theta: Array, scatter: Scatter) -> Any:
    """Σ |z|²zzᵀ over the whitened values z of H, with the number and weight of the samples."""
    assert scatter.factor is not None
    rows = equation.rows(batch, theta) / or_one(scatter.spread)
    rows = rows if batch.sampling is None else rows * batch.sampling[:, None]
    z = solve_triangular(scatter.factor, rows.T, lower=True)
    return (z * (batch.count * jnp.sum(z**2, axis=0))) @ z.T, *weigh(batch)


@jax.jit
@precisely
def _review(
    pilot: Pilot,
    start: Array,
    used: Array,
    last: Array,
    informative: int,
    check: Check,
    sums: tuple[Array, Array, Array],
    status: Array,
    blame: Array,
    passes: Array,
) -> Pilot:
    moments, n, mass = sums
    moments = moments / n * (n / mass) ** 4

    def power(_: int, vector: Array) -> Array:
        return moments @ (vector / or_one(jnp.linalg.norm(vector)))

    # For a dummy that is 1 in a share p of the rows, the largest eigenvalue is about 1/p.
    rarity = jnp.linalg.norm(lax.fori_loop(0, 10, power, irregular(start)))
    rarity = jnp.maximum(jnp.where(jnp.isfinite(rarity), rarity, used), start.size)
    solved = status == Status.CONVERGED
    # Too few rows of a rare kind spoil only the parameters that rest on them.
    undetermined = (status == Status.SINGULAR) | (status == Status.SEPARATION)
    enough = last | (status == Status.NONFINITE) | (solved & (used >= informative * rarity))
    return Pilot(
        samples=jnp.where(enough, used, 4 * jnp.minimum(used, LONGEST_EPOCH // 4)),
        start=jnp.where(solved | (undetermined & (blame < 0.02 * blame.max())), check.theta, start),
        read=pilot.read + used.astype(jnp.float32) * (passes + 2),
        enough=enough,
        status=status,
        blame=blame,
        check=check,
        rarity=rarity,
    )
