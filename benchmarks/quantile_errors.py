"""The spread of a quantile regression's z statistics, which should be 1, as noise varies with x."""

import jax
import numpy as np
from scipy.special import ndtri

import jaxroot

# How x is drawn, and the power of it that the noise is proportional to.
DESIGNS = {
    "even noise": (lambda rng, n: rng.uniform(0, 2, n), 0),
    "x uniform on (0.5, 3)": (lambda rng, n: rng.uniform(0.5, 3, n), 1),
    "x lognormal": (lambda rng, n: rng.lognormal(size=n), 1),
    "x uniform on (0, 2)": (lambda rng, n: rng.uniform(0, 2, n), 1),
}


def measure(tau: float, n: int, replications: int) -> list[dict]:
    @jax.jit
    def fit(x, y):
        found = jaxroot.estimate(jaxroot.models.quantile(tau), (jax.numpy.c_[x**0, x], y))
        return found.theta, found.stderr

    rng, rows = np.random.default_rng(0), []
    for name, (draw, power) in DESIGNS.items():
        draws = (draw(rng, n) for _ in range(replications))
        fits = np.array([fit(x, x**power * rng.normal(size=n)) for x in draws])
        z = (fits[:, 0] - ndtri(tau) * np.eye(2)[power]) / fits[:, 1]
        spread, covered = z.std(axis=0), 100 * np.mean(abs(z) < 1.96, axis=0)
        keys = "intercept's spread", "slope's spread", "intercept covered %", "slope covered %"
        figures = dict(zip(keys, map(float, [*spread, *covered]), strict=True))
        rows.append({"design": name, "tau": tau, "rows": n} | figures)
    return rows


def run(quick: bool) -> list[dict]:
    return measure(0.5, 200, 5) if quick else measure(0.5, 2000, 500) + measure(0.9, 2000, 500)
