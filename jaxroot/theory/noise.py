"""The second moments of SGD's error under a constant step.

With Ω = ∂H/∂θ and B = QΩ for one row, M = E[B] and W = QΣQᵀ, a summed batch of k fresh samples at
step μ takes the error's second moment P to

    P + kμ·S(P) + kμ²·(C(P) + W),     S(P) = MP + PMᵀ,     C(P) = E[BPBᵀ] + (k − 1)·MPMᵀ.

S and C are only ever applied, never formed. Applying C is one pass over the data.
"""

import functools
import warnings
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax

from jaxroot.core.arrays import Array, PyTree, or_one
from jaxroot.core.control import in_float64
from jaxroot.core.matrices import equilibrate
from jaxroot.core.tracing.graph import trace
from jaxroot.data.slab import Batch, Kernel, weigh
from jaxroot.data.tables.series import long_run_squares
from jaxroot.equations.equation import Equation
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup
from jaxroot.theory import spectrum
from jaxroot.theory.spectrum import Linearised, Product, as_operator, finite, leading

_MOST_STAGES = 100


def is_quick(problem: Problem) -> bool:
    """Whether `max_step` takes about a second at most. Its algebra costs as much as 100·d rows."""
    rows, d = problem.source.rows or np.inf, problem.size
    return (rows + 100 * d) * d * max(problem.equation.jacobian_width, 16) < 2e7


class Noise:
    """For a stable M. Steps here are per sample, as for summed batches."""

    def __init__(self, setup: Setup, problem: Problem, linear: Linearised) -> None:
        self._setup, self._problem, self._linear = setup, problem, linear
        self._M, self._full_batch_limit = linear.Q @ linear.A, spectrum.max_step(linear.eigenvalues)
        self._lyapunov = Lyapunov(self._M, linear.eigenvalues)
        # Fourth powers of raw data would overflow float32, so Ω is scaled by these.
        self._rows, self._columns = equilibrate(linear.A)
        self._kernel, depth = _spread_row_by_row, (equation := problem.equation).size
        if (form := equation.form) and form.predictors and _is_shared_plus_low_rank(equation):
            self._kernel, depth = _spread_by_products, sum(p.value.size for p in form.predictors)
        self._width, self._tol = equation.rows_width * depth, linear.eps**0.6
        self._limits: dict[int, float] = {}

    def max_step(self, k: int) -> float:
        """1/spectral_radius(S⁻¹C), below which second moments stay finite."""
        if k not in self._limits:
            self._limits[k] = min(self._max_step(k), self._full_batch_limit / k)
        return self._limits[k]

    def covariance(self, step: float, k: int, lags: int = 0) -> np.ndarray:
        """The fixed point P = −μ·S⁻¹(C(P) + W)."""
        Q, (G, meat) = self._linear.Q, self._moments()
        first = step * self._lyapunov.solve(Q @ meat @ Q.T)
        if lags:
            meat = _long_run_covariance(self._setup.problem, self._setup.theta, G, lags)
            independent, first = first, step * self._lyapunov.solve(Q @ meat @ Q.T)
            self._check_mixing(step, np.diagonal(first), np.diagonal(independent))
        if not first.any():
            return first
        # A parameter with no noise of its own can still be shaken by the others.
        scale = _scale_of(first + step * self._feedback(first, k))
        rest = _in_units(lambda P: P - step * self._feedback(P, k), scale)
        operator, target = as_operator(rest, scale.size), (first / scale).ravel()
        P, failed = scipy.sparse.linalg.gmres(operator, target, rtol=self._tol, maxiter=30)
        if failed:
            raise ValueError("The step is too near `max_sgd_step` for the covariance to be found.")
        P = P.reshape(scale.shape) * scale
        return (P + P.T) / 2

    def bias(self, step: float, k: int) -> np.ndarray:
        """b = −½·A⁻¹g with gᵢ = tr(∇²Gᵢ·P), since G has mean zero at stationarity."""
        P = self.covariance(step, k)
        scale = _scale_of(P)
        variances, axes = np.linalg.eigh(P / scale)
        directions = (axes * np.sqrt(np.maximum(variances, 0))).T * np.sqrt(np.diagonal(scale))
        g, mass = self._total(_curvature, directions, width=self._problem.equation.value_width)
        return -(self._linear.inverse @ finite(self._setup, g / mass)) / 2

    def _check_mixing(self, step: float, dependent: np.ndarray, independent: np.ndarray) -> None:
        """Rows that stay correlated for τ steps multiply a variance by about 1 + 2τ."""
        memory = np.max((dependent / or_one(independent) - 1) / 2)
        if (share := step * np.abs(self._linear.eigenvalues).max() * memory) > 0.2:
            warnings.warn(
                f"The rows stay correlated for about {memory:.3g} samples, in which this step "
                f"moves θ by {share:.0%} of its error. The long-run Σ then overstates the noise: "
                "it holds for smaller steps.",
                stacklevel=4,
            )

    def _max_step(self, k: int) -> float:
        P = np.diag(self._columns**2)
        C, mean = self._spread(P), self._M @ P @ self._M.T
        if np.all(np.diagonal(C - mean) <= 32 * self._linear.eps * np.diagonal(C)):
            return np.inf  # Every row has the same Ω, so only the full-batch limit binds.
        # −S⁻¹C keeps matrices positive semidefinite, so its rightmost eigenvalue is its radius.
        P = self._feedback(self._lyapunov.solve(C + (k - 1) * mean), k)
        scale = _scale_of(P)
        # In units of the full-batch limit, since ARPACK's tolerance has an absolute floor.
        unit = self._full_batch_limit / k
        operator = _in_units(lambda P: unit * self._feedback(P, k), scale)
        return unit / leading(operator, (P / scale).ravel(), self._tol, "LR").real

    def _feedback(self, P: np.ndarray, k: int) -> np.ndarray:
        """−S⁻¹C(P)."""
        return self._lyapunov.solve(self._spread(P) + (k - 1) * self._M @ P @ self._M.T)

    def _spread(self, P: np.ndarray) -> np.ndarray:
        """E[BPBᵀ]."""
        P, Q = P / np.outer(self._columns, self._columns), self._linear.Q / self._rows
        scaled = self._rows, self._columns, P / (size := np.abs(P).max() or 1)
        total, n, mass = self._total(self._kernel, *scaled, width=self._width)
        # As SGD does, scale sampling weights to a mean of 1.
        return size * Q @ finite(self._setup, total / mass * (n / mass)) @ Q.T

    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean of one sample's H, and its covariance, which only means something at a root."""
        problem, theta = self._setup.problem, self._setup.theta
        if problem.deterministic:
            return np.zeros(len(self._M)), np.zeros_like(self._M)
        means = problem.measure(theta, "value", "meat")
        G, second = np.asarray(means.value, float), finite(self._setup, means.meat)
        noise = np.sqrt(np.diagonal(second) * max(25 / float(means.n), 0.01))
        rounding = 100 * self._linear.eps * np.abs(self._linear.A) @ np.abs(np.asarray(theta))
        if np.any(np.abs(G) > noise + rounding):
            raise ValueError("SGD settles about a root, and this θ is not one. Call `solve` first.")
        return G, second - np.outer(G, G)

    def _total(self, kernel: Kernel[PyTree], *arrays: np.ndarray, width: int) -> PyTree:
        problem, theta = self._problem, self._setup.theta
        given = (array.astype(theta.dtype) for array in arrays)
        return problem.source.total(kernel, problem.equation, theta, *given, width=width)


