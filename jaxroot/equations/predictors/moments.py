"""All the sums of a pass as moments Σ u·x·zᵀ, so that one reading of the rows gives them.

Each u is a number that a row computes from its η, and x and z are designs, or are missing.
"""

import itertools
from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxroot.core.arrays import Array, Flag, or_one
from jaxroot.core.tracing.graph import Node, trace
from jaxroot.data.slab import Batch, power_of_two
from jaxroot.equations.predictors.products import Stages

Slot: TypeAlias = tuple[str, int, int]  # a part of the sums, and the terms or predictors in it
_CANCELS = 16  # Σ may be this much smaller than the moments that it is made from
_TILE_BYTES = 2**16  # the most that XLA keeps in registers
_MOST_SUMS = 2**27  # of all the tiles, which are written to memory


class Moments:
    """`function(etas, leaves, weight, sampling)` gives one row's u, as an array for each key.

    The total for a key has that array's shape, followed by the lengths of its `pair` of designs.
    """

    def __init__(self, stages: Stages, batch: Batch, theta: Array, parts: set[str]) -> None:
        self.stages, self.form, self.theta, self.parts = stages, stages.form, theta, parts
        self.dots = [dot for dot in self.form.dots if dot.value in self.form.on_theta]
        self.leaves, self.weight = batch.leaves, batch.weight
        self.rows = self.leaves, self.weight, batch.sampling
        row = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self.rows)
        self.function = trace(self._numbers, [d.value.example for d in self.dots], *row, order=0)
        self.etas = self.function.graph.inputs[len(self.function.constants) :][: len(self.dots)]

    def pair(self, key: Slot) -> tuple[Node | None, Node | None]:
        part, i, j = key
        terms = [*(term.design for term in self.form.terms), None]
        return terms[i], self.form.predictors[j].design if part == "jacobian" else terms[j]

    def design(self, node: Node | None) -> Array:
        assert node

        def of_row(leaves: list[Array]) -> Array:
            return self.form.graph.evaluate([node], self._given(leaves))[0]

        return jax.vmap(of_row)(self.leaves)

    def assemble(self, totals: dict[Slot, Array]) -> tuple[dict[str, Array], Flag]:
        """The parts; and whether Σ has lost digits, as it does if H is a small difference."""
        stages, theta, mass = self.stages, self.theta, jnp.sum(self.weight)
        terms, predictors = range(len(self.form.terms)), range(len(self.form.predictors))
        means = [totals["value", i, -1][..., 0].T / or_one(mass) for i in terms]
        found = {"value": mass * stages.assemble(theta, means)}
        if "loss" in self.parts:
            found["loss"] = totals["loss", -1, -1][0, 0]
        if "jacobian" in self.parts:
            blocks = [[totals.get(("jacobian", i, j)) for j in predictors] for i in terms]
            blocks = jax.tree.map(lambda x: _by_design(x) / or_one(mass), blocks)
            found["jacobian"] = mass * stages.jacobian(theta, means, blocks)
        if "meat" not in self.parts:
            return found, False

        def block(i: int, j: int) -> Array:
            return block(j, i).T if i > j else jax.vmap(jnp.ravel)(_by_design(totals["meat", i, j]))

        # H = L·z, where z is the terms and then a 1. So Σ = L·(Σ zzᵀ)·Lᵀ.
        zeros, places = jax.tree.map(jnp.zeros_like, means), range(len(terms) + 1)
        slopes = [*jax.jacfwd(stages.assemble, 1)(theta, zeros), stages.assemble(theta, zeros)]
        L = jnp.hstack([slope.reshape(theta.size, -1) for slope in slopes])
        squares = jnp.block([[block(i, j) for j in places] for i in places])
        found["meat"] = L @ squares @ L.T
        bound = (jnp.abs(L) @ jnp.sqrt(jnp.diagonal(squares))) ** 2
        return found, jnp.any(bound > _CANCELS * jnp.diagonal(found["meat"]))

    def _given(self, leaves: list[Array]) -> dict[Node, Array]:
        shared = self.stages.constants | {self.form.graph.inputs[-1]: self.theta}
        return shared | dict(zip(self.form.row, leaves, strict=True))

    def _numbers(
        self, etas: list[Array], leaves: list[Array], weight: Array, sampling: Array | None
    ) -> dict[Slot, Array]:
        given = self._given(leaves) | {d.value: eta for d, eta in zip(self.dots, etas, strict=True)}
        graph, coefficients = self.form.graph, self.stages.coefficients(given)
        found = {("value", i, -1): weight * c for i, c in enumerate(coefficients)}
        if "loss" in self.parts:
            found["loss", -1, -1] = weight * graph.evaluate(graph.outputs[1:2], given)[0]
        for i, row in enumerate(self.stages.slopes(given) if "jacobian" in self.parts else []):
            found |= {("jacobian", i, j): weight * x for j, x in enumerate(row) if x is not None}
        if "meat" in self.parts:
            weight = weight if sampling is None else weight * sampling
            numbered = enumerate([*coefficients, None])
            for (i, a), (j, b) in itertools.combinations_with_replacement(numbered, 2):
                left = weight.reshape(1, 1) if a is None else weight * a[:, None]
                found["meat", i, j] = left if b is None else left * b
        return found


def xla_tile(stages: Stages, rows: int) -> int:
    """The rows in a tile of `by_xla`, or 0: XLA fuses only one design times one number."""
    (term, *others), dots = stages.form.terms, stages.form.dots
    if others or not term.design or term.shape[1] > 1 or len(dots) != 1:
        return 0
    (dot,), size = dots, term.design.size
    tile = min(power_of_two(_TILE_BYTES // (size * stages.dtype.itemsize)), 128)
    is_own = dot.design is term.design and dot.value.size == 1 and dot.value in stages.form.on_theta
    return tile if is_own and tile >= 8 and rows // tile * size <= _MOST_SUMS else 0


def by_xla(moments: Moments) -> dict[Slot, Array]:
    """The totals for a G that has an `xla_tile`."""
    (dot,), weight = moments.dots, moments.weight
    tile = xla_tile(moments.stages, len(weight))
    (beta,) = moments.stages.betas(moments.theta, [dot])

    def of_tile(x: Array, *rows: Array) -> Array:
        # This changes no number. XLA takes it for a softmax, and so makes one GPU kernel of all
        # that follows, which holds the tile on the chip between the two products.
        x = x + 0 * x.max(axis=1, keepdims=True)
        eta = jnp.sum(x * beta.T, axis=1).reshape(-1, *dot.value.shape)
        (u,) = jax.vmap(moments.function)([eta.astype(dot.value.aval.dtype)], *rows).values()
        return jnp.sum(u * x, axis=0)

    whole, rows = len(weight) // tile * tile, (moments.design(dot.design), *moments.rows)
    tiles = jax.tree.map(lambda x: x[:whole].reshape(-1, tile, *x.shape[1:]), rows)
    total = jax.lax.optimization_barrier(jax.vmap(of_tile)(*tiles)).sum(axis=0)
    if whole < len(weight):
        total += of_tile(*jax.tree.map(lambda x: x[whole:], rows))
    return {("value", 0, -1): total[None, :, None]}


def _by_design(total: Array) -> Array:
    """From (m, k, p, q) to (p·m, q, k)."""
    return total.transpose(2, 0, 3, 1).reshape(-1, total.shape[3], total.shape[1])
