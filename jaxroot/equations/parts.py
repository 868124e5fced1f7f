"""A model that reads some parts of a larger row."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.pytrees import Layout, has_any, map_each, settings, static
from jaxroot.equations.base import Model, Structure

# A key or a position in a row, or a function of the row and perhaps of other blocks' parameters.
RowPart: TypeAlias = str | int | Callable[..., PyTree]
Getter: TypeAlias = Callable[[PyTree], PyTree]


class Selectable(Model):
    """The base of every model that users make."""

    def on(
        self, *parts: RowPart, weight: RowPart | None = None, **generated: Callable[..., Array]
    ) -> "Model":
        """This model on some parts of a larger row, as in `logistic().on("W", "treated")`.

        Each part is a key or a position in the row, or a function of one row. `weight` is
        another such part, which multiplies the row's equation. In a stack a part may also be
        `function(row, theta)`, where `theta` holds the other blocks' parameters.

        Or give one formula, as in `logistic().on("treated ~ age + C(region)")`, for a block of a
        stack that `estimate` fits to a table. Each further keyword is a function that generates
        the column of that name, which the formula can then use.
        """
        if len(parts) == 1 and isinstance(parts[0], str) and "~" in parts[0]:
            for name in (name for name, part in generated.items() if not callable(part)):
                raise TypeError(f"The column `{name}` must be a function of (row, theta).")
            read = OnParts.of(self, [*generated.values()], weight)
            return OnFormula(self, read.parts, read.weight, text=parts[0], generated=(*generated,))
        if generated:
            raise TypeError(f"`on` takes `{min(generated)}` only as a column of a formula.")
        return OnParts.of(self, parts, weight)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Key:
    key: str | int

    def __call__(self, row: PyTree) -> PyTree:
        if isinstance(self.key, str) and self.key in getattr(row, "_fields", ()):
            return getattr(row, self.key)
        # A position in a bare array would mean a column of one row, but a row of all of them.
        if isinstance(row, dict | tuple | list):
            parts = row if isinstance(row, dict) else dict(enumerate(row))
            if self.key in parts:
                return parts[self.key]
            raise ValueError(f"The data has the parts {list(parts)}, but not {self.key!r}.")
        raise TypeError(f"To pick its part {self.key!r}, the data must be a dict or a tuple.")


class Unavailable(ValueError):
    """A part read a block that it was not given."""


class _Others(dict[str, PyTree]):
    def __missing__(self, name: str) -> PyTree:
        raise Unavailable(
            f"A part reads theta[{name!r}], but is given only the other blocks: {list(self)}. If "
            "built-in blocks read each other, give one of them a start in theta0."
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Generated:
    """A part that is made from other blocks' parameters, which `given` supplies."""

    function: Callable[[PyTree, PyTree], PyTree]
    others: dict[str, PyTree] | None = None

    def __call__(self, row: PyTree) -> PyTree:
        if self.others is None:
            raise TypeError("A part that takes (row, theta) works only in a block of a stack.")
        return self.function(row, _Others(jax.tree.map(jnp.asarray, self.others)))


def given(tree: PyTree, others: dict[str, PyTree]) -> PyTree:
    """A model, or a function that holds one, whose parts see these parameters."""
    return map_each(_Generated, partial(replace, others=others), tree)


def reads_others(model: Model) -> bool:
    return has_any(_Generated, model)


def _takes_theta(function: Callable[..., PyTree]) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some built-in functions have none
        return False
    return sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters) == 2


