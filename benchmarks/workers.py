"""Other processes: in one a first call is a first call, and a call that runs long can be ended."""

import contextlib
import io
import math
import multiprocessing
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import jax


class Absent(Exception):
    """A case needs a package or a file that this machine lacks."""


class Failed(Exception):
    """A call raised an error, or its process died."""


class OutOfTime(Failed):
    """A call was ended at its cap, or at the session's deadline."""


@dataclass
class Session:
    """What the cases of one table share."""

    is_inline: bool = False  # whether to make every call in this process, with no time limit
    deadline: float = math.inf  # by `time.monotonic`
    kept: dict[str | None, "Worker"] = field(default_factory=dict)

    def worker(self, platform: str | None = None) -> "Worker":
        """One that lasts until the table is done."""
        return self.kept.setdefault(platform, Worker(self, platform))


class Worker:
    """Calls functions in a process of its own. After a call fails, it starts another."""

    def __init__(self, session: Session, platform: str | None = None) -> None:
        self.session, self.platform, self.process = session, platform, None

    def __call__(self, function: Callable, *args: object, cap: float = math.inf) -> Any:
        return self.submit(function, *args, cap=cap)()

    def submit(self, function: Callable, *args: object, cap: float = math.inf) -> Callable:
        """Begin a call that may take `cap` seconds. The function returned waits for its result."""
        if self.session.is_inline:
            return lambda: _unwrapped(_attempt(function, args))
        deadline = min(self.session.deadline, time.monotonic() + cap)
        if time.monotonic() >= deadline:
            raise OutOfTime("out of time")
        if self.process is None:
            spawn = multiprocessing.get_context("spawn")
            self.pipe, far_end = spawn.Pipe()
            self.process = spawn.Process(target=serve, args=(far_end, self.platform))
            self.process.start()
            far_end.close()
        self.pipe.send((function, args))
        return lambda: _unwrapped(self._reply(deadline))

    def _reply(self, deadline: float) -> object:
        try:
            is_ready = self.pipe.poll(None if deadline == math.inf else deadline - time.monotonic())
            reply = self.pipe.recv() if is_ready else OutOfTime("out of time")
        except (EOFError, ConnectionError):
            reply = Failed("the process died")
        if isinstance(reply, Failed):  # an error on a card can spoil every later call
            self.close()
        return reply

    def close(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.pipe.close()
            self.process = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(pipe: Connection, platform: str | None) -> None:
    if platform:
        jax.config.update("jax_platforms", platform)
    while True:
        pipe.send(_attempt(*pipe.recv()))


def _attempt(function: Callable, args: tuple) -> object:
    """The result, or else an error of a kind that can be sent between processes."""
    try:
        # Peers warn of loose tolerances, and on a terminal a progress bar would be timed too.
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            return function(*args)
    except Absent as error:
        return error
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name
        if missing and not missing.startswith(("jaxroot", "benchmarks")):
            return Absent(f"{missing} is not installed")
        traceback.print_exc()
        return Failed(f"{type(error).__name__}: {error}".splitlines()[0][:200])


def _unwrapped(reply: object) -> Any:
    if isinstance(reply, Exception):
        raise reply
    return reply


def peak_megabytes() -> int | None:
    """Of this process, on Linux. Unlike `ru_maxrss`, it does not start from the parent's peak."""
    status = Path("/proc/self/status")
    _, found, rest = (status.read_text() if status.exists() else "").partition("VmHWM:")
    return round(int(rest.split()[0]) * 1024 / 1e6) if found else None
