"""Whether the recursion θ ← θ + μ·Q·H is drawn to a root, with which steps, and how fast."""

import math
import textwrap
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxroot.equations.problem import Problem, refuse_wide
from jaxroot.equations.setup import Setup, set_up
from jaxroot.methods.recursion import flat_Q
from jaxroot.numerics.control import is_traced
from jaxroot.solving.messages import listed
from jaxroot.solving.routes import differentiable
from jaxroot.theory import spectrum
from jaxroot.theory.extremes import extremes
from jaxroot.theory.linearised import Linearised

_SHOWN = 6


def stability(H: Any, data: Any, theta: Any, *, Q: Any = None, mesh: Any = None) -> "Stability":
    """Linearise the recursion θ ← θ + μ·Q·H at `theta`, which is usually a root.

    The answers hold near `theta`, and everywhere if H is linear in θ. They are worked out on the
    host, so this cannot be called under `jit` or `vmap`.

    Args:
        H: One row's equation, or a built-in model.
        data: As for `solve`. With None, H is a deterministic function of θ alone.
        theta: A pytree or a `Solution`.
        Q: A matrix, a diagonal or a function; by default the identity.
        mesh: A `jax.sharding.Mesh` over whose devices the rows are shared out.

    >>> G = lambda theta: -jnp.array([1.0, 9.0]) * theta
    >>> print(jaxroot.stability(G, None, np.zeros(2)))
    Stable: small enough steps are drawn to a root here.
      eigenvalues of QA  -1, -9
      largest step       0.222222
      best step          0.2
      rate at that step  0.8, or 10.3 steps for each digit
    """
    setup = set_up(H, data, theta, mesh)
    Q = flat_Q(Q, setup.layout)
    if is_traced((setup.problem, setup.theta, Q)):
        raise TypeError("stability works on the host, so cannot run under jit, vmap or grad.")
    problem = differentiable(setup.problem, setup.theta)
    if problem.diagonal:
        linear, (values, resolved, symmetric) = None, extremes(setup, problem, Q)
    else:
        linear = Linearised.of(setup, problem, Q)
        values, resolved, symmetric = linear.eigenvalues(), True, linear.symmetric
    values = values[np.lexsort((-values.imag, -values.real))]
    values = values if values.imag.any() else values.real
    report = Stability(values, resolved, symmetric and Q is None, setup, problem, linear)
    if report.verdict == "unresolved":
        warnings.warn(report._explanation(), stacklevel=2)
    return report


