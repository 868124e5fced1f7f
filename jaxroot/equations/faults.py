"""Finding the row to blame for a sum that is not finite."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxroot.core.arrays import Array
from jaxroot.core.checks import WIDE
from jaxroot.data.slab import Batch
from jaxroot.data.sparse import is_sparse
from jaxroot.equations.equation import Equation
from jaxroot.equations.setup import Setup


class Fault(NamedTuple):
    message: str
    in_data: bool


def find_bad_row(setup: Setup, theta: Array) -> Fault | None:
    """Describe the first row that is not finite, or else the first in which H is not."""
    equation, schema = setup.problem.equation, setup.data.schema
    if setup.problem.deterministic:
        return None
    seen, in_H = 0, None
    for part in setup.problem.source.parts():
        leaves = zip(part.table.on_host().leaves, equation.used_leaves(), strict=True)
        found = [(bad, i) for i, (x, used) in enumerate(leaves) if used and (bad := _first_bad(x))]
        if found:
            (row, column, value), place = min(found, key=lambda pair: pair[0][0])
            names, label = schema.columns[place], schema.labels[place]
            where = f", column {repr(names[column]) if names else column}"
            return Fault(
                f"{label} holds {value} in row {seen + row}"
                f"{where if names or schema.shapes[place].size > 1 else ''}. Drop or fill in "
                "missing and infinite values first.",
                in_data=True,
            )
        if (
            in_H is None
            and not setup.problem.holds
            and not (any(equation.sparse) and equation.size > WIDE)
        ):
            is_broken = jax.tree_util.Partial(_is_broken, equation, theta)
            blocks = part.each_row(is_broken, equation.rows_width)
            in_H = next((seen + at.start + bad.argmax() for at, bad in blocks if bad.any()), None)
        seen += part.rows
    if advice := " ".join(hold.failure for hold in setup.problem.holds).strip():
        return Fault(advice, in_data=False)
    if in_H is None:
        return None
    advice = "Check that row, or start where H is defined."
    return Fault(f"H is NaN or infinite in row {in_H}. {advice}", in_data=False)


def _first_bad(leaf: Array) -> tuple[int, int, float] | None:
    """Its row, column and value."""
    values = np.asarray(leaf.data if is_sparse(leaf) else leaf)
    if (fine := np.isfinite(values)).all():
        return None
    place = int(fine.argmin())
    if is_sparse(leaf):
        return np.searchsorted(leaf.indptr, place, "right") - 1, leaf.indices[place], values[place]
    return *divmod(place, values[0].size), values.flat[place]


def _is_broken(equation: Equation, theta: Array, batch: Batch) -> Array:
    return (batch.count != 0) & ~jnp.isfinite(equation.rows(batch, theta)).all(axis=1)
