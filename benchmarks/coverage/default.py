"""How often `estimate`'s default 95% interval covers, on small, unbalanced and clustered designs.

Each design draws a data set, and gives the arguments of `estimate`. The parameter that is followed
is the coefficient of X's first column, whose true value is 0. Only the rows differ between
draws, so most designs run under `jit`.
"""

import functools
from collections.abc import Callable

import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.special import expit, ndtr

import jaxroot
from benchmarks.coverage import compiled, covering, simulations
from jaxroot import Absorbed, Grouped, models

LS, WITHIN = models.least_squares(intercept=True), models.least_squares()
LOGISTIC, POISSON = models.logistic(intercept=True), models.poisson(intercept=True)
SEED = 7919
UNEVEN = np.repeat(np.arange(12), [3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 32, 60])


def design(rng: np.random.Generator, first: np.ndarray) -> np.ndarray:
    return np.column_stack([first, rng.normal(size=len(first))])


def shared(rng: np.random.Generator, ids: np.ndarray, share: float = 0.2) -> np.ndarray:
    """Standard normal noise, of whose variance a `share` is common to each cluster."""
    own = rng.normal(size=len(ids))
    return share**0.5 * rng.normal(size=ids.max() + 1)[ids] + (1 - share) ** 0.5 * own


def skewed(rng, model=LS, n=40, power=0.0):
    X = design(rng, rng.lognormal(size=n))
    return model, (X, X[:, 0] ** power * rng.normal(size=n)), {}


def few_treated(rng, model=LS, n=200, treated=5):
    X = design(rng, np.arange(n) < treated)
    y = rng.poisson(np.exp(1.5 + X[:, 1] / 2)) if model is POISSON else rng.normal(size=n)
    return model, (X, y), {}


def many_columns(rng):
    X = rng.normal(size=(60, 25))
    return LS, (X, rng.normal(size=60) * (1 + np.abs(X[:, 0])) ** 0.5), {}


def weighted(rng):
    X = rng.normal(size=(80, 2))
    return LS, (X, rng.normal(size=80)), {"weights": np.random.default_rng(0).lognormal(size=80)}


def far_quantile(rng, tau, n, d):
    """Exponential noise, whose tail few rows show."""
    X = rng.normal(size=(n, d - 1))
    return models.quantile(tau, intercept=True), (X, rng.exponential(size=n)), {}


def small(rng, model, outcome, n=50):
    X = design(rng, rng.gamma(2, size=n) / 2)
    return model, (X, *outcome(rng, X[:, 1] / 2)), {}


def survival(rng, eta, uniform=None):
    uniform = rng.random(len(eta)) if uniform is None else uniform
    death, last_seen = -np.log(uniform) / np.exp(eta), rng.exponential(3, len(eta))
    return np.minimum(death, last_seen), death <= last_seen


def binomial_table(rng):
    X, trials = np.array([[0, 0], [1, 0], [0, 1], [1, 1.0]]), np.array([200, 150, 80, 300])
    share = rng.binomial(trials, expit(X[:, 1] - 1.5)) / trials
    return models.glm("binomial", intercept=True), (X, share), {"weights": trials}


def clustered(rng, model=LS, ids=UNEVEN, treated=(1, 4, 7, 10)):
    X, noise = design(rng, np.isin(ids, treated)), shared(rng, ids)
    if model is POISSON:
        y = [rng.poisson(np.exp(noise / 2))]
    elif model is LS or model is LOGISTIC:
        y = [noise if model is LS else noise > 0]
    else:
        y = survival(rng, 0 * noise, ndtr(noise))
    return model, (X, *y), {"clusters": ids}


def grouped(rng, family, correlation, groups):
    ids = np.repeat(np.arange(groups), 4 + np.arange(groups) % 5 * 2)
    X, noise = design(rng, ids % 2), shared(rng, ids)
    model = models.gee(family, correlation=correlation, intercept=True)
    return model, (X, noise if family == "gaussian" else 1.0 * (noise > 0)), {"grouped": ids}


def matched(rng):
    ids, cases = np.divmod(np.arange(120), 3)
    X = design(rng, rng.lognormal(size=120))
    return models.conditional_logistic(), (X, 1.0 * (cases == 0)), {"grouped": ids}


