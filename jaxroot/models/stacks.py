"""Named blocks of equations, solved as one system."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxroot.core.arrays import Array, PyTree
from jaxroot.core.checks import WIDE
from jaxroot.core.control import as_numbers
from jaxroot.core.pytrees import Layout, settings, static, theta_of
from jaxroot.data.groups import Groups
from jaxroot.data.tables.table import is_typed_out
from jaxroot.equations.base import Block, Model, RowFunction, Structure
from jaxroot.equations.model import OfGroups, anchored, arranged, as_model, is_hand_written
from jaxroot.equations.names import names_of
from jaxroot.equations.parts import OnParts, Unavailable, given, reads_others
from jaxroot.models.instruments import TwoStage

_ONE_NUMBER = " Its parameter is a single number, unless theta0 gives it an array."


@settings
@dataclass(frozen=True)
class Stack(OfGroups):
    blocks: dict[str, Model]  # sorted by name, as JAX orders θ
    _: KW_ONLY
    labels: tuple[tuple[str, tuple[str, ...]], ...] = static(())  # by block, from `named`

    has_start = True

    def named(self, **labels: Sequence[str]) -> "Stack":
        """This stack with names for some blocks' parameters, in flat order, an intercept first.

        >>> H = jaxroot.stack(line=jaxroot.models.least_squares(intercept=True))
        >>> jaxroot.solve(H.named(line=["a", "b"]), (np.arange(3.0), np.ones(3))).names
        ('line.a', 'line.b')
        """
        found = dict(self.labels)
        for name, own in labels.items():
            if name not in self.blocks:
                raise ValueError(f"There is no block {name!r}, only {list(self.blocks)}.")
            found[name] = (own,) if isinstance(own, str) else tuple(map(str, own))
            if len(set(found[name])) < len(found[name]):
                raise ValueError(f"The names for the block {name!r} must differ: {list(own)}.")
        return replace(self, labels=tuple(found.items()))

    @property
    def has_formulas(self) -> bool:  # type: ignore[override]
        return any(model.has_formulas for model in self.blocks.values())

    def with_blocks(self, blocks: Mapping[str, Model]) -> "Stack":
        """With these in place of the blocks of their names."""
        return replace(self, blocks=as_blocks(self.blocks | dict(blocks)))

    def uses(self, row: PyTree, theta: PyTree) -> dict[str, PyTree]:
        def of_block(name: str, model: Model) -> PyTree:
            own = theta if is_hand_written(model) else theta[name]
            return _blaming(name, _within(model, name, theta).uses, row, own)

        return {name: of_block(name, model) for name, model in self.blocks.items()}

    def with_loss(self, *args: PyTree) -> tuple[PyTree, None]:  # type: ignore[override]
        return {name: self._block(name, *args) for name in self.blocks}, None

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
        starts: dict[str, PyTree] = {
            name: 0.0 for name, model in self.blocks.items() if is_hand_written(model)
        }
        for name, start in theta.items():
            start = theta_of(start)
            starts[name] = as_numbers(start) if is_typed_out(start) else start
        # A block's width may depend on those of the blocks that it reads, so it may have to wait.
        waiting, tries = list(self.blocks), 0
        while waiting:
            model = _within(self.blocks[name := waiting.pop(0)], name, starts)
            try:
                starts[name], tries = _blaming(name, model.complete, row, starts.get(name)), 0
            except Unavailable:
                waiting.append(name)
                if (tries := tries + 1) >= len(waiting):
                    raise
        for name, own in self.labels:
            if len(own) != (size := sum(map(np.size, jax.tree.leaves(starts[name])))):
                raise ValueError(
                    f"The block {name!r} has {size} parameters, counting any intercept, but "
                    f"{len(own)} names: {list(own)}."
                )
        return {name: starts[name] for name in self.blocks}

    def calibrated(self, moments: Callable[..., Array]) -> Model:
        blocks = {k: _blaming(k, m.calibrated, moments) for k, m in self.blocks.items()}
        return replace(self, blocks=blocks)

    def cause(self, theta: PyTree, blame: PyTree, moments: Callable[..., Array]) -> str | None:
        for name, model in self.blocks.items():
            is_blamed = any(np.any(part) for part in jax.tree.leaves(blame[name]))
            model = _within(model, name, theta)
            if is_blamed and (cause := model.cause(theta[name], blame[name], moments)):
                return f"{cause} This is in the block {name!r}."
        return None

    def relabel(
        self, names: Sequence[str], layout: Layout, row: PyTree, columns: Any
    ) -> Sequence[str]:
        if layout.size > WIDE and not self.labels:
            return names
        labels: list[str] = []
        chosen, zeros = dict(self.labels), layout.tree.unflatten(map(np.zeros, layout.shapes))
        for name, model in self.blocks.items():
            own, model = layout.part(name), _within(model, name, zeros)
            if is_hand_written(model) and name not in chosen:
                labels += names[len(labels) : len(labels) + own.size]
                continue
            found = chosen.get(name) or model.names(row, columns)
            found = found or model.relabel(names_of(own), own, row, columns)
            labels += [f"{name}.{label}" for label in found]
        return tuple(labels)

    def structure(self, layout: Layout) -> Structure:
        blocks: list[Block] = []
        for name, model in self.blocks.items():
            own, first = layout.part(name), blocks[-1].places.stop if blocks else 0

            def on_own(function: RowFunction, name: str = name) -> RowFunction:
                return Partial(lambda f, row, t: _within(f, name, t)(row, t[name]), function)

            equation = Partial(lambda self, *args, name=name: self._flat(name, *args), self)
            places, built_in = range(first, first + own.size), not is_hand_written(model)
            blocks.append(Block(equation, model.structure(own).map(on_own), places, built_in))
        return Structure(blocks=tuple(blocks))

    def _block(self, name: str, *args: PyTree) -> PyTree:
        value = self._flat(name, *args)[0]
        return Layout.of(args[-1][name], value.dtype).unflatten(value)

    def _flat(self, name: str, *args: PyTree) -> tuple[Array, ...]:
        """One block's flat H, and its loss if it has one."""
        model, (*row, theta) = self.blocks[name], args
        hint = _ONE_NUMBER * (is_hand_written(model) and getattr(theta[name], "ndim", 1) == 0)
        if is_hand_written(model):
            value, loss = _blaming(name, model.with_loss, *row, theta, hint=hint)
            value = value if loss is None else value[name]
        else:
            value, loss = _blaming(name, _within(model, name, theta).with_loss, *row, theta[name])
        dtype = jnp.result_type(*jax.tree.leaves(theta), 1.0)
        value = _blaming(name, Layout.of(theta[name], dtype).flatten_equations, value, hint=hint)
        return (value,) if loss is None else (value, jnp.asarray(loss, dtype))