@settings
@dataclass(frozen=True)
class OnParts(Selectable):
    """Labels are recoded row by row, so that other blocks of a stack see them as they were given.

    With no `parts`, the model reads the whole row.
    """

    model: Model
    parts: tuple[Getter, ...] = ()
    weight: Getter | None = None
    single: bool = static(False)  # the one part is the model's row, not a tuple of one

    @classmethod
    def of(cls, model: Model, parts: Sequence[RowPart], weight: RowPart | None = None) -> "OnParts":
        def reader(part: RowPart) -> Getter:
            if not callable(part) and not isinstance(part, str | int):
                raise TypeError(
                    f"A part of a row is a key, a position or a function, not {part!r}."
                )
            if not callable(part):
                return _Key(part)
            return _Generated(part) if _takes_theta(part) else part

        read_weight = None if weight is None else reader(weight)
        return cls(model, tuple(map(reader, parts)), read_weight, len(parts) == 1)

    def with_loss(self, row: PyTree, theta: PyTree) -> tuple[PyTree, Array | None]:
        return self._through(self.model.with_loss, row, theta)

    def uses(self, row: PyTree, theta: PyTree) -> dict[str, PyTree]:
        own = self._pick(row) if self.parts else self.model.uses(row, theta)
        return {"": (own, self.weight and self.weight(row))}

    def prepare(self, rows: PyTree, whole: bool) -> PyTree:
        if all(isinstance(part, _Key) for part in self.parts):
            self.model.prepare(self._pick(rows), whole)
        elif self.parts[1:] and all(isinstance(part, _Key) for part in self.parts[1:]):
            # A design that is computed row by row does not stop the responses being checked.
            rest = [part(rows) for part in self.parts[1:]]
            self.model.prepare((np.empty((rest[0].shape[0], 0)), *rest), whole)
        return rows

    def complete(self, row: PyTree, theta: PyTree) -> PyTree:
        return self.model.complete(row and jax.eval_shape(self._recoded, row), theta)

    def calibrated(self, moments: Callable[..., Array]) -> Model:
        # No block is solved yet, so a constant that needs one is unknown.
        early = map_each(_Generated, lambda _: lambda row: jnp.array(jnp.nan), self)
        return replace(self, model=self.model.calibrated(partial(early._moments, moments)))

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        return self.model.cause(theta, blame, partial(self._moments, moments))

    def names(self, row: PyTree, columns: Sequence[Sequence[str] | None]) -> Sequence[str] | None:
        return self.model.names(*self._described(row, columns))

    def relabel(
        self, names: Sequence[str], layout: Layout, row: PyTree, columns: Any
    ) -> Sequence[str]:
        return self.model.relabel(names, layout, *self._described(row, columns))

    def structure(self, layout: Layout) -> Structure:
        own = self.model.structure(layout)
        if self.weight is not None:
            own = _weighable(own)
        return own.map(lambda function: Partial(OnParts._through, self, function))

    def _moments(self, moments: Callable[..., Array], function: Callable[..., PyTree]) -> Array:
        def pair(row: PyTree) -> PyTree:
            u, v = function(self._recoded(row))
            return self._weighted(u, row), v

        if (weight := self.weight) is None:
            return moments(pair)
        return moments(pair) / moments(lambda row: (weight(row)[None], jnp.ones(1, int)))

    def _pick(self, row: PyTree) -> PyTree:
        picked = tuple(part(row) for part in self.parts)
        return picked[0] if self.single else picked or row

    def _recoded(self, row: PyTree) -> PyTree:
        picked = jax.tree.map(jnp.asarray, self._pick(row))
        batch = jax.tree.map(lambda leaf: leaf[None], picked)
        # A leaf that is left alone stays the very same array, and so can stay sparse.
        return jax.tree.map(
            lambda leaf, old, new: leaf if new is old else new[0],
            picked,
            batch,
            self.model.prepare(batch, False),
        )

    def _through(self, function: Callable[..., Any], row: PyTree, theta: PyTree) -> PyTree:
        return self._weighted(function(self._recoded(row), theta), row)

    def _weighted(self, values: Array, row: PyTree) -> PyTree:
        if self.weight is None:
            return values
        weight = jnp.reshape(self.weight(row), ())
        weight = jnp.where(weight < 0, jnp.nan, weight)
        return jax.tree.map(
            lambda value: weight.astype(jnp.result_type(value, 1.0)) * value, values
        )

    def _described(self, row: PyTree, columns: Any) -> tuple[Any, list[Any]]:
        """The shapes of the model's own row, and the column names of its leaves."""
        found: list[Any] = []

        def pick(row: PyTree) -> PyTree:
            known = dict(zip(map(id, jax.tree.leaves(row)), columns, strict=True))
            picked = self._pick(row)
            found.extend(known.get(id(leaf)) for leaf in jax.tree.leaves(picked))
            return picked

        return jax.eval_shape(pick, row), found


@settings
@dataclass(frozen=True)
class OnFormula(OnParts):
    """It stands for an `OnParts` until `estimate` has a table. Its parts generate columns."""

    text: str = static("")
    generated: tuple[str, ...] = static(())

    has_formulas = True

    def _pick(self, row: PyTree) -> PyTree:
        raise TypeError(
            f"The formula {self.text!r} needs a table, so must be a block of the very stack that "
            "is passed to `estimate`."
        )

    def prepare(self, rows: PyTree, whole: bool) -> PyTree:
        return self._pick(rows)


def _weighable(structure: Structure) -> Structure:
    """A design and a target, unlike an equation, are not weighted by multiplying them."""
    blocks = tuple(replace(b, structure=_weighable(b.structure)) for b in structure.blocks)
    return replace(structure, regression=None, blocks=blocks, unique=False)
