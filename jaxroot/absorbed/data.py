"""`Absorbed`: rows with fixed effects."""

import copy
import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxroot.absorbed import index
from jaxroot.absorbed.checked import CheckedRows, with_rows_to_spare
from jaxroot.absorbed.effects import Effects
from jaxroot.absorbed.levels import read_effects
from jaxroot.absorbed.rows import AbsorbedRows, absorb, is_linear
from jaxroot.core.arrays import Array, PyTree, xp
from jaxroot.core.checks import refuse_wide
from jaxroot.core.control import Driver, as_numbers, insist, is_traced, on_host
from jaxroot.core.pytrees import theta_of
from jaxroot.core.tracing.programs import precisely
from jaxroot.data.opening import Opened, check_mesh
from jaxroot.data.sparse import dense
from jaxroot.data.tables.frames import check_same_index
from jaxroot.data.tables.table import Table, is_typed_out, read_table
from jaxroot.data.weighted import Weighted
from jaxroot.equations.base import Model
from jaxroot.equations.model import as_model, is_hand_written, split_l1
from jaxroot.equations.nuisance import Reducible
from jaxroot.equations.problem import Problem
from jaxroot.equations.setup import Setup, set_up_opened
from jaxroot.models.classifiers import Logistic
from jaxroot.models.generalised import GLM
from jaxroot.models.linear import LinearModel, Penalised
from jaxroot.models.parametric import Density
from jaxroot.solving.solution import Solution


@dataclass(frozen=True, eq=False)
class _Ids:
    """They decide the shapes of a program, so are the static part of the pytree."""

    by_name: dict[str, np.ndarray]

    def __hash__(self) -> int:
        return hash(tuple(self.by_name))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Ids) and _same(self.by_name, other.by_name)


@jax.tree_util.register_pytree_node_class
class Absorbed(Reducible):
    """Data whose linear predictor has an intercept for each level of some effects.

    θ holds only the slopes. It works for least squares, instruments, logistic regression and the
    GLMs, and for any H of the form x·s(x·θ + offset, y). Rows that are alone in a level, or whose
    outcome the effects predict perfectly, are dropped. The data is copied, and the work of
    absorbing is kept for the next call with the same model.

    Args:
        data: (X, y), (X, y, offset) or (X, y, Z), with no intercept; or a `Weighted` of those.
        effects: An id for each row; or a tuple, dict or frame of such arrays. In a dict, a pair
            (ids, x) gives each level a slope on x too: {"firm": ids, "trend": (ids, year)}.

    >>> X, y = np.array([[0.0], [1.0], [0.0], [2.0], [1.0]]), np.array([1.0, 3.0, 10.0, 14.0, 12.0])
    >>> data = jaxroot.Absorbed((X, y), ["a", "a", "b", "b", "b"])
    >>> print(jaxroot.solve(jaxroot.models.least_squares(), data).theta.round(6))
    [2.]
    """

    _last: tuple[PyTree, AbsorbedRows] | None = None

    def __init__(self, data: PyTree, effects: Any) -> None:
        rows = data.data if isinstance(data, Weighted) else data
        if not isinstance(rows, tuple | list) or len(rows) not in (2, 3):
            raise TypeError(
                "Absorbed takes arrays in memory: (X, y), (X, y, offset) or (X, y, Z), or a "
                f"Weighted of those. It cannot take this {type(rows).__name__}."
            )
        if is_traced(effects):
            raise TypeError(
                "The ids decide how many effects there are, so they cannot be traced. Close over "
                "them, or make the `Absorbed` outside the function and pass it in."
            )
        check_same_index(jax.tree.leaves((data, effects), is_leaf=is_typed_out))
        self.ids, self.data = read_effects(effects), copy.deepcopy(data, _jax_arrays(data))

    def dropped(self, H: Any) -> np.ndarray:
        """The positions of the rows that a fit of H leaves out, other than those of weight zero."""
        return np.flatnonzero(self._absorbed(H).dropped)

    @precisely
    def linear_predictor(self, H: Any, theta: PyTree) -> Array:
        """Each row's x·θ + offset + effects. It is NaN for a row that was left out."""
        rows = self._absorbed(H, theta)
        X, y = rows.table.leaves[:2]
        theta = _slopes(theta, X)
        eta = rows.roots.eta(theta) if rows.roots else X @ theta + self._read(H).leaves[1] - y
        return xp.where(rows.counted.kept, eta, np.nan)

    @precisely
    def effects(self, H: Any, theta: PyTree) -> Effects:
        """The effects that go with the slopes `theta`, which may be a `Solution`."""
        rows, (X, _, *offset) = self._absorbed(H), on_host(self._read(H).leaves)
        X = X.reshape(X.shape[0], -1)
        sums = self.linear_predictor(H, theta) - X @ _slopes(theta, X).astype(float)
        sums -= dense(offset[0]) if offset and isinstance(rows.model, Penalised) else 0
        return Effects.of(rows.counted.factors, rows.counted.kept, sums)

    def set_up(self, model: Model, theta: PyTree, mesh: Mesh | None) -> Setup:
        if not (rows := self._absorbed(model)).table.leaves[0].size:
            raise ValueError("X needs at least one column. For the effects alone, use `estimate`.")
        place = functools.partial(rows.place, check_mesh(mesh))
        opened = Opened(rows.table.schema, place, rows.table.leaves)
        setup = set_up_opened(rows.equation(model), opened, theta)

        def on_resample(counts: Array) -> Problem:
            given = self.data if isinstance(self.data, Weighted) else Weighted(self.data)
            if (own := self._read(model).count) is not None or not rows.counted.kept.all():
                counts = np.where(rows.counted.kept, counts, 1 if own is None else own)
            data = self.tree_unflatten(_Ids(self.ids), [replace(given, frequency=counts)])
            return data.set_up(model, theta, mesh).problem

        scale = rows.penalty_scale
        return replace(setup, nuisance=rows.counted, resampled=on_resample, penalty_scale=scale)

    def tree_flatten(self) -> tuple[PyTree, _Ids]:
        return [self.data], _Ids(self.ids)

    @classmethod
    def tree_unflatten(cls, ids: _Ids, parts: PyTree) -> "Absorbed":
        self = object.__new__(cls)
        self.data, self.ids = parts[0], ids.by_name
        return self

    @precisely
    def _absorbed(self, H: Any, *settings: PyTree) -> AbsorbedRows:
        """The work that is done once for a model, whatever its penalties."""
        _check_model(given := split_l1(as_model(H))[0])
        model: Model = given
        key: PyTree = given  # it holds all that the rows depend on
        if isinstance(given, LinearModel):
            key = replace(given, l2=0.0)
        elif is_hand_written(given):
            model, key = index.HandWritten.of(given, self._read(given).schema.row)
        if Driver.for_inputs(self, key, settings) is Driver.TRACED:
            table = _dense(model, self._read(given))
            return with_rows_to_spare(absorb(model, table, self.ids, on_device=True))
        key, last = (key, jax.config.jax_enable_x64), self._last
        if not (last and _same(key, last[0])):
            last = self._last = None  # the old rows go before the new are made
            found = CheckedRows.of(model, _dense(model, self._read(given)), self.ids)
            last = self._last = jax.tree.map(copy.copy, key), found
        return last[1]

    def _read(self, H: Any) -> Table:
        return read_table(self.data, lambda rows: as_model(H).prepare(rows, True))


