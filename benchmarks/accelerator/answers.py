"""Every kind of job on the accelerator, from NumPy's arrays and from JAX's, against the CPU."""

import functools
import time
from collections.abc import Callable
from types import SimpleNamespace

import jax
import numpy as np

import jaxroot
from benchmarks.problems import clicks, logistic_H, with_errors
from benchmarks.tables import Case, Table
from benchmarks.workers import Session
from jaxroot import SGD, bootstrap, estimate, lasso_path, models, sandwich, solve

CAP = 60  # seconds for one call, so that one that hangs does not take the whole budget
ROUNDING = 1e-3  # sums in float32 depend on their order, and so does where a solver stops
CHANCE = 0.2  # random resamples need not be the same on another device
LOGISTIC, LINEAR = models.logistic(), models.least_squares()


@functools.lru_cache(1)
def study(n: int, d: int) -> dict[str, np.ndarray]:
    """Covariates, and an outcome of each kind."""
    rng = np.random.default_rng(0)
    X, root = rng.standard_normal((n, d), "f4"), np.linspace(1, 0, d) / d**0.5
    eta, wide = X @ root, rng.standard_normal((n // 64, 32 * d), "f4")
    death = rng.exponential(np.exp(-eta))
    numbers = {
        "X": X,
        "binary": rng.logistic(size=n) < eta,
        "real": eta + rng.normal(size=n),
        "count": rng.poisson(np.exp(eta / 2)),
        "time": np.minimum(death, 2),
        "event": death < 2,
        "wide": wide,
        "wide_real": wide[:, :5].sum(axis=1) + rng.normal(size=len(wide)),
    }
    grade = np.digitize(numbers["real"], [-1, 0, 1]).astype("i4")
    return {name: x.astype("f4") for name, x in numbers.items()} | {"grade": grade}


def placed(put: Callable, n: int, d: int) -> SimpleNamespace:
    """Ids stay on the host, where users have them."""
    s = SimpleNamespace(**jax.tree.map(put, study(n, d)), put=put, n=n, d=d)
    s.data, s.start, s.row = (s.X, s.binary), np.zeros(d, "f4"), np.arange(n)
    s.firm = np.random.default_rng(1).integers(n // 100, size=n)
    s.state = s.firm % 50
    return s


def errors(function: Callable, s: SimpleNamespace, **options) -> jax.Array:
    return function(LOGISTIC, s.data, solve(LOGISTIC, s.data), **options).stderr


def by_formula(s: SimpleNamespace) -> tuple:
    columns = {f"x{j}": s.X[:, j] for j in range(s.d)}
    table = columns | {"y": s.binary}
    return estimate(LOGISTIC, table, formula="y ~ " + " + ".join(columns)), table


def predictions(s: SimpleNamespace) -> np.ndarray:
    fit, table = by_formula(s)
    return fit.predict(table)


def sparse(s: SimpleNamespace) -> jax.Array:
    X, y = clicks(s.n, s.n)
    return solve(models.logistic(1e-4), (X.astype("f4"), s.put(y.astype("f4")))).theta


def stream(s: SimpleNamespace) -> jax.Array:
    size = s.n // 8
    batches = [tuple(part[i : i + size] for part in s.data) for i in range(0, s.n, size)]
    return solve(LOGISTIC, jaxroot.Stream(lambda: iter(batches))).theta


def moments(row: tuple, theta: jax.Array) -> jax.Array:
    """The last column has no effect, so it gives one moment to spare."""
    x, y = row
    return (y - jax.nn.sigmoid(x[:-1] @ theta)) * x


def absorbed(model, y: jax.Array, s: SimpleNamespace) -> jaxroot.Inference:
    data = jaxroot.Absorbed((s.X, y), {"firm": s.firm, "year": s.row % 20})
    return with_errors(model, data, clusters=s.firm)


def gee(s: SimpleNamespace) -> jaxroot.Inference:
    return with_errors(models.gee("binomial"), jaxroot.Grouped(s.data, s.row // 4))


def stochastic(method) -> Callable:
    return lambda s: solve(LOGISTIC, s.data, None, method).theta


def path(model, data: tuple, **options) -> list:
    found = lasso_path(model, data, 10, **options)
    return [found.thetas.toarray(), *[found.loss] * ("folds" in options)]


def largest_step(s: SimpleNamespace) -> jax.Array:
    return jaxroot.stability(LOGISTIC, s.data, solve(LOGISTIC, s.data)).max_sgd_step()


jitted = jax.jit(lambda data: with_errors(LOGISTIC, data).stderr)

JOBS = {
    "logistic": lambda s: solve(LOGISTIC, s.data).theta,
    "logistic with errors": lambda s: with_errors(LOGISTIC, s.data),
    "own H": lambda s: solve(logistic_H, s.data, s.start).theta,
    "least squares": lambda s: solve(LINEAR, (s.X, s.real)).theta,
    "HC0 at a given θ": lambda s: sandwich(LOGISTIC, s.data, solve(LOGISTIC, s.data).theta),
    "HC3": lambda s: errors(sandwich, s, correction="HC3"),
    "clusters": lambda s: errors(sandwich, s, clusters=s.firm),
    "CR2": lambda s: errors(sandwich, s, clusters=s.state, correction="CR2"),
    "lags": lambda s: errors(sandwich, s, lags=10),
    "bootstrap by refits": lambda s: errors(bootstrap, s, draws=16).mean(),
    "bootstrap by multipliers": lambda s: errors(bootstrap, s, draws=200, refit=False).mean(),
    "bootstrap, wild": lambda s: errors(bootstrap, s, clusters=s.state, wild="webb"),
    "`estimate` on arrays": lambda s: estimate(LOGISTIC, s.data),
    "`estimate` by formula": lambda s: by_formula(s)[0],
    "a fit's predictions": predictions,
    "margins": lambda s: by_formula(s)[0].margins(),
    "a model's predictions": lambda s: LOGISTIC.predict_proba(s.start + 0.1, s.X),
    "quantile": lambda s: solve(models.quantile(), (s.X, s.real)).theta,
    "softmax": lambda s: solve(models.softmax(4), (s.X, s.grade)).theta,
    "sparse": sparse,
    "stream": stream,
    "SGD, one row a step": stochastic(SGD(1e-3, epochs=1)),
    "SGD in batches": stochastic(SGD(0.5, batch_size=1024, epochs=2)),
    "SGD, self-tuned": stochastic(SGD()),
    "`OnePass`": stochastic(jaxroot.OnePass()),
    "GMM": lambda s: jaxroot.gmm(moments, s.data, s.start[:-1]),
    "GEE": gee,
    "Cox": lambda s: with_errors(models.cox(), (s.X, s.time, s.event)),
    "absorbed least squares": lambda s: absorbed(LINEAR, s.real, s),
    "absorbed Poisson": lambda s: absorbed(models.poisson(), s.count, s),
    "lasso path": lambda s: path(LOGISTIC, s.data),
    "lasso path with folds": lambda s: path(LINEAR, (s.X, s.real), folds=5),
    "lasso path, wide": lambda s: path(LINEAR, (s.wide, s.wide_real), ratio=0.1),
    "stability": largest_step,
    "under `jit`": lambda s: jitted(s.data),
}


def answer(case: Case, on_device: bool) -> tuple[float, list[np.ndarray]]:
    """The seconds that a job takes, and the arrays that it finds."""
    job, s = case.build(), placed(jax.device_put if on_device else np.asarray, *case.size)
    began = time.perf_counter()
    found = job(s)
    found = [found.theta, found.stderr] if hasattr(found, "stderr") else found
    found = [np.asarray(part, float) for part in jax.tree.leaves(found)]
    return time.perf_counter() - began, found


def gap(found: list[np.ndarray], expected: list[np.ndarray]) -> float:
    pairs = zip(found, expected, strict=True)
    return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))


def against_the_cpu(case: Case, session: Session) -> dict:
    on_cpu = session.worker("cpu").submit(answer, case, False, cap=CAP)
    if session.is_inline:  # there is no accelerator to compare
        return {"CPU s": on_cpu()[0]}
    try:
        runs = [session.worker()(answer, case, put, cap=CAP) for put in (False, True, True)]
    finally:
        taken, expected = on_cpu()
    worst = float(np.max([gap(found, expected) for _, found in runs]))
    columns = "From NumPy s", "From JAX s", "Again s"
    figures = {"Gap": worst, "CPU s": taken}
    figures |= {column: seconds for column, (seconds, _) in zip(columns, runs, strict=True)}
    is_right = worst <= (CHANCE if case.name.startswith("bootstrap by") else ROUNDING)
    return figures if is_right else figures | {"Fault": "differs from the CPU"}


ANSWERS = Table(
    __name__,
    "accelerator_answers",
    """Each job runs in float32 on the CPU, and on the accelerator from NumPy's arrays and then
    twice from JAX's. "Gap" is the largest difference from the CPU's answer, as a share of its
    largest entry. The times include any compiling that earlier jobs have not done.""",
    against_the_cpu,
    quick=(2048, 5),
    x64=False,
    budget=300,
)
for name, job in JOBS.items():
    ANSWERS.add(name, lambda n, d, job=job: job, (2**17, 28))
