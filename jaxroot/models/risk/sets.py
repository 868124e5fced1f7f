"""Who is at risk when. Each different time of a stratum's events is a slot.

In NumPy there are no more slots than that. A compiled program needs its shapes beforehand, so has
room for every row to have a time of its own.
"""

import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, raise_at, sum_by, xp
from jaxroot.core.checks import RowError
from jaxroot.core.control import frozen
from jaxroot.models.risk.ranges import Risks, RunningSums, SegmentTree, Suffixes, cut_into_pieces
from jaxroot.models.risk.times import (
    Times,
    check_intervals,
    check_times,
    ranks_of,
    refuse,
    with_times,
)

_NARROW = 200.0  # a range of η within which exp(η) neither overflows nor vanishes in float64
_MOST_EVENTS = 2**26

# Some functions of a slot's R, D and g, stacked. `hazards` says what those are.
TieTerms = Callable[[Array, Array, Array], Array]


class RiskSets:
    """For some rows. Each survives the slots from `first` to `last`, and may then have an event."""

    size: int  # the number of slots
    event: Array
    slot: Array  # of each row's event, and any slot for a row with none
    first: Array
    last: Array

    def risks(self, eta: Array, present: Array) -> Risks:
        """Of the rows that are `present`, at the slots that they survive."""
        raise NotImplementedError

    def centred(self, X: Array) -> Array:
        """X less one row of each stratum, which changes no comparison within a risk set."""
        raise NotImplementedError

    def whole(self, count: Array) -> Array:
        """Frequencies, which Efron's rule needs to be whole numbers."""
        raise NotImplementedError

    def over_ties(self, terms: TieTerms, R: Array, D: Array, ties: Array, copies: Array) -> Array:
        """At each slot with d `ties`, the mean of `terms` over g = 1/d, 2/d, …, 1.

        `copies` is how many of the ties each of these rows is.
        """
        raise NotImplementedError

    def _masked(self, eta: Array, present: Array) -> tuple[Array, Array]:
        """η, at its lowest in the other rows; and the largest among each slot's events."""
        lowest = np.finfo(eta.dtype).min
        eta, floor = xp.where(present, eta, lowest), xp.full_like(eta, lowest, shape=self.size)
        return eta, raise_at(floor, self.slot, xp.where(self.event, eta, lowest))


class Timeline:
    """The slots of all the rows. A stratum has a block of 2ᵏ, the first of which stays empty."""

    def __init__(self, parts: Callable[[], Iterable[tuple[Times, Array]]]) -> None:
        """`parts()` gives the times and X of some rows at a time."""
        times, labels, leaders, seen = [], [], [], 0
        for own, X in parts():
            try:
                check_times(own)
            except RowError as error:
                raise error.within(seen, "") from None
            found, places = np.unique(0 if own.strata is None else own.strata, return_index=True)
            times.append(np.unique(own.all))
            labels.append(found)
            leaders.append(X[places])
            seen += len(X)
        self._times = np.unique(np.concatenate(times))
        self._ranks = ranks_of(self._times)
        self._labels, places = np.unique(np.concatenate(labels), return_index=True)
        self.leaders = np.concatenate(leaders)[places]

        self._origins = np.arange(len(self._labels) + 1) * (int(self._ranks[-1]) + 1)
        ranked = (self.ranked(own) for own, _ in parts())
        keys = [np.unique((self._origins[x.codes] + x.stop)[x.event != 0]) for x in ranked]
        self._keys = np.unique(np.concatenate(keys))
        before = np.searchsorted(self._keys, self._origins)
        self.levels = np.frexp(np.diff(before))[1].astype(int)
        order, sizes = np.argsort(-self.levels, kind="stable"), 1 << self.levels
        self.bases = np.empty_like(sizes)
        self.bases[order] = np.cumsum(sizes[order]) - sizes[order]  # so that each is aligned
        self.size, self._shifts = int(sizes.sum()), self.bases - before[:-1]

    def ranked(self, times: Times) -> Times:
        ranked = with_times(times, self._ranks[_passed(self._times, times.all) - 1])
        check_intervals(times, ranked)
        return ranked._replace(strata=np.searchsorted(self._labels, times.codes))

    def slot_by(self, ranks: Array, strata: Array) -> Array:
        """The last slot that is no later."""
        return _passed(self._keys, self._origins[strata] + ranks) + self._shifts[strata]