class Lyapunov:
    """The equation MP + PMᵀ + W = 0 for a stable M, by Roberts' sign iteration.

    SciPy's solver rotates into a Schur basis, which mixes columns of all scales and loses the small
    ones. This one only inverts and adds, and pays for the inverses once for any number of W.
    """

    def __init__(self, M: np.ndarray, eigenvalues: np.ndarray) -> None:
        self._stages: list[tuple[float, np.ndarray]] = []
        # Each stage keeps P and draws M towards −I, where the answer is W/2.
        for _ in range(_MOST_STAGES):
            sizes = np.sqrt(np.abs(eigenvalues))
            factor = 1 / (sizes.min() * sizes.max())
            M, eigenvalues = factor * M, factor * eigenvalues
            inverse = _inverse(M)
            self._stages.append((factor, inverse))
            M, eigenvalues = (M + inverse) / 2, (eigenvalues + 1 / eigenvalues) / 2
            if np.abs(M + np.eye(len(M))).max() < 1e-12:
                return
        raise ValueError("QA is too near to being unstable for its noise to be predicted.")

    def solve(self, W: np.ndarray) -> np.ndarray:
        for factor, inverse in self._stages:
            W = factor * (W + inverse @ W @ inverse.T) / 2
        return W / 2


def _inverse(M: np.ndarray) -> np.ndarray:
    """With the diagonal scaled to 1 first, so that units do not choose the pivots."""
    size = np.sqrt(np.abs(np.diagonal(M)))
    scale = np.outer(size, size) if size.all() else 1.0
    return np.linalg.inv(M / scale) / scale


def _scale_of(P: np.ndarray) -> np.ndarray:
    """What turns the covariance P into correlations."""
    spread = np.sqrt(np.maximum(np.diagonal(P), 0))
    spread = np.where(spread > 0, spread, spread.max() or 1)
    return np.outer(spread, spread)


def _in_units(function: Product, scale: np.ndarray) -> Product:
    """A map of symmetric matrices as one of vectors whose entries are all of one size."""

    def flat(vector: np.ndarray) -> np.ndarray:
        P = vector.reshape(scale.shape)
        return (function((P + P.T) / 2 * scale) / scale).ravel()

    return flat


