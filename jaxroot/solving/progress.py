"""Following a long run from outside: a progress bar, and the last iterate in case it is cut off."""

import collections
import contextlib
import functools
import math
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxroot.core.arrays import Array, PyTree, Scalar
from jaxroot.data.streamed import on_read

# Seconds before a bar appears unasked, and between redraws.
PATIENCE = 2.0
_REDRAW = 0.1
_INSISTING = 5.0  # seconds within which a second Ctrl-C is meant for the whole program
_COMPILING = ("jaxpr_to_mlir_module_duration", "backend_compile_duration")

ctrl_c_times: collections.deque[float] = collections.deque(maxlen=2)


class Moment(NamedTuple):
    """How a run stands after an epoch or a step."""

    theta: Array
    steps: Array | int
    passes: Scalar
    residual: Array  # NaN if θ was not checked
    loss: Scalar | None = None


class Observer:
    """Is told how a run on the host is going. This one does not care."""

    keeps_history = False  # whether it has a use for `pause`
    pauses = False  # whether it must see every epoch or step
    wants_check = False  # whether the next epoch must end with a check
    resumed: Mapping[str, Array] | None = None  # a saved run to go on from

    def update(self, now: Moment, rows: Scalar | None) -> None:
        """`rows` is the number in one pass."""

    def pause(self, now: Moment, run: PyTree = None) -> None:
        """An epoch has ended, and `run` is all that it takes to go on."""

    def through(
        self, outward: Callable[[Array], Array], steps: Array | int = 0, passes: Scalar = 0
    ) -> "Observer":
        """For a run in other parameters, from which `outward` gives θ, after so much work."""
        is_idle = type(self) is Observer
        return self if is_idle else _Through(self, outward, steps, passes, self.pauses)


@dataclass(eq=False)
class _Through(Observer):
    observer: Observer
    outward: Callable[[Array], Array]
    steps: Array | int
    passes: Scalar
    pauses: bool

    def update(self, now: Moment, rows: Scalar | None) -> None:
        counts = self.steps + now.steps, self.passes + now.passes
        self.observer.update(Moment(self.outward(now.theta), *counts, now.residual), rows)


class Progress(Observer):
    """Keeps the last iterate, and shows a bar: unasked, only to a person who is kept waiting."""

    def __init__(self, progress: bool | None = False) -> None:
        if progress not in (True, False, None):
            raise TypeError(f"`progress` must be True, False or None, not {progress!r}.")
        self.last: Moment | None = None
        self._shown = progress or (progress is None and _interactive() and not jax.process_index())
        self._began = time.monotonic()
        self._due = self._began + (0 if progress else PATIENCE)
        self._bar: Any = None
        self._passes = self._rows = 0.0
        # A stream reports each piece, so there the bar moves within a pass.
        self._position: int | None = None
        self._length: int | None = None
        self._listening = contextlib.ExitStack()
        if self._shown:
            self._listening.callback(on_read.reset, on_read.set(self._read))
        if self._shown and progress is None:
            waiting = _compile_listeners()
            waiting.append(self._wait)
            self._listening.callback(waiting.remove, self._wait)

    def update(self, now: Moment, rows: Scalar | None) -> None:
        self.last = now
        if self._shown:
            if self._position is None:
                self._passes, self._rows = float(now.passes), float(now.passes) * float(rows or 0)
            self._draw_if_due()

    def close(self) -> None:
        self._listening.close()
        if self._bar is not None:
            self._draw()
            self._bar.close()
            self._bar = None

    def _wait(self, event: str, duration_secs: float, **_: object) -> None:
        """Time spent compiling is no sign of a long run."""
        if self._bar is None and event.endswith(_COMPILING):
            self._due += duration_secs

    def _read(self, position: int, length: int | None) -> None:
        if self._position is None or position <= self._position:
            self._passes, self._position = self._passes + 1, 0
        self._rows += position - self._position
        self._position, self._length = position, length
        self._draw_if_due()

    def _draw_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self._draw()

    def _draw(self) -> None:
        bar = self._bar = _new_bar() if self._bar is None else self._bar
        now = time.monotonic()
        self._due, elapsed = now + _REDRAW, max(now - self._began, 1e-3)
        parts = [f"pass {self._passes:,.0f}"]
        if self._position and not self._length:
            parts.append(f"row {self._position:,}")
        if self._rows:
            parts.append(f"{bar.format_sizeof(self._rows / elapsed)} rows/s")
        if self.last and math.isfinite(self.last.residual):
            parts.append(f"residual {float(self.last.residual):.2g}")
        bar.bar_format = "{desc} |{bar}| {percentage:3.0f}%" if self._length else "{desc}"
        bar.n = (self._position or 0) / self._length if self._length else 1
        bar.set_description_str(", ".join([*parts, bar.format_interval(elapsed)]))


class Limits(NamedTuple):
    tol: Scalar | None = None  # None for the method's default, as is `max_steps`
    max_steps: Array | int | None = None
    observer: Observer = Observer()

    def spending(self, steps: Array | int) -> "Limits":
        return self if self.max_steps is None else self._replace(max_steps=self.max_steps - steps)


def is_repeated_ctrl_c() -> bool:
    """`Interrupted` is an `Exception` too, so a loop of fits may have swallowed the one before."""
    ctrl_c_times.append(time.monotonic())
    return len(ctrl_c_times) == 2 and ctrl_c_times[1] - ctrl_c_times[0] < _INSISTING


@functools.cache
def _compile_listeners() -> list[Callable[[str, float], None]]:
    """One listener passes JAX's events on, since before 0.8 none can be taken off again."""
    listeners: list[Callable[[str, float], None]] = []

    def tell(event: str, duration_secs: float, **_: object) -> None:
        for listener in listeners:
            listener(event, duration_secs)

    jax.monitoring.register_event_duration_secs_listener(tell)
    return listeners


def _interactive() -> bool:
    return "ipykernel.zmqshell" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


def _new_bar() -> Any:
    with warnings.catch_warnings():
        # A notebook without ipywidgets gets a bar made of text, which needs no warning.
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # or tqdm leaves a thread running

    return Bar(total=1, bar_format="{desc}")
