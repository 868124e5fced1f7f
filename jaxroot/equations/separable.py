"""An H whose value on a sparse row can be found without touching every parameter.

θ is split into the block W that multiplies the sparse row x, and a few `rest`. The form is

    η = x·W      H_W = x ⊗ c(row, η, rest) − decay·W      H_rest affine in rest and small terms,

which covers every regression with an intercept, dense columns and an l2 penalty.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxroot.core.arrays import Array, DType, Scalar, epsilon
from jaxroot.core.control import on_host
from jaxroot.core.pytrees import Layout, static
from jaxroot.core.shuffle import scrambled
from jaxroot.core.tracing.graph import Node
from jaxroot.core.tracing.programs import compiled
from jaxroot.equations.equation import Equation
from jaxroot.equations.predictors.factoring import LinearPredictor, Term
from jaxroot.equations.predictors.products import Stages

# Below this many parameters a dense update is as cheap. `rest` and the small terms are at most so.
_LEAST, _SMALL = 512, 256


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Separable:
    equation: Equation
    gains: Array  # what each sparse term is multiplied by
    decay: Array
    # (H_rest, the small predictors) = offsets + slopes @ (rest, the small terms)
    offsets: Array
    slopes: Array
    first: int = static()  # where W begins in θ

    @classmethod
    def of(cls, equation: Equation) -> "Separable | None":
        """None if H is not of this form. Its numbers must be concrete."""
        if sum(equation.sparse) != 1 or equation.size < _LEAST or not equation.form:
            return None
        parts = _Parts(equation)
        if not parts.is_plausible():
            return None
        first = int(_locate(equation, 1.0))
        if first + parts.size > equation.size:
            return None
        form, holds = on_host(_fit(equation, first=first))
        return form if holds else None

    def split(self, theta: Array) -> tuple[Array, Array]:
        """W and `rest`."""
        return _Parts(self.equation).split(theta, self.first)

    def join(self, W: Array, rest: Array) -> Array:
        return jnp.concatenate([rest[: self.first], W.ravel(), rest[self.first :]])

    def sums(
        self, leaves: list[Array], weight: Array, eta: Array, rest: Array
    ) -> tuple[Array, Array]:
        """For a batch with these dense leaves and x·W = `eta`: each row's w·c, and Σ w·H_rest."""
        parts, r = _Parts(self.equation), len(rest)
        affine = self.offsets + self.slopes[:, :r] @ rest
        predictors = _unravel(affine[r:], [node.example for node in parts.predictors])
        given = parts.constants | dict(zip(parts.predictors, predictors, strict=True))

        def one_row(leaves: list[Array], eta: Array) -> tuple[Array, Array]:
            value = parts.dot.value
            known = given | dict(zip(parts.dense, leaves, strict=True))
            known[value] = eta.reshape(value.shape).astype(value.aval.dtype)
            wide = jnp.stack(parts.coefficients(known, parts.wide_terms))
            small = [parts.small_term(term, known) for term in parts.small_terms]
            return (self.gains @ wide).astype(rest.dtype), ravel_pytree(small)[0].astype(rest.dtype)

        c, small = jax.vmap(one_row)(leaves, eta)
        H_rest = jnp.sum(weight) * affine[:r] + self.slopes[:r, r:] @ (weight @ small)
        return weight[:, None] * c, H_rest