def two_rows_a_level(rng):
    X = design(rng, rng.normal(size=60))
    return WITHIN, (X, rng.normal(size=60)), {"absorbed": np.arange(60) // 2}


def crossed(rng):
    effects = np.arange(150) // 3, np.random.default_rng(0).integers(30, size=150)
    X = design(rng, rng.lognormal(size=150))
    return WITHIN, (X, rng.normal(size=150)), {"absorbed": effects}


def states(rng, model=WITHIN, count=50, treated=4):
    state, year = np.divmod(np.arange(8 * count), 8)
    X = design(rng, (state < treated) & (year >= 4))
    walk = rng.normal(size=(count, 8)).cumsum(axis=1).ravel()
    y = walk if model is WITHIN else rng.poisson(6 * expit(walk / 2))
    return model, (X, y), {"absorbed": (state, year), "clusters": state}


def two_way(rng):
    firm, year = np.divmod(np.arange(300), 15)
    x, y = (shared(rng, firm, 0.5) + shared(rng, year, 0.5) for _ in range(2))
    return LS, (design(rng, x), y), {"clusters": (firm, year), "repair": True}


def series(rng):
    x, y = (np.convolve(rng.normal(size=110), 0.4 ** np.arange(11), "valid") for _ in range(2))
    return LS, (design(rng, x), y), {"lags": "auto"}


def instrumented(rng, f, instruments=1, ids=None):
    """The first-stage F is about `f`, and the two stages' noises have a correlation of 0.9."""
    n, options = 200, {} if ids is None else {"clusters": ids}
    u, v, *Z = (shared(rng, np.arange(n) if ids is None else ids) for _ in range(2 + instruments))
    X = design(rng, sum(Z) * ((f - 1) / n) ** 0.5 + 0.9 * u + 0.19**0.5 * v)
    model = models.two_stage_least_squares(intercept=True)
    return model, (X, u, np.column_stack([*Z, X[:, 1]])), options


def two_instrumented(rng, f):
    """Two endogenous columns, each with an instrument whose F is about `f`."""
    n = 200
    u, V, Z = rng.normal(size=n), rng.normal(size=(n, 2)), rng.normal(size=(n, 2))
    X = Z * ((f - 1) / n) ** 0.5 + 0.7 * u[:, None] + 0.51**0.5 * V
    return models.two_stage_least_squares(intercept=True), (X, u, Z), {}


def of(function: Callable, *args, **options) -> Callable:
    return lambda rng: function(rng, *args, **options)


def normal(rng, eta):
    return eta + rng.normal(size=len(eta))


DESIGNS = {
    "least squares, 40 rows, lognormal x": skewed,
    "the same, variance rising with x": of(skewed, power=0.25),
    "least squares, 5 treated rows of 200": few_treated,
    "least squares, 60 rows, 25 columns": many_columns,
    "least squares, 80 rows, lognormal weights": weighted,
    "Poisson, 6 treated rows of 100": of(few_treated, POISSON, 100, 6),
    "logistic, 50 rows": of(small, LOGISTIC, lambda rng, eta: [rng.logistic(size=50) < eta]),
    "gamma, 50 rows": of(
        small,
        models.glm("gamma", "log", intercept=True),
        lambda rng, eta: [rng.gamma(3, np.exp(eta))],
    ),
    "Huber, 50 rows": of(small, models.huber(intercept=True), lambda *x: [normal(*x)]),
    "tobit, 50 rows": of(
        small, models.tobit(lower=0, intercept=True), lambda *x: [np.maximum(normal(*x) + 0.5, 0)]
    ),
    "median, 50 rows": of(small, models.quantile(intercept=True), lambda *x: [normal(*x)]),
    "quantile 0.9, a long tail, 200 rows": of(far_quantile, 0.9, 200, 3),
    "quantile 0.95, a long tail, 300 rows, 8 columns": of(far_quantile, 0.95, 300, 8),
    "quantile 0.9, 200 rows": of(
        small, models.quantile(0.9, intercept=True), lambda *x: [normal(*x)], 200
    ),
    "Cox, 50 rows": of(small, models.cox(), survival),
    "binomial, a table of 4 rows": binomial_table,
    "least squares, 12 uneven clusters, 4 treated": clustered,
    "logistic, the same": of(clustered, LOGISTIC),
    "Poisson, the same": of(clustered, POISSON),
    "Cox, the same": of(clustered, models.cox()),
    "GEE, independence, 6 groups": of(grouped, "gaussian", "independence", 6),
    "GEE, binomial, exchangeable, 16 groups": of(grouped, "binomial", "exchangeable", 16),
    "conditional logistic, 40 sets": matched,
    "absorbed, 30 levels of 2 rows": two_rows_a_level,
    "absorbed, 50 × 30 crossed levels, 150 rows": crossed,
    "two-way effects, 4 treated states of 50": states,
    "Poisson, two-way effects, 4 treated states of 20": of(states, models.poisson(), 20),
    "20 × 15 clusters": two_way,
    "100 periods, automatic lags": series,
    "one instrument, F near 2": of(instrumented, 2),
    "five instruments, F near 3": of(instrumented, 3, 5),
    "one instrument, F near 10, 20 clusters": of(instrumented, 10, 1, np.arange(200) // 10),
    "two instruments for two columns, F near 3": of(two_instrumented, 3),
}


def interval(model, rows, absorbed=None, grouped=None, **options) -> list:
    data = rows if grouped is None else Grouped(rows, grouped)
    fit = jaxroot.estimate(model, data if absorbed is None else Absorbed(data, absorbed), **options)
    place = next(i for i, name in enumerate(fit.names) if name.endswith("x[0]"))
    return [ravel_pytree(end)[0][place] for end in fit.interval()]


def is_traced(name: str) -> bool:
    """The score test and the reading of weights as trials look at the data, so are not traced."""
    return "instrument" not in name and "table" not in name


def measure(name: str, replications: int) -> dict:
    draws = map(DESIGNS[name], [np.random.default_rng(SEED)] * (replications + 1))
    model, _, options = next(draws)
    fit = functools.partial(interval, model, **options)
    fit = compiled(fit, replications) if is_traced(name) else fit
    return covering([fit(rows) for _, rows, _ in draws], 0)


DEFAULT = simulations(
    __name__, "default_coverage", "The default 95% interval of `estimate`, for a slope that is 0."
)
for name in DESIGNS:
    DEFAULT.add(name, functools.partial(measure, name), (2000 if is_traced(name) else 500,))
