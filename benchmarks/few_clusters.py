"""How often a 5% test rejects a true hypothesis, with ten clusters of which three are treated."""

import numpy as np

import jaxroot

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


def run(quick: bool) -> list[dict]:
    rng, replications, rows = np.random.default_rng(0), 20 if quick else 1000, []
    for name in ("least_squares", "logistic"):
        model = getattr(jaxroot.models, name)(intercept=True)
        found = [pvalues(model, draw(rng, name == "logistic"), i) for i in range(replications)]
        sizes = {f"{k} %": float(100 * np.mean([p[k] <= 0.05 for p in found])) for k in found[0]}
        rows.append({"model": name, "replications": replications} | sizes)
    return rows
