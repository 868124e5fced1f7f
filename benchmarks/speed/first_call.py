"""What a person waits for: a first fit in a fresh process, and then one on a tenth fewer rows."""

from functools import partial

import numpy as np

import jaxroot
from benchmarks import problems
from benchmarks.problems import as_low, logistic_H, logistic_loss, regression, with_errors
from benchmarks.racing import FIRST_CALLS, Peer, Race, first_call_timings, versus
from benchmarks.speed import by_hand
from benchmarks.speed.dense import by_sklearn
from benchmarks.speed.sparse import by_liblinear
from benchmarks.tables import Case, Table, shown
from benchmarks.workers import Session
from jaxroot import models

SKLEARN = "sklearn.linear_model"


def then_on_other_rows(case: Case, session: Session) -> dict:
    def later(call, peer):
        return None if peer else call(0.9).seconds

    ours, theirs = first_call_timings(case, session, later)
    return {"First call s": ours.seconds, "Other rows s": ours.later} | versus(ours, theirs)


def draw(rows: list[dict]):
    """Seconds for a first call, for a call on other rows, and for the fastest peer"""
    from matplotlib.figure import Figure

    rows = [row for row in reversed(rows) if "Its s" in row["figures"]]
    labels = [f"{row['case']}, {shown(row['size'])}".replace("`", "") for row in rows]
    figure = Figure(figsize=(8, 1 + 0.29 * len(rows)), layout="constrained")
    ax = figure.add_subplot(xscale="log")
    marks = {
        "First call s": ("jaxroot, first call", "C0o"),
        "Other rows s": ("jaxroot, then on other rows", "C0."),
        "Its s": ("the fastest peer", "C1x"),
    }
    for column, (name, mark) in marks.items():
        # A peer that was stopped is drawn at the cap.
        times = [float(str(row["figures"][column]).lstrip("> ")) for row in rows]
        ax.plot(times, labels, mark, label=name)
    ticks = [0.01, 0.1, 1, 10]
    ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    ax.grid(color="0.92")
    ax.set_xlabel("seconds, compilation included")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


FIRST_CALL = Table(
    __name__,
    "first_call",
    f"""{FIRST_CALLS} jaxroot has its default settings, and its second call has a tenth fewer rows.
    A peer counts if its answer is near jaxroot's, though it may be less exact.""",
    then_on_other_rows,
    pictures={"speed.png": draw},
)


def own_H(n: int, d: int) -> Race:
    def ours(*data):
        return with_errors(logistic_H, data, np.zeros(d)).stderr

    def theirs(sm, X, y):
        return sm.Logit(y, X).fit(disp=0, cov_type="HC0").bse

    return Race(
        regression("logistic", n, d), ours, [Peer("statsmodels", "statsmodels.api", theirs)]
    )


def logistic(n: int, d: int) -> Race:
    X, y = regression("logistic", n, d)
    theirs = partial(by_sklearn, "logistic", "newton-cholesky", tol=1e-4)
    peers, agrees = [Peer("`newton-cholesky`", SKLEARN, theirs)], problems.within(1e-2, X)
    return Race((X, y), lambda *data: jaxroot.solve(models.logistic(), data), peers, agrees)


def sparse(even: bool, n: int, d: int) -> Race:
    def by_lbfgs(linear_model, X, y):
        options = {"fit_intercept": False, "tol": 0.01 / n, "max_iter": 1000}
        return linear_model.LogisticRegression(**options).fit(X, y).coef_[0]

    X, y = problems.clicks(n, d, even=even)
    peers = [
        Peer("LIBLINEAR, dual", SKLEARN, partial(by_liblinear, True, tol=0.1)),
        Peer("LIBLINEAR, primal", SKLEARN, partial(by_liblinear, False, tol=1e-4)),
        Peer("`lbfgs`", SKLEARN, by_lbfgs),
    ]
    agrees = as_low(partial(logistic_loss, X, y, l2=1 / n), 1e-4)
    return Race((X, y), lambda *data: jaxroot.solve(models.logistic(1 / n), data), peers, agrees)


def sgd(n: int, d: int) -> Race:
    """A peer is near enough if it is about two standard errors away."""

    def ours(*data):
        return jaxroot.solve(models.logistic(), data, method=jaxroot.SGD())

    def theirs(linear_model, X, y, **options):
        return (
            linear_model.SGDClassifier("log_loss", fit_intercept=False, **options).fit(X, y).coef_
        )

    X, y = problems.standardised("logistic", n, d)
    tuned = {"learning_rate": "constant", "eta0": 3 / n**0.5, "average": True, "penalty": None}
    averaged = partial(theirs, max_iter=1, tol=None, random_state=0, **tuned)
    peers = [
        Peer("`SGDClassifier`, one averaged epoch at a tuned step", SKLEARN, averaged),
        Peer("`SGDClassifier`, defaults", SKLEARN, theirs),
    ]
    return Race((X, y), ours, peers, as_low(partial(logistic_loss, X, y), 4 * d / n))


FIRST_CALL.add("own H with errors", own_H, (3000, 12), (70_000, 25), (900_000, 33), (10**7, 10))
FIRST_CALL.add("logistic", logistic, (900_000, 33), (90_000, 400))
FIRST_CALL.add("median with errors", by_hand.median, (40_000, 12))
FIRST_CALL.add("sparse logistic", partial(sparse, False), (300_000, 800_000), quick=(1000, 3000))
FIRST_CALL.add(
    "sparse, even columns", partial(sparse, True), (150_000, 400_000), quick=(1000, 3000)
)
FIRST_CALL.add("`SGD()`, logistic", sgd, (300_000, 20), (120_000, 60))
FIRST_CALL.add("refits of a bootstrap", by_hand.bootstrap, (1000, 2000, 8), quick=(50, 1000, 5))
