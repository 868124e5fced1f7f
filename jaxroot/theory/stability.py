"""With which steps the recursion θ ← θ + μ·Q·H is drawn to a root, how fast and how closely."""

import contextlib
import functools
import math
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from jaxroot.core.arrays import PyTree, Scalar
from jaxroot.core.checks import check_choice, check_count, refuse_wide
from jaxroot.core.control import Driver
from jaxroot.core.preconditioner import Preconditioner, flat_Q
from jaxroot.core.pytrees import Layout
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.sampler import Draws, drawn
from jaxroot.data.slab import weigh
from jaxroot.data.tables.series import check_time_order
from jaxroot.equations.jumps.smoothing import differentiable
from jaxroot.equations.names import listed
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup, set_up
from jaxroot.theory import bounds, spectrum
from jaxroot.theory.bounds import Machine, as_positive
from jaxroot.theory.noise import Noise, is_quick
from jaxroot.theory.spectrum import Linearised, extremes

_SHOWN = 6
# A matrix-free search that ends with a larger relative error says so.
_ROUGH = 0.01


@dataclass(frozen=True, repr=False, eq=False)
class Stability:
    """What `stability` found. Print it for a report. Matrices follow `ravel_pytree` order.

    It holds a copy of data that is in memory, to predict SGD from. A pickle holds neither the data
    nor H, so gives everything but those predictions.

    Attributes:
        eigenvalues: Those of QA, the rightmost first; complex only if some are. Above 4,096
            parameters, only the extreme ones that decide the steps.
    """

    eigenvalues: np.ndarray
    _error: float
    _descent: bool  # the recursion is plain gradient descent on some function
    _linear: Linearised | None
    _layout: Layout
    _names: Sequence[str]
    _rows: int | None
    _setup: Setup | None
    _problem: Problem | None
    _is_series: bool = True  # no index shows the rows to be a panel, or out of time order
    _limit: str | None = None  # what the report said of one sample, when it was pickled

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
        if self._error >= 1 and self.eigenvalues.real.max() < np.abs(self.eigenvalues).max() / 10:
            return "unresolved"
        if np.any(self.eigenvalues.real > 0):
            return "unstable"
        if np.any(self.eigenvalues == 0):
            return "singular"
        if np.any(self.eigenvalues.real == 0):
            return "marginal"
        return "stable"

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

    def rate(self, step: ArrayLike) -> Scalar:
        """max |1 + step·λ|: what each update multiplies the error by, in the long run.

        `step` may be an array. The error can grow for a while first, unless QA is symmetric.
        """
        steps = np.asarray(step)
        if steps.dtype.kind not in "fiu":
            raise TypeError(f"`step` must be a number or an array of numbers, not {step!r}.")
        if not np.all(np.isfinite(steps)):
            raise ValueError(f"`step` must be finite, but is {step}.")
        rates = spectrum.rate(self.eigenvalues, steps.astype(float))
        return rates if rates.ndim else float(rates)

    @property
    def suggested_Q(self) -> np.ndarray | None:
        """−A⁻¹, which makes any root stable, with a best step of 1. None if A is singular."""
        inverse = self._matrices("Q = −A⁻¹").inverse
        return None if inverse is None else -inverse

    def max_sgd_step(self, batch_size: int = 1, reduction: str = "mean") -> float:
        """The step below which SGD's mean squared error stays finite; 0 if there is none.

        It is exact for H linear in θ and independent samples (`order="replace"`). One path can
        survive larger steps, between ever wilder bursts. This reads the data some 20 times.

        >>> H = lambda x, theta: -x * theta
        >>> report = jaxroot.stability(H, np.array([0.0, 2.0]), 0.0)
        >>> print(np.round([report.max_step, report.max_sgd_step(), report.max_sgd_step(3)], 6))
        [2.  1.  1.5]
        """
        divisor = _divisor(batch_size, reduction)
        self._matrices("max_sgd_step")
        return divisor * self._noise.max_step(batch_size) if self.stable else 0.0

    def critical_batch_size(self) -> float:
        """`max_step` over `max_sgd_step()`: about where larger batches stop paying off."""
        self._need_stable("There is no critical batch size")
        return self.max_step / self.max_sgd_step()

    def stationary_cov(
        self, step: float, batch_size: int = 1, reduction: str = "mean", *, lags: int = 0
    ) -> np.ndarray:
        """The covariance with which SGD at a constant step ends up wandering about the root.

        It is exact for H linear in θ and independent samples. It is noise of the method, and not
        the uncertainty of the root, which `sandwich` gives.

        With `lags`, the rows are dependent and SGD takes them in order. Σ is then their long-run
        covariance, by Newey and West's weights, and the result is right to first order in the step.

        >>> report = jaxroot.stability(lambda x, theta: x - theta, np.array([-1.0, 1.0]), 0.0)
        >>> print(report.stationary_cov(0.4).round(6), report.stationary_cov(0.4, 5).round(6))
        [[0.25]] [[0.05]]
        """
        check_count(lags, "lags", least=0)
        if lags and not self._is_series:
            raise ValueError(
                "`lags` needs one series in time order, but the data's index is that of a panel, "
                "or is not sorted. Use `.sort_index()`; or `.reset_index(drop=True)` if SGD is to "
                "take the rows as they are."
            )
        noise, step = self._noise_at(step, batch_size, reduction)
        is_drawn = isinstance(self._with_data()[1].source, Draws)  # so its rows are independent
        return noise.covariance(step, batch_size, 0 if is_drawn else lags)

    def stationary_bias(self, step: float, batch_size: int = 1, reduction: str = "mean") -> PyTree:
        """The mean of those iterates less the root, to first order in the step, shaped like θ.

        Averaging does not remove it. It is zero if H is linear in θ.
        """
        (noise, step), layout = self._noise_at(step, batch_size, reduction), self._layout
        return layout.unflatten(noise.bias(step, batch_size).astype(layout.dtype))

    @property
    def curvature(self) -> tuple[float, float]:
        """(L, λ), the greatest and least curvature of the loss here, for `jaxroot.theory`.

        They hold everywhere for least squares. A logistic loss has its greatest L at θ = 0.
        """
        if not self._descent:
            raise ValueError(
                "L and λ belong to plain gradient descent, which needs a symmetric Jacobian and "
                "no Q. Use `rate` for other recursions."
            )
        self._need_stable("The loss is not strongly convex here")
        return -float(self.eigenvalues[-1].real), -float(self.eigenvalues[0].real)

    def gd_steps(self, eps: float, *, distance: float = 1.0) -> int:
        """T(ε): the updates at `best_step` that bring the loss within `eps` of its minimum.

        `distance` is that from the start to the root. The `curvature` must hold on the way.
        """
        return bounds.gd_steps(*self.curvature, eps, distance=distance)

    def solver_costs(self, eps: float, *, machine: Machine | None = None) -> bounds.SolverCosts:
        """`jaxroot.theory.solver_costs` for this data's rows, parameters and condition number."""
        L, lam = self.curvature
        rows = self._rows or math.ceil(float(self._with_data()[0].problem.source.total(weigh)[0]))
        return bounds.solver_costs(rows, self._layout.size, L / lam, eps, machine=machine)

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, _setup=None, _problem=None, _limit=self._one_sample()))

    def __copy__(self) -> "Stability":
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stability":
        return replace(self, eigenvalues=self.eigenvalues.copy())

    def __repr__(self) -> str:
        values = self.eigenvalues
        title = "eigenvalues of QA" if self._linear else "extreme eigenvalues"
        rows: dict[str, str | None] = {title: _some_of(values)}
        if limit := spectrum.max_step(values):
            decay = spectrum.decay(values, best := spectrum.best_step(values))
            rate = f"1 - {decay:.3g}" if decay < 1e-4 else f"{spectrum.rate(values, best):.6g}"
            pace = f", or {math.log(10) / decay:.3g} steps for each digit" if decay < 2 else ""
            rows["largest step, full batch"] = f"{limit:.6g}"
            rows["largest step, one sample"] = self._one_sample()
            rows["best step, full batch"] = f"{best:.6g}"
            rows["rate at that step"] = rate + pace
        table = [f"  {name:<{max(map(len, rows))}}  {text}" for name, text in rows.items() if text]
        return "\n".join([textwrap.fill(self._explanation(), 88), *table])

    def _explanation(self) -> str:
        verdict, values, linear, error = self.verdict, self.eigenvalues, self._linear, self._error
        cure = "Q=report.suggested_Q" if linear else "a Q nearer to −A⁻¹"
        if verdict == "stable":
            slow = spectrum.decay(values, spectrum.best_step(values)) < 1e-3
            advice = f" It is slow with any step, which {cure} would cure." if slow else ""
            if error > _ROUGH:
                advice += f" The eigenvalues were only found to within about {error:.0%}."
            return "Stable: small enough steps are drawn to a root here." + advice
        if verdict == "unresolved":
            return (
                "Unresolved: the eigenvalue nearest the imaginary axis was not pinned down, so "
                "the root may not attract, and the steps and rate may be too good. Try a Q that "
                "evens out the scales."
            )
        if linear and linear.inverse is None:
            flat = listed(self._names, np.linalg.norm(linear.null_space(), axis=0))
            advice = f"The equations do not determine {flat}, which no Q can repair."
        elif np.any(values == 0):
            advice = "Some direction of θ is not determined, which no Q can repair."
        elif np.all(values.real > 0):
            advice = f"Change the sign of H or of Q (a loss enters as H = −∇loss), or take {cure}."
            return (
                "Unstable with any positive step: every eigenvalue of QA has a positive real part. "
                f"Negative steps converge, down to {-spectrum.max_step(-values):.6g}. {advice}"
            )
        else:
            advice = f"With {cure} the root would attract."
        return {
            "unstable": "Unstable with any step: QA has an eigenvalue with a positive real part. ",
            "singular": "Singular: QA has an eigenvalue of zero, to working precision. ",
            "marginal": "Marginal: QA has eigenvalues on the imaginary axis, to working "
            "precision, so no step is seen to converge. ",
        }[verdict] + advice

    def _one_sample(self) -> str | None:
        """What the report says of `max_sgd_step()`, which printing finds only if that is quick."""
        if (problem := self._problem) is None or not self.stable or problem.deterministic:
            return self._limit
        if not self._linear:
            return "at most that"
        if "_noise" in vars(self) or is_quick(problem):
            with contextlib.suppress(ValueError, RuntimeError):  # the call itself will say why
                return f"{self.max_sgd_step():.6g} (for SGD on independent rows)"
        return "at most that; max_sgd_step() reads the data to find it"

    @functools.cached_property
    def _noise(self) -> Noise:
        linear = self._matrices("Predicting SGD")
        return Noise(*self._with_data(), linear)

    def _with_data(self) -> tuple[Setup, Problem]:
        if self._setup is None or self._problem is None:
            raise ValueError(
                "This reads the data, which a pickled Stability does not hold. Call "
                "`jaxroot.stability` again."
            )
        return self._setup, self._problem

    def _noise_at(self, step: float, batch_size: int, reduction: str) -> tuple[Noise, float]:
        """With a step at which SGD settles, as a positive one for a summed batch."""
        if isinstance(step, float | int) and step < 0 and (linear := self._linear):
            mirrored = replace(linear, Q=-linear.Q)
            other = replace(self, eigenvalues=-self.eigenvalues[::-1], _linear=mirrored)
            if other.stable:
                return other._noise_at(-step, batch_size, reduction)
        step, divisor = as_positive("step", step), _divisor(batch_size, reduction)
        self._need_stable("SGD does not settle")
        if step >= (limit := divisor * self._noise.max_step(batch_size)):
            raise ValueError(
                f"At a step of {step:.6g} the variance of SGD grows without bound: the limit for "
                f"this batch size is {limit:.6g}."
            )
        return self._noise, step / divisor

    def _need_stable(self, consequence: str) -> None:
        if not self.stable:
            raise ValueError(f"{consequence}. {self._explanation()}")

    def _matrices(self, what: str) -> Linearised:
        layout = self._layout
        instead = "The extreme `eigenvalues`, `max_step`, `best_step` and `rate` need none."
        refuse_wide(layout.size, layout.dtype, what, instead)
        assert self._linear is not None
        return self._linear


