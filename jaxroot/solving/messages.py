"""Saying what went wrong, to which parameter or row, and what to try."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxroot.data.batch import Batch
from jaxroot.data.resident import Resident
from jaxroot.data.sparse import dense
from jaxroot.equations.equation import Equation
from jaxroot.equations.problem import WIDE, precisely
from jaxroot.equations.setup import Setup
from jaxroot.methods.base import Method
from jaxroot.methods.fixed_point import FixedPoint
from jaxroot.methods.one_pass import OnePass
from jaxroot.methods.recursion import times_Q
from jaxroot.numerics.jacobian import Jacobian
from jaxroot.solving.routes import HIDDEN_JUMP
from jaxroot.solving.status import Outcome, Status
from jaxroot.theory import spectrum

_LISTED = 8

_ADVICE = {
    Status.MAX_STEPS: "No root within {steps} steps: the residual is {residual:.3g}, mostly in the "
    "equation for {names}. Raise max_steps, go on from this solution, or try method=None.",
    Status.NO_ROOT: "No root was found: the mean of H stopped shrinking at a residual of "
    "{residual:.3g}, mostly in the equation for {names}. There may be none. If there is one, try "
    "another theta0.",
    Status.SEPARATION: "There is no finite root: H only fades as θ runs to infinity in {names}. "
    "In a regression this is separation: these columns predict some rows perfectly. Drop or merge "
    "them, or add a penalty (l2=).",
    Status.SINGULAR: "The Jacobian is singular, so the equations do not determine {names}. Either "
    "columns are collinear or unused (drop one, or add a penalty), or H is flat here (start closer "
    "to the root).",
    Status.DIVERGED: "The iteration diverged, most of all in {names}.",
    Status.NONFINITE: "H or its Jacobian is NaN or infinite in the equation for {names}. Start "
    "where H is defined and differentiable.",
}


def explain(setup: Setup, method: Method, outcome: Outcome) -> tuple[str, bool]:
    """The message for a failure, and whether the data is at fault."""
    status = Status(int(outcome.status))
    names = listed(setup.names, np.asarray(outcome.blame))
    message = _ADVICE[status].format(names=names, steps=outcome.steps, residual=outcome.residual)
    if status == Status.NONFINITE:
        if fault := find_bad_row(setup, outcome.theta):
            return fault
    elif status in (Status.DIVERGED, Status.MAX_STEPS):
        message += _method_advice(setup, method, outcome)
    if status == Status.SINGULAR and setup.layout.dtype == np.float32:
        message += " Centring the columns, or float64, tells nearly collinear ones apart."
    return message + (HIDDEN_JUMP if outcome.notes.get("jumps") else ""), False


def listed(names: Sequence[str], blame: np.ndarray) -> str:
    """The names with a large part of the blame."""
    blame = np.nan_to_num(blame, nan=np.inf)
    culprits = np.flatnonzero(blame >= 0.02 * blame.max())
    worst = np.sort(culprits[np.argsort(-blame[culprits], kind="stable")[:_LISTED]])
    more = f" and {len(culprits) - _LISTED:,} more" if len(culprits) > _LISTED else ""
    return ", ".join(names[index] for index in worst) + more


def find_bad_row(setup: Setup, theta: Array) -> tuple[str, bool] | None:
    """Describe the first row that is not finite, or else the first in which H is not."""
    problem, schema = setup.problem, setup.data.schema
    if problem.deterministic:
        return None
    used, seen, in_H = problem.equation.used_leaves(), 0, None
    for piece in problem.source.pieces():
        in_data, in_value = map(int, _first_faults(piece, problem.equation, theta))
        if in_data < piece.length:
            leaves = piece.take(jnp.array([in_data])).leaves
            for leaf, read, label, columns in zip(
                leaves, used, schema.labels, schema.columns, strict=True
            ):
                row = np.ravel(dense(leaf))
                if read and (bad := np.flatnonzero(~np.isfinite(row))).size:
                    column = repr(columns[bad[0]]) if columns else bad[0]
                    place = f", column {column}" if columns or row.size > 1 else ""
                    return (
                        f"{label} holds {row[bad[0]]} in row {seen + in_data}{place}. Drop or "
                        "fill in missing and infinite values first."
                    ), True
        if in_H is None and in_value < piece.length:
            in_H = seen + in_value
        seen += piece.real_rows
    if in_H is None:
        return None
    return (
        f"H is NaN or infinite in row {in_H}. Check that row, or start where H is defined.",
        False,
    )


@jax.jit
def _first_faults(piece: Resident, equation: Equation, theta: Array) -> Array:
    def first(batch: Batch, arrays: list[Array]) -> Array:
        fine = [jnp.isfinite(x).reshape(len(batch.index), -1).all(axis=1) for x in arrays]
        return jnp.min(jnp.where(jnp.all(jnp.array(fine), axis=0), piece.length, batch.index))

    def visit(least: Array, batch: Batch) -> Array:
        # A sparse row's sum is not finite if one of its entries is not.
        leaves = [
            leaf if isinstance(leaf, Array) else (leaf @ jnp.zeros(leaf.shape[1], theta.dtype))
            for leaf, used in zip(batch.leaves, equation.used_leaves(), strict=True)
            if used
        ]
        wide = any(equation.sparse) and equation.size > WIDE
        values = leaves if wide else [equation.rows(batch, theta)]
        found = jnp.stack([first(batch, [batch.count, *leaves]), first(batch, values)])
        return jnp.minimum(least, found.astype(least.dtype))

    width = equation.value_width if equation.size > WIDE else equation.rows_width
    return piece.fold(visit, jnp.full(2, piece.length), width)


def _method_advice(setup: Setup, method: Method, outcome: Outcome) -> str:
    spent = outcome.status == Status.MAX_STEPS
    if isinstance(method, OnePass):
        return " OnePass needs the rows in a random order: shuffle them, or use another method."
    advice = ""
    if method.stochastic and spent:
        advice = " A constant step never settles: let it decrease, average, or give no step."
    limit = outcome.notes.get("max_step")
    if isinstance(method, FixedPoint):
        limit = _largest_step(setup, method)
    if limit is None or np.isnan(limit):
        return advice
    if limit > 0:
        kind = "safe step is about" if method.stochastic else "stable step at theta0 is"
        return f"{advice} The largest {kind} {limit:.3g}."
    return (
        " At theta0 no step is stable, since QA has an eigenvalue that is not in the left "
        "half-plane: change the sign of H, take a Q from jaxroot.stability, or give no step."
    )


def _largest_step(setup: Setup, method: FixedPoint) -> float | None:
    if setup.problem.diagonal:
        return None
    means = setup.problem.measure(setup.theta, "jacobian")
    matrix = np.asarray(jax.vmap(lambda column: times_Q(method.Q, column))(means.jacobian.T))
    if not (jacobian := precisely(Jacobian.of)(matrix)).full_rank:
        return None
    return spectrum.max_step(spectrum.eigenvalues_of(matrix, jacobian.inverse))
