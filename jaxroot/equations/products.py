"""Sums over a batch as matrix products, for an H that `factoring` has taken apart."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxroot.data.batch import Batch
from jaxroot.data.sparse import SparseRows, dense
from jaxroot.equations.factoring import Factoring, Predictor, Term
from jaxroot.equations.graph import Node
from jaxroot.numerics.floats import contract, or_one

Design = Array | SparseRows | None


class Products:
    """One batch at one θ. Coefficients are (rows, m) arrays, and term means are (p, m)."""

    def __init__(self, form: Factoring, constants: Sequence[Any], batch: Batch, theta: Array):
        self.form, self.theta = form, theta
        self.constants = dict(zip(form.graph.inputs, constants, strict=False))
        self.leaves = {
            node: leaf if form.only_in_products(node) else dense(leaf)
            for node, leaf in zip(form.row, batch.leaves, strict=True)
        }
        self.mass = jnp.sum(batch.weight)
        self.share = batch.weight / or_one(self.mass)
        self.dots: dict[Node, Array] = {}
        for dot in form.dots:  # one may be the design of the next
            self.dots[dot.value] = self._dot(dot)

    def value(self) -> Array:
        return self.mass * self._assemble(self.theta, self._means())

    def loss(self) -> Array:
        return self.mass * (self.share @ self._each_row(self.form.graph.outputs[1]))

    def jacobian(self, dtype: Any) -> Array:
        """The chain rule through Λ, the blocks Σ xₜxⱼᵀ ∂cₜ/∂ηⱼ (formed in `dtype`), and β(θ)."""
        betas, pull_back = jax.vjp(self._betas, self.theta)
        means, moves = self._means(), []
        for term, mean, slopes in zip(self.form.terms, means, self._slopes(), strict=True):
            blocks = [
                jnp.zeros((mean.size, *beta.shape), beta.dtype)
                if slope is None
                else self._block(term, predictor, slope, dtype).astype(beta.dtype)
                for predictor, beta, slope in zip(self.form.predictors, betas, slopes, strict=True)
            ]
            (move,) = jax.vmap(pull_back, axis_size=mean.size)(blocks)
            moves.append(move.T.reshape(-1, *mean.shape).astype(mean.dtype))

        def column(direction: Array, moves: list[Array]) -> Array:
            return jax.jvp(self._assemble, (self.theta, means), (direction, moves))[1]

        identity = jnp.eye(self.theta.size, dtype=self.theta.dtype)
        return self.mass * jax.vmap(column, out_axes=1)(identity, moves)

    def jacobian_diagonal(self) -> Array:
        """Exact where each term's design multiplies its own parameters, as in any regression."""
        ones = jnp.ones_like(self.theta)
        _, betas = jax.jvp(self._betas, (self.theta,), (ones,))
        means, moves = self._means(), []
        for term, mean, slopes in zip(self.form.terms, means, self._slopes(), strict=True):
            move = jnp.zeros_like(mean)
            for predictor, beta, slope in zip(self.form.predictors, betas, slopes, strict=True):
                if slope is not None and predictor.design is term.design and beta.size == mean.size:
                    own = self.share[:, None] * jnp.diagonal(slope, axis1=1, axis2=2)
                    move += beta * _transposed_times(_squared(self._design(term.design)), own)
            moves.append(move)
        return self.mass * jax.jvp(self._assemble, (self.theta, means), (ones, moves))[1]

    def squares(self, weight: Array) -> Array:
        """Roughly Σ weight·H², leaving out the products of different terms."""
        sizes = [
            jnp.sqrt(_transposed_times(_squared(self._design(t.design)), weight[:, None] * c**2))
            for t, c in zip(self.form.terms, self._coefficients(), strict=True)
        ]
        zeros = [jnp.zeros_like(size) for size in sizes]
        shared, varying = jax.jvp(lambda m: self._assemble(self.theta, m), (zeros,), (sizes,))
        return varying**2 + jnp.sum(weight) * shared**2

    def _shared(self, nodes: Sequence[Node], theta: Array) -> list[Array]:
        graph = self.form.graph
        return graph.evaluate(nodes, self.constants | {graph.inputs[-1]: theta})

    def _betas(self, theta: Array, predictors: Sequence[Predictor] | None = None) -> list[Array]:
        """Each predictor's coefficients, as a (q, k) matrix."""
        predictors = predictors or self.form.predictors
        values = self._shared([p.coefficients for p in predictors], theta)
        return [
            jnp.reshape(value.T if p.transposed else value, (-1, p.value.size))
            for p, value in zip(predictors, values, strict=True)
        ]

    def _dot(self, dot: Predictor) -> Array:
        (beta,) = self._betas(self.theta, [dot])
        design = self._design(dot.design)
        assert design is not None
        beta = beta[:, 0] if dot.value.size == 1 else beta
        sparse = isinstance(design, SparseRows)
        product = design @ beta if sparse else contract("np,p...->n...", design, beta)
        return product.reshape(-1, *dot.value.shape).astype(dot.value.aval.dtype)

    def _assemble(self, theta: Array, means: Sequence[Array]) -> Array:
        shared = zip(self.form.shared, self._shared(self.form.shared, theta), strict=True)
        return self.form.assemble(dict(shared), means).astype(theta.dtype)

    def _over_rows(self, function: Any) -> Any:
        """Map `function(given)` over the rows, where `given` holds all that is known of one."""
        varying = {n: leaf for n, leaf in self.leaves.items() if not isinstance(leaf, SparseRows)}
        varying |= self.dots
        shared = self.constants | {self.form.graph.inputs[-1]: self.theta}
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

    def _row_coefficients(self, given: dict[Node, Any]) -> list[Array]:
        parts = [node for term in self.form.terms for node in term.parts]
        values = dict(zip(parts, self.form.graph.evaluate(parts, given), strict=True))
        coefficients = []
        for term in self.form.terms:
            value = jnp.ravel(values[term.base]) if term.base else jnp.ones(1, self.theta.dtype)
            for node, divides in term.factors:
                number = jnp.ravel(values[node])
                value = value / number if divides else value * number
            coefficients.append(value.astype(jnp.result_type(value, self.theta)))
        return coefficients

    def _coefficients(self) -> list[Array]:
        return self._over_rows(self._row_coefficients)

    def _means(self) -> list[Array]:
        return [
            _transposed_times(self._design(term.design), self.share[:, None] * coefficient)
            for term, coefficient in zip(self.form.terms, self._coefficients(), strict=True)
        ]

    def _slopes(self) -> list[list[Array | None]]:
        """∂cₜ/∂ηⱼ as (rows, m, k) arrays, or None where it is zero by construction."""
        form = self.form
        nodes = [predictor.value for predictor in form.predictors]

        def one_row(given: dict[Node, Any]) -> Any:
            def coefficients(values: list[Array]) -> list[Array]:
                return self._row_coefficients(given | dict(zip(nodes, values, strict=True)))

            return jax.jacfwd(coefficients)(form.graph.evaluate(nodes, given))

        slopes = self._over_rows(one_row) if nodes else [[] for _ in form.terms]
        return [
            [
                slope.reshape(*slope.shape[:2], -1) if form.depends(term, predictor) else None
                for predictor, slope in zip(form.predictors, row, strict=True)
            ]
            for term, row in zip(form.terms, slopes, strict=True)
        ]

    def _block(self, term: Term, predictor: Predictor, slope: Array, dtype: Any) -> Array:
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


def _squared(design: Design) -> Design:
    if isinstance(design, SparseRows):
        return design.squared()
    return None if design is None else design**2
