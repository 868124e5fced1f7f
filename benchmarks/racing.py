"""The rules of a race. A table of races takes `first_calls` or `repeated` as its rule."""

import functools
import importlib
import importlib.util
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.records import cell
from benchmarks.tables import Case
from benchmarks.workers import Absent, Failed, OutOfTime, Session, Worker, peak_megabytes

CAP = 20  # seconds for one call of a peer
# jaxroot's tolerance is in standard errors. Peers' are on the gradient or the step.
OUR_TOLERANCES = [10.0 ** (-k / 2) for k in range(2, 17)]
PEER_TOLERANCES = [10.0**-k for k in range(4, 13)]

FIRST_CALLS = f"""Each side makes one call in a fresh process, with no cache on disk. Imports and
the making of data are outside the clock, and compiling is inside it. A peer is stopped after
{CAP} s."""
REPEATED = """A row's sides share a fresh process, in which jaxroot's first call has its default
tolerance. The other times are the best of up to five calls."""


class Peer(NamedTuple):
    """`fit(module, *data)` gives the answer. It also gets `tol=` if there are `tolerances`."""

    name: str
    module: str  # imported outside the clock
    fit: Callable | None
    tolerances: Sequence[float] = ()  # the loosest first
    compiles: bool = False  # whether a call must go before one that is timed


def close(share: float) -> Callable:
    """A test that an answer is right to a `share` of the reference's largest entry."""
    return lambda answer, exact: np.abs(answer - exact).max() <= share * np.abs(exact).max()


class Race(NamedTuple):
    """`ours(*data)` gives an answer, or a result whose `theta` is one."""

    data: tuple
    ours: Callable
    peers: Sequence[Peer] = ()
    agrees: Callable = close(1e-5)  # of an answer, and ours at the default tolerance
    tolerances: Sequence[float] = ()
    extra: Callable[[float, float | None], dict] | None = None  # from our seconds and passes


class Timing(NamedTuple):
    seconds: float
    answer: Any = None
    passes: float | None = None
    megabytes: int | None = None
    later: float | None = None
    remark: str = ""  # why `seconds` is not the time to a right answer


def seconds(work: Callable[[], object]) -> float:
    return _best(_timed(work)[0], lambda: _timed(work)[0])