def _dense(model: Model, table: Table) -> Table:
    if not len(table):
        raise ValueError("The data has no rows.")
    model.complete(table.schema.row, None)
    x, cure = table.schema.shapes[0], "Absorb X's large factors too."
    refuse_wide(x.size, np.result_type(x.dtype, np.float32), "Absorbing effects", cure)
    return replace(table, leaves=[*map(dense, table.leaves)])


def _jax_arrays(data: PyTree) -> dict[int, Array]:
    """They cannot change, so need no copy."""
    return {id(leaf): leaf for leaf in jax.tree.leaves(data) if isinstance(leaf, jax.Array)}


def can_absorb(model: Model) -> bool:
    """Whether it is one of the built-in models that take effects."""
    return is_linear(model) or isinstance(model, GLM | Logistic)


def _check_model(model: Model) -> None:
    if isinstance(model, Density):
        raise TypeError(
            "Effects cannot be absorbed in a model of a log density. Give the levels dummies in a "
            "sparse X; or, if it depends only on x·θ and y, pass its negative to `from_loss`."
        )
    if not (can_absorb(model) or is_hand_written(model)):
        raise TypeError(
            "Effects can be absorbed in least squares, instruments, logistic regression, the GLMs "
            f"and a hand-written x·s(η, y), but not in {type(model).__name__}. Give the levels "
            "dummies in a sparse X."
        )
    if getattr(model, "intercept", False):
        raise ValueError("The effects include an intercept, so the model must have none.")


def _same(first: PyTree, second: PyTree) -> bool:
    trees: list[PyTree] = [jax.tree.structure(first), jax.tree.structure(second)]
    leaves = jax.tree.leaves(first), jax.tree.leaves(second)
    return trees[0] == trees[1] and all(map(np.array_equal, *leaves))


def _slopes(theta: PyTree, X: Array) -> Array:
    if isinstance(fit := theta, Solution):
        insist(
            fit.ok, lambda: ValueError(f"The solve failed, so its θ is not a root. {fit.message}")
        )
    theta = as_numbers(theta_of(theta))
    if theta.shape != X.shape[1:]:
        raise ValueError(f"θ must have shape {X.shape[1:]}, as X's rows do, not {theta.shape}.")
    return theta
