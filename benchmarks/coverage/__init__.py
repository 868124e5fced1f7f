"""Simulations of how often intervals cover the truth. They are seeded, so any machine will do."""

from collections.abc import Callable

import jax
import numpy as np

from benchmarks.tables import Table

COVERAGE = "Coverage %", 93.5, 96.5


def simulations(module: str, name: str, method: str, drawn: tuple | None = COVERAGE) -> Table:
    """A table whose functions take the number of data sets. `--quick` runs only the first."""
    return Table(module, name, method, size="Data sets", quick=(4,), quick_cases=1, drawn=drawn)


def compiled(function: Callable, replications: int) -> Callable:
    """Under `jit`, if there are enough calls to repay compiling it."""
    return jax.jit(function) if replications > 20 else function


def simulate(interval: Callable, truth: object, replications: int, seed: int = 0) -> dict:
    """`interval(rng)` draws a data set, and gives the lower and upper ends for each parameter."""
    rng = np.random.default_rng(seed)
    return covering([interval(rng) for _ in range(replications)], truth)


def covering(ends: object, truth: object) -> dict:
    """A fit that fails gives NaN, which is no interval. Coverage is among the others."""
    lower, upper = np.reshape(ends, (len(ends), 2, -1)).transpose(1, 0, 2)
    given = ~(np.isnan(lower) | np.isnan(upper)).any(axis=1)
    each = 100 * ((lower < truth) & (truth < upper))[given].mean(axis=0)
    width = float(np.mean((upper - lower)[given]))
    return {
        "Coverage %": float(each.mean()),
        "Worst parameter %": float(each.min()) if len(each) > 1 else None,
        "By parameter": ", ".join(f"{share:.1f}" for share in each) if len(each) > 1 else None,
        "Mean width": width if np.isfinite(width) else None,
        "No interval": int(np.sum(~given)),
    }
