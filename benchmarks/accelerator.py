"""Large float32 problems that already lie on the device, beside optimistix and PyTorch.

The shapes are those of the public epsilon, HIGGS and avazu sets; the data is generated. On a CPU
only the quick sizes are run.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxroot
from benchmarks import racing
from benchmarks.by_hand import logistic_H

TOLERANCES = [10.0**-k for k in range(1, 8)]


def generate(n: int, d: int) -> tuple[jax.Array, jax.Array]:
    """Like `racing.regression`, but on the device."""

    @jax.jit
    def draw(keys):
        X = jax.random.normal(keys[0], (n, d)) + jax.random.normal(keys[1], (n, 1))
        chance = jax.nn.sigmoid(X @ jax.random.normal(keys[2], (d,)) / np.sqrt(2 * d))
        scales = 10 ** jax.random.uniform(keys[3], (d,), minval=-0.5, maxval=0.5)
        return X * scales, jax.random.bernoulli(keys[4], chance).astype(X.dtype)

    return draw(jax.random.split(jax.random.key(0), 5))


def loss(theta, data):
    eta = jnp.matmul(data[0], theta, precision="highest")
    return jnp.mean(jax.nn.softplus(eta) - data[1] * eta)


def optimistix(X: jax.Array, y: jax.Array):
    import optimistix as optx

    def fit(tol):
        solver, start = optx.LBFGS(tol, tol), jnp.zeros(X.shape[1])
        return optx.minimise(loss, solver, start, (X, y), max_steps=300, throw=False).value

    return fit


def torch(X, y: jax.Array, l2: float = 0.0):
    import torch

    y = torch.from_dlpack(y)
    if scipy.sparse.issparse(X):
        X, transposed = (
            torch.sparse_csr_tensor(A.indptr, A.indices, A.data, A.shape, device=y.device)
            for A in (X, X.T.tocsr())
        )
    else:
        X = torch.from_dlpack(X)
        transposed = X.T

    def fit(tol):
        theta = torch.zeros(X.shape[1], device=X.device)
        options = {"tolerance_grad": tol, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
        optimiser = torch.optim.LBFGS([theta], max_iter=300, history_size=20, **options)

        def closure():
            eta = X @ theta
            theta.grad = transposed @ (torch.sigmoid(eta) - y) / len(y) + l2 * theta
            loss = torch.nn.functional.binary_cross_entropy_with_logits(eta, y)
            return loss + l2 / 2 * theta @ theta

        optimiser.step(closure)
        return theta.detach().cpu().numpy()

    return fit


def dense(name: str, n: int, d: int) -> dict:
    data = X, _ = generate(n, d)
    start = jnp.zeros(d)

    def ours(tol):
        return jaxroot.solve(logistic_H, data, start, tol=tol)

    accurate = racing.within(np.asarray(ours(None).theta), np.asarray(X[:2000]), digits=3e-3)
    taken, fit = racing.race(ours, TOLERANCES, accurate)
    theirs = {
        peer.__name__: racing.race(peer(*data), TOLERANCES, accurate)[0]
        for peer in (optimistix, torch)
        if racing.installed(peer.__name__)
    }
    descend = jaxroot.FixedPoint(1e-3)
    one_pass = racing.seconds(lambda: jaxroot.iterate(logistic_H, data, start, descend, 20)) / 20
    total = jax.jit(jnp.sum)
    read = racing.seconds(lambda: total(X))
    return {
        "data": f"{name} {n:,}×{d:,}",
        **racing.versus(taken, theirs),
        "passes": float(fit.passes),
        "measured GB/s": X.nbytes / read / 1e9,
        "gradient pass's share of it": read / one_pass,
    }


def sparse(n: int, d: int) -> dict:
    X, y = racing.clicks(n, d)
    data, model = (X.astype(np.float32), y.astype(np.float32)), jaxroot.models.logistic(1 / n)

    def objective(result):
        theta = np.asarray(getattr(result, "theta", result), float)
        return np.logaddexp(0, (1 - 2 * y) * (X @ theta)).mean() + theta @ theta / (2 * n)

    def accurate(result):
        return objective(result) <= least * (1 + 1e-5)

    least = objective(jaxroot.solve(model, data, tol=1e-3))
    taken, fit = racing.race(lambda tol: jaxroot.solve(model, data, tol=tol), TOLERANCES, accurate)
    theirs = {}
    if racing.installed("torch"):
        peer = torch(data[0], jnp.asarray(data[1]), 1 / n)
        theirs["torch"] = racing.race(peer, TOLERANCES[3:], accurate)[0]
    row = {"data": f"avazu-like {n:,}×{d:,}", **racing.versus(taken, theirs)}
    return row | {"passes": float(fit.passes)}


def run(quick: bool) -> list[dict]:
    jax.config.update("jax_enable_x64", False)
    if quick or jax.default_backend() == "cpu":
        return [dense("small", 2000, 10), sparse(2000, 5000)]
    rows = [dense("epsilon-like", 400_000, 2000), dense("HIGGS-like", 11_000_000, 28)]
    return [*rows, sparse(4_000_000, 1_000_000)]