def _passed(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    """How many entries are no more than each value. A search in order stays in the cache."""
    order, found = np.argsort(values), np.empty(len(values), np.intp)
    found[order] = np.searchsorted(ordered, values[order], side="right")
    return found


class HostRiskSets(RiskSets):
    def __init__(self, times: Times, timeline: Timeline) -> None:
        stop, event, start, _ = ranked = timeline.ranked(times)
        self.strata = ranked.codes
        self.size, self.event, self._leaders = timeline.size, event != 0, timeline.leaders
        self.slot = timeline.slot_by(stop, self.strata)
        self.first, self.last = timeline.bases[self.strata], self.slot - self.event
        whole = timeline.levels[self.strata]
        if start is not None:
            is_late = (entry := timeline.slot_by(start, self.strata)) > self.first
            self.first, whole = entry + is_late, np.where(is_late, -1, whole)
        self._pieces = cut_into_pieces(self.first, self.last, whole)

    def risks(self, eta: Array, present: Array) -> Risks:
        top = eta.max(where=present, initial=-np.inf)
        if top - eta.min(where=present, initial=np.inf) > _NARROW:
            return SegmentTree(self.first, self.last, *self._masked(eta, present))
        return RunningSums(self._pieces, np.exp(np.minimum(eta - top, 0)), np.full(self.size, top))

    def centred(self, X: Array) -> Array:
        leaders = self._leaders[self.strata] if len(self._leaders) > 1 else self._leaders
        return np.subtract(X, leaders, dtype=float, order="C")

    def whole(self, count: Array) -> Array:
        cure = 'Efron\'s rule counts tied events. Use ties="breslow", or sampling weights.'
        refuse(count % 1 != 0, "The frequency is {}, which is not whole,", cure, count)
        return count

    def over_ties(self, terms: TieTerms, R: Array, D: Array, ties: Array, copies: Array) -> Array:
        d = ties[used := np.flatnonzero(ties > 0)].astype(int)
        if d.sum() > _MOST_EVENTS:
            raise ValueError(f'{d.sum():,} events are too many for Efron\'s rule. Use "breslow".')
        g = (np.repeat(np.cumsum(d), d) - np.arange(d.sum())) / np.repeat(d, d)
        values = terms(np.repeat(R[used], d), np.repeat(D[used], d), g)
        means = np.zeros((len(values), self.size))
        means[:, used] = np.add.reduceat(values, np.cumsum(d) - d, axis=1) / d
        return means


class DeviceRiskSets(RiskSets):
    """Times that `check_times` would refuse make X, and so every result, NaN."""

    def __init__(self, times: Times) -> None:
        times = frozen(times)
        values, rows = times.all, len(times.stop)
        self.size, self.event = len(values), times.event != 0
        labels, values, order = jax.lax.sort(
            (jnp.resize(times.codes, (self.size,)), values, jnp.arange(self.size, dtype=np.int32)),
            num_keys=2,
        )
        breaks = labels[1:] != labels[:-1]
        slots, places = ranks_of(values, breaks), jnp.arange(self.size, dtype=np.int32)
        leaders = jax.lax.cummax(jnp.where(jnp.pad(breaks, (1, 0)), places, 0))
        sorted_place = jnp.zeros_like(order).at[order].set(places)

        ranked, own = with_times(times, slots[sorted_place]), leaders[sorted_place[:rows]]
        self.slot, self.last = ranked.stop, ranked.stop - self.event
        self.first = slots[own] if ranked.start is None else ranked.start + 1
        self._order, self._leaders = order, order[own] % rows
        self._strata = (
            None if times.start is not None else jnp.full_like(order, -1).at[slots].set(leaders)
        )
        self._is_valid = jnp.all(jnp.isfinite(values) & (values >= 0) & (labels == labels))
        self._is_valid &= jnp.all((self.first <= self.slot) & (times.event == self.event))

    def risks(self, eta: Array, present: Array) -> Risks:
        given = self.first, self.last, *self._masked(eta, present)
        return SegmentTree(*given) if self._strata is None else Suffixes(*given, self._strata)

    def centred(self, X: Array) -> Array:
        return jnp.where(self._is_valid, X - frozen(X)[self._leaders], jnp.nan)

    def whole(self, count: Array) -> Array:
        return frozen(jnp.where(count % 1 == 0, count, jnp.nan))

    def over_ties(self, terms: TieTerms, R: Array, D: Array, ties: Array, copies: Array) -> Array:
        """Each row works out the terms of its own copies, which follow those of the rows before."""
        counts, d = jnp.nan_to_num(copies).astype(np.int32), jnp.nan_to_num(ties).astype(np.int32)
        in_order = jnp.pad(counts, (0, self.size - len(counts)))[self._order]
        before = jnp.zeros_like(in_order).at[self._order].set(jnp.cumsum(in_order) - in_order)
        place = before[: len(counts)] - (jnp.cumsum(d) - d)[self.slot]
        each = _over_copies(terms, R[self.slot], D[self.slot], place, counts, d[self.slot])
        return sum_by(self.slot, each.T, self.size).T / jnp.maximum(ties, 1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _over_copies(
    terms: TieTerms, R: Array, D: Array, place: Array, counts: Array, d: Array
) -> Array:
    """A loop as long as the largest frequency, which reverse mode could not pass through."""

    def add(copy: Array, total: Array) -> Array:
        g = ((place + copy + 1) / jnp.maximum(d, 1)).astype(R.dtype)
        return total + jnp.where(copy < counts, terms(R, D, g), 0)

    return jax.lax.fori_loop(0, counts.max(), add, jnp.zeros_like(terms(R, D, R)))


@_over_copies.defjvp
def _over_copies_jvp(
    terms: TieTerms, primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    def with_slopes(R: Array, D: Array, g: Array) -> Array:
        value, slope = jax.linearize(lambda R, D: terms(R, D, g), R, D)
        ones, zeros = jnp.ones_like(R), jnp.zeros_like(R)
        return jnp.stack([value, slope(ones, zeros), slope(zeros, ones)])

    value, in_R, in_D = _over_copies(with_slopes, *primals)
    return value, in_R * tangents[0] + in_D * tangents[1]
