"""The covariance that a likelihood gives if it is the true one: φ·(−Σ w·Ω)⁻¹.

A model offers it with a method `dispersion(row, θ)`, which gives a squared Pearson residual, or
None if φ is 1. With `information(row, θ)`, that function's Jacobian takes the place of H's.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxroot.data.batch import Batch
from jaxroot.data.sparse import dense
from jaxroot.equations.equation import Equation
from jaxroot.equations.graph import Traced
from jaxroot.equations.setup import Setup, trace_on_rows
from jaxroot.inference.algebra import Inverse, fetched, namespace
from jaxroot.inference.root import Root, measured
from jaxroot.inference.rows import total_weight
from jaxroot.models.classifiers import Logistic, Softmax
from jaxroot.models.regression import LeastSquares
from jaxroot.numerics.control import is_traced
from jaxroot.numerics.floats import epsilon


def pearson_residual(setup: Setup) -> Traced | None:
    """One row's part in φ, or None if φ is 1. A model with no likelihood is refused."""
    model = setup.model
    if not (isinstance(model, Logistic | Softmax | LeastSquares) or hasattr(model, "dispersion")):
        raise ValueError(
            'correction="model" needs a built-in likelihood: nothing says on what scale another H '
            'is written. correction="HC0" holds for any H.'
        )
    if not is_traced(l2 := getattr(model, "l2", 0)) and l2 != 0:
        raise ValueError(
            'correction="model" does not hold with a penalty `l2`. Use correction="HC0".'
        )
    if isinstance(model, Logistic | Softmax):
        return None
    method = _squared_error if isinstance(model, LeastSquares) else type(model).dispersion  # type: ignore[attr-defined]
    traced = trace_on_rows(Partial(method, model), setup.data.schema, setup.layout)
    return traced if traced.graph.outputs else None


def model_based(setup: Setup, root: Root, residual: Traced | None) -> Any:
    problem, model, inverse = setup.problem, setup.model, root.inverse
    if hasattr(model, "information"):
        function = trace_on_rows(
            Partial(type(model).information, model),  # type: ignore[attr-defined]
            setup.data.schema,
            setup.layout,
            lambda function, *args: (setup.layout.flatten_equations(function(*args)),),
        )
        expected = replace(problem, equation=Equation(function, problem.equation.sparse))
        if root.basis is None:
            inverse = Inverse.of(
                measured(expected, root.theta, "jacobian").jacobian, epsilon(root.theta)
            )
    cov = -(inverse.matrix + inverse.matrix.T) / 2 / fetched(total_weight(problem.source))
    if residual is not None:
        width = problem.equation.rows_width
        squares = problem.source.total(_weighted_sum, residual, root.reported, width=width)
        cov = cov * fetched(squares) / (root.means.n - root.theta.size)
    valid = inverse.exists & (getattr(model, "l2", 0) == 0)
    if not is_traced(valid) and not valid:
        raise ValueError("The expected information is singular at this θ.")
    return cov * namespace(valid).where(valid, 1, np.nan)


def _squared_error(model: LeastSquares, row: Any, theta: Array) -> Any:
    return 2 * model.with_loss(row, theta)[1]  # type: ignore[operator]


def _weighted_sum(batch: Batch, function: Traced, theta: Array) -> Array:
    each = jax.vmap(function, (0, None))([dense(leaf) for leaf in batch.leaves], theta)
    return batch.weight @ jnp.ravel(each)
