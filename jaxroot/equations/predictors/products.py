"""Sums over a batch as matrix products, for an H that `factoring` has taken apart."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxroot.core.arrays import Array, DType, PyTree
from jaxroot.core.floats import contract, or_one
from jaxroot.core.tracing.graph import Node
from jaxroot.data.slab import Batch
from jaxroot.data.sparse import SparseRows, dense
from jaxroot.equations.predictors.factoring import LinearPredictor, Term
from jaxroot.equations.predictors.stages import Stages

Design: TypeAlias = Array | SparseRows | None


class Products:
    """One batch at one θ."""

    def __init__(self, stages: Stages, batch: Batch, theta: Array) -> None:
        self.form, self.stages, self.theta = (form := stages.form), stages, theta
        self.leaves = {
            node: leaf if form.only_in_products(node) else dense(leaf)
            for node, leaf in zip(form.row, batch.leaves, strict=True)
        }
        self.mass = jnp.sum(batch.weight)
        self.share = batch.weight / or_one(self.mass)
        self.dots: dict[Node, Array] = {}
        for dot in form.dots:  # one may be the design of the next
            self.dots[dot.value] = self._dot(dot)

    def value(self, nan_guard: Array) -> Array:
        return self.mass * self.stages.assemble(self.theta, self._means(nan_guard))

    def loss(self) -> Array:
        return self.mass * (self.share @ self._each_row(self.form.graph.outputs[1]))

    def jacobian(self, dtype: DType) -> Array:
        """The large products are formed in `dtype`."""
        form = self.form
        blocks = [
            [
                None if slope is None else self._block(term, predictor, slope, dtype)
                for predictor, slope in zip(form.predictors, row, strict=True)
            ]
            for term, row in zip(form.terms, self._over_rows(self.stages.slopes), strict=True)
        ]
        return self.mass * self.stages.jacobian(self.theta, self._means(), blocks)

    def jacobian_diagonal(self) -> Array:
        own = [
            [None if x is None else self._of_squares(term, self.share[:, None] * x) for x in row]
            for term, row in zip(
                self.form.terms, self._over_rows(self.stages.own_slopes), strict=True
            )
        ]
        return self.mass * self.stages.diagonal(self.theta, self._means(), own)

    def squares(self, weight: Array) -> Array:
        pairs = zip(self.form.terms, self._over_rows(self.stages.coefficients), strict=True)
        sums = [self._of_squares(term, weight[:, None] * c**2) for term, c in pairs]
        return self.stages.squares(self.theta, sums, jnp.sum(weight))

    def _dot(self, dot: LinearPredictor) -> Array:
        (beta,) = self.stages.betas(self.theta, [dot])
        design = self._design(dot.design)
        assert design is not None
        beta = beta[:, 0] if dot.value.size == 1 else beta
        sparse = isinstance(design, SparseRows)
        product = design @ beta if sparse else contract("np,p...->n...", design, beta)
        return product.reshape(-1, *dot.value.shape).astype(dot.value.aval.dtype)

    def _over_rows(self, function: Callable[[dict[Node, Array]], PyTree]) -> PyTree:
        """Map `function(given)` over the rows, where `given` holds all that is known of one."""
        varying = {n: leaf for n, leaf in self.leaves.items() if not isinstance(leaf, SparseRows)}
        varying |= self.dots
        shared = self.stages.constants | {self.form.graph.inputs[-1]: self.theta}
        return jax.vmap(
            lambda values: function(shared | dict(zip(varying, values, strict=True))),
            axis_size=len(self.share),
        )(list(varying.values()))

    def _each_row(self, node: Node) -> Array:
        return self._over_rows(lambda given: self.form.graph.evaluate([node], given)[0])

    def _design(self, node: Node | None) -> Design:
        if node is None:
            return None
        return self.leaves[node] if node in self.leaves else self._each_row(node)

    def _means(self, nan_guard: Array = 0) -> list[Array]:
        pairs = zip(self.form.terms, self._over_rows(self.stages.coefficients), strict=True)
        share = (self.share + nan_guard)[:, None]
        return [_transposed_times(self._design(t.design), share * c) for t, c in pairs]

    def _of_squares(self, term: Term, coefficients: Array) -> Array:
        design = self._design(term.design)
        if design is not None:
            design = design.squared() if isinstance(design, SparseRows) else design**2
        return _transposed_times(design, coefficients)

    def _block(self, term: Term, predictor: LinearPredictor, slope: Array, dtype: DType) -> Array:
        """The mean of xₜ ⊗ slope ⊗ xⱼ, as a (p·m, q, k) array."""
        rows, _, k = slope.shape
        left, right = (
            jnp.ones((rows, 1), dtype) if x is None else dense(x).astype(dtype)
            for x in (self._design(term.design), self._design(predictor.design))
        )
        slope = (self.share[:, None, None] * slope).astype(dtype)
        # The slope is multiplied into the narrower design, which keeps the temporary small.
        if left.shape[1] < right.shape[1]:
            block = contract("npmk,nq->pmqk", left[:, :, None, None] * slope[:, None], right)
        else:
            block = contract("np,nmkq->pmqk", left, slope[..., None] * right[:, None, None])
        return block.reshape(-1, right.shape[1], k)


def _transposed_times(design: Design, coefficients: Array) -> Array:
    """XᵀC, where no design is a column of ones."""
    if design is None:
        return jnp.sum(coefficients, axis=0, keepdims=True)
    if isinstance(design, SparseRows):
        return design.transposed_times(coefficients)
    if coefficients.shape[1] == 1:
        return contract("n,np->p", coefficients[:, 0], design)[:, None]
    return contract("np,nm->pm", design, coefficients)
