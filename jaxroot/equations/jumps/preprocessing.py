"""Few rows that stand in for many, near the root of an H that jumps.

A row that is far from its jumps stays on its side of them. So those rows can be thinned, once a
constant makes up for what that does to G. This is Portnoy and Koenker's idea, for any H.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree
from jaxroot.data.cpu import on_few_rows
from jaxroot.data.memory import Arrays
from jaxroot.data.slab import Batch
from jaxroot.data.source import one_in
from jaxroot.equations.equation import Equation
from jaxroot.equations.host import blas
from jaxroot.equations.jumps.probing import gap_errors, gaps
from jaxroot.equations.jumps.smoothing import with_bandwidths, with_shift
from jaxroot.equations.problem import Problem

_FAR = 4  # standard errors
_THINNED = 64


def preprocessed(
    problem: Problem, smooth: Problem, theta: Array, root_of_cov: Array, bandwidths: Array
) -> Problem:
    """`smooth` on fewer rows, for a root that lies within θ's standard errors."""
    source: Arrays = problem.source  # type: ignore[assignment]
    given = problem.equation, theta, root_of_cov.astype(theta.dtype), bandwidths > 0
    is_near = _near_rows(source, given, 2 * problem.size)
    near, far = np.flatnonzero(is_near), np.flatnonzero(~is_near)
    table = source.table[np.concatenate([near, kept := far[one_in(_THINNED, len(far))]])]

    # The total weight must stay as it is, for each near row to keep its share of G.
    count = np.ones(len(table), theta.dtype) if table.count is None else table.count.copy()
    weight = blas.product(np.ones(source.rows), source.table.weight)
    count[len(near) :] *= weight[far].sum() / weight[kept].sum()
    few = replace(smooth, source=Arrays(replace(table, count=count), source.dtype))
    whole, part = (with_bandwidths(x, 0 * bandwidths).value(theta) for x in (smooth, few))
    return with_shift(few, whole - part)


def _near_rows(source: Arrays, given: PyTree, width: int) -> np.ndarray:
    if (found := on_few_rows(_is_near, given, source)) is not None:
        return found
    blocks = source.each_row(jax.tree_util.Partial(_of_batch, given), width)
    return np.concatenate([block for _, block in blocks])


def _of_batch(given: PyTree, batch: Batch) -> Array:
    return jax.vmap(_is_near, (None, 0))(given, batch.dense)


def _is_near(given: tuple[Equation, Array, Array, Array], row: list[Array]) -> Array:
    equation, theta, root_of_cov, jumps = given
    stderr = gap_errors(equation, theta, root_of_cov, row)
    return jnp.any(jumps & (jnp.abs(gaps(equation, row, theta)) <= _FAR * stderr))