def _long_run_covariance(problem: Problem, theta: Array, mean: Array, lags: int) -> np.ndarray:
    """Newey and West's Σ of H over the rows in order, whose `mean` is known."""
    source, equation = problem.source, problem.equation
    n, mass = in_float64(source.total(weigh))
    if lags >= n:
        raise ValueError(f"`lags` must be less than the {n:,.0f} rows, not {lags:,}.")

    def blocks() -> Iterator[tuple[Array, Array]]:
        read = jax.tree_util.Partial(_weighted_rows, equation, theta)
        for _, block in source.each_row(read, equation.rows_width):
            values, count = in_float64(block)
            if np.any((count != 0) & (count != 1)):
                raise ValueError("`lags` takes no frequency weights: repeated rows have no order.")
            yield values * (n / mass) - mean, count  # as in SGD, sampling weights have a mean of 1

    return long_run_squares(blocks(), lags) / n


def _weighted_rows(equation: Equation, theta: Array, batch: Batch) -> tuple[Array, Array]:
    return batch.weight[:, None] * equation.rows(batch, theta), batch.count


def _curvature(batch: Batch, equation: Equation, theta: Array, directions: Array) -> PyTree:
    """Σ w·tr(∇²Hᵢ·P) for each equation i, where P = directionsᵀ·directions; and Σ w."""

    def along(direction: Array) -> Array:
        def slope(theta: Array) -> Array:
            return jax.jvp(functools.partial(equation.value, batch), (theta,), (direction,))[1]

        return jax.jvp(slope, (theta,), (direction,))[1]

    return lax.map(along, directions).sum(axis=0), weigh(batch)[1]


def _spread_row_by_row(
    batch: Batch, equation: Equation, theta: Array, rows: Array, columns: Array, P: Array
) -> PyTree:
    """Σ w·ΩPΩᵀ for a symmetric P, where Ω is scaled by `rows` and `columns`."""

    def one_row(row: list[Array]) -> Array:
        _, slope = jax.linearize(functools.partial(equation, row), theta)
        times = jax.vmap(lambda vector: rows * slope(columns * vector))
        return times(times(P).T)

    each = jax.vmap(one_row, axis_size=len(batch.count))(batch.dense)
    return jnp.tensordot(batch.variance_weight, each, 1), *weigh(batch)


def _spread_by_products(
    batch: Batch, equation: Equation, theta: Array, rows: Array, columns: Array, P: Array
) -> PyTree:
    """With Ω = D + UV, where V = ∂η/∂θ and U = ∂H/∂η for the few linear predictors η."""

    def low_rank(row: list[Array]) -> tuple[Array, Array]:
        eta, H = _through_predictors(equation, row)
        return rows[:, None] * jax.jacfwd(H, 1)(theta, eta(theta)), jax.jacrev(eta)(theta) * columns

    leaves, weight = batch.dense, batch.variance_weight
    U, V = jax.vmap(low_rank)(leaves)
    direct = functools.partial(_direct_slope, equation, [leaf[0] for leaf in leaves], theta)
    D = rows[:, None] * jax.vmap(direct, out_axes=1)(jnp.diag(columns))
    weighted, VP = weight[:, None, None] * U, V @ P
    inner = jnp.sum(VP[:, :, None] * V[:, None], axis=-1)
    square = jnp.einsum("nik,njk->ij", jnp.sum(weighted[..., None] * inner[:, None], axis=2), U)
    cross = (jnp.einsum("nik,nkj->ij", weighted, VP) + jnp.sum(weight) / 2 * D @ P) @ D.T
    return square + cross + cross.T, *weigh(batch)


def _is_shared_plus_low_rank(equation: Equation) -> bool:
    """Whether D, the part of Ω that does not pass through η, is the same for every row."""
    row, theta = equation.arguments
    graph = trace(functools.partial(_direct_slope, equation), row, theta, theta).graph
    return graph.outputs[0] not in graph.reached_from(graph.inputs[-2 - len(row) : -2])


def _direct_slope(equation: Equation, row: list[Array], theta: Array, direction: Array) -> Array:
    """D·direction."""
    eta, H = _through_predictors(equation, row)
    return jax.jvp(lambda moved: H(moved, eta(theta)), (theta,), (direction,))[1]


def _through_predictors(equation: Equation, row: list[Array]) -> tuple[Callable[..., Array], ...]:
    """One row's η(θ), and its H(θ, η)."""
    stages = equation.stages
    graph, nodes = stages.graph, [predictor.value for predictor in stages.form.predictors]
    known = stages.constants | dict(zip(stages.form.row, row, strict=True))

    def eta(theta: Array) -> Array:
        values = graph.evaluate(nodes, known | {graph.inputs[-1]: theta})
        return jnp.concatenate([jnp.ravel(value).astype(theta.dtype) for value in values])

    def H(theta: Array, eta: Array) -> Array:
        given = known | {graph.inputs[-1]: theta}
        for node in nodes:
            given[node] = eta[: node.size].reshape(node.shape).astype(node.aval.dtype)
            eta = eta[node.size :]
        return graph.evaluate(graph.outputs[:1], given)[0]

    return eta, H
