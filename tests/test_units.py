"""Shifting or rescaling a variable changes a fit in the obvious way, or is refused."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxroot import models, sandwich, solve


def by_hand(row, theta):
    x, y = row
    return (y - theta[0] - x @ theta[1:]) * jnp.append(1, x)


# Each H, its outcome, and whether θ follows the units of that outcome.
CASES = {
    "least squares": (models.least_squares(intercept=True), "level", True),
    "two stage": (models.two_stage_least_squares(intercept=True), "level", True),
    "by hand": (by_hand, "level", True),
    "huber": (models.huber(scale=1.0, intercept=True), "level", False),
    "logistic": (models.logistic(intercept=True), "label", False),
    "poisson": (models.poisson(intercept=True), "count", False),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "reach"), [(np.float64, 9), (np.float32, 3)])
def test_other_units_give_the_same_fit(name, dtype, reach):
    (H, outcome, follows), rng = CASES[name], np.random.default_rng(0)

    def draw(*shape):  # on a grid, so that the changes below lose no digit of the data
        return np.round(16 * rng.normal(size=shape)) / 16

    Z = draw(200, 3)
    X = Z[:, :2] + Z[:, 1:] + draw(200, 2)
    level = X @ [0.5, -0.25] + draw(200)
    y = {"level": level, "label": level > 0, "count": rng.poisson(np.exp(level / 2))}[outcome]

    def fitted(X, y, Z):
        data = tuple(part.astype(dtype) for part in (X, y, Z)[: 2 + (name == "two stage")])
        fit = solve(H, data, np.zeros(3, dtype), throw=False)
        return sandwich(H, data, fit) if fit.ok else None

    base = fitted(X, y, Z)
    for part in ["X", *["y"] * follows, *["Z"] * (name == "two stage")]:
        for power in (reach / 3, 2 * reach / 3, reach):
            size = 2.0 ** np.floor(power * np.log2(10))
            for scale, shift in [(size, 0), (1 / size, 0), (1, size)]:
                data = {"X": X.copy(), "y": 1.0 * y, "Z": Z.copy()}
                column = data[part] if part == "y" else data[part][:, 0]
                column[:] = scale * column + shift
                if (found := fitted(**data)) is None:
                    assert shift > 100, "only a column far from zero may be refused"
                    continue
                theta, back = np.array(found.theta, float), np.eye(3)
                if part == "X":
                    back[:2, 1] = shift, scale
                elif part == "y":
                    theta[0], back = theta[0] - shift, back / scale
                # Undoing a shift cancels digits of the intercept, but not of the slopes.
                kept, case = slice(1 if shift else 0, None), f"{part} × {scale} + {shift}"
                errors = (back @ theta - base.theta) / base.stderr
                assert_allclose(errors[kept], 0, atol=1e-4 if reach == 9 else 1e-2, err_msg=case)
                cov = (back @ np.array(found.cov, float) @ back.T - base.cov) / base.stderr
                allowed = 0.03 if found.remarks else 2e-3
                assert_allclose((cov.T / base.stderr)[kept, kept], 0, atol=allowed, err_msg=case)
