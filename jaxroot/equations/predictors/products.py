"""A factored H, summed by matrix products: β(θ) before the rows, c(row, η) on each, Λ after."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, DType, PyTree, Scalar, contract, irregular, or_one, xp
from jaxroot.core.pytrees import static
from jaxroot.core.tracing.graph import Graph, Node
from jaxroot.data.slab import Batch
from jaxroot.data.sparse import SparseRows, dense
from jaxroot.equations.predictors.factoring import Factoring, LinearPredictor, Term

PROBES = 4  # directions from which the diagonal of a row's slopes is found
Design: TypeAlias = Array | SparseRows | None


def _by_vmap(function: Callable[..., PyTree], shared: PyTree, rows: PyTree) -> PyTree:
    return jax.vmap(functools.partial(function, shared))(rows)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stages:
    """Coefficients have m entries for each row, and the mean of a term is a (p, m) matrix."""

    values: Sequence[Array]  # of the graph's constants
    form: Factoring = static()

    @property
    def graph(self) -> Graph:
        return self.form.graph

    @property
    def constants(self) -> dict[Node, Array]:
        return dict(zip(self.graph.inputs, self.values, strict=False))

    @property
    def dtype(self) -> DType:
        return self.graph.inputs[-1].aval.dtype

    def shared(self, nodes: Sequence[Node], theta: Array) -> list[Array]:
        """Values that are the same for every row."""
        return self.graph.evaluate(nodes, self.constants | {self.graph.inputs[-1]: theta})

    def betas(
        self, theta: Array, predictors: Sequence[LinearPredictor] | None = None
    ) -> list[Array]:
        """Each predictor's coefficients, as a (q, k) matrix."""
        predictors = predictors or self.form.predictors
        values = self.shared([p.coefficients for p in predictors], theta)
        return [
            jnp.reshape(value.T if p.transposed else value, (-1, p.value.size))
            for p, value in zip(predictors, values, strict=True)
        ]

    def coefficients(
        self, given: Mapping[Node, Array], terms: Sequence[Term] | None = None
    ) -> list[Array]:
        """Each term's c, from all that is `given` of one row."""
        terms = self.form.terms if terms is None else terms
        parts = [node for term in terms for node in term.parts]
        values = dict(zip(parts, self.graph.evaluate(parts, given), strict=True))
        coefficients = []
        for term in terms:
            value = jnp.ravel(values[term.base]) if term.base else jnp.ones(1, self.dtype)
            for node, divides in term.factors:
                number = jnp.ravel(values[node])
                value = value / number if divides else value * number
            coefficients.append(value.astype(jnp.result_type(value, self.dtype)))
        return coefficients

    def slopes(self, given: Mapping[Node, Array]) -> list[list[Array | None]]:
        """One row's ∂cₜ/∂ηⱼ as (m, k) arrays, or None where it is zero by construction."""
        form, predictors = self.form, self.form.predictors
        nodes = [predictor.value for predictor in predictors]
        if not nodes:
            return [[] for _ in form.terms]

        def coefficients(values: list[Array]) -> list[Array]:
            return self.coefficients({**given, **dict(zip(nodes, values, strict=True))})

        slopes = jax.jacfwd(coefficients)(self.graph.evaluate(nodes, given))
        return [
            [
                slope.reshape(len(slope), -1) if form.depends(term, predictor) else None
                for predictor, slope in zip(predictors, row, strict=True)
            ]
            for term, row in zip(form.terms, slopes, strict=True)
        ]

    def assemble(self, theta: Array, means: Sequence[Array]) -> Array:
        """Λ."""
        shared = zip(self.form.shared, self.shared(self.form.shared, theta), strict=True)
        return self.form.assemble(dict(shared), means).astype(theta.dtype)

    def jacobian(
        self,
        theta: Array,
        means: list[Array],
        blocks: list[list[Array | None]],
        each: Callable[..., PyTree] = _by_vmap,
    ) -> Array:
        """The chain rule through Λ, the means of xₜ ⊗ ∂cₜ/∂ηⱼ ⊗ xⱼ, and β(θ).

        `each(function, shared, rows)` maps a function over rows.
        """
        shapes = [(p.coefficients.size // p.value.size, p.value.size) for p in self.form.predictors]
        moves = []
        for mean, row in zip(means, blocks, strict=True):
            filled = [
                xp.zeros_like(theta, shape=(mean.size, *shape)) if x is None else x
                for shape, x in zip(shapes, row, strict=True)
            ]
            move = (
                each(_pulled_back, (self, theta), filled)
                if row
                else np.zeros((mean.size, theta.size))
            )
            moves.append(move.T.reshape(-1, *mean.shape).astype(mean.dtype))
        directions = xp.diag(xp.ones_like(theta))
        return each(move_of_value, (self, theta, means), (directions, moves)).T

    def own_slopes(self, given: Mapping[Node, Array]) -> list[list[Array | None]]:
        """For A's diagonal: the diagonal of each slope in which a design meets itself.

        Outputs beyond `PROBES` share a direction, and its signs make their cross terms cancel.
        """
        form, nodes = self.form, [predictor.value for predictor in self.form.predictors]
        etas = dict(zip(nodes, self.graph.evaluate(nodes, given), strict=True))

        def own(term: Term, predictor: LinearPredictor) -> Array | None:
            node, (p, m) = predictor.value, term.shape
            meets = predictor.design is term.design and predictor.coefficients.size == p * m
            if not (meets and node.size == m and form.depends(term, predictor)):
                return None

            def coefficient(eta: Array) -> Array:
                return self.coefficients({**given, **etas, node: eta}, [term])[0]

            def along(probe: Array) -> Array:
                return probe * jax.jvp(coefficient, (etas[node],), (probe.reshape(node.shape),))[1]

            shared = np.arange(m) % PROBES == np.arange(min(m, PROBES))[:, None]
            probes = shared * np.sign(irregular(np.ones(m)))
            return jax.vmap(along)(probes.astype(node.aval.dtype)).sum(axis=0)

        return [[own(term, predictor) for predictor in form.predictors] for term in form.terms]

    def diagonal(self, theta: Array, means: list[Array], own: list[list[Array | None]]) -> Array:
        """A's diagonal, from the means of x² ⊗ `own_slopes`.

        It is exact where each term's design multiplies its own parameters, as in any regression.
        """
        ones = jnp.ones_like(theta)
        _, betas = jax.jvp(self.betas, (theta,), (ones,))
        moves = [
            sum((b * x for b, x in zip(betas, row, strict=True) if x is not None), 0 * mean)
            for mean, row in zip(means, own, strict=True)
        ]
        moves = [move.astype(mean.dtype) for move, mean in zip(moves, means, strict=True)]
        return jax.jvp(self.assemble, (theta, means), (ones, moves))[1]

    def squares(self, theta: Array, sums: list[Array], weight: Array) -> Array:
        """Roughly Σ w·H², from each term's Σ w·x² ⊗ c². Products of two terms are left out."""
        sizes = [jnp.sqrt(total) for total in sums]
        zeros = [jnp.zeros_like(size) for size in sizes]
        shared, varying = jax.jvp(lambda means: self.assemble(theta, means), (zeros,), (sizes,))
        return varying**2 + weight * shared**2


def move_of_value(at: tuple[Stages, Array, list[Array]], moves: PyTree) -> Array:
    """How Λ moves with θ and with the terms' means."""
    stages, *point = at
    point, moves = jax.tree.map(lambda x: x.astype(stages.dtype), (point, list(moves)))
    return jax.jvp(stages.assemble, point, moves)[1]


def _pulled_back(at: tuple[Stages, Array], slopes: list[Array]) -> Array:
    """From slopes in each β to the slope in θ."""
    betas, pull_back = jax.vjp(at[0].betas, at[1])
    return pull_back([x.astype(beta.dtype) for x, beta in zip(slopes, betas, strict=True)])[0]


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
        product = (
            design @ beta
            if isinstance(design, SparseRows)
            else contract("np,p...->n...", design, beta)
        )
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

    def _means(self, nan_guard: Scalar = 0) -> list[Array]:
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
