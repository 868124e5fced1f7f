"""One traced equation, and its weighted sums over a batch of rows."""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxroot.core.arrays import Array, DType, contract, irregular
from jaxroot.core.pytrees import static
from jaxroot.core.tracing.graph import Graph, Traced
from jaxroot.data.slab import Batch, weigh
from jaxroot.data.sparse import SparseRows
from jaxroot.equations.predictors.factoring import Factoring, factor
from jaxroot.equations.predictors.products import Products, Stages

UNASKED: Any = None  # in place of a matrix, which only those who asked for it read


class Means(NamedTuple):
    """What one pass found at one θ."""

    n: Array  # the number of observations
    value: Array  # G = E[H]
    loss: Array | None
    jacobian: Array  # A = E[∂H/∂θ], or its diagonal
    meat: Array  # Σ = E[HHᵀ], or its diagonal; scaled so that G has covariance Σ/n


class Wanted(NamedTuple):
    """What a pass is to sum besides H."""

    loss: bool
    jacobian: bool
    meat: bool
    diagonal: bool  # of those two, and nothing else
    dtype: DType  # in which they are multiplied

    @property
    def matrices(self) -> bool:
        return not self.diagonal and (self.jacobian or self.meat)


class Sums(NamedTuple):
    n: Array
    mass: Array  # the total weight
    value: Array
    loss: Array | None = None
    jacobian: Array = UNASKED
    meat: Array = UNASKED

    def means(self) -> Means:
        value, loss, jacobian, meat = jax.tree.map(lambda total: total / self.mass, self[2:])
        meat = UNASKED if meat is None else meat * (self.n / self.mass)
        return Means(self.n, value, loss, jacobian, meat)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Equation:
    """`function(row, θ)` on a flat θ gives `(H,)`, or `(H, loss)` where H = −∇loss.

    Sums are by `vmap` and `jacfwd`, or by matrix products where H has linear predictors.
    """

    function: Traced
    sparse: tuple[bool, ...] = static()  # for each leaf of a row

    def __call__(self, row: list[Array], theta: Array) -> Array:
        return self.function(row, theta)[0]

    @property
    def differentiated(self) -> Graph:
        """The part of H that autodiff goes through."""
        return self.function.graph

    @property
    def has_loss(self) -> bool:
        return len(self.function.graph.outputs) > 1

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.function.graph.inputs[-1].size

    @property
    def dtype(self) -> DType:
        return self.function.graph.inputs[-1].aval.dtype

    @property
    def arguments(self) -> tuple[list[jax.ShapeDtypeStruct], jax.ShapeDtypeStruct]:
        """The shapes of a row's leaves and of θ."""
        nodes = self.function.graph.inputs[-1 - len(self.sparse) :]
        *row, theta = (jax.ShapeDtypeStruct(node.shape, node.aval.dtype) for node in nodes)
        return row, theta

    def without_loss(self) -> "Equation":
        graph = self.function.graph.with_outputs(self.function.graph.outputs[:1])
        function = replace(self.function, graph=graph, result=jax.tree.structure((0,)))
        return replace(self, function=function)

    @functools.cached_property
    def factoring(self) -> Factoring:
        """Its `graph` may be an equal one from an earlier call, whose nodes are not H's own."""
        return factor(self.function.graph, len(self.sparse))

    @functools.cached_property
    def form(self) -> Factoring | None:
        """The linear predictors, if there are fewer of them than parameters."""
        form = self.factoring
        predictors = sum(predictor.value.size for predictor in form.predictors)
        return form if form.terms and predictors < self.size else None

    @property
    def stages(self) -> Stages:
        assert self.form
        return Stages(self.function.constants, self.form)

    @functools.cached_property
    def suits_blas(self) -> bool:
        """Whether `host_products` can find its sums."""
        if not (form := self.form) or not form.designs_are_leaves:
            return False
        return form.designs.issuperset(itertools.compress(form.row, self.sparse))

    @functools.cached_property
    def value_width(self) -> int:
        """How many numbers `value` holds for each row, besides the data."""
        if not (form := self.form):
            return self.rows_width
        made_dense = [
            node.size
            for node, sparse in zip(form.row, self.sparse, strict=True)
            if sparse and not form.only_in_products(node)
        ]
        terms = sum(term.shape[1] for term in form.terms)
        return max(sum(made_dense) + terms, self._inner_width)

    @functools.cached_property
    def rows_width(self) -> int:
        """The same for `rows` and `meat`."""
        graph = self.function.graph
        ends = graph.outputs[0], *graph.inputs[-1 - len(self.sparse) :]
        return max(self._inner_width, *(node.size for node in ends))

    @property
    def jacobian_width(self) -> int:
        if not (form := self.form):
            return self.rows_width * self.size
        return self.rows_width * max((p.value.size for p in form.predictors), default=1)

    def width(self, wanted: Wanted) -> int:
        """The same for `sums`."""
        if not wanted.matrices:
            return self.value_width
        return max(self.value_width, self.jacobian_width if wanted.jacobian else self.rows_width)

    def sums(self, batch: Batch, theta: Array, wanted: Wanted) -> Sums:
        jacobian, meat = self.jacobian_diagonal, self.meat_diagonal
        if not wanted.diagonal:
            jacobian = functools.partial(self.jacobian, dtype=wanted.dtype)
            meat = functools.partial(self.meat, dtype=wanted.dtype)
        parts = zip((self.loss, jacobian, meat), wanted, strict=False)
        found = [add(batch, theta) if is_wanted else UNASKED for add, is_wanted in parts]
        return Sums(*weigh(batch), self.value(batch, theta), *found)

    def rows(self, batch: Batch, theta: Array) -> Array:
        """H for each row, unweighted."""
        return self._each_row(batch, theta)[0]

    def value(self, batch: Batch, theta: Array) -> Array:
        """Σ w·H."""
        if products := self._products(batch, theta):
            return products.value(self.nan_guard(batch))
        return contract("n,np->p", batch.weight + self.nan_guard(batch), self.rows(batch, theta))

    def loss(self, batch: Batch, theta: Array) -> Array:
        if not self.has_loss:
            return jnp.zeros((), theta.dtype)
        products = self._products(batch, theta)
        return products.loss() if products else batch.weight @ self._each_row(batch, theta)[1]

    def jacobian(self, batch: Batch, theta: Array, dtype: DType = None) -> Array:
        """Σ w·∂H/∂θ. The large products may be formed in a shorter `dtype`."""
        if products := self._products(batch, theta):
            return products.jacobian(dtype or theta.dtype)
        return jax.jacfwd(self.value, argnums=1)(batch, theta)

    def meat(self, batch: Batch, theta: Array, dtype: DType = None) -> Array:
        """Σ w·HHᵀ, with sampling weights squared."""
        rows = self.rows(batch, theta) * jnp.sqrt(batch.variance_weight)[:, None]
        rows = rows.astype(dtype or theta.dtype)
        return contract("np,nq->pq", rows, rows).astype(theta.dtype)

    def jacobian_diagonal(self, batch: Batch, theta: Array) -> Array:
        """A preconditioner: exact for regressions, and one probe's estimate otherwise."""
        if products := self._products(batch, theta):
            return products.jacobian_diagonal()
        probe = jnp.sign(irregular(theta))
        estimate = probe * jax.jvp(lambda t: self.value(batch, t), (theta,), (probe,))[1]
        return jnp.full_like(theta, jnp.mean(estimate))

    def meat_diagonal(self, batch: Batch, theta: Array) -> Array:
        if products := self._products(batch, theta):
            return products.squares(batch.variance_weight)
        return batch.variance_weight @ self.rows(batch, theta) ** 2

    def used_leaves(self) -> list[bool]:
        """Which leaves of a row H reads."""
        form = self.factoring
        needed = form.graph.needs(form.graph.outputs)
        return [node in needed for node in form.row]

    @functools.cached_property
    def _inner_width(self) -> int:
        """The most that H makes of one row on the way, with a loop counted by its length."""
        form = self.factoring
        made = (form.row_stage if self.form else form.graph.needs(form.graph.outputs)) & form.on_row
        return max([form.graph.work, *(node.size for node in made)])

    def _each_row(self, batch: Batch, theta: Array) -> tuple[Array, ...]:
        over_rows = jax.vmap(self.function, in_axes=(0, None), axis_size=len(batch.count))
        return over_rows(batch.dense, theta)

    def _products(self, batch: Batch, theta: Array) -> Products | None:
        return Products(self.stages, batch, theta) if self.form else None

    def nan_guard(self, batch: Batch) -> Array:
        """For each row 0, or NaN if what H reads is not finite: `y < θ` or a clip would hide that.

        A design passes its NaN on through the product, so needs no second read.
        """
        form = self.factoring
        designs = {term.design for term in form.terms} if self.form else set()
        total = jnp.zeros_like(batch.count)
        for node, leaf, used in zip(form.row, batch.leaves, self.used_leaves(), strict=True):
            values = leaf.values if isinstance(leaf, SparseRows) else leaf
            if used and node not in designs and jnp.issubdtype(values.dtype, jnp.floating):
                zeros = 0 * jax.lax.stop_gradient(values).astype(total.dtype)
                total += (
                    zeros.sum()
                    if isinstance(leaf, SparseRows)
                    else zeros.reshape(len(total), -1).sum(1)
                )
        return total
