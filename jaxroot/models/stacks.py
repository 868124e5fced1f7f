"""Named blocks of equations, solved as one system."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.checks import WIDE
from jaxroot.core.control import as_numbers
from jaxroot.core.layout import Estimate, Layout
from jaxroot.core.pytrees import settings
from jaxroot.data.groups import Groups
from jaxroot.data.table import is_typed_out
from jaxroot.equations.base import Block, Model, RowFunction, Structure
from jaxroot.equations.model import OfGroups, anchored, arranged, as_model, is_hand_written
from jaxroot.equations.parameters import names_of
from jaxroot.equations.parts import OnParts


@settings
@dataclass(frozen=True)
class Stack(OfGroups):
    blocks: dict[str, Model]  # sorted by name, as JAX orders θ

    def with_loss(self, *args: PyTree) -> tuple[PyTree, None]:  # type: ignore[override]
        return {name: self._block(name, *args)[0] for name in self.blocks}, None

    def prepare(self, rows: PyTree, whole: bool) -> PyTree:
        for name, model in self.blocks.items():
            _blaming(name, model.prepare, rows, whole)
        return rows

    def arranged(self, rows: PyTree, groups: Groups) -> Model:
        blocks = {k: _blaming(k, arranged, m, rows, groups) for k, m in self.blocks.items()}
        return replace(self, blocks=blocks)

    def anchored(self, theta: PyTree) -> Model:
        blocks = {name: anchored(model, theta[name]) for name, model in self.blocks.items()}
        is_same = all(blocks[name] is model for name, model in self.blocks.items())
        return self if is_same else replace(self, blocks=blocks)

    def complete(self, row: PyTree, theta: PyTree) -> PyTree:
        theta = {} if theta is None else theta
        if not isinstance(theta, Mapping) or not theta.keys() <= self.blocks.keys():
            found = list(theta) if isinstance(theta, Mapping) else type(theta).__name__
            raise ValueError(f"θ must be a dict with keys among {list(self.blocks)}, not {found}.")
        starts = {}
        for name, model in self.blocks.items():
            start = theta.get(name, 0.0 if is_hand_written(model) else None)
            start = start.theta if isinstance(start, Estimate) else start
            if is_typed_out(start):
                start = as_numbers(start)
            starts[name] = _blaming(name, model.complete, row, start)
        return starts

    def calibrated(self, moments: Callable[..., Array]) -> Model:
        return replace(self, blocks={k: m.calibrated(moments) for k, m in self.blocks.items()})

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        for name, model in self.blocks.items():
            is_blamed = any(np.any(part) for part in jax.tree.leaves(blame[name]))
            if is_blamed and (cause := model.cause(theta[name], blame[name], moments)):
                return f"{cause} This is in the block {name!r}."
        return None

    def relabel(
        self, names: Sequence[str], layout: Layout, row: PyTree, columns: Any
    ) -> Sequence[str]:
        if layout.size > WIDE:
            return names
        labels: list[str] = []
        for name, model in self.blocks.items():
            own = layout.part(name)
            if is_hand_written(model):
                labels += names[len(labels) : len(labels) + own.size]
                continue
            found = model.names(row, columns) or model.relabel(names_of(own), own, row, columns)
            labels += [f"{name}.{label}" for label in found]
        return tuple(labels)

    def structure(self, layout: Layout) -> Structure:
        blocks: list[Block] = []
        for name, model in self.blocks.items():
            own, first = layout.part(name), blocks[-1].places.stop if blocks else 0

            def on_own(function: RowFunction, name: str = name) -> RowFunction:
                return Partial(lambda f, row, theta: f(row, theta[name]), function)

            equation = Partial(lambda self, *args, name=name: self._flat(name, *args), self)
            places, built_in = range(first, first + own.size), not is_hand_written(model)
            blocks.append(Block(equation, model.structure(own).map(on_own), places, built_in))
        return Structure(blocks=tuple(blocks))

    def _block(self, name: str, *args: PyTree) -> tuple[PyTree, Array | None]:
        value, *loss = self._flat(name, *args)
        own = args[-1][name]
        return Layout.of(own, value.dtype).unflatten(value), loss[0] if loss else None

    def _flat(self, name: str, *args: PyTree) -> tuple[Array, ...]:
        """One block's flat H, and its loss if it has one."""
        model, (*row, theta) = self.blocks[name], args
        if is_hand_written(model):
            value, loss = _blaming(name, model.with_loss, *row, theta)
            value = value if loss is None else value[name]
        else:
            value, loss = _blaming(name, model.with_loss, *row, theta[name])
        dtype = jnp.result_type(*jax.tree.leaves(theta), 1.0)
        value = _blaming(name, Layout.of(theta[name], dtype).flatten_equations, value)
        return (value,) if loss is None else (value, jnp.asarray(loss, dtype))


def stack(**blocks: Array) -> Model:
    """One equation from named blocks. Its θ is a dict with an entry for each.

    A hand-written block is `block(row, theta)`. It sees the whole dict, and returns the shape of
    its own entry, which starts at the number 0 unless `theta0` has it. A built-in model sees its
    own entry, and the whole row unless `.on(...)` picks parts of it. `solve` takes the blocks in
    the order in which they read each other, and `sandwich` gives their joint covariance.

    >>> H = jaxroot.stack(
    ...     mean=lambda x, theta: x - theta["mean"],
    ...     variance=lambda x, theta: (x - theta["mean"]) ** 2 - theta["variance"],
    ... )
    >>> print(jaxroot.solve(H, np.array([1.0, 5.0])).theta["variance"])
    4.0
    """
    return Stack(as_blocks(blocks))


def as_blocks(blocks: Mapping[str, Any]) -> dict[str, Model]:
    if not blocks:
        raise ValueError("A stack needs at least one block, as in stack(mean=H).")
    models = {name: _blaming(name, as_model, blocks[name]) for name in sorted(blocks)}
    return {
        name: model if is_hand_written(model) or isinstance(model, OnParts | Stack) else model.on()
        for name, model in models.items()
    }


def _blaming(name: str, function: Callable[..., Any], *args: PyTree) -> PyTree:
    try:
        return function(*args)
    except Exception as error:
        error.add_note(
            f"This is in the block {name!r} of a stack. (A hand-written block that is not in "
            "theta0 has a single number for its parameter.)"
        )
        raise
