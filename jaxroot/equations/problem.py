"""An equation and its data: the means over all rows that methods and inference ask for."""

import enum
import functools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core import krylov
from jaxroot.core.arrays import Array, DType
from jaxroot.core.checks import WIDE
from jaxroot.core.control import Driver
from jaxroot.core.graph import Traced
from jaxroot.core.jacobian import AnyJacobian, DiagonalJacobian, Jacobian
from jaxroot.core.pytrees import static
from jaxroot.core.scatter import Scatter
from jaxroot.data.slab import Batch, weigh
from jaxroot.data.source import Source
from jaxroot.equations import host_products
from jaxroot.equations.base import Structure
from jaxroot.equations.equation import Equation, Means, Sums

EVERYTHING = "value", "loss", "jacobian", "scatter"


class Matrices(enum.Enum):
    """How A and Σ are formed."""

    FULL = enum.auto()
    SINGLE = enum.auto()  # in float32, which is enough to steer by
    DIAGONAL = enum.auto()

    @classmethod
    def for_size(cls, size: int) -> "Matrices":
        return cls.DIAGONAL if size > WIDE else cls.FULL


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    equation: Equation
    source: Source
    structure: Structure = field(default_factory=Structure)
    matrices: Matrices = static(Matrices.FULL)

    @property
    def size(self) -> int:
        return self.equation.size

    @property
    def driver(self) -> Driver:
        return self.source.driver

    @property
    def deterministic(self) -> bool:
        return not self.equation.sparse

    @property
    def diagonal(self) -> bool:
        return self.matrices is Matrices.DIAGONAL

    def costs_under(self, products: float) -> bool:
        """Whether forming A is known to take fewer than so many products."""
        return self.source.rows is not None and self.source.rows * self.size**2 < products

    def with_function(self, function: Traced) -> "Problem":
        """Another equation on the same rows."""
        return replace(self, equation=replace(self.equation, function=function))

    def thinned(self, stride: int) -> "Problem":
        return replace(self, source=self.source.thinned(stride))

    def measure(self, theta: Array, *parts: str) -> Means:
        """The named fields of `Means`, all in one pass. Others may come with them."""
        return self.sums(theta, *parts).means()

    def sums(self, theta: Array, *parts: str) -> Sums:
        equation, theta = self.equation, theta.astype(self.equation.dtype)
        parts = self._with_free_parts(parts)
        full = not self.diagonal and ("jacobian" in parts or "scatter" in parts)
        if not full and (table := self.source.costly_table) and host_products.suits(equation):
            return host_products.sums(equation, table, theta, parts)
        width = max(
            equation.value_width,
            equation.jacobian_width * (full and "jacobian" in parts),
            equation.rows_width * full,
        )
        kernel = _Sums(parts, self.matrices if parts[-1] in EVERYTHING[2:] else Matrices.FULL)
        return self.source.total(kernel, equation, theta, width=width)

    def value(self, theta: Array) -> Array:
        return self.measure(theta, "value").value

    def product(self, theta: Array, vector: Array, transposed: bool = False) -> Array:
        """A·vector, or Aᵀ·vector, without forming A."""
        args = (x.astype(self.equation.dtype) for x in (theta, vector))
        kernel, width = _Product(transposed), self.equation.value_width
        return self.source.total(kernel, self.equation, *args, width=width).means().value

    def invert(
        self, theta: Array, target: Array, units: Array, transposed: bool = False
    ) -> tuple[Array, Array]:
        """A⁻¹·target from products alone, and whether that converged."""
        return krylov.solve(lambda v: self.product(theta, v, transposed), target, units)

    def factor_jacobian(self, matrix: Array) -> AnyJacobian:
        return (DiagonalJacobian if self.diagonal else Jacobian).of(matrix, self._eps)

    def factor_scatter(self, matrix: Array) -> Scatter:
        return Scatter.of(matrix, self._eps)

    def _with_free_parts(self, parts: tuple[str, ...]) -> tuple[str, ...]:
        """On the host each set of parts is a program to compile, so they are asked for in few."""
        wanted = {"value", *parts}
        if self.driver is Driver.HOST and not wanted.isdisjoint(EVERYTHING[2:]):
            is_slight = self.diagonal or self.source.rows is None or self.costs_under(2e8)
            wanted |= set(EVERYTHING if is_slight else ("loss",))
        if not self.equation.has_loss:
            wanted.discard("loss")
        return tuple(part for part in EVERYTHING if part in wanted)

    @property
    def _eps(self) -> float:
        single = self.matrices is Matrices.SINGLE
        return float(np.finfo(np.float32 if single else self.equation.dtype).eps)


class _Sums(NamedTuple):
    parts: tuple[str, ...]
    matrices: Matrices

    def __call__(self, batch: Batch, equation: Equation, theta: Array) -> Sums:
        dtype: DType = jnp.float32 if self.matrices is Matrices.SINGLE else None
        diagonal = self.matrices is Matrices.DIAGONAL
        adders = (
            equation.value,
            equation.loss,
            equation.jacobian_diagonal
            if diagonal
            else functools.partial(equation.jacobian, dtype=dtype),
            equation.scatter_diagonal
            if diagonal
            else functools.partial(equation.scatter, dtype=dtype),
        )
        pairs = zip(EVERYTHING, adders, strict=True)
        return Sums(
            *weigh(batch), *(add(batch, theta) if p in self.parts else None for p, add in pairs)
        )


class _Product(NamedTuple):
    transposed: bool

    def __call__(self, batch: Batch, equation: Equation, theta: Array, vector: Array) -> Sums:
        value = functools.partial(equation.value, batch)
        if self.transposed:
            (product,) = jax.vjp(value, theta)[1](vector)
        else:
            product = jax.jvp(value, (theta,), (vector,))[1]
        return Sums(*weigh(batch), product)
