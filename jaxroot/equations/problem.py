"""An equation and its data: the means over all rows that methods and inference ask for."""

import enum
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxroot.core import krylov
from jaxroot.core.arrays import Array, epsilon, irregular, xp
from jaxroot.core.checks import WIDE
from jaxroot.core.control import Driver
from jaxroot.core.matrices import DiagonalJacobian, Jacobian, Meat, Unfactored
from jaxroot.core.pytrees import static
from jaxroot.core.tracing.graph import Traced
from jaxroot.data.slab import Batch, weigh
from jaxroot.data.source import Source
from jaxroot.equations.accelerated import Pass
from jaxroot.equations.base import Structure
from jaxroot.equations.equation import UNASKED, Equation, Means, Sums, Wanted
from jaxroot.equations.holding import Hold, held
from jaxroot.equations.host import host_products

EVERYTHING: tuple[str, ...] = "value", "loss", "jacobian", "meat"

# A kernel is twice as fast as BLAS, which reads the rows again for each product. From so many
# numbers on, that repays compiling one: for G alone, and for A and Σ.
_KERNEL_REPAYS = 2**20, 2**23
# From this many columns on BLAS gains more by forming only one triangle of A and Σ.
_MANY_COLUMNS, _KERNEL_REPAYS_WIDER = 64, (2**23, math.inf)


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
    noise: float = static(1.0)  # the rounding error of H, in multiples of the usual
    usual_rows: int = static(0)  # that most passes read, if the solver will thin or widen these
    region: Any = None  # a `Region`, under bounds or an l1 penalty
    face: Any = None  # a `Face` of that, whose smooth equation then stands in for H's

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

    @property
    def holds(self) -> list[Hold]:
        return [step.eqn.params["hold"] for step in self.equation.function.graph.holds]

    @property
    def is_penalised(self) -> bool:
        return self.region is not None and self.region.l1 is not None

    @property
    def reads_no_row(self) -> np.ndarray:
        """For each equation, whether it is in a block of a stack that has only parameters in it."""
        found = np.zeros(self.size, bool)
        for block in self.structure.blocks:
            found[block.places] = not any(
                Equation(block.equation, self.equation.sparse).used_leaves()
            )
        return found

    def held(self, theta: Array, for_matrices: bool = True) -> "Problem":
        """An ordinary problem with the same sums at `theta`. It is this one if H holds nothing."""
        if not self.holds:
            return self
        equation, source = held(self.equation, self.source, theta, for_matrices)
        return replace(self, equation=equation, source=source)

    def costs_under(self, products: float) -> bool:
        """Whether forming A is known to take fewer than so many products."""
        return self.source.rows is not None and self.source.rows * self.size**2 < products

    @property
    def is_cheap(self) -> bool:
        """Whether A takes only a few milliseconds, so that every step can have its own."""
        if self.driver is Driver.TRACED:  # where other ways take seconds more to compile
            return self.costs_under(2e8) or bool(self.holds)
        return self.costs_under(2e7)

    def by_diagonal(self) -> "Problem":
        """With only the diagonals of A and Σ."""
        return replace(self, matrices=Matrices.DIAGONAL)

    def with_function(self, function: Traced) -> "Problem":
        """Another equation on the same rows."""
        return replace(self, equation=Equation(function, self.equation.sparse))

    def thinned(self, stride: int) -> "Problem":
        return replace(self, source=self.source.thinned(stride))

    def measure(self, theta: Array, *parts: str, once: bool = False) -> Means:
        """G and the named fields of `Means`, all in one pass. Others may come with them."""
        means = self.sums(theta, *parts, once=once).means()
        if not self.face:
            return means
        jacobian = UNASKED if means.jacobian is None else self.face.restricted(means.jacobian, -1)
        return means._replace(
            value=self.face.value(theta, means.value), jacobian=jacobian, meat=UNASKED
        )

    def sums(self, theta: Array, *parts: str, once: bool = False) -> Sums:
        """By BLAS or by a kernel. One that is made only `once`, or seldom, repays no compiling."""
        if self.holds:
            ordinary = self.held(theta, for_matrices="jacobian" in parts or "meat" in parts)
            return ordinary.sums(theta, *parts, once=True)
        equation, theta = self.equation, xp.asarray(theta, self.equation.dtype)
        loss = "loss" in parts and equation.has_loss
        dtype = np.float32 if self.matrices is Matrices.SINGLE else equation.dtype
        wanted = Wanted(loss, "jacobian" in parts, "meat" in parts, self.diagonal, dtype)
        outputs = equation.value_width
        repays = _KERNEL_REPAYS if self.size < _MANY_COLUMNS * outputs else _KERNEL_REPAYS_WIDER
        is_rare = once or 0 < self.usual_rows < (self.source.rows or 0)
        below = math.inf if is_rare else repays[wanted.matrices] / outputs
        tables = equation.suits_blas and self.source.tables(below)
        if tables and (
            found := host_products.sums(equation, tables, theta, wanted, self.usual_rows)
        ):
            return found
        wanted = self._with_free_parts(wanted)
        kernel = Pass.best(equation, self.source, wanted)
        return self.source.total(kernel, equation, theta, width=equation.width(wanted))

    def value(self, theta: Array) -> Array:
        """G at one more point."""
        return self.measure(theta, once=True).value

    def linearised(self, theta: Array, transposed: bool = False) -> Callable[[Array], Array]:
        """The product with A, or with Aᵀ, which is not formed."""
        ordinary, theta = self.held(theta), theta.astype(self.equation.dtype)
        equation, source = ordinary.equation, ordinary.source
        if not transposed and equation.suits_blas and source.rows and (tables := source.tables()):
            product = host_products.linearised(equation, next(tables), theta, self.usual_rows)
        else:

            def product(vector: Array) -> Array:
                kernel, width = _Product(transposed), equation.value_width
                return source.total(kernel, equation, theta, vector, width=width).means().value

        if not self.face:
            return lambda vector: product(vector.astype(theta.dtype))
        free = self.face.free
        return lambda vector: xp.where(free, product((free * vector).astype(theta.dtype)), -vector)

    def product(self, theta: Array, vector: Array, transposed: bool = False) -> Array:
        return self.linearised(theta, transposed)(vector)

    def is_symmetric(self, theta: Array) -> Array:
        """Whether A is, by its products with one vector."""
        forward, backward = (self.product(theta, irregular(theta), way) for way in (False, True))
        gap, size = xp.linalg.norm(forward - backward), xp.linalg.norm(forward)
        return gap <= epsilon(forward) ** 0.5 * size

    def invert(
        self, theta: Array, target: Array, units: Array, transposed: bool = False
    ) -> tuple[Array, Array]:
        """A⁻¹·target from products alone, and whether that converged."""
        target, units = (x.astype(self.equation.dtype) for x in (target, units))
        return krylov.solve(self.linearised(theta, transposed), target, units)

    def factor_jacobian(self, matrix: Array) -> Any:
        if self.region and not self.face:
            return Unfactored(matrix)
        return (DiagonalJacobian if self.diagonal else Jacobian).of(matrix, self._eps)

    def factor_meat(self, matrix: Array) -> Any:
        if self.region and not self.face:
            return Unfactored(matrix)
        is_rank_one = self.deterministic and not self.diagonal  # so only its diagonal says anything
        return Meat.of(xp.diagonal(matrix) if is_rank_one else matrix, self._eps)

    def _with_free_parts(self, wanted: Wanted) -> Wanted:
        """On the host each set of parts is a program to compile, so they are asked for in few."""
        if self.driver is Driver.TRACED or not (wanted.jacobian or wanted.meat):
            return wanted
        wanted = wanted._replace(loss=self.equation.has_loss)
        is_slight = self.diagonal or self.source.rows is None or self.costs_under(2e8)
        return wanted._replace(jacobian=True, meat=True) if is_slight else wanted

    @property
    def _eps(self) -> float:
        single = self.matrices is Matrices.SINGLE
        return self.noise * float(np.finfo(np.float32 if single else self.equation.dtype).eps)


@dataclass(frozen=True)
class _Product:
    transposed: bool

    def __call__(self, batch: Batch, equation: Equation, theta: Array, vector: Array) -> Sums:
        value = functools.partial(equation.value, batch)
        if self.transposed:
            (product,) = jax.vjp(value, theta)[1](vector)
        else:
            product = jax.jvp(value, (theta,), (vector,))[1]
        return Sums(*weigh(batch), product)
