"""How often a 5% test rejects a true hypothesis, with ten clusters of which three are treated."""

from functools import partial

import numpy as np

import jaxroot
from benchmarks.coverage import simulations

SIZES = np.array([10, 15, 20, 25, 30, 35, 40, 50, 75, 100])
IDS = np.repeat(np.arange(len(SIZES)), SIZES)
TREATED = np.isin(IDS, [1, 4, 8])


def draw(rng: np.random.Generator, binary: bool) -> tuple[np.ndarray, np.ndarray]:
    """The treatment does nothing, and a fifth of the noise's variance is shared in a cluster."""
    x, noise = rng.normal(size=(2, len(IDS)))
    y = x / 2 + noise + rng.normal(size=len(SIZES))[IDS] / 2
    return np.column_stack([TREATED, x]), 1.0 * (y > 0) if binary else y


def pvalues(model, data, seed: int) -> dict[str, float]:
    given = model, data, jaxroot.solve(model, data)
    results = {
        c: jaxroot.sandwich(*given, correction=c, clusters=IDS) for c in ("HC1", "CR2", "CR3")
    }
    for weights in ("rademacher", "webb"):
        results[weights] = jaxroot.bootstrap(*given, clusters=IDS, wild=weights, key=seed)
    return {name: float(result.wald("x[0] = 0").pvalue) for name, result in results.items()}


def measure(is_binary: bool, replications: int) -> dict:
    rng = np.random.default_rng(0)
    draws = [draw(rng, is_binary) for _ in range(replications * (1 + is_binary))]
    model = (jaxroot.models.logistic if is_binary else jaxroot.models.least_squares)(intercept=True)
    # The two models take different data sets from one stream of random numbers.
    found = [pvalues(model, data, seed) for seed, data in enumerate(draws[-replications:])]
    return {f"{name} %": 100 * np.mean([p[name] <= 0.05 for p in found]) for name in found[0]}


FEW = simulations(
    __name__,
    "few_clusters",
    """How often a 5% test rejects a true hypothesis, with ten clusters of 10 to 100 rows, of which
    three are treated.""",
    drawn=None,
)
FEW.add("least squares", partial(measure, False), (1000,))
FEW.add("logistic", partial(measure, True), (1000,))