class _Parts(Stages):
    """An equation's factoring, sorted by what involves the sparse leaf."""

    def __init__(self, equation: Equation) -> None:
        assert equation.form is not None
        super().__init__(equation.function.constants, equation.form)
        form, self.total = self.form, equation.size
        self.leaf = form.row[equation.sparse.index(True)]
        self.dense = [node for node in form.row if node is not self.leaf]
        self.dots = [p for p in form.predictors if p.design is self.leaf]
        others = [p.coefficients for p in form.predictors if p.design is not self.leaf]
        self.predictors = list(dict.fromkeys(others))
        self.wide_terms = [term for term in form.terms if term.design is self.leaf]
        self.small_terms = [term for term in form.terms if term.design is not self.leaf]

    @property
    def dot(self) -> LinearPredictor:
        return self.dots[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.leaf.size, self.dot.value.size

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_plausible(self) -> bool:
        if len(self.dots) != 1 or not self.wide_terms or not self.form.only_in_products(self.leaf):
            return False
        small = sum(math.prod(term.shape) for term in self.small_terms)
        sizes = small, self.total - self.size, sum(node.size for node in self.predictors)
        fits = all(term.shape == self.shape for term in self.wide_terms)
        return fits and 0 <= min(sizes) <= max(sizes) <= _SMALL

    def split(self, theta: Array, first: int) -> tuple[Array, Array]:
        last = first + self.size
        return theta[first:last].reshape(self.shape), jnp.append(theta[:first], theta[last:])

    def multiplier(self, theta: Array) -> Array:
        """What the graph multiplies the sparse row by."""
        return self.betas(theta, [self.dot])[0]

    def from_terms(self, theta: Array, wide: list[Array], small: Array) -> Array:
        """H, from its terms."""
        shapes = [jax.ShapeDtypeStruct(t.shape, theta.dtype) for t in self.small_terms]
        terms = {False: iter(_unravel(small, shapes)), True: iter(wide)}
        means = [next(terms[term.design is self.leaf]) for term in self.form.terms]
        return self.assemble(theta, means)

    def small_term(self, term: Term, known: dict[Node, Array]) -> Array:
        (value,) = self.coefficients(known, [term])
        if term.design is None:
            return value
        return jnp.outer(self.form.graph.evaluate([term.design], known)[0], value)


@compiled
def _locate(equation: Equation, one: Scalar) -> Array:
    """Where W begins. Were `one` a constant, XLA would slowly work this out as it compiled."""
    parts, aval = _Parts(equation), equation.function.graph.inputs[-1].aval
    corner = jax.grad(lambda theta: one * parts.multiplier(theta)[0, 0])
    return jnp.argmax(jnp.abs(corner(jnp.ones(aval.shape, aval.dtype))))


@compiled
def _fit(equation: Equation, *, first: int) -> tuple[Separable, Array]:
    """Read the form's numbers off unit inputs, then test it on irregular ones of many sizes."""
    parts, dtype = _Parts(equation), equation.function.graph.inputs[-1].aval.dtype
    r, terms = parts.total - parts.size, len(parts.wide_terms)
    inputs = r + sum(math.prod(term.shape) for term in parts.small_terms)

    def evaluate(W: Array, wide: list[Array], small: Array) -> tuple[Array, Array, Array]:
        theta = jnp.concatenate([small[:first], W.ravel(), small[first:r]])
        H_W, H_rest = parts.split(parts.from_terms(theta, wide, small[r:]), first)
        outputs = ravel_pytree([H_rest, parts.shared(parts.predictors, theta)])[0].astype(dtype)
        return H_W, outputs, parts.multiplier(theta)

    def unit(vector: Array) -> tuple[Array, Array]:
        W, *wide = (jnp.full(parts.shape, size) for size in vector[: 1 + terms])
        H_W, outputs, _ = evaluate(W, wide, vector[1 + terms :])
        return H_W[0, 0], outputs

    corners, outputs = lax.map(unit, jnp.eye(2 + terms + inputs, 1 + terms + inputs, dtype=dtype))
    offsets, slopes = outputs[-1], (outputs[1 + terms : -1] - outputs[-1]).T
    form = Separable(equation, corners[1 : 1 + terms], -corners[0], offsets, slopes, first)

    def holds(sizes: Array) -> Array:
        W, small = sizes[0] * _noise(parts.shape, 0, dtype), sizes[0] * _noise((inputs,), 1, dtype)
        wide = [sizes[1] * _noise(parts.shape, 2 + number, dtype) for number in range(terms)]
        H_W, outputs, multiplier = evaluate(W, wide, small)
        pieces = [-form.decay * W, *(gain * x for gain, x in zip(form.gains, wide, strict=True))]
        margin = 64 * epsilon(W)
        bound = jnp.abs(offsets) + (jnp.abs(slopes) + jnp.abs(offsets)[:, None]) @ jnp.abs(small)
        return (
            jnp.all(multiplier == W)
            & jnp.all(jnp.abs(H_W - sum(pieces)) <= margin * sum(map(jnp.abs, pieces)))
            & jnp.all(jnp.abs(outputs - offsets - slopes @ small) <= margin * bound)
        )

    return form, jnp.all(lax.map(holds, np.array([[1, 1], [1e-6, 0], [1e8, 1e3]], dtype)))


def _noise(shape: tuple[int, ...], seed: int, dtype: DType) -> Array:
    words = scrambled(
        jnp.arange(math.prod(shape), dtype=jnp.uint32) + np.uint32(seed * 77777777 + 1)
    )
    return (words.astype(dtype) / 2.0**31 - 1).reshape(shape)


def _unravel(flat: Array, like: list[jax.ShapeDtypeStruct]) -> list[Array]:
    return Layout.of(like, flat.dtype).unflatten(flat, [part.dtype for part in like])