def stack(**blocks: Callable[..., PyTree]) -> Stack:
    """One equation from named blocks. Its θ is a dict with an entry for each.

    A hand-written block is `block(row, theta)`. It sees the whole dict, and returns the shape of
    its own entry, which starts at the number 0 unless `theta0` has it. A built-in model sees its
    own entry, and the whole row unless `.on(...)` picks parts of it or gives it a formula. A part
    that is a function of `(row, theta)` reads the other blocks' parameters. `solve` takes the
    blocks in the order in which they read each other, and `sandwich` gives their joint covariance.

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
    for name, model in models.items():
        if isinstance(model, OnParts) and isinstance(model.model, TwoStage) and reads_others(model):
            raise ValueError(
                f"The block {name!r} fits its first stage before any other block, so cannot read "
                "their parameters. Make its two stages blocks of their own."
            )
    return {
        name: model if is_hand_written(model) or isinstance(model, OnParts | Stack) else model.on()
        for name, model in models.items()
    }


def _within(holder: PyTree, name: str, theta: Mapping[str, PyTree]) -> PyTree:
    """A block's model, or a function of it, whose parts see the other entries of θ.

    Its own is hidden, since its H would no longer be the slope of its loss.
    """
    return given(holder, {k: own for k, own in theta.items() if k != name and own is not None})


def _blaming(name: str, function: Callable[..., Any], *args: PyTree, hint: str = "") -> PyTree:
    try:
        return function(*args)
    except Exception as error:
        *rest, text = error.args or (None,)
        remark = f"This is in the block {name!r}.{hint}"
        if isinstance(text, str) and str(error).endswith(text):
            error.args = *rest, f"{text.rstrip('.')}. {remark}"
        else:  # such as a KeyError, whose argument is no message
            error.add_note(remark)
        raise
