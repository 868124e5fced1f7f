"""Correct digits on NIST's nonlinear regression sets, from both starts, with default settings.

The sets are those of the Statistical Reference Datasets. Any that the folder lacks are passed over.
"""

import re
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jaxroot
from benchmarks.problems import public_file
from benchmarks.tables import Table


def _decays(x, b):
    return b[0] * jnp.exp(-b[1] * x) + b[2] * jnp.exp(-b[3] * x) + b[4] * jnp.exp(-b[5] * x)


def _peaks(x, b):
    first, second = (b[i] * jnp.exp(-((x - b[i + 1]) ** 2) / b[i + 2] ** 2) for i in (2, 5))
    return b[0] * jnp.exp(-b[1] * x) + first + second


def _cubics(x, b):
    return (b[0] + b[1] * x + b[2] * x**2 + b[3] * x**3) / (
        1 + b[4] * x + b[5] * x**2 + b[6] * x**3
    )


def _cycles(x, b):
    waves = [(12, b[1], b[2]), (b[3], b[4], b[5]), (b[6], b[7], b[8])]
    turn = 2 * np.pi * x
    return b[0] + sum(c * jnp.cos(turn / p) + s * jnp.sin(turn / p) for p, c, s in waves)


CURVES = {
    "Bennett5": lambda x, b: b[0] * (b[1] + x) ** (-1 / b[2]),
    **dict.fromkeys(["BoxBOD", "Misra1a"], lambda x, b: b[0] * (1 - jnp.exp(-b[1] * x))),
    **dict.fromkeys(["Chwirut1", "Chwirut2"], lambda x, b: jnp.exp(-b[0] * x) / (b[1] + b[2] * x)),
    "DanWood": lambda x, b: b[0] * x ** b[1],
    "ENSO": _cycles,
    "Eckerle4": lambda x, b: b[0] / b[1] * jnp.exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    **dict.fromkeys(["Gauss1", "Gauss2", "Gauss3"], _peaks),
    **dict.fromkeys(["Hahn1", "Thurber"], _cubics),
    "Kirby2": lambda x, b: (b[0] + b[1] * x + b[2] * x**2) / (1 + b[3] * x + b[4] * x**2),
    **dict.fromkeys(["Lanczos1", "Lanczos2", "Lanczos3"], _decays),
    "MGH09": lambda x, b: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda x, b: b[0] * jnp.exp(b[1] / (x + b[2])),
    "MGH17": lambda x, b: b[0] + b[1] * jnp.exp(-x * b[3]) + b[2] * jnp.exp(-x * b[4]),
    "Misra1b": lambda x, b: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda x, b: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda x, b: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda x, b: b[0] - b[1] * x[0] * jnp.exp(-b[2] * x[1]),
    "Rat42": lambda x, b: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Rat43": lambda x, b: b[0] / (1 + jnp.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda x, b: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / np.pi,
}


def read(path: Path) -> tuple:
    """The data (x, y), the two starts, the certified values and their standard deviations."""
    lines = path.read_text().splitlines()
    table = [line.split()[2:] for line in lines[:60] if re.match(r"\s*b\d+ *=", line)]
    *starts, certified, deviations = np.array(table, float).T
    rows = np.loadtxt(lines[60:])
    y = np.log(rows[:, 0]) if path.stem == "Nelson" else rows[:, 0]
    return (rows[:, 1:].squeeze(), y), starts, certified, deviations


def digits(found, certified) -> float:
    return float(-np.log10(max(np.max(np.abs(np.asarray(found) / certified - 1)), 1e-11)))


def measure(name: str) -> dict:
    data, starts, certified, _ = read(public_file(f"nist/nonlinear/{name}.dat"))
    model, figures = jaxroot.models.nonlinear_least_squares(CURVES[name]), {}
    for number, start in enumerate(starts, 1):
        fit = jaxroot.solve(model, data, start, throw=False)
        found = round(digits(fit.theta, certified), 1) if fit.ok else str(fit.status)
        figures |= {
            f"Digits from start {number}": found,
            f"Steps from it ({number})": int(fit.steps),
        }
    return figures


NIST = Table(
    __name__,
    "nist",
    "The fewest correct digits among the certified values, with default settings.",
    quick_cases=2,
)
for name in sorted(CURVES):
    NIST.add(name, partial(measure, name))
