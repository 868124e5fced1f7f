"""The covariance of a root: A⁻¹ΣA⁻ᵀ/n."""

from typing import Any

from jaxroot.equations.problem import refuse_wide
from jaxroot.equations.setup import set_up
from jaxroot.inference.algebra import like_jax, namespace, placed, transformed
from jaxroot.inference.result import Inference
from jaxroot.inference.root import examine
from jaxroot.numerics.control import is_traced


@like_jax
def sandwich(
    H: Any,
    data: Any,
    theta: Any,
    *,
    correction: str = "HC0",
    clusters: Any = None,
    lags: Any = None,
    mesh: Any = None,
) -> Inference:
    """Standard errors for a root of the mean of `H(row, θ)`."""
    if correction != "HC0" or clusters is not None or lags is not None:
        raise ValueError("Only HC0 without clusters or lags is available.")
    solved = getattr(theta, "ok", True)
    if not is_traced(solved) and not solved:
        raise ValueError(f"The solve failed, so its θ is not a root. {theta.message}")
    setup = set_up(H, data, theta, mesh)
    layout = setup.layout
    refuse_wide(layout.size, layout.dtype, "A full covariance", "")
    root = examine(setup)
    cov = transformed(root.inverse.matrix, root.means.scatter / root.means.n)
    if root.basis is not None:
        cov = transformed(root.basis, cov)
    cov = cov * namespace(root.ok, solved).where(root.ok & solved, 1, float("nan"))
    return Inference(
        theta=layout.unflatten(root.reported),
        cov=placed(cov, layout.dtype),
        n=root.means.n,
        residual=root.residual,
        names=setup.names,
        correction=correction,
    )