def _divisor(batch_size: int, reduction: str) -> int:
    check_count(batch_size, "batch_size")
    check_choice(reduction, "reduction", ("mean", "sum"))
    return batch_size if reduction == "mean" else 1


@precisely
def stability(
    H: Any, data: PyTree, theta: PyTree, *, Q: Preconditioner = None, mesh: Mesh | None = None
) -> Stability:
    """Linearise the recursion θ ← θ + μ·Q·H at `theta`, which is usually a root.

    The answers hold near `theta`, and everywhere if H is linear in θ. They are worked out on the
    host, so this cannot be called under `jit` or `vmap`.

    Args:
        H: One row's equation, or a built-in model.
        data: As for `solve`. With None, H is a function of θ alone, or of θ and a key. A
            `Sampler` gives its `rows` draws.
        theta: A pytree or a `Solution`.
        Q: A matrix, a diagonal or a function; by default the identity.
        mesh: A `jax.sharding.Mesh` over whose devices the rows are shared out.

    >>> G = lambda theta: -jnp.array([1.0, 9.0]) * theta
    >>> print(jaxroot.stability(G, None, np.zeros(2)))
    Stable: small enough steps are drawn to a root here.
      eigenvalues of QA         -1, -9
      largest step, full batch  0.222222
      best step, full batch     0.2
      rate at that step         0.8, or 10.3 steps for each digit
    """
    setup = set_up(H, data, theta, mesh)
    setup = replace(setup, problem=replace(setup.problem, source=drawn(setup.problem.source, None)))
    Q = flat_Q(Q, setup.layout)
    if setup.given(Q).problem.driver is Driver.TRACED:
        raise TypeError("stability works on the host, so cannot run under jit, vmap or grad.")
    if not setup.problem.diagonal:  # predictions of SGD read the data after this call returns
        setup = replace(setup, problem=jax.tree.map(_copied, setup.problem))
    problem = differentiable(setup.problem, setup.theta)
    if problem.diagonal:
        linear, (values, error, symmetric) = None, extremes(setup, problem, Q)
    else:
        linear = Linearised.of(setup, problem, Q)
        values, error, symmetric = linear.eigenvalues, 0.0, linear.symmetric
    values = values[np.lexsort((-values.imag, -values.real))]
    values = values if values.imag.any() else values.real
    described = setup.layout, setup.names, setup.problem.source.rows, setup, problem
    report = Stability(values, error, symmetric and Q is None, linear, *described, _is_series(data))
    if report.verdict == "unresolved" or (report.stable and error > _ROUGH):
        warnings.warn(report._explanation(), stacklevel=3)
    return report


def _copied(leaf: Any) -> Any:
    """Arrays, and rows in memory. A Stream is read afresh on each pass, as it is everywhere."""
    if hasattr(leaf, "copy"):
        return leaf.copy()
    return np.array(leaf) if hasattr(leaf, "__array__") else leaf  # JAX wraps what H closes over


def _is_series(data: PyTree) -> bool:
    try:
        check_time_order(data, None)
    except ValueError:
        return False
    return True


def _some_of(values: np.ndarray) -> str:
    def show(value: complex) -> str:
        return f"{value.real:.4g}" + (f" ± {value.imag:.4g}i" if value.imag else "")

    values = values[values.imag >= 0]
    if len(values) <= _SHOWN:
        return ", ".join(map(show, values))
    return ", ".join([*map(show, values[: _SHOWN // 2]), "…", *map(show, values[-_SHOWN // 2 :])])
