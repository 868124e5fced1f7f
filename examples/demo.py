"""Doctor visits in the RAND Health Insurance Experiment: from a DataFrame to its tables.

The data (Cameron and Trivedi's extract of the RAND study, public domain) ships with statsmodels.
"""

import jax
import jax.numpy as jnp
import numpy as np
from statsmodels.datasets import randhie

import jaxroot

jax.config.update("jax_enable_x64", True)


frame = randhie.load_pandas().data.rename(columns={"mdvis": "visits", "disea": "diseases"})
frame["coinsurance"] = np.expm1(frame.lncoins).round().astype(int)
frame["health"] = np.select(
    [frame.hlthg == 1, frame.hlthf == 1, frame.hlthp == 1], ["good", "fair", "poor"], "excellent"
)
formula = "visits ~ C(coinsurance) + health + diseases + I(diseases**2)"

visits = jaxroot.estimate(jaxroot.models.poisson(), frame, formula=formula)
print(visits, "The average effect on visits in a year:", sep="\n\n")
print(visits.margins(), end="\n\n")
print("Visits in good health with 10 diseases, on free care and when paying 95%:")
plans = {"coinsurance": [0, 95], "health": "good", "diseases": 10}
print(visits.predict(plans, level=0.95), end="\n\n")


def H(row, theta):
    x, visits = row
    return (visits - jnp.exp(x @ theta)) * x


print("A hand-written equation gives the same:")
by_hand = jaxroot.estimate(H, frame, formula=formula)
print(jaxroot.table({"built in": visits, "by hand": by_hand}), end="\n\n")

data = frame[["lncoins", "idp", "physlm", "diseases"]].assign(intercept=1.0), frame.visits
n, d = data[0].shape
start = np.zeros(d)
fit = jaxroot.solve(H, data, start)
inference = jaxroot.sandwich(H, data, fit)

print("On arrays: the plain recursion θ ← θ + μ·H, near the root of a smaller model:")
plain = jaxroot.stability(H, data, fit)
print(plain, end="\n\n")

Q = -np.linalg.inv(plain.jacobian)
recursions = {
    "all rows, Q = I, half the largest step": (jaxroot.FixedPoint(plain.max_step / 2), 1),
    "all rows, Q = −A⁻¹": (jaxroot.FixedPoint(1.0, Q), 1),
    "one row at a time, Q = −A⁻¹": (jaxroot.SGD(1 / n, Q=Q), n),
    "summed blocks of 30, Q = −A⁻¹": (
        jaxroot.SGD(1 / n, Q=Q, batch_size=30, reduction="sum"),
        n // 30,
    ),
}
passes = [1, 2, 5, 10, 20]
print("How the recursions compare: the largest error, in standard errors, after so many passes")
print(f"{'':40}" + "".join(f"{count:>10}" for count in passes))
for name, (method, updates) in recursions.items():
    path = jaxroot.iterate(H, data, start, method, passes[-1] * updates, every=updates)
    errors = np.abs((path.theta - fit.theta) / inference.stderr).max(axis=1)
    print(f"{name:40}" + "".join(f"{errors[count - 1]:>10.2g}" for count in passes))
print(f"\nLeft to itself, solve chose {fit.method} and was done in {fit.passes:.3g} passes.")
