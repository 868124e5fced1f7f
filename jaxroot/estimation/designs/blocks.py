"""A table as an H with no one formula takes it: the columns that it reads, and its blocks' designs.

In a stack that has formulas, a row that lacks a value adds nothing to the blocks that read it.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.tree_util import Partial

from jaxroot.absorbed.data import Absorbed
from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.pytrees import theta_of
from jaxroot.equations.model import is_hand_written, with_function
from jaxroot.equations.parts import OnFormula, OnParts
from jaxroot.equations.setup import set_up
from jaxroot.estimation.arrays import columns_read
from jaxroot.estimation.designs.columns import column, dense, design_at_all_rows, joined
from jaxroot.estimation.fitted import Fitted
from jaxroot.estimation.formulas.formula import Formula
from jaxroot.estimation.formulas.frame import count_rows, names_in, no_column
from jaxroot.estimation.reading import Reading, Request


class Columns(NamedTuple):
    """The arguments of `read_arrays`, and what a result keeps of each block."""

    H: PyTree
    data: dict[str, PyTree]
    theta0: PyTree
    unused: np.ndarray | None = None  # the rows that no block can use
    blocks: Mapping[str, Fitted] = {}
    notes: tuple[str, ...] = ()


def by_name(H: PyTree, table: PyTree, theta0: PyTree, is_grouped: bool) -> Columns:
    if H.is_built_in:
        raise TypeError("On a table a built-in model needs `formula=`, or `.on(...)` its columns.")
    return Columns(H, _read(H, table, {}, theta0, is_grouped)[0], theta0)


def by_block(
    H: PyTree, table: PyTree, theta0: PyTree, counts: Array, missing: str, scope: Mapping
) -> Columns:
    """`counts` are the observations that each row stands for, from which formulas learn."""
    rows = count_rows(table)
    formulas = {
        name: _Block.of(name, block, table, counts, missing, scope)
        for name, block in H.blocks.items()
        if isinstance(block, OnFormula)
    }
    H = H.with_blocks({name: block.model for name, block in formulas.items()})
    H = H.named(**{name: one.names for name, one in formulas.items()} | dict(H.labels))
    starts = {name: one.start for name, one in formulas.items()}
    theta0 = {**starts, **(theta_of(theta0) or {})}
    extra = {f"{name}.rows": one.rows for name, one in formulas.items()}
    designs = {f"{name}.X": one for name, one in formulas.items() if one.fitted.sample}
    for key, one in designs.items():  # their shapes, until it is known that they are read
        extra[key] = np.broadcast_to(0.0, (rows, len(one.formula.names)))
    data, reads = _read(H, table, extra, theta0, is_grouped=False)
    data |= {key: designs[key].design(table) for key in designs.keys() & data.keys()}

    gaps, index = {}, getattr(table, "index", range(rows))
    for key in [key for key in data if not key.endswith(".rows") or key not in extra]:
        data[key] = values = dense(data[key])
        if (gap := pd.isna(values).reshape(rows, -1).any(axis=1)).all():
            raise ValueError(f"`{key}` is missing in every row. Leave it out, or fill it in.")
        if gap.any():
            if missing == "raise":
                raise ValueError(f"`{key}` is missing in row {list(index)[gap.argmax()]!r}.")
            gaps[key], data[key] = gap, values[np.where(gap, gap.argmin(), np.arange(rows))]

    blocks, notes, lacking = {}, [], []
    for name, block in H.blocks.items():
        lost = np.any([np.zeros(rows, bool), *(gaps[k] for k in reads[name] if k in gaps)], axis=0)
        weights = 1.0 * ~lost
        if name in formulas:
            weights, lost = weights * formulas[name].weights, lost | formulas[name].lost
        lacking += [lost] * bool(reads[name])
        if np.any((weights != 1) & (counts > 0)):
            data[key := f"{name}.weight"] = weights
            blocks[name] = _weighted(block, key)
        if lost.any():
            notes.append(f"The block {name} leaves out {lost.sum():,} rows for missing values.")
    fitted = {name: one.fitted for name, one in formulas.items()}
    titles = (f"{k}: {x}" for k, one in formulas.items() for x in (one.formula.text, *one.notes))
    unused = np.all(lacking, axis=0)
    if isinstance(table, pd.DataFrame):  # whose labels the dropped rows are to have
        data[".labels"] = pd.Series(np.zeros(rows, np.int8), index)
    return Columns(H.with_blocks(blocks), data, theta0, unused, fitted, (*titles, *notes))


@dataclass(frozen=True)
class _Block:
    model: OnParts
    formula: Formula
    notes: tuple[str, ...]
    rows: PyTree
    weights: np.ndarray
    names: tuple[str, ...]
    start: PyTree
    fitted: Fitted
    lost: np.ndarray

    @classmethod
    def of(
        cls, name: str, block: OnFormula, table: PyTree, counts: Array, missing: str, scope: Mapping
    ) -> "_Block":
        places = np.arange(count_rows(table))
        for clash in set(block.generated) & set(names_in(table)):
            raise ValueError(
                f"The block {name!r} generates {clash!r}, but that is a column already."
            )
        # A design is linear in a generated column, so any numbers that vary can stand for it.
        stand_in, weight = 1.0 + places % 2, getattr(block.weight, "key", None)
        table = joined(table, dict.fromkeys(block.generated, stand_in))
        roles = {"weights": weight, "frequency": counts}
        try:
            given = block.text, roles, missing, None, None, scope
            reading = Request(block.model, table, None, *given).read()
            H, rows, weights = _at_all_rows(reading, places)
            with reading.counting_rows():
                setup = set_up(reading.sample.H, reading.sample.prepared(), reading.start)
            parts = _generated(block, reading, rows, f"{name}.rows")
        except (TypeError, ValueError) as error:
            error.add_note(f"This is in the block {name!r}.")
            raise
        model = OnParts(H, (parts,), None if weight else block.weight, single=True)
        names, start = tuple(reading.names(setup.names)), setup.layout.unflatten(setup.theta)
        fitted = reading.fitted(reading.predictor(start, names))
        fitted = replace(fitted, sample=None) if block.generated else fitted
        lost = np.isin(places, np.concatenate(reading.sample.missing_rows.positions))
        lost &= (counts > 0) & (weight is None or column(table, "weight", weight).to_numpy() != 0)
        return cls(
            model, reading.sample.formula, reading.notes, rows, weights, names, start, fitted, lost
        )

    def design(self, table: PyTree) -> np.ndarray:
        X = design_at_all_rows(self.formula, table)
        return np.column_stack([np.ones((len(X), int(self.formula.adds_intercept))), X])


def _at_all_rows(reading: Reading, places: np.ndarray) -> tuple[PyTree, PyTree, np.ndarray]:
    """A model, rows and weights. A row that the reading lacks copies another, with no weight."""
    H, data = reading.sample.H, reading.sample.prepared()
    if isinstance(data, Absorbed):
        raise ValueError("A block absorbs no effects. Give each level a coefficient: + C(name).")
    own = reading.sample.missing_rows.kept(len(data.frequency))
    weights = np.zeros(len(places))
    weights[own] = (data.frequency > 0) * (1 if data.sampling is None else np.ravel(data.sampling))
    index = np.searchsorted(own, np.where(weights > 0, places, weights.argmax()))

    # The rows of a stack are numbers, since each block recodes its own row by row.
    classes = H.classes if any(isinstance(one, str) for one in H.classes or ()) else None

    def numbers(leaf: PyTree) -> np.ndarray:
        if (leaf := dense(leaf)).dtype.kind not in "biuf":
            leaf = pd.Index(classes or pd.unique(leaf)).get_indexer(leaf)
        return leaf[index]

    H = H.for_outcome("labels", tuple(range(len(classes)))) if classes else H
    return H, jax.tree.map(numbers, data.data), weights


def _generated(block: OnFormula, reading: Reading, rows: PyTree, key: str) -> PyTree:
    """The part that gives a block its row. The stand-ins in `rows` are changed to ones."""
    formula: Formula = reading.sample.formula
    if not block.generated:
        return OnParts.of(block.model, [key]).parts[0]
    if reading.sample.instruments:
        raise ValueError("A block with instruments cannot have generated columns.")
    uses, X = [], rows["X" if isinstance(rows, dict) else 0]
    outcomes = [one.expression for one in formula.outcome.factors]
    for name in block.generated:
        users = [*outcomes, *(one.expression for one in formula.factors.values())]
        users = [one for one in users if name in one.columns]
        if not users or not all(one.is_column for one in users):
            raise ValueError(
                f"The generated column {name!r} must be in the formula by its bare name, alone or "
                "in an interaction. For a transform of it, generate that as another column."
            )
        places = formula.part_using(name)[1] if name in formula.variables else []
        uses.append(np.isin(np.arange(X.shape[1]) + formula.adds_intercept, places))
        X[:, uses[-1]] /= 1.0 + np.arange(len(X))[:, None] % 2
    is_outcome = tuple(name in outcomes[0].columns for name in block.generated)
    return Partial(functools.partial(_filled, key, uses, is_outcome), block.parts)


def _filled(key: str, uses: list, is_outcome: tuple, parts: PyTree, row: PyTree) -> PyTree:
    own = row[key]
    filled: PyTree = dict(own) if isinstance(own, dict) else list(own)
    X, y = "X" if isinstance(own, dict) else 0, 1
    for part, used, is_y in zip(parts, uses, is_outcome, strict=True):
        value = jnp.reshape(part(row), ())
        filled[y if is_y else X] = value if is_y else filled[X] * jnp.where(used, value, 1)
    return filled


def _weighted(block: PyTree, key: str) -> PyTree:
    if not is_hand_written(block):
        return block.on(weight=key)
    return with_function(block, lambda own: Partial(functools.partial(_where_present, key), own))


def _where_present(key: str, function: PyTree, row: PyTree, theta: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(row[key] > 0, x, 0), function(row, theta))


def _read(
    H: PyTree, table: PyTree, extra: dict, theta0: PyTree, is_grouped: bool
) -> tuple[dict[str, PyTree], PyTree]:
    """The columns that H looks up, and the names of those on which each block depends."""
    columns = {name: table[name] for name in table} | extra
    try:
        seen, reads = columns_read(H, columns, theta0, is_grouped)
    except KeyError as error:
        raise no_column(str(error.args[0]), names_in(table)) from error
    needed, unused = set().union(*reads.values()), np.zeros(count_rows(table), np.int8)
    if not needed:
        raise ValueError('H reads no column of the table. A row is a dict, as in row["y"].')
    return {
        k: x if k in needed else unused for k, x in columns.items() if k in seen | needed
    }, reads
