"""Guarantees in closed form: on a classifier's risk, and on the work that gradient methods need.

For the second, f is λ-strongly convex (`lam`), its gradient is L-Lipschitz, κ = L/λ, and the start
lies at distance R from the minimiser x*.
"""

import bisect
import math
import sys
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxroot.data.cpu import in_parallel, one_blas_thread, shares

# What `solve` does with `NormalEquations`, the check of its root included.
_READS = 8  # of X
_GRAMS = 4  # products of nd² flops
_FACTORING = 10  # d³ flops
_PYTHON = 0.01  # seconds more than `iterate` takes to start, which decide for a small X


def zero_one_risk(labels: ArrayLike, predictions: ArrayLike) -> float:
    """The empirical 0–1 risk: the share of rows whose predicted label is wrong.

    Both arguments hold labels in the same coding, with shape (n,) or (n, 1).

    >>> jaxroot.theory.zero_one_risk([1, -1, 1, 1], [1, -1, -1, 1])
    0.25
    """
    y, guess = _as_labels("labels", labels), _as_labels("predictions", predictions)
    if len(y) != len(guess):
        raise ValueError(f"There are {len(y)} labels but {len(guess)} predictions.")

    # Each of these mistakes would otherwise pass for a poor classifier.
    known, guessed = set(y.tolist()), set(guess.tolist())
    if len({isinstance(label, str) for label in known | guessed}) > 1:
        raise TypeError("Labels and predictions must be all strings or all numbers.")
    if any(isinstance(label, float) and not label.is_integer() for label in guessed - known):
        raise ValueError("The predictions look like scores. Turn them into labels first.")
    if (known, guessed) in [({0, 1}, {-1, 1}), ({-1, 1}, {0, 1})]:
        raise ValueError("Labels and predictions must share one coding, {0, 1} or {-1, +1}.")
    return float(np.mean(y != guess))


def vc_bound(n: int, vc_dim: int, *, delta: float = 0.05, empirical_risk: float = 0.0) -> float:
    """The VC generalisation bound on a binary classifier's 0–1 risk.

    With probability at least 1 − δ over n independent rows, every classifier in a class of VC
    dimension v ≤ n has

        risk ≤ empirical risk + √(2v·ln(en/v)/n) + √(ln(1/δ)/(2n)).

    Without `empirical_risk` the result is the gap between the two risks. A value above 1 is
    returned as it is, and says nothing. Linear classifiers have v = features + 1 with an intercept.

    >>> round(jaxroot.theory.vc_bound(10_000, 10), 4)
    0.138
    >>> round(jaxroot.theory.vc_bound(10_000, 10, empirical_risk=0.15), 4)
    0.288
    """
    n, vc_dim = _as_count("n", n), _as_count("vc_dim", vc_dim)
    delta = as_positive("delta", delta, below=1)
    if n < vc_dim:
        raise ValueError(f"The bound needs n ≥ vc_dim, but n = {n} and vc_dim = {vc_dim}.")
    if not 0 <= empirical_risk <= 1:
        raise ValueError(f"empirical_risk must lie between 0 and 1, not {empirical_risk}.")
    complexity = math.sqrt(2 * vc_dim * math.log(math.e * n / vc_dim) / n)
    confidence = math.sqrt(-math.log(delta) / (2 * n))
    return float(empirical_risk) + complexity + confidence


def erm_bound(n: int, vc_dim: int, *, delta: float = 0.05) -> float:
    """How much worse than the best of its class the empirical risk minimiser can be.

    With probability at least 1 − δ,

        excess risk ≤ 2·[√(2v·ln(en/v)/n) + √(ln(2/δ)/(2n))].

    This is for the exact minimiser of the empirical 0–1 risk. For any other classifier, such as a
    logistic fit, add the amount by which its empirical 0–1 risk exceeds that minimum.

    >>> round(jaxroot.theory.erm_bound(10_000, 10), 4)
    0.2787
    """
    # The gap must be small in both directions, so each gets half of δ.
    return 2 * vc_bound(n, vc_dim, delta=as_positive("delta", delta, below=1) / 2)


