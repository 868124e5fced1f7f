"""Following a long run from outside: a progress bar, and the last iterate in case it is cut off."""

from typing import Any, NamedTuple


class Watch:
    def __init__(self, progress: bool | None = False) -> None:
        self.last: tuple[Any, Any, Any, Any] | None = None

    def update(self, theta: Any, steps: Any, passes: Any, residual: Any, rows: Any) -> None:
        """Called from Python between stretches of work. `rows` is the number in one pass."""
        self.last = theta, steps, passes, residual

    def close(self) -> None:
        pass


class Limits(NamedTuple):
    tol: Any  # None for the method's default, as is `max_steps`
    max_steps: Any
    watch: Watch
