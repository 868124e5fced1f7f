"""An equation and its data: the means over all rows that methods and inference ask for."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.data.batch import Batch
from jaxroot.data.resident import weigh
from jaxroot.data.source import Source
from jaxroot.equations.equation import Equation
from jaxroot.equations.graph import Traced
from jaxroot.numerics import krylov
from jaxroot.numerics.arrays import Array
from jaxroot.numerics.control import on_host
from jaxroot.numerics.floats import epsilon
from jaxroot.numerics.jacobian import AnyJacobian, DiagonalJacobian, Jacobian
from jaxroot.numerics.scatter import Scatter

T = TypeVar("T")

# With more parameters than this, nothing forms a d×d matrix.
WIDE = 4096


class Means(NamedTuple):
    """What one pass found at one θ. Parts that were not asked for are None."""

    n: Array  # the number of observations
    value: Any  # G = E[H]
    loss: Any
    jacobian: Any  # A = E[∂H/∂θ], or its diagonal
    scatter: Any  # Σ = E[HHᵀ], or its diagonal; scaled so that G has covariance Σ/n


def _static(default: bool) -> Any:
    return field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    equation: Equation
    source: Source
    companions: dict[str, Traced]  # a model's other functions of (row leaves, flat θ)
    unique: bool = _static(False)  # A has full rank by construction
    diagonal: bool = _static(False)  # A and Σ are only formed as diagonals
    rough: bool = _static(False)  # A and Σ are formed in float32
    lossless: bool = _static(False)  # any loss is left out, as not worth its cost
    hosted: bool = _static(False)  # only the sums are compiled, and they come back as NumPy's

    @property
    def size(self) -> int:
        return self.equation.size

    @property
    def deterministic(self) -> bool:
        return not self.equation.sparse

    @property
    def has_loss(self) -> bool:
        return self.equation.has_loss and not self.lossless

    def thinned(self, stride: int) -> "Problem":
        return replace(self, source=self.source.thinned(stride))

    def measure(self, theta: Array, *parts: str) -> Means:
        """The named fields of `Means`, all in one pass."""
        wide = not self.diagonal
        width = max(
            self.equation.value_width,
            self.equation.jacobian_width * (wide and "jacobian" in parts),
            self.equation.rows_width * (wide and "scatter" in parts),
        )
        parts = tuple(sorted(p for p in parts if p != "loss" or self.has_loss))
        return self._mean(_Sums(parts, self.diagonal, self.rough), width, theta)

    def value(self, theta: Array) -> Array:
        return self.measure(theta, "value").value

    def product(self, theta: Array, vector: Array, transposed: bool = False) -> Array:
        """A·vector, or Aᵀ·vector, without forming A."""
        return self._mean(_Product(transposed), self.equation.value_width, theta, vector).value

    def factor_jacobian(self, matrix: Array) -> AnyJacobian:
        return (DiagonalJacobian if self.diagonal else Jacobian).of(matrix, self._eps(matrix))

    def factor_scatter(self, matrix: Array) -> Scatter:
        return Scatter.of(matrix, self._eps(matrix))

    def invert(
        self, theta: Array, target: Array, units: Array, transposed: bool = False
    ) -> tuple[Array, Array]:
        """A⁻¹·target from products alone, and whether that converged."""
        return krylov.solve(lambda v: self.product(theta, v, transposed), target, units)

    def _mean(self, sums: Callable[..., Any], width: int, *vectors: Array) -> Means:
        dtype = self.equation.function.graph.inputs[-1].aval.dtype
        vectors = tuple(vector.astype(dtype) for vector in vectors)
        totals = self.source.total(sums, self.equation, *vectors, width=width)
        return _average(*on_host(totals)) if self.hosted else _compiled_average(*totals)

    def _eps(self, like: Array) -> float:
        return float(jnp.finfo(jnp.float32).eps) if self.rough else epsilon(like)


def staged(function: Callable[..., T]) -> Callable[..., T]:
    """Compile a function of `(problem, ...)`, unless Python is to drive the passes."""
    precise = precisely(function)
    compiled = jax.jit(precise)

    @functools.wraps(function)
    def call(problem: Problem, *args: Any) -> T:
        return (precise if problem.hosted or not problem.source.compiled else compiled)(
            problem, *args
        )

    return call


def precisely(function: Callable[..., T]) -> Callable[..., T]:
    """Accelerators multiply float32 matrices in fewer bits unless told not to.

    NumPy is made to overflow as JAX does, in silence: the code looks at its results.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        with jax.default_matmul_precision("highest"), np.errstate(all="ignore"):
            return function(*args, **kwargs)

    return call


def refuse_wide(size: int, dtype: Any, what: str, instead: str) -> None:
    if size > WIDE:
        gigabytes = size**2 * jnp.dtype(dtype).itemsize / 1e9
        raise ValueError(
            f"{what} needs {size:,} × {size:,} matrices of {gigabytes:,.2f} GB each, and the limit "
            f"is {WIDE:,} parameters. {instead}"
        )


@dataclass(frozen=True)
class _Sums:
    parts: tuple[str, ...]
    diagonal: bool
    rough: bool

    def __call__(self, batch: Batch, equation: Equation, theta: Array) -> tuple[Means, Array]:
        short = jnp.float32 if self.rough else None
        sums: dict[str, Callable[..., Array]] = {
            "value": equation.value,
            "loss": equation.loss,
            "jacobian": functools.partial(equation.jacobian, dtype=short),
            "scatter": functools.partial(equation.scatter, dtype=short),
        }
        if self.diagonal:
            sums |= {"jacobian": equation.jacobian_diagonal, "scatter": equation.scatter_diagonal}
        n, mass = weigh(batch)
        found = [add(batch, theta) if part in self.parts else None for part, add in sums.items()]
        return Means(n, *found), mass


@dataclass(frozen=True)
class _Product:
    transposed: bool

    def __call__(
        self, batch: Batch, equation: Equation, theta: Array, vector: Array
    ) -> tuple[Means, Array]:
        value = functools.partial(equation.value, batch)
        if self.transposed:
            (product,) = jax.vjp(value, theta)[1](vector)
        else:
            product = jax.jvp(value, (theta,), (vector,))[1]
        n, mass = weigh(batch)
        return Means(n, product, None, None, None), mass


def _average(sums: Means, mass: Array) -> Means:
    means = jax.tree.map(lambda total: total / mass, sums)
    scatter = None if means.scatter is None else means.scatter * (sums.n / mass)
    return means._replace(n=sums.n, scatter=scatter)


_compiled_average = jax.jit(_average)
