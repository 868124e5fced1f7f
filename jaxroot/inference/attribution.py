"""How much each row moves θ, or a few functions of it. The latter needs only products with A."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import jax
import numpy as np
from jax.sharding import Mesh

from jaxroot.core import krylov
from jaxroot.core.arrays import (
    Array,
    Flag,
    PyTree,
    Scalar,
    all_finite,
    epsilon,
    irregular,
    or_one,
    xp,
)
from jaxroot.core.checks import check_choice, check_positive, refuse_wide
from jaxroot.core.control import in_float64, insist, known, on_device, on_host
from jaxroot.core.matrices import Jacobian
from jaxroot.core.pytrees import Layout
from jaxroot.core.tracing.programs import precisely
from jaxroot.equations.faults import find_bad_row
from jaxroot.equations.jumps.smoothing import differentiable
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup, set_up
from jaxroot.inference.contrasts import checked_matrix
from jaxroot.inference.covariance import CORRECTIONS, corrected_rows, leverage_at
from jaxroot.inference.influence import Influence, fetched
from jaxroot.inference.root import Root, examine, is_near_in_contrasts, set_up_at_root
from jaxroot.solving.stochastic import layers


@precisely
def influence(
    H: Callable[..., PyTree],
    data: PyTree,
    theta: PyTree,
    *,
    contrasts: PyTree = None,
    damping: Scalar = 0.0,
    correction: str = "HC0",
    mesh: Mesh | None = None,
) -> PyTree:
    """Each row's influence −A⁻¹H on θ, along a new first axis of θ's structure.

    The estimate's error is about their mean, and the mean of their squares is n times its variance.
    Leaving a row out moves θ by about −influence/n. Sampling weights are included, and a row with a
    frequency weight gets the influence of one of its copies.

    Args:
        H: The equation or model that was solved.
        data: The data that it was solved on.
        theta: The `Solution`, or its θ.
        contrasts: A matrix C, for the influences on C·θ, with a column for each of its rows. One
            vector, or a pytree like θ such as the gradient of a test loss, gives one number a row.
            Several such pytrees may be stacked, as by `vmap`. With `contrasts` there is no limit
            on the number of parameters.
        damping: A λ that is added to the Hessian of the mean loss, as Koh and Liang do. With one,
            θ need not be a root, so it may be any trained network.
        correction: "HC2" or "HC3" to allow for each row's leverage.
        mesh: A `jax.sharding.Mesh` over whose devices the rows are shared out.

    >>> print(jaxroot.influence(lambda x, theta: x - theta, np.array([1.0, 2.0, 6.0]), 3.0))
    [-2. -1.  3.]
    """
    check_choice(correction, "correction", ("HC0", "HC2", "HC3"))
    if is_damped := known(damping) is None or np.ndim(damping) > 0 or damping != 0:
        check_positive(np.nan if damping is None else damping, "damping")
        if correction != "HC0" or data is None:
            raise ValueError('`damping` needs data, and takes no correction but "HC0".')
    setup, ok = (
        (set_up(H, data, theta, mesh), True) if is_damped else set_up_at_root(H, data, theta, mesh)
    )
    chosen, is_single = _as_matrix(contrasts, setup.layout)
    setup, layout = setup.given(chosen, damping), setup.layout
    if chosen is None or correction != "HC0":
        instead = 'With `contrasts=` and correction="HC0" it needs none.'
        refuse_wide(layout.size, layout.dtype, "`influence`", instead)
    if is_damped:
        values, is_found = _damped(setup, chosen, damping)
    else:
        values, is_found = _at_root(setup, chosen, CORRECTIONS[correction].power)
    values = xp.where(ok & is_found, values, np.nan).astype(layout.dtype)
    if chosen is None:
        return layout.unflatten(values)
    return on_device(values[:, 0] if is_single else values, layout.dtype)


def _as_matrix(contrasts: PyTree, layout: Layout) -> tuple[Array | None, bool]:
    """And whether a single contrast was given."""
    if contrasts is None:
        return None, False
    if any(map(callable, jax.tree.leaves(contrasts))):
        raise TypeError(
            "`contrasts` must be numbers. For a function f of θ, pass jax.grad(f)(theta)."
        )
    if jax.tree.structure(contrasts) == layout.tree:
        leaves = jax.tree.leaves(contrasts)
        if Layout.of(contrasts, layout.dtype) == layout:
            return checked_matrix(layout.flatten(contrasts), layout.size), True
        counts = {np.shape(leaf)[:1] for leaf in leaves}
        if Layout.of(contrasts, layout.dtype, batched=1) == layout and len(counts) == 1:
            columns = [xp.reshape(leaf, (len(leaf), -1)) for leaf in on_host(leaves)]
            return checked_matrix(xp.hstack(columns), layout.size), False
        if layout.tree.num_nodes > 1 and not isinstance(contrasts, list):
            own, given = layout.tree.unflatten(layout.shapes), jax.tree.map(np.shape, contrasts)
            raise ValueError(
                f"`contrasts` must be a matrix, or have θ's shapes {own}, not {given}."
            )
    return checked_matrix(contrasts, layout.size), np.ndim(contrasts) == 1


def _at_root(setup: Setup, chosen: Array | None, power: float) -> tuple[Array, Flag]:
    root = examine(setup, chosen)
    if power:
        rows = _jackknifed(setup, root, power)
    else:
        rows = (block.leaves[0] for block in root.influence.rows())
    if setup.problem.diagonal:
        values = xp.concatenate(list(rows))
        return values * root.means.n, root.ok & is_near_in_contrasts(setup, root, values.T @ values)
    if root.basis is not None or chosen is not None:
        rows = (part @ root.readout(chosen).T for part in rows)
    return xp.concatenate([part * root.means.n for part in rows]), root.ok


def _jackknifed(setup: Setup, root: Root, power: float) -> Iterator[Array]:
    text = (
        "Row {} has leverage 1: it alone determines some combination of the parameters, so there "
        'is no fit without it. Drop it with the parameter that fits it, or use correction="HC0".'
    )
    for block, lone in corrected_rows(leverage_at(setup, root, None, 1), power):
        exists = insist(~xp.any(lone.touched), lambda x=lone: ValueError(text.format(x.unit)))  # type: ignore[misc]
        yield xp.where(exists, fetched(block).leaves[0], np.nan)


def _damped(setup: Setup, chosen: Array | None, damping: Scalar) -> tuple[Array, Flag]:
    """With A − λ·I in place of A; or A + λ·I, for an H that is written like a gradient."""
    theta, problem = setup.theta, setup.at_root().held(setup.theta)
    if layers.suits(problem.equation):
        smooth = problem = replace(problem, equation=layers.Network.of(problem.equation))
    else:
        smooth = differentiable(problem, theta)
    sums = smooth.by_diagonal().sums(theta, "jacobian", once=True)
    means = sums.means()

    def not_finite() -> ValueError:
        fault = find_bad_row(setup, theta)
        return ValueError(fault.message if fault else "The Jacobian is not finite at this θ.")

    is_finite = insist(all_finite(means.value) & all_finite(means.jacobian), not_finite)
    shift, probe = damping, irregular(theta)
    if not problem.equation.has_loss:
        shift = xp.where(probe @ smooth.product(theta, probe) > 0, -damping, damping)
    units = 1 / xp.sqrt(or_one(abs(means.jacobian) + damping))
    bread, is_solved = _bread(smooth, theta, chosen, shift, units.astype(theta.dtype))
    problem = problem if chosen is None else problem.by_diagonal()
    blocks = Influence(problem, theta, in_float64(bread), in_float64(sums.mass)).rows()
    return xp.concatenate([block.leaves[0] * means.n for block in blocks]), is_finite & is_solved


def _bread(
    problem: Problem, theta: Array, chosen: Array | None, shift: Scalar, units: Array
) -> tuple[Array, Flag]:
    """−chosen·(A − shift·I)⁻¹, and whether it was found."""
    if chosen is not None:
        try:
            return _by_products(problem, theta, chosen, shift, units)
        except _TooSlight:  # curvature of both signs can defeat products, but not a matrix
            if problem.diagonal:
                raise
    matrix = in_float64(problem.measure(theta, "jacobian", once=True).jacobian)
    factored = Jacobian.of(matrix - shift * np.eye(len(theta), dtype=matrix.dtype), epsilon(theta))
    bread = -factored.inverse if chosen is None else -chosen @ factored.inverse
    return bread, insist(factored.full_rank, _TooSlight)


def _by_products(
    problem: Problem, theta: Array, chosen: Array, shift: Scalar, units: Array
) -> tuple[Array, Flag]:
    """The same, a row at a time. The A of a loss is its own transpose."""
    product = problem.linearised(theta, transposed=not problem.equation.has_loss)
    solve = krylov.solve_symmetric if problem.equation.has_loss else krylov.solve

    def damped(vector: Array) -> Array:
        return (product(vector) - shift * vector).astype(theta.dtype)

    rows, ok = [], np.True_
    for target in chosen.astype(theta.dtype):
        row, converged = solve(damped, target, units)
        rows.append(-row)
        ok &= insist(converged, _TooSlight)
    return xp.stack(rows), ok


class _TooSlight(ValueError):
    def __str__(self) -> str:
        return (
            "Even with this `damping` the Jacobian is singular, or too badly conditioned to solve "
            "with. Try ten times as much: it should outweigh any negative curvature of the loss."
        )
