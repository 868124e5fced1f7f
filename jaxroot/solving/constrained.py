"""A solve under bounds or an l1 penalty: reading those, and which runs find the optimum."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from jaxroot.core.arrays import Array, PyTree, Scalar, xp
from jaxroot.core.control import as_numbers, choose, insist, possibly, when
from jaxroot.core.devices import on_cpu
from jaxroot.core.pytrees import Layout, settings, static
from jaxroot.core.region import Region
from jaxroot.core.status import Status
from jaxroot.data.memory import in_one_piece
from jaxroot.data.sampler import Draws
from jaxroot.equations.basis import Centring, Subspace, by_column, has_many_columns, working_set
from jaxroot.equations.equation import Means
from jaxroot.equations.jumps.indicators import indicators_of
from jaxroot.equations.jumps.probing import jumping
from jaxroot.equations.jumps.smoothing import HIDDEN_JUMP, broadly_smoothed, has_hidden_jump
from jaxroot.equations.names import listed
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup
from jaxroot.methods.active_set import ActiveSet
from jaxroot.methods.base import Method
from jaxroot.methods.newton import Newton
from jaxroot.solving.certify import certify
from jaxroot.solving.progress import Limits
from jaxroot.solving.run import Task, continued, drive
from jaxroot.solving.search import find_root, warm_up
from jaxroot.solving.status import Outcome, Run

_SLIGHT = 2e8  # products, with fewer than which every step can have its own A
_QUICK_TO_FETCH = 64  # parameters


@settings
@dataclass(frozen=True, eq=False)
class Constrained(Method):
    """What `method=None` stands for under bounds or an l1 penalty."""

    names: Sequence[str] = static()
    slopes: tuple[int, int | None] | None = static()  # their span in θ, if they can be centred
    bounds_intercept: bool = static()
    wide: Setup | None = static(None)  # of a lasso that has many columns

    @property
    def name(self) -> str:
        return "ActiveSet"


def constrained(
    setup: Setup, method: Method | None, bounds: PyTree, l1: Scalar | None
) -> tuple[Setup, Method]:
    """The setup with its region, and the method for that."""
    option = "`bounds`" if l1 is None else "`l1`"
    if isinstance(setup.problem.source, Draws):
        raise TypeError(
            f"{option} needs the same rows on each pass, which a Sampler does not give."
        )
    if method is not None and not isinstance(method, Newton):
        raise ValueError(
            f"{option} has a Newton method of its own: leave `method` out. For stochastic steps "
            "within bounds, use SGD(projection=...)."
        )
    is_smooth = xp.logical_not(has_hidden_jump(setup.problem, setup.theta))
    insist(
        is_smooth, lambda: ValueError(f"{option} needs the Jacobian of the mean of H.{HIDDEN_JUMP}")
    )

    layout, bounds = setup.layout, (None, None) if bounds is None else bounds
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError("`bounds` must be a pair (lower, upper), each a number or like θ.")
    lower, upper = (
        _flat(bounds[0], layout, -np.inf, "lower"),
        _flat(bounds[1], layout, np.inf, "upper"),
    )
    empty = ~(lower <= upper) | (lower == np.inf) | (upper == -np.inf)
    is_valid = insist(
        ~empty.any(),
        lambda: ValueError(
            f"`bounds` leave no value for {listed(setup.names, 1.0 * empty)}: a lower bound must "
            "not be above its upper one. For no bound, give None or infinity, not NaN."
        ),
    )
    penalties = None
    if l1 is not None:
        is_slope = np.zeros(layout.size, layout.dtype)
        is_slope[setup.model.slopes(layout)] = 1  # type: ignore[attr-defined]
        penalties = is_slope * xp.asarray(l1 * setup.penalty_scale, layout.dtype)
    region = Region(xp.where(is_valid & is_smooth, lower, np.nan), upper, penalties)
    setup = replace(setup, problem=replace(setup.problem, region=region)).given(region)
    span = setup.model.centrable(layout)
    wide = None
    if l1 is not None and has_many_columns(setup):  # which are then picked where they lie
        source = in_one_piece(setup.problem.source)
        setup = wide = replace(setup, problem=replace(setup.problem, source=source))
    limits = [] if span is None else [lower[: span.start], upper[: span.start]]
    is_bounded = any(possibly(xp.isfinite(side).any()) for side in limits)
    return setup, Constrained(setup.names, span and (span.start, span.stop), is_bounded, wide)


def find_optimum(problem: Problem, start: Array, method: Constrained, limits: Limits) -> Outcome:
    return Optima(problem, method).find(problem.region, start, limits)


class Optima:
    """Of one equation in one region or several. Each search starts with what the last one knew."""

    def __init__(self, problem: Problem, method: Constrained) -> None:
        self._given, self._method = replace(problem, region=None), method
        self._centring = Centring.of(self._given, method.slopes)
        self._run: Run | None = None
        self._gradient: tuple[Array, Array] | None = None  # a φ, and G there
        self._working: Subspace | None = None

    def find(self, region: Region, start: Array, limits: Limits) -> Outcome:
        """Centring far columns moves the intercepts, so their bounds are checked after."""
        if not (centring := self._centring):
            return self._find(self._given, region, start, limits)
        is_intercept = np.arange(len(start)) < centring.slopes.start
        inner = limits._replace(observer=limits.observer.through(centring.outward))
        free = _unbounded(region, is_intercept)
        found = self._find(centring.problem, free, centring.inward(start), inner)
        found = found._replace(theta=centring.outward(found.theta))

        def as_given() -> Outcome:
            self._run = self._gradient = self._working = None
            return self._find(self._given, region, start, limits).after(found.passes)

        is_inside = found.ok & xp.all(region.clip(found.theta) == found.theta)
        return when(~is_inside, as_given, found) if self._method.bounds_intercept else found

    def measure(self, theta: Array) -> Means:
        """G, whose entries for the slopes keep their digits where the intercepts' are zero."""
        if centring := self._centring:
            return centring.problem.measure(centring.inward(theta), once=True)
        return self._given.measure(theta, once=True)

    def _find(self, problem: Problem, region: Region, start: Array, limits: Limits) -> Outcome:
        if not problem.equation.has_loss or (
            indicators_of(problem.equation).steps and possibly(jumping(problem, start).any())
        ):
            return _either_way(problem, region, start, limits, self._method.names)
        warm = warm_up(problem, start, limits)
        search = self._by_working_sets if self._method.wide else self._directly
        return search(problem, region, region.clip(warm.theta), limits).after(warm.passes)

    def _directly(self, problem: Problem, region: Region, start: Array, limits: Limits) -> Outcome:
        problem, last, run = replace(problem, region=region), self._run, None
        task = Task.of(_active_set(problem), start, limits, reach=None)
        if last and np.allclose(last.view.point.theta, start, 1e-5, 0):
            run = continued(problem, task, last)
        self._run = drive(problem, task, limits.observer, run)
        return certify(problem, self._run, start)

    def _by_working_sets(
        self, problem: Problem, region: Region, start: Array, limits: Limits
    ) -> Outcome:
        """Solve on the columns in use and those most likely to enter, until no other would."""
        assert self._method.wide
        setup, theta = replace(self._method.wide, problem=problem), start
        passes, steps, found = np.float64(0), np.int32(0), None
        while True:
            if self._gradient is None or not np.array_equal(self._gradient[0], theta):
                self._gradient, passes = (theta, problem.value(theta)), passes + 1
            if not np.isfinite(value := self._gradient[1]).all():
                return self._directly(problem, region, theta, limits)
            used = np.flatnonzero((np.abs(value) >= region.l1) | (theta != 0))
            own = jax.tree.map(lambda values, at=used: values[at], region)
            urges = np.abs(own.descent(theta[used], value[used]))
            waits = ~np.isin(used, self._working.places if self._working else [])
            # A copy of a column that is in use has what is left of that one's subgradient.
            left = 1.01 * urges.max(where=~waits & (own.l1 > 0), initial=0) if found else 0
            if not self._working or (waits & ((urges > left) | (theta[used] != 0))).any():
                self._working = _working_set(
                    setup, region, theta, value, np.count_nonzero(urges * (theta[used] == 0))
                )
                self._run = None
            elif found:
                return found._replace(passes=np.float32(passes), steps=steps)

            narrow, widen = self._working.narrow, self._working.widen
            inner = limits.spending(steps)._replace(observer=limits.observer.through(widen))
            part = self._working.setup.problem
            found = self._directly(part, jax.tree.map(narrow, region), narrow(theta), inner)
            found = found._replace(theta=(theta := widen(found.theta)), blame=widen(found.blame))
            passes, steps = passes + found.passes * part.size / len(theta), steps + found.steps
            if not found.ok:
                return found._replace(passes=np.float32(passes), steps=steps)