@dataclass(frozen=True, repr=False, eq=False)
class Stability:
    """What `stability` found. Print it for a report. Matrices follow `ravel_pytree` order.

    Attributes:
        eigenvalues: Those of QA, the rightmost first; complex only if some are. Above 4,096
            parameters, only the extreme ones that decide the steps.
    """

    eigenvalues: np.ndarray
    _resolved: bool
    _descent: bool  # the recursion is plain gradient descent on some function
    _setup: Setup
    _problem: Problem
    _linear: Linearised | None

    @property
    def jacobian(self) -> np.ndarray:
        """A, the mean of ∂H/∂θ. Row i belongs to equation i."""
        return self._matrices("The full Jacobian").A

    @property
    def verdict(self) -> str:
        """One of "stable", "unstable", "singular", "marginal" and "unresolved".

        A zero eigenvalue is singular, and one on the imaginary axis marginal: there the Jacobian
        cannot show attraction. Only a matrix-free search can end unresolved.
        """
        if np.any(self.eigenvalues.real > 0):
            return "unstable"
        if np.any(self.eigenvalues == 0):
            return "singular"
        if np.any(self.eigenvalues.real == 0):
            return "marginal"
        return "stable" if self._resolved else "unresolved"

    @property
    def stable(self) -> bool:
        """Whether every eigenvalue has a negative real part, so that small steps converge."""
        return self.verdict == "stable"

    @property
    def max_step(self) -> float:
        """The full-batch recursion converges for steps below this; 0 if it does for none."""
        return spectrum.max_step(self.eigenvalues)

    @property
    def best_step(self) -> float:
        """The step with the least `rate`; 0 if none converges."""
        return spectrum.best_step(self.eigenvalues)

    def rate(self, step: Any) -> Any:
        """max |1 + step·λ|: what each update multiplies the error by, in the long run.

        `step` may be an array. The error can grow for a while first, unless QA is symmetric.
        """
        steps = np.asarray(step)
        if steps.dtype.kind not in "fiu":
            raise TypeError(f"`step` must be a number or an array of numbers, not {step!r}.")
        if not np.all((steps >= 0) & np.isfinite(steps)):
            raise ValueError(f"`step` must be finite and not negative, but is {step}.")
        rates = spectrum.rate(self.eigenvalues, steps.astype(float))
        return rates if rates.ndim else float(rates)

    @property
    def suggested_Q(self) -> np.ndarray | None:
        """−A⁻¹, which makes any root stable, with a best step of 1. None if A is singular."""
        linear = self._matrices("Q = −A⁻¹")
        return -linear.inverse() if linear.full_rank else None

    def __repr__(self) -> str:
        title = "eigenvalues of QA" if self._linear else "extreme eigenvalues"
        rows = {title: _some_of(self.eigenvalues)}
        if self.max_step:
            decay = spectrum.decay(self.eigenvalues, self.best_step)
            rate = f"1 - {decay:.3g}" if decay < 1e-4 else f"{self.rate(self.best_step):.6g}"
            pace = f", or {math.log(10) / decay:.3g} steps for each digit" if decay < 2 else ""
            rows["largest step"] = f"{self.max_step:.6g}"
            rows["best step"] = f"{self.best_step:.6g}"
            rows["rate at that step"] = rate + pace
        table = [f"  {name:<{len(title)}}  {text}" for name, text in rows.items()]
        return "\n".join([textwrap.fill(self._explanation(), 88), *table])

    def _explanation(self) -> str:
        values, linear = self.eigenvalues, self._linear
        cure = "Q=report.suggested_Q" if linear else "a Q nearer to −A⁻¹"
        if self.stable:
            slow = spectrum.decay(values, self.best_step) < 1e-3
            advice = f" It is slow with any step, which {cure} would cure." if slow else ""
            return "Stable: small enough steps are drawn to a root here." + advice
        if self.verdict == "unresolved":
            return (
                "Unresolved: the eigenvalue nearest the imaginary axis was not pinned down, so "
                "the root may not attract, and the steps and rate may be too good. Try a Q that "
                "evens out the scales."
            )
        if linear and not linear.full_rank:
            names = listed(self._setup.names, np.linalg.norm(linear.null_space(), axis=0))
            advice = f"The equations do not determine {names}, which no Q can repair."
        elif np.any(values == 0):
            advice = "Some direction of θ is not determined, which no Q can repair."
        elif np.all(values.real > 0):
            advice = f"Change the sign of H or of Q (a loss enters as H = −∇loss), or take {cure}."
        else:
            advice = f"With {cure} the root would attract."
        return {
            "unstable": "Unstable with any step: QA has an eigenvalue with a positive real part. ",
            "singular": "Singular: QA has an eigenvalue of zero, to working precision. ",
            "marginal": "Marginal: QA has eigenvalues on the imaginary axis, to working "
            "precision, so no step is seen to converge. ",
        }[self.verdict] + advice

    def _matrices(self, what: str) -> Linearised:
        layout = self._setup.layout
        refuse_wide(layout.size, layout.dtype, what, "`eigenvalues` holds the extreme ones of QA.")
        assert self._linear is not None
        return self._linear


def _some_of(values: np.ndarray) -> str:
    def show(value: complex) -> str:
        return f"{value.real:.4g}" + (f" ± {value.imag:.4g}i" if value.imag else "")

    values = values[values.imag >= 0]
    if len(values) <= _SHOWN:
        return ", ".join(map(show, values))
    return ", ".join([*map(show, values[: _SHOWN // 2]), "…", *map(show, values[-_SHOWN // 2 :])])
