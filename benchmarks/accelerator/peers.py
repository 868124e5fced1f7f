"""Minimisers that run on an accelerator, for a loss that is written once for JAX and PyTorch.

A loss is `loss(xp, theta, *arrays)`, where `xp` holds the few functions that the two name or
define differently.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.racing import Peer

TOLERANCES = [10.0**-k for k in range(2, 8)]
MOST_STEPS = 300

JAX = SimpleNamespace(
    exp=jnp.exp,
    log=jnp.log,
    softplus=jax.nn.softplus,
    # Everyone multiplies in full float32, as jaxroot and PyTorch do, and not in TF32 or bfloat16.
    matmul=functools.partial(jnp.matmul, precision="highest"),
    take=lambda x, ids: x[ids],
    sum_by=lambda x, ids, count: jax.ops.segment_sum(x, ids, count),
)


def _torch_functions(torch) -> SimpleNamespace:
    return SimpleNamespace(
        exp=torch.exp,
        log=torch.log,
        softplus=torch.nn.functional.softplus,
        matmul=torch.matmul,
        take=lambda x, ids: x.index_select(0, ids),
        sum_by=lambda x, ids, count: x.new_zeros(count).index_add(0, ids, x),
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _by_optax(optax, loss: Callable, size: int, arrays: tuple, tol: float) -> jax.Array:
    def step(carry):
        theta, state = carry
        value, grad = optax.value_and_grad_from_state(objective)(theta, state=state)
        move, state = solver.update(grad, state, theta, value=value, grad=grad, value_fn=objective)
        return theta + move, state

    def is_unfinished(carry):
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < MOST_STEPS) & (jnp.abs(grad).max() > tol))

    solver, objective = optax.lbfgs(20), lambda theta: loss(JAX, theta, *arrays)
    start = jnp.zeros(size)
    return jax.lax.while_loop(is_unfinished, step, (start, solver.init(start)))[0]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _by_optimistix(optx, loss: Callable, size: int, arrays: tuple, tol: float) -> jax.Array:
    def objective(theta, arrays):
        return loss(JAX, theta, *arrays)

    given = optx.LBFGS(tol, tol), jnp.zeros(size), arrays
    return optx.minimise(objective, *given, max_steps=MOST_STEPS, throw=False).value


def _by_torch(torch, loss: Callable, size: int, arrays: tuple, tol: float) -> np.ndarray:
    def closure():
        solver.zero_grad()
        value = loss(xp, theta, *tensors)
        value.backward()
        return value.detach()

    # These share JAX's memory, so nothing is copied.
    xp, tensors = _torch_functions(torch), [torch.from_dlpack(array) for array in arrays]
    theta = torch.zeros(size, device=tensors[0].device, requires_grad=True)
    options = {"tolerance_grad": tol, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    solver = torch.optim.LBFGS([theta], max_iter=MOST_STEPS, history_size=20, **options)
    solver.step(closure)
    return theta.detach().cpu().numpy()


def minimisers(loss: Callable, size: int, *arrays: np.ndarray) -> list[Peer]:
    """Three kinds of L-BFGS, for a θ of `size` numbers. The arrays are placed outside the clock."""

    def fit(minimise, module, *_, tol):
        return minimise(module, loss, size, arrays, tol)

    arrays = jax.device_put(arrays)
    ways = [("optax", "optax", _by_optax), ("optimistix", "optimistix", _by_optimistix)]
    ways += [("PyTorch", "torch", _by_torch)] * (jax.default_backend() != "tpu")
    return [
        Peer(name, module, functools.partial(fit, way), TOLERANCES, compiles=True)
        for name, module, way in ways
    ]


def by_cuml(X, y, l2: float = 0.0) -> Peer:
    """Logistic regression, on a JAX array or a SciPy sparse matrix."""

    @functools.cache
    def placed():
        import cupy
        import cupyx.scipy.sparse

        place = cupy.from_dlpack if isinstance(X, jax.Array) else cupyx.scipy.sparse.csr_matrix
        return place(X), cupy.from_dlpack(jnp.asarray(y))

    def fit(cuml, *_, tol):
        options = {"C": 1 / (l2 * len(y))} if l2 else {"penalty": None}
        options |= {"tol": tol, "max_iter": MOST_STEPS, "lbfgs_memory": 20, "output_type": "numpy"}
        model = cuml.LogisticRegression(fit_intercept=False, **options)
        return np.ravel(model.fit(*placed()).coef_)

    return Peer("cuML", "cuml", fit, TOLERANCES, compiles=True)
