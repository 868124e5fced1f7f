"""The algebra of a traced solve against NumPy's, on both sides of the size where LAPACK begins."""

import jax
import numpy as np
import pytest
import scipy.linalg

from jaxroot.core.arrays import solve_lower, xp


@jax.jit
@jax.vmap
def factored(matrix, definite, target):
    factor = xp.linalg.cholesky(definite)
    return xp.linalg.inv(matrix), factor, solve_lower(factor, target), xp.diagonal(matrix[:, 1:])


@pytest.mark.parametrize("size", [2, 16, 17])
def test_a_batch_is_factored_as_numpy_does(size):
    rng = np.random.default_rng(size)
    matrices, targets = rng.normal(size=(6, size, size)), rng.normal(size=(6, size))
    matrices[0] = np.roll(np.eye(size), 1, axis=0)  # which has no pivot on its diagonal
    definite = matrices @ matrices.mT + np.eye(size)
    matrices[-1, :, -1], definite[-1, -1, -1] = 0, -1

    *found, diagonal = factored(matrices, definite, targets)
    factors = np.linalg.cholesky(definite[:-1])
    solved = [
        scipy.linalg.solve_triangular(*x, lower=True) for x in zip(factors, targets, strict=False)
    ]
    for own, expected in zip(found, (np.linalg.inv(matrices[:-1]), factors, solved), strict=True):
        np.testing.assert_allclose(own[:-1], expected, rtol=1e-9, atol=1e-11)
        assert not np.isfinite(own[-1]).all()
    np.testing.assert_array_equal(diagonal, matrices[:, :, 1:].diagonal(0, 1, 2))
