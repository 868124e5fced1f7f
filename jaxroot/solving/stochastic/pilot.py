"""A first sample of the rows, enlarged until it has a root that it determines well."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree, contract, irregular, xp
from jaxroot.core.control import choose
from jaxroot.core.krylov import dominant
from jaxroot.core.shuffle import LONGEST_EPOCH, Key
from jaxroot.core.status import Status
from jaxroot.data.row_order import Span, is_streamed, row_orders_over
from jaxroot.data.slab import Batch, on_cpu
from jaxroot.data.source import Chain, Source
from jaxroot.equations.equation import Equation
from jaxroot.equations.problem import Problem
from jaxroot.methods.newton import Newton
from jaxroot.solving.nearness import Check, inspect
from jaxroot.solving.progress import Limits
from jaxroot.solving.search import find_root
from jaxroot.solving.status import Intervals, Outcome

# The most slabs of a stream that are held for a pilot. An accelerator's are as large as all these.
HELD_PARTS = 32
# A pilot that needs more steps than this is better enlarged.
_STEPS = 30


class Pilot(NamedTuple):
    samples: Array
    start: Array  # for the next try
    read: Array  # samples, counted once for each pass over them
    blame: Array
    enough: Array = np.False_  # the root is well determined, or there are no more rows to add
    status: Array = np.int32(Status.MAX_STEPS)
    check: Check = None  # type: ignore[assignment]
    rarity: Array = np.float32(1)  # one sample in this many informs the least-known direction of θ

    @property
    def ok(self) -> Array:
        return self.status == Status.CONVERGED

    def failure(self, intervals: Intervals | None) -> Outcome:
        """If a pilot has no root it has grown to all the rows, so its verdict is the run's."""
        return Outcome.unmade(self.check.theta)._replace(
            status=self.status, residual=self.check.residual, blame=self.blame, intervals=intervals
        )


class Prefix:
    """The start of a shuffled pass, held so that it can be summed over again and again."""

    def __init__(self, source: Source, key: Key) -> None:
        self._unread = row_orders_over(source, "shuffle", key)
        self._held, self._grows, self.is_full = [next(self._unread)], is_streamed(source), False

    @property
    def samples(self) -> Array:
        return sum((part.length for part in self._held), np.int32(0))

    def hold(self, samples: Array) -> Array:
        """Read on until more than `samples` are held. Returns whether no more can be."""
        while self._grows and self.samples <= samples:
            self.is_full = len(self._held) > (HELD_PARTS if on_cpu() else 1)
            more = [] if self.is_full else list(itertools.islice(self._unread, 1))
            self._held, self._grows = self._held + more, bool(more)
        return self.samples <= samples

    def split(self, samples: Array) -> tuple[Source, Iterator[Span]]:
        """The first `samples` as a source, and the rest of the pass."""
        first: list[Source] = []
        rest = []
        for part in self._held:
            cut = xp.minimum(samples, part.length).astype(np.int32)
            first.append(Span(part, np.int32(0), cut))
            rest.append(Span(part, cut, part.length))
            samples = samples - cut
        unread = (Span(part, np.int32(0), part.length) for part in self._unread)
        return Chain(first), itertools.chain(rest, unread)

    def close(self) -> None:
        self._unread.close()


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
        part = problem if whole else replace(problem, source=prefix.split(pilot.samples)[0])
        steps = xp.where(last, Newton.max_steps, _STEPS).astype(np.int32)
        found = find_root(part, pilot.start, Newton(), Limits(0.25, steps))
        check = inspect(part, found.theta, start)
        used = xp.minimum(pilot.samples, prefix.samples).astype(np.int32)
        rarity = _rarity(part, check)
        rarity = xp.maximum(xp.where(xp.isfinite(rarity), rarity, used), start.size)

        status, blame, rarity = found.status, found.blame, rarity.astype(start.dtype)
        # Too few rows of a rare kind spoil only the parameters that rest on them.
        undetermined = (status == Status.SINGULAR) | (status == Status.SEPARATION)
        usable = found.ok | (undetermined & (blame < 0.02 * blame.max()))
        enough = last | (status == Status.NONFINITE) | (found.ok & (used >= informative * rarity))
        samples = choose(enough, used, 4 * xp.minimum(used, LONGEST_EPOCH // 4))
        read = pilot.read + used.astype(np.float32) * (found.passes + 2)
        theta = xp.where(usable, check.theta, start)
        return Pilot(samples, theta, read, blame, enough, status, check, rarity)

    first = Pilot(
        np.int32(pilot_rows(samples, problem.size)), start, np.float32(0), xp.zeros_like(start)
    )
    return problem.driver.do_while(attempt, lambda pilot: ~pilot.enough, first)


def pilot_rows(asked: int | None, size: int) -> int:
    """Those of a first pilot, for so many parameters."""
    return min(asked or max(1024, 64 * size), LONGEST_EPOCH)


def _rarity(problem: Problem, check: Check) -> Array:
    """The largest eigenvalue of E[|z|²zzᵀ], over the whitened values z of H.

    For a dummy that is 1 in a share p of the rows, it is about 1/p.
    """
    equation = problem.equation
    given = equation, check.theta, check.view.meat.whitener.astype(equation.dtype)
    moments, mass = problem.source.total(_fourth_moments, *given, width=equation.rows_width)
    largest = dominant(lambda vector: moments @ vector, irregular(check.theta), 10) / check.n
    return largest if mass is None else largest * (check.n / mass) ** 4


def _fourth_moments(batch: Batch, equation: Equation, theta: Array, whiten: Array) -> PyTree:
    """With the total weight, if there are sampling weights."""
    z, mass = contract("np,qp->nq", equation.rows(batch, theta), whiten), None
    if batch.sampling is not None:
        z, mass = z * batch.sampling[:, None], jnp.sum(batch.weight)
    return contract("np,nq->pq", z * (batch.count * jnp.sum(z**2, axis=1))[:, None], z), mass
