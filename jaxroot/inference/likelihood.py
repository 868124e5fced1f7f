"""The covariance that a likelihood gives if it is the true one: φ·(−Σ w·Ω)⁻¹."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.control import in_float64, insist, on_host
from jaxroot.core.tracing.graph import Traced
from jaxroot.data.slab import Batch
from jaxroot.data.sparse import dense
from jaxroot.equations.base import Likelihood, RowFunction
from jaxroot.equations.orthogonal import in_basis
from jaxroot.equations.setup import Setup, trace_on_rows
from jaxroot.inference.root import Root
from jaxroot.inference.rows import total_weight


def checked_likelihood(setup: Setup) -> Likelihood:
    if (likelihood := setup.model.likelihood()) is None:
        raise ValueError(
            'correction="model" needs a built-in likelihood: nothing says on what scale another H '
            'is written. correction="HC0" holds for any H.'
        )
    message = 'correction="model" does not hold with a penalty `l2`. Use correction="HC0".'
    insist(xp.all(likelihood.penalty == 0), lambda: ValueError(message))
    return likelihood


def model_based(setup: Setup, root: Root, likelihood: Likelihood) -> Array:
    problem, jacobian = setup.problem, root.jacobian
    on_rows = functools.partial(trace_on_rows, schema=setup.data.schema, layout=setup.layout)
    if likelihood.information:

        def flat(function: RowFunction, *args: PyTree) -> tuple[Array]:
            return (setup.layout.flatten_equations(function(*args)),)

        expected = problem.with_function(on_rows(likelihood.information, call=flat))
        if root.basis is not None:
            expected = in_basis(expected, root.basis.astype(root.theta.dtype))
        jacobian = problem.factor_jacobian(
            in_float64(expected.measure(root.theta, "jacobian").jacobian)
        )  # type: ignore[assignment]
    cov = -(jacobian.inverse + jacobian.inverse.T) / 2 / in_float64(total_weight(problem.source))
    if likelihood.dispersion:
        pearson = problem.with_function(on_rows(likelihood.dispersion)).held(root.reported, False)
        given = pearson.equation.function, root.reported
        squares = pearson.source.total(_weighted_sum, *given, width=problem.equation.rows_width)
        spare = root.means.n - root.theta.size - setup.nuisance.count(())
        cov = cov * in_float64(squares) / spare
    insist(
        jacobian.full_rank, lambda: ValueError("The expected information is singular at this θ.")
    )
    return cov * xp.where(jacobian.full_rank & xp.all(on_host(likelihood.penalty == 0)), 1, np.nan)


def _weighted_sum(batch: Batch, function: Traced, theta: Array) -> Array:
    each = jax.vmap(function, (0, None))([dense(leaf) for leaf in batch.leaves], theta)
    return batch.weight @ jnp.ravel(jax.tree.leaves(each)[0])