def vc_sample_size(gap: float, vc_dim: int, *, delta: float = 0.05) -> int:
    """The smallest n for which `vc_bound(n, vc_dim, delta=delta)` is at most `gap`.

    >>> jaxroot.theory.vc_sample_size(0.1, 10)
    20630
    """
    gap = as_positive("gap", gap, below=1)

    # The bound exceeds 1 at n = v and falls from there on, so bisection applies.
    sizes = range(_as_count("vc_dim", vc_dim), sys.maxsize)
    place = bisect.bisect(sizes, False, key=lambda n: vc_bound(n, vc_dim, delta=delta) <= gap)
    if place == len(sizes):
        raise ValueError(f"A gap of {gap} needs more than {sys.maxsize:.0e} rows.")
    return sizes[place]


@dataclass(frozen=True)
class Machine:
    """The two rates that decide how long dense least squares takes.

    Flops alone mislead: a gradient waits for memory, and a matrix product does not.

    Attributes:
        bandwidth: Bytes of a matrix that are read in a second, to multiply it by a vector.
        flop_rate: Flops in a second, in forming XᵀX.
        itemsize: The bytes of one number.

    >>> machine = jaxroot.theory.Machine(bandwidth=2e10, flop_rate=5e10)
    >>> machine.step_seconds(n=100_000, d=500)
    0.04
    """

    bandwidth: float
    flop_rate: float
    itemsize: int = 8

    def __post_init__(self) -> None:
        as_positive("bandwidth", self.bandwidth)
        as_positive("flop_rate", self.flop_rate)
        _as_count("itemsize", self.itemsize)

    @classmethod
    def measure(cls) -> "Machine":
        """Time this CPU in JAX's default precision, for under a second. It should be idle."""
        n, d = 2**15, 2**9  # too large for a cache
        X = np.ones((n, d), jax.dtypes.canonicalize_dtype(float))
        reading = _seconds(lambda rows: rows @ rows[0], X)
        multiplying = _seconds(lambda rows: rows.T @ rows, top := X[: n // 4])
        return cls(X.nbytes / reading, len(top) * d**2 / multiplying, X.itemsize)

    def step_seconds(self, n: int, d: int) -> float:
        """For one step of gradient descent, which reads X twice."""
        return 2 * n * d * self.itemsize / self.bandwidth

    def direct_seconds(self, n: int, d: int) -> float:
        """For `solve` with `NormalEquations`."""
        reading = _READS * n * d * self.itemsize / self.bandwidth
        return _PYTHON + reading + (_GRAMS * n * d**2 + _FACTORING * d**3) / self.flop_rate


def _seconds(work: Callable[[np.ndarray], object], X: np.ndarray) -> float:
    """With the rows shared among the cores, as in a pass."""

    def once() -> None:
        in_parallel(lambda run: work(X[run.start : run.stop]), shares(*X.shape))

    with one_blas_thread():
        return min(timeit.repeat(once, number=1, repeat=5))


def gd_rate(L: float, lam: float, *, step: float | None = None) -> float:
    """The factor r by which gradient descent is sure to contract: ‖xₜ − x*‖ ≤ rᵗ·‖x₀ − x*‖.

    For a `lam`-strongly convex function with an `L`-Lipschitz gradient and a step h ≤ 2/(λ + L),
    r = √(1 − 2hλL/(λ + L)). The default is the best step, h = 2/(λ + L), where r = (L − λ)/(L + λ).

    >>> jaxroot.theory.gd_rate(9, 1)
    0.8
    """
    L, lam = _as_curvatures(L, lam)
    if step is None:
        return (L - lam) / (L + lam)
    step, best = as_positive("step", step), 2 / (lam + L)
    # The best step must pass even if it was worked out in float32.
    if step > best * (1 + 1e-6):
        raise ValueError(f"The rate holds for steps up to 2/(lam + L) = {best:.6g}, not {step}.")
    return math.sqrt(max(0.0, 1 - step * best * lam * L))


def gd_steps(L: float, lam: float, eps: float, *, distance: float = 1.0) -> int:
    """The steps T(ε) after which gradient descent is sure to have f(x) − f* ≤ `eps`.

    With the step 2/(λ + L), r = `gd_rate(L, lam)` and a start at `distance` R from the minimiser,

        T(ε) = max(0, ⌈ln(LR²/(2ε)) / (2·ln(1/r))⌉).

    >>> jaxroot.theory.gd_steps(9, 1, 1e-6, distance=2**0.5)
    36
    """
    L, lam = _as_curvatures(L, lam)
    eps = as_positive("eps", eps)
    if distance == 0:
        return 0
    first_gap = L * as_positive("distance", distance) ** 2 / 2
    if first_gap <= eps:
        return 0
    if lam == L:
        return 1
    # ln(1/r), in a form that keeps its digits when r is all but 1.
    decay = math.log1p(2 * lam / (L - lam))
    return math.ceil((math.log(first_gap) - math.log(eps)) / (2 * decay))


def epoch_gd_bound(gradient_bound: float, lam: float, steps: int) -> float:
    """Hazan and Kale's bound for EPOCH-GD with a budget of T gradients: E f(x) − f* ≤ 16Γ²/(λT).

    The iterates must be projected on a bounded convex set, on which f(x) − f* ≥ (λ/2)‖x − x*‖² and
    E‖ĝ‖² ≤ Γ², with Γ = `gradient_bound`. Each ĝ must be unbiased given the past, which holds for
    sampling with replacement and not for shuffling.

    >>> jaxroot.theory.epoch_gd_bound(2.0, 0.5, 1000)
    0.128
    """
    gamma = as_positive("gradient_bound", gradient_bound)
    return 16 * gamma**2 / (as_positive("lam", lam) * _as_count("steps", steps))


@dataclass(frozen=True)
class SolverCosts:
    """The result of `solver_costs`. Print it for a table.

    Attributes:
        gd: Flops for gradient descent.
        sgd: Flops for stochastic gradient descent.
        normal_equations: Flops for forming and factorising XᵀX.
        gd_steps: The passes over the data that `gd` pays for.
        sgd_steps: The single rows that `sgd` pays for.
        crossover_steps: Gradient descent beats the normal equations if it needs fewer steps.
        crossover_kappa: It does so up to this κ. None if even one step costs too much.
        timed_crossover_steps: `crossover_steps` by seconds on a `machine`, if one was given.
        timed_crossover_kappa: Likewise `crossover_kappa`.

    >>> costs = jaxroot.theory.solver_costs(n=10_000, d=100, kappa=2, eps=1e-6)
    >>> costs.winner, costs.gd_steps, round(costs.crossover_steps, 2)
    ('gd', 7, 25.08)
    """

    gd: float
    sgd: float
    normal_equations: float
    gd_steps: int
    sgd_steps: int
    crossover_steps: float
    crossover_kappa: float | None
    timed_crossover_steps: float | None = None
    timed_crossover_kappa: float | None = None

    @property
    def winner(self) -> str:
        """The name of the smallest cost: "gd", "sgd" or "normal_equations"."""
        # A tie goes to the first, whose answer is exact.
        return min(("normal_equations", "gd", "sgd"), key=lambda name: getattr(self, name))

    def __str__(self) -> str:
        methods = {
            "gd": ("gradient descent", f"{self.gd_steps:,}"),
            "sgd": ("SGD", f"{self.sgd_steps:,}"),
            "normal_equations": ("normal equations", "1"),
        }
        width = max(len("steps"), *(len(steps) for _, steps in methods.values()))
        lines = [f"{'method':16}  {'steps':>{width}}  {'flops':>8}"]
        for name, (title, steps) in methods.items():
            mark = "  cheapest" if name == self.winner else ""
            lines.append(f"{title:16}  {steps:>{width}}  {getattr(self, name):.2e}{mark}")
        lines.append(
            f"Gradient descent beats the normal equations for {_up_to(self.crossover_kappa)}."
        )
        if self.timed_crossover_steps is not None:
            lines.append(
                f"By seconds it does for {_up_to(self.timed_crossover_kappa)}: up to about "
                f"{self.timed_crossover_steps:.0f} steps, where flops give "
                f"{self.crossover_steps:.0f}."
            )
        return "\n".join(lines)


def solver_costs(
    n: int,
    d: int,
    kappa: float,
    eps: float,
    *,
    gradient_ratio: float = 1.0,
    machine: Machine | None = None,
) -> SolverCosts:
    """The flops that three methods need for least squares on a dense n×d matrix X.

    Gradient descent takes `gd_steps` steps of 4nd flops; SGD takes the steps of 4d flops that
    `epoch_gd_bound` asks for; the normal equations take nd² + d³/3. So gradient descent beats them
    when it needs fewer than d/4 + d²/(12n) steps. These are flops and not seconds, and both step
    counts are guarantees: a real run may need far fewer, above all with SGD.

    Args:
        n: The number of rows.
        d: The number of columns.
        kappa: The condition number L/λ of XᵀX, which is cond(X)².
        eps: The objective gap to reach, as a share of LR²/2, the most it can be at the start.
        gradient_ratio: Γ/(LR), the bound on one row's gradient over that on the mean gradient.
            SGD takes 32κ·ratio²/ε steps. The default stands for rows that add no noise.
        machine: Such as `Machine.measure()`, to predict the crossover by seconds too.

    >>> print(jaxroot.theory.solver_costs(n=10_000, d=100, kappa=100, eps=1e-6))
    method                    steps     flops
    gradient descent            346  1.38e+09
    SGD               3,200,000,000  1.28e+12
    normal equations              1  1.00e+08  cheapest
    Gradient descent beats the normal equations for kappa ≤ 7.28.
    """
    n, d = _as_count("n", n), _as_count("d", d)
    kappa, eps = as_positive("kappa", kappa), as_positive("eps", eps, below=1)
    if kappa < 1:
        raise ValueError(f"kappa is L/lam, so it is at least 1, not {kappa}.")

    # Only ratios matter, so take λ = R = 1, which makes L = κ.
    passes = gd_steps(kappa, 1, eps * kappa / 2)
    # 16Γ²/(λT) = ε·LR²/2, solved for T.
    rows = math.ceil(32 * kappa * as_positive("gradient_ratio", gradient_ratio) ** 2 / eps)
    crossover = d / 4 + d**2 / (12 * n)
    if not isinstance(machine, Machine | None):
        raise TypeError(f"`machine` must be such as theory.Machine.measure(), not {machine!r}.")
    timed = machine.direct_seconds(n, d) / machine.step_seconds(n, d) if machine else None
    return SolverCosts(
        gd=4.0 * n * d * passes,
        sgd=4.0 * d * rows,
        normal_equations=n * d**2 + d**3 / 3,
        gd_steps=passes,
        sgd_steps=rows,
        crossover_steps=crossover,
        crossover_kappa=_largest_kappa(math.ceil(crossover) - 1, eps),
        timed_crossover_steps=timed,
        timed_crossover_kappa=timed and _largest_kappa(math.ceil(timed) - 1, eps),
    )


def _up_to(kappa: float | None) -> str:
    return "no kappa" if kappa is None else f"kappa ≤ {kappa:.3g}"


def _largest_kappa(steps: int, eps: float) -> float | None:
    """Solve r^(2·steps) = ε for κ, using ln(1/r) = 2·artanh(1/κ)."""
    return 1 / math.tanh(-math.log(eps) / (4 * steps)) if steps else None


def _as_curvatures(L: float, lam: float) -> tuple[float, float]:
    L, lam = as_positive("L", L), as_positive("lam", lam)
    if lam > L:
        raise ValueError(f"lam = {lam} exceeds L = {L}, but L is the larger curvature.")
    return L, lam


def as_positive(name: str, value: float, *, below: float = math.inf) -> float:
    """A Python, NumPy or JAX scalar as a float strictly between 0 and `below`."""
    number = np.asarray(value).item() if np.ndim(value) == 0 else value
    if isinstance(number, bool) or not isinstance(number, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not 0 < float(number) < below:
        limit = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{name} must be positive and {limit}, not {value}.")
    return float(number)


def _as_count(name: str, value: float) -> int:
    """A positive whole number as an int. Floats pass, because people write n = 1e6."""
    if not as_positive(name, value).is_integer():
        raise ValueError(f"{name} must be a whole number, not {value}.")
    return int(value)


def _as_labels(name: str, values: ArrayLike) -> np.ndarray:
    array = np.asarray(values)
    if array.size == 0 or array.shape not in [(array.size,), (array.size, 1)]:
        raise ValueError(f"{name} must have shape (n,) or (n, 1) with n ≥ 1, not {array.shape}.")
    array = array.ravel()
    is_nan = array != array  # Unlike `isnan`, this works on strings and objects too.
    if is_nan.any():
        raise ValueError(f"Row {is_nan.argmax()} of the {name} is NaN.")
    return array