def _timed(work: Callable[[], object]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = jax.block_until_ready(work())
    return time.perf_counter() - began, result


def _best(first: float, measure: Callable[[], float], most: int = 5) -> float:
    """Of `most` times, or of as many as fill two seconds."""
    times = [first]
    while len(times) < most and sum(times) < 2:
        times.append(measure())
    return min(times)


# The next five run in the worker, which keeps the race. A `peer` of None is jaxroot.


@functools.lru_cache(1)
def _race(case: Case) -> Race:
    return case.build()


def _prepare(case: Case, peer: Peer | None) -> tuple[Sequence[float], list[Peer]]:
    race = _race(case)
    jax.block_until_ready(race.data)
    if peer:
        importlib.import_module(peer.module)
    return race.tolerances, [peer._replace(fit=None) for peer in race.peers]


def _call(case: Case, peer: Peer | None, tol: float | None = None, share: float = 1) -> Timing:
    """One call, on a `share` of the rows."""
    race = _race(case)
    fit, data, options = race.ours, race.data, {} if tol is None else {"tol": tol}
    if peer:
        fit = next(other.fit for other in race.peers if other.name == peer.name)
        fit = functools.partial(fit, importlib.import_module(peer.module))
    if share < 1:
        data = tuple(part[: int(share * part.shape[0])] for part in data)
    taken, result = _timed(lambda: fit(*data, **options))
    answer = jax.tree.map(np.asarray, getattr(result, "theta", result))
    passes = float(result.passes) if hasattr(result, "passes") else None
    return Timing(taken, answer, passes, peak_megabytes())


def _agrees(case: Case, answer: Any, exact: Any) -> bool:
    return bool(_race(case).agrees(answer, exact))


def _extra(case: Case, ours: Timing) -> dict:
    extra = _race(case).extra
    return extra(ours.seconds, ours.passes) if extra else {}


def first_call_timings(
    case: Case, session: Session, later: Callable | None = None
) -> tuple[Timing, dict[str, Timing]]:
    """Ours and the peers'. `later(call, peer)` may time further calls in the same process."""

    def measure(worker: Worker, peer: Peer | None) -> Timing:
        first = worker(_call, case, peer, cap=CAP if peer else math.inf)
        call = functools.partial(worker, _call, case, peer, None)
        return first._replace(later=later and later(call, peer))

    def enter(peer: Peer, _: float) -> Timing:
        with Worker(session) as worker:
            worker(_prepare, case, peer)
            found = measure(worker, peer)
            is_right = worker(_agrees, case, found.answer, ours.answer)
            return found._replace(remark="" if is_right else "inaccurate")

    with Worker(session) as worker:
        _, peers = worker(_prepare, case, None)
        ours = measure(worker, None)
    return ours, _each_peer(peers, enter, session)


def first_calls(case: Case, session: Session) -> dict:
    ours, theirs = first_call_timings(case, session)
    return {"First call s": ours.seconds} | versus(ours, theirs)


def repeated(case: Case, session: Session) -> dict:
    """Each side's best time, at the loosest of its tolerances that gives a right answer."""

    def loosest(peer: Peer | None, tolerances: Sequence[float], to_beat: float) -> Timing:
        call = functools.partial(worker, _call, case, peer, cap=CAP if peer else math.inf)
        for tol in tolerances or [None]:
            if peer and peer.compiles:
                call(tol)
            found = call(tol)
            if worker(_agrees, case, found.answer, first.answer):
                best = _best(found.seconds, lambda tol=tol: call(tol).seconds, repeats)
                return found._replace(seconds=best)
            if found.seconds > to_beat:
                break
        return found._replace(remark="inaccurate")

    def enter(peer: Peer, to_beat: float) -> Timing:
        worker(_prepare, case, peer)
        return loosest(peer, peer.tolerances, to_beat)

    repeats = 1 if session.is_inline else 5
    with Worker(session) as worker:
        tolerances, peers = worker(_prepare, case, None)
        first = worker(_call, case, None)
        ours = loosest(None, [*tolerances, None], math.inf)
        figures = {"First call s": first.seconds, "Repeated s": ours.seconds, "Passes": ours.passes}
        figures |= worker(_extra, case, ours)
        return figures | versus(ours, _each_peer(peers, enter, session))


def _each_peer(peers: list[Peer], enter: Callable, session: Session) -> dict[str, Timing]:
    """`enter(peer, seconds to beat)` for each. One that fails does not stop the others."""
    found: dict[str, Timing] = {}
    for peer in peers:
        to_beat = min((t.seconds for t in found.values() if not t.remark), default=math.inf)
        if not importlib.util.find_spec(peer.module.split(".")[0]):
            found[peer.name] = Timing(math.nan, remark="not installed")
            continue
        try:
            found[peer.name] = enter(peer, to_beat)
        except OutOfTime:
            is_capped = time.monotonic() < session.deadline
            remark = "stopped" if is_capped else "out of time"
            found[peer.name] = Timing(CAP if is_capped else math.nan, remark=remark)
        except Absent as reason:
            found[peer.name] = Timing(math.nan, remark=str(reason))
        except Failed:
            found[peer.name] = Timing(math.nan, remark="failed")
    return found


def fastest(theirs: dict[str, Timing]) -> str | None:
    """Among the peers that were right, or that were stopped and so might have been."""
    names = [name for name, timing in theirs.items() if timing.remark in ("", "stopped")]
    return min(names, key=lambda name: theirs[name].seconds, default=None)


def versus(ours: Timing, theirs: dict[str, Timing]) -> dict:
    """The columns that compare us with the peers. A speedup under 1 is in bold."""
    figures, best = {}, fastest(theirs)
    if best:
        ratio = theirs[best].seconds / ours.seconds
        speedup = "> " * bool(theirs[best].remark) + f"{ratio:.{(ratio < 10) + (ratio < 1)}f}×"
        figures = {"Fastest peer": best, "Its s": _time(theirs[best])}
        figures["Speedup"] = f"**{speedup}**" if ratio < 1 else speedup
    others = (f"{name}: {cell(_time(timing))}" for name, timing in theirs.items() if name != best)
    figures["Other peers"] = "; ".join(others)
    remarks = {timing.remark for timing in theirs.values()}
    if "failed" in remarks or (not best and "inaccurate" in remarks):
        figures["Fault"] = "a peer failed" if "failed" in remarks else "no peer has our answer"
    return figures


def _time(timing: Timing) -> float | str:
    if timing.remark == "stopped":
        return f"> {CAP}"
    if timing.remark == "inaccurate":
        return f"inaccurate after {timing.seconds:.2g}"
    return timing.remark or timing.seconds
