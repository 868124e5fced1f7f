"""Equations that know more about themselves than a bare function does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax

from jaxroot.core.arrays import Array, PyTree, Scalar
from jaxroot.core.pytrees import Layout, static
from jaxroot.equations.estimable import Estimable

# A function of (row, θ), as a pytree. Once traced, it takes a row's leaves and a flat θ.
RowFunction: TypeAlias = Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Structure:
    """What a model knows of its equation, which a solver can use."""

    # Easier equations, solved in turn to replace a start of zeros. Each gives (H,) or (H, loss).
    starts: tuple[RowFunction, ...] = ()
    # A like equation, whose root is a second start if zeros fail. It gives () if it has none.
    restart: RowFunction = None
    regression: RowFunction = None  # for least squares: a row's (x, y), and the penalties
    gauss_newton: RowFunction = None  # the value and loss of H, with the Jacobian −JᵀJ
    blocks: tuple["Block", ...] = ()
    unique: bool = static(False)  # A has full rank by construction, which saves checking a wide one
    jumps: bool | None = static(None)  # at each of its indicators, or nowhere; None if unknown
    keyed: bool = static(False)  # the last leaf of a row is its number, from which H makes a key

    def map(self, function: Callable[..., RowFunction], of_block: PyTree = None) -> "Structure":
        """With `function` applied to each; or `of_block`, if given, to a block's equation."""
        return replace(
            self,
            starts=tuple(map(function, self.starts)),
            restart=self.restart and function(self.restart),
            regression=self.regression and function(self.regression),
            gauss_newton=self.gauss_newton and function(self.gauss_newton),
            blocks=tuple(
                replace(
                    block,
                    equation=(of_block or function)(block.equation),
                    structure=block.structure.map(function, of_block),
                )
                for block in self.blocks
            ),
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Block:
    """Some equations of a stack, and the parameters that they are for."""

    equation: RowFunction
    structure: Structure
    places: range = static()
    built_in: bool = static()


@dataclass(frozen=True)
class Likelihood:
    """What correction="model" needs: the covariance is φ·(−Σ w·Ω)⁻¹."""

    penalty: Scalar = 0.0
    dispersion: RowFunction = None  # a squared Pearson residual, whose mean is φ; None if φ is 1
    information: RowFunction = None  # like H, but with the Jacobian to use in place of Ω


@dataclass(frozen=True)
class Refits:
    """A root that depends on the rows only through the weighted sum of u·vᵀ."""

    pair: RowFunction  # (u, v), from a row's leaves
    roots: Callable[[Array], Array]  # for a stack of such sums


class Model(Estimable):
    """An H with optional extras. Subclasses are pytrees, so that their numbers are traced.

    A subclass defines `with_loss`. With no data, it is called without the row.
    """

    def __call__(self, *args: PyTree) -> PyTree:
        return self.with_loss(*args)[0]

    def with_loss(self, row: PyTree, theta: PyTree) -> tuple[PyTree, Array | None]:
        """H, and the loss that it is the negative gradient of, if there is one."""
        raise NotImplementedError

    def prepare(self, rows: PyTree, whole: bool) -> PyTree:
        """Check and recode data before any work. `whole` is false for one batch of a stream.

        Leaves are NumPy arrays (of text too), SciPy matrices, or JAX arrays that may be traced.
        """
        return rows

    def complete(self, row: PyTree, theta: PyTree) -> PyTree:
        """Check the user's θ against the shapes of one row, or supply a start if it is None."""
        if theta is None:
            raise TypeError("A starting point theta0 is needed: only built-in models have one.")
        return theta

    def calibrated(self, moments: Callable[..., Array]) -> "Model":
        """The model with any constants that it takes from all the rows.

        `moments(f)` reads the data once and gives the weighted mean of u·vᵀ, for (u, v) = f(row).
        """
        return self

    def refits(self) -> Refits | None:
        """How to find the root under other weights, if those constants would move it."""
        return None

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        """Why a solve failed at `theta`, if the model can tell better than the solver.

        `blame` is each parameter's part in the failure, and `moments` is as in `calibrated`.
        """
        return None

    def names(self, row: PyTree, columns: Sequence[Sequence[str] | None]) -> Sequence[str] | None:
        """Hashable parameter names in flat order, given the column names of each leaf."""
        return None

    def relabel(
        self, names: Sequence[str], layout: Layout, row: PyTree, columns: Any
    ) -> Sequence[str]:
        """Improve on the names that come from θ's structure, where `names` gave None."""
        return names

    def structure(self, layout: Layout) -> Structure:
        return Structure()

    def first_slope(self) -> int | None:
        """For a linear model with a ridge penalty: the row of θ at which X's coefficients begin."""
        return None

    def centrable(self, layout: Layout) -> slice | None:
        """The slopes on X, if moving its columns changes only the intercepts that come before."""
        return None

    def on_columns(self, kept: Array, width: int) -> "Model | None":
        """For a θ that is any intercepts and then a row for each column of X: the model on the
        `kept` columns, padded with zeros to this `width`."""
        return None

    def likelihood(self) -> Likelihood | None:
        return None
