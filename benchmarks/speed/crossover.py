"""Gradient descent, O(ndT), against the normal equations, O(nd² + d³), at equal accuracy."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxroot
from benchmarks.racing import seconds
from benchmarks.tables import Table, shown
from jaxroot import theory

KAPPAS = [1.001, 1.02, 1.2, 2, 4, 10, 30, 100]
METHOD = """Least squares on rows whose XᵀX/n has eigenvalues from 1 to κ. Gradient descent is told
its best step, and takes as many as bring the error in θ under 1e-6 of ‖θ‖ (1e-3 in float32). It and
the normal equations are each one jitted program of bare JAX. The checked solve is `solve` with
`NormalEquations`. A crossover is the number of gradient steps that take as long as the other
method."""


@partial(jax.jit, static_argnames="steps")
def descend(X: jax.Array, y: jax.Array, step: float, steps: int) -> jax.Array:
    def update(theta, _):
        return theta + step * ((y - X @ theta) @ X) / len(y), None

    return jax.lax.scan(update, jnp.zeros_like(X[0]), length=steps)[0]


@jax.jit
def factorise(X: jax.Array, y: jax.Array) -> jax.Array:
    return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(X.T @ X), y @ X)


def orthogonal(n: int, d: int) -> tuple[jax.Array, jax.Array]:
    """Columns with XᵀX/n = I, and noise that is orthogonal to them all."""
    Z = jnp.asarray(np.random.default_rng(0).standard_normal((n, d + 1), np.float32), float)
    Z = Z @ np.linalg.inv(np.linalg.cholesky(np.asarray(Z.T @ Z) / n)).T
    return Z[:, :-1], Z[:, -1]


def sweep(n: int, d: int) -> dict[str, list[float]]:
    """Raise κ until gradient descent has lost to both."""

    def timed(find, *args) -> float:
        error = np.linalg.norm(np.asarray(find(*args)) - root) / np.linalg.norm(root)
        if not error <= accuracy:
            raise AssertionError(f"The error is {error:.2g}, above {accuracy:g}.")
        return seconds(lambda: find(*args))

    def checked(*data):
        # `tol` is in standard errors, which are at most 1/√n here.
        tol, method = accuracy * np.linalg.norm(root) * math.sqrt(n / d), jaxroot.NormalEquations()
        return jaxroot.solve(jaxroot.models.least_squares(), data, None, method, tol=tol).theta

    rng, accuracy = np.random.default_rng(1), 1e-6 if jax.config.jax_enable_x64 else 1e-3
    (basis, noise), root, points = orthogonal(n, d), rng.normal(size=d), []
    rotation = np.linalg.qr(rng.normal(size=(d, d)))[0]
    for kappa in KAPPAS:
        X = basis @ (np.geomspace(1, kappa, d)[:, None] ** 0.5 * rotation)
        y, steps = X @ root + noise, theory.solver_costs(n, d, kappa, accuracy**2).gd_steps
        descent = timed(descend, X, y, 2 / (1 + kappa), steps)
        points.append((kappa, steps, descent, timed(factorise, X, y), timed(checked, X, y)))
        if len(points) >= 3 and descent > 1.5 * max(points[-1][3:]):
            break
    names = "kappa", "steps", "descent", "direct", "checked"
    return dict(zip(names, np.transpose(points).tolist(), strict=True))


def measure(n: int, d: int) -> dict:
    on_cpu = jax.default_backend() == "cpu"
    # An accelerator would otherwise multiply in TF32 or bfloat16.
    with jax.default_matmul_precision(None if on_cpu else "highest"):
        points = sweep(n, d)
    step = points["descent"][-1] / points["steps"][-1]
    direct, checked = np.median(points["direct"]), np.median(points["checked"])
    costs = theory.solver_costs(n, d, 1, 1e-6, machine=theory.Machine.measure() if on_cpu else None)
    return {
        "Gradient step ms": 1e3 * step,
        "Normal equations ms": 1e3 * direct,
        "Checked solve ms": 1e3 * checked,
        "Crossover": direct / step,
        "By flops": costs.crossover_steps,
        "With checks": checked / step,
        "By `Machine`": costs.timed_crossover_steps,
        "points": points,
    }


def draw(rows: list[dict]):
    """Seconds for gradient descent, the normal equations and the checked solve, as κ grows"""
    from matplotlib.figure import Figure

    lines = {
        "descent": ("gradient descent, O(ndT)", "C0o-"),
        "direct": ("normal equations, O(nd² + d³)", "C1s-"),
        "checked": ("the same, checked by solve", "C2^--"),
    }
    figure = Figure(figsize=(max(8, 3.4 * len(rows)), 3.8), layout="constrained")
    for ax, row in zip(figure.subplots(1, len(rows), squeeze=False)[0], rows, strict=True):
        points = row["figures"]["points"]
        for name, (label, style) in lines.items():
            ax.loglog(points["steps"], points[name], style, label=label)
        pairs = zip(points["steps"], points["kappa"], strict=True)
        ax.set_xticks(
            points["steps"], [f"{steps:.0f}\n{kappa:.3g}" for steps, kappa in pairs], fontsize=8
        )
        ax.set_xticks([], minor=True)
        ax.set(title=shown(row["size"]), xlabel="steps T, above the condition number κ")
    figure.supylabel("seconds", fontsize="medium")
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    return figure


CROSSOVER = Table(__name__, "crossover", METHOD, pictures={"crossover.png": draw})
CROSSOVER.add("least squares", measure, (200_000, 16), (40_000, 128), (5000, 768))
