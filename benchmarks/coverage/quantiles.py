"""The spread of a quantile regression's z statistics, which should be 1, as noise varies with x."""

from functools import partial

import numpy as np
from scipy.special import ndtri

import jaxroot
from benchmarks.coverage import compiled, simulations

ROWS = 2000
# How x is drawn, and the power of it that the noise is proportional to.
DESIGNS = {
    "even noise": (lambda rng, n: rng.uniform(0, 2, n), 0),
    "x uniform on (0.5, 3)": (lambda rng, n: rng.uniform(0.5, 3, n), 1),
    "x lognormal": (lambda rng, n: rng.lognormal(size=n), 1),
    "x uniform on (0, 2)": (lambda rng, n: rng.uniform(0, 2, n), 1),
}


def data_sets(name: str, replications: int) -> list[tuple]:
    """The designs take turns at one stream of random numbers."""
    rng, found = np.random.default_rng(0), {}
    for design, (draw, power) in DESIGNS.items():
        draws = (draw(rng, ROWS) for _ in range(replications))
        found[design] = [(np.c_[x**0, x], x**power * rng.normal(size=ROWS)) for x in draws]
    return found[name]


def measure(name: str, tau: float, replications: int) -> dict:
    def fit(data):
        found = jaxroot.estimate(jaxroot.models.quantile(tau), data)
        return found.theta, found.stderr

    fits = np.array([*map(compiled(fit, replications), data_sets(name, replications))])
    z = (fits[:, 0] - ndtri(tau) * np.eye(2)[DESIGNS[name][1]]) / fits[:, 1]
    columns = "Intercept's spread", "Slope's spread", "Intercept covered %", "Slope covered %"
    return dict(zip(columns, [*z.std(axis=0), *100 * np.mean(abs(z) < 1.96, axis=0)], strict=True))


QUANTILES = simulations(
    __name__,
    "quantile_errors",
    "The spread of z statistics, which should be 1, on 2,000 rows.",
    drawn=None,
)
for tau in (0.5, 0.9):
    for name in DESIGNS:
        QUANTILES.add(f"quantile {tau}, {name}", partial(measure, name, tau), (500,))
