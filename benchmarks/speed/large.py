"""First fits with errors on large tables: formulas, Cox's model, GEE and absorbed effects."""

from functools import partial

import numpy as np

import jaxroot
from benchmarks.problems import panel, survival_times, with_errors
from benchmarks.racing import FIRST_CALLS, Peer, Race, close, fastest, first_call_timings, versus
from benchmarks.tables import Case, Table
from benchmarks.workers import Session
from jaxroot import models


def with_memory(case: Case, session: Session) -> dict:
    ours, theirs = first_call_timings(case, session)
    best = fastest(theirs)
    peaks = {"Peak MB": ours.megabytes, "Its MB": best and theirs[best].megabytes}
    return {"First call s": ours.seconds} | versus(ours, theirs) | peaks


LARGE = Table(
    __name__,
    "large",
    f"""{FIRST_CALLS} Peak memory is the whole process's, data included. The errors are robust, and
    are clustered for formulas and absorbed effects.""",
    with_memory,
)


def survey(has_factors: bool, n: int, d: int) -> tuple:
    """A frame, and a formula whose design has d columns. With factors, half of them are numbers."""
    import pandas as pd

    rng, numbers = np.random.default_rng(0), d // 2 if has_factors else d - 1
    frame = pd.DataFrame(rng.standard_normal((numbers, n)).T, copy=False).add_prefix("x")
    terms, eta = list(frame), frame.to_numpy() @ rng.standard_normal(numbers) / numbers**0.5
    if has_factors:
        regions = np.array([f"r{i:02}" for i in range(d - 3 - numbers)], object)
        frame["region"] = regions[rng.integers(len(regions), size=n)]
        frame["sex"] = np.array(["f", "m"], object)[rng.integers(2, size=n)]
        terms += ["region", "sex", "x0:sex", "I(x1 ** 2)"]
    frame["firm"] = rng.integers(2000, size=n)
    frame["y"] = 1.0 * (rng.logistic(size=n) < eta)
    return frame, "y ~ " + " + ".join(terms)


def by_formula(kind: str, has_factors: bool, n: int, d: int) -> Race:
    """From a DataFrame to a printed table."""

    def ours(frame, formula):
        model = getattr(models, kind)()
        fit = jaxroot.estimate(model, frame, formula=formula, clusters="firm", correction="HC1")
        fit.summary()
        return fit.to_frame()["stderr"].sort_index().to_numpy()

    def theirs(smf, frame, formula):
        model = (smf.logit if kind == "logistic" else smf.ols)(formula, frame)
        fit = model.fit(disp=0, cov_type="cluster", cov_kwds={"groups": frame["firm"]})
        str(fit.summary())
        return fit.bse.sort_index().to_numpy()

    peer = Peer("statsmodels", "statsmodels.formula.api", theirs)
    return Race(survey(has_factors, n, d), ours, [peer])


def cox(n: int, d: int) -> Race:
    """lifelines' robust errors take a time that grows with the square of the rows."""

    def by_statsmodels(sm, X, times, event):
        return sm.PHReg(times, X, event, ties="efron").fit(groups=np.arange(n)).params

    def by_lifelines(lifelines, X, times, event):
        import pandas as pd

        frame = pd.DataFrame(X).add_prefix("x").assign(time=times, event=event)
        return lifelines.CoxPHFitter().fit(frame, "time", "event").params_.to_numpy()

    peers = [
        Peer("statsmodels", "statsmodels.api", by_statsmodels),
        Peer("lifelines, model-based errors only", "lifelines", by_lifelines),
    ]
    return Race(
        survival_times(n, d), lambda *data: with_errors(models.cox(), data), peers, close(1e-3)
    )


def gee(groups: int, d: int) -> Race:
    """Binary outcomes, which share an intercept within a group."""

    def ours(X, y, ids):
        return with_errors(models.gee("binomial"), jaxroot.Grouped((X, y), ids))

    def theirs(sm, X, y, ids):
        family, correlation = sm.families.Binomial(), sm.cov_struct.Exchangeable()
        return sm.GEE(y, X, ids, family=family, cov_struct=correlation).fit().params

    rng = np.random.default_rng(0)
    ids = np.repeat(np.arange(groups), rng.integers(2, 9, groups))
    X = np.column_stack([np.ones(len(ids)), rng.standard_normal((len(ids), d - 1))])
    eta = X @ rng.standard_normal(d) / d**0.5 + rng.standard_normal(groups)[ids]
    data = X, 1.0 * (rng.logistic(size=len(ids)) < eta), ids
    peer = Peer("statsmodels", "statsmodels.api", theirs)
    return Race(data, ours, [peer], lambda theta, exact: close(1e-3)(theta[:d], exact[:d]))


def absorbed(kind: str, few_movers: bool, n: int, d: int) -> Race:
    import pandas as pd

    def ours(frame):
        data = jaxroot.Absorbed((frame[columns], frame["y"]), frame[["worker", "firm"]])
        fit = with_errors(getattr(models, kind)(), data, clusters=frame["worker"], correction="HC1")
        return np.array([fit.theta, fit.stderr])

    def theirs(pyfixest, frame):
        function = pyfixest.fepois if kind == "poisson" else pyfixest.feols
        formula = f"y ~ {' + '.join(columns)} | worker + firm"
        fit = function(formula, frame, vcov={"CRV1": "worker"}, lean=True, copy_data=False)
        return np.array([fit.coef(), fit.se()])

    def agrees(found, exact):
        return np.abs((found - exact) / exact[1]).max() < 0.01

    (X, y, worker, firm), columns = panel(kind, n, d, few_movers), [f"x{j}" for j in range(d)]
    frame = pd.DataFrame(X, columns=columns, copy=False).assign(y=y, worker=worker, firm=firm)
    return Race((frame,), ours, [Peer("pyfixest", "pyfixest.estimation", theirs)], agrees)


FRAME, SMALL_FRAME, PANEL = (1_000_000, 40), (1000, 12), (1_000_000, 10)
LARGE.add("formula, logistic", partial(by_formula, "logistic", False), FRAME, quick=SMALL_FRAME)
LARGE.add(
    "formula, least squares with factors",
    partial(by_formula, "least_squares", True),
    FRAME,
    quick=SMALL_FRAME,
)
LARGE.add("Cox, 365 different times", cox, (100_000, 20))
LARGE.add("logistic GEE, groups of 2 to 8", gee, (25_000, 10), quick=(100, 5))
LARGE.add("workers and firms, least squares", partial(absorbed, "least_squares", False), PANEL)
LARGE.add("workers and firms, Poisson", partial(absorbed, "poisson", False), PANEL)
LARGE.add("few movers, least squares", partial(absorbed, "least_squares", True), (200_000, 10))