def _unbounded(region: Region, where: Array) -> Region:
    lower, upper = xp.where(where, -np.inf, region.lower), xp.where(where, np.inf, region.upper)
    return region._replace(lower=lower, upper=upper)


def _working_set(
    setup: Setup, region: Region, theta: Array, value: Array, urged: Array
) -> Subspace:
    """The columns in use, and those nearest to entering: enough to serve the next few penalties."""
    scores = np.abs(region._replace(l1=None).descent(theta, value)) - region.l1
    scores[(theta != 0) | (region.l1 == 0)] = np.inf
    used = np.count_nonzero(np.isinf(by_column(setup, scores)).any(axis=1))
    entering = min(urged, max(_active_set(setup.problem).entering, used))
    return working_set(setup, scores, int(used + max(entering, 32)))


def _active_set(problem: Problem) -> ActiveSet:
    # On an accelerator it is fetching and factoring A that takes the time.
    is_slight = problem.costs_under(_SLIGHT) if on_cpu() else problem.size < _QUICK_TO_FETCH
    is_costly = not (problem.diagonal or problem.size < 32 or is_slight)
    entering = max(10, (problem.source.rows or problem.size * 20) // 20)
    return ActiveSet(entering, always_refreshes=not (is_costly and problem.equation.has_loss))


class _Attempt(NamedTuple):
    number: Array
    outcome: Outcome
    candidate: Outcome
    is_done: Array


def _either_way(
    problem: Problem, region: Region, start: Array, limits: Limits, names: Sequence[str]
) -> Outcome:
    """With no loss, only the sign of H says which way θ should go, and H may be written either way.

    An equation falls as its parameter rises if it is like a score. One that rises is turned round,
    but is believed at a bound only if it also rises at the root beyond that bound.
    """
    method = _active_set(problem)
    if problem.equation.has_loss:
        return find_root(replace(problem, region=region), start, method, limits)
    warm = warm_up(problem, start, limits)
    start, passes = region.clip(warm.theta), warm.passes
    is_gradient = not problem.diagonal or problem.is_symmetric(start)
    insist(
        is_gradient,
        lambda: ValueError("With so many parameters, `bounds` needs an H that is a gradient."),
    )

    def rising(theta: Array) -> Array:
        slope = broadly_smoothed(problem, theta).measure(theta, "jacobian").jacobian
        return (slope if problem.diagonal else xp.diagonal(slope)) > 0

    turned = rising(start) & (True if region.l1 is None else region.l1 == 0)

    def attempt(last: _Attempt) -> _Attempt:
        """Turned round; then the same with no bounds; then as H is written."""
        first, beyond, as_written = (last.number == k for k in range(3))
        signs = (1 - 2 * (turned & ~as_written)).astype(start.dtype)
        own = _unbounded(region, beyond)._replace(signs=signs)
        theta0 = choose(beyond, last.candidate.theta, start)
        found = find_root(replace(problem, region=own), theta0, method, limits)
        candidate = choose(beyond, last.candidate, found)
        held = region.at_bound(candidate.theta) & (region.lower < region.upper)
        rises = when(
            found.ok & held.any() & ~first, functools.partial(rising, found.theta), held & False
        )
        is_outside = xp.any(region.clip(found.theta) != found.theta)
        is_believed = xp.where(
            first, ~xp.any(turned & held), is_outside & xp.all(rises | ~(turned & held))
        )

        doubtful = as_written & held & rises
        is_clear = insist(~doubtful.any(), lambda: _unclear(listed(names, 1.0 * doubtful)))
        outcome = candidate._replace(
            status=xp.where(is_clear, candidate.status, np.int32(Status.NO_ROOT))
        )
        number = xp.where(first & ~found.ok, np.int32(2), last.number + 1)
        spent = outcome._replace(passes=last.outcome.passes + found.passes)
        return _Attempt(number, spent, candidate, as_written | (found.ok & is_believed))

    unmade, number = (
        Outcome.unmade(start).after(passes),
        xp.where(turned.any(), np.int32(0), np.int32(2)),
    )
    first = _Attempt(number, unmade, unmade, np.False_)
    return problem.driver.do_while(attempt, lambda last: ~last.is_done, first).outcome


def _unclear(names: str) -> ValueError:
    return ValueError(
        f"At its bound, the equation for {names} rises with its parameter, so its sign does not "
        "say whether the bound holds it. Give the loss to jaxroot.from_loss; or write H as a "
        "score, which falls through its root."
    )


def _flat(bound: PyTree, layout: Layout, default: float, side: str) -> Array:
    """A number stands for all that is under it in θ. None, or a key left out, is no bound."""

    def spread(bound: PyTree, like: PyTree) -> list[Array]:
        if isinstance(bound, dict) and isinstance(like, dict) and bound.keys() <= like.keys():
            return [x for key in sorted(like) for x in spread(bound.get(key), like[key])]
        is_number = isinstance(bound, int | float) or getattr(bound, "shape", None) == ()
        if bound is None or is_number or isinstance(like, jax.ShapeDtypeStruct):
            # Rounded as θ is, so that θ can equal it.
            filled = jax.tree.map(
                lambda x: default if x is None else x, bound, is_leaf=lambda x: x is None
            )
            values = as_numbers(filled).astype(layout.dtype)
            return [xp.broadcast_to(values, x.shape).ravel() for x in jax.tree.leaves(like)]
        tree: PyTree
        parts, tree = jax.tree.flatten(like, is_leaf=lambda part: part is not like)
        given = type(like)(bound) if {type(like), type(bound)} == {list, tuple} else bound
        pairs = zip(tree.flatten_up_to(given), parts, strict=True)
        return [x for pair in pairs for x in spread(*pair)]

    like = layout.tree.unflatten([jax.ShapeDtypeStruct(s, layout.dtype) for s in layout.shapes])
    try:
        return xp.concatenate(spread(bound, like))
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"The {side} bound must be a number, None, or match θ, whose shape is "
            f"{layout.tree.unflatten(layout.shapes)}: {error}"
        ) from error
