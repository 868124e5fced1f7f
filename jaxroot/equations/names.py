"""The parameters' names: from the structure of θ, or from the columns that they meet."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxroot.core.arrays import Array
from jaxroot.core.pytrees import Layout
from jaxroot.core.tracing.graph import Graph, Node
from jaxroot.core.tracing.interpreter import interpreted

_LISTED = 8
_MOVES = {"slice", "reshape", "squeeze", "transpose", "split", "convert_element_type"}


@dataclass(frozen=True)
class Names(Sequence[str]):
    """Parameter names, written out only when asked for, since there may be millions.

    A block is a prefix and the labels along each axis: ("beta", (range(2),)) gives beta[0] and
    beta[1]. With no prefix the labels stand alone.
    """

    blocks: tuple[tuple[str, tuple[Sequence[Any], ...]], ...]

    def __repr__(self) -> str:
        more = [f"… and {len(self) - _LISTED:,} more"] * (len(self) > _LISTED)
        return f"[{', '.join([*map(repr, self[:_LISTED]), *more])}]"

    def __len__(self) -> int:
        return sum(math.prod(map(len, axes)) for _, axes in self.blocks)

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        if isinstance(index, range):
            return [self[i] for i in index]
        for prefix, axes in self.blocks:
            shape = tuple(map(len, axes))
            if index < math.prod(shape):
                position = np.unravel_index(index, shape)
                labels = ", ".join(str(axis[i]) for axis, i in zip(axes, position, strict=True))
                return f"{prefix}[{labels}]" if prefix and axes else prefix or labels
            index -= math.prod(shape)


def names_of(layout: Layout) -> Names:
    """Names from the structure of θ."""
    paths = jax.tree.leaves_with_path(layout.tree.unflatten(range(len(layout.shapes))))
    blocks = []
    for (path, _), shape in zip(paths, layout.shapes, strict=True):
        named = path and not isinstance(path[0], jax.tree_util.SequenceKey)
        key = jax.tree_util.keystr(path, simple=True, separator=".")
        prefix = key if named else "theta" + jax.tree_util.keystr(path)
        blocks.append((prefix, tuple(map(range, shape))))
    return Names(tuple(blocks))


def listed(names: Sequence[str], blame: np.ndarray) -> str:
    """The names with a large part of the blame."""
    blame = np.nan_to_num(blame, nan=np.inf)
    culprits = np.flatnonzero(blame >= 0.02 * blame.max())
    worst = np.sort(culprits[np.argsort(-blame[culprits], kind="stable")[:_LISTED]])
    more = f" and {len(culprits) - _LISTED:,} more" if len(culprits) > _LISTED else ""
    return ", ".join(names[index] for index in worst) + more


@functools.lru_cache(maxsize=64)
def name_by_columns(
    graph: Graph, names: Names, columns: tuple[tuple[str, ...] | None, ...]
) -> Sequence[str]:
    """A parameter takes a column's name only if H multiplies or combines the two directly.

    Equal lengths prove nothing: a frame of (x, y) and a θ of (intercept, slope) both have two.
    """
    theta = graph.inputs[-1]
    row = dict(zip(graph.inputs[-1 - len(columns) : -1], columns, strict=True))
    renamed = list(names)
    for step in graph.steps:
        if step.name not in ("dot_general", "mul", "sub", "add"):
            continue
        for data, part in (step.inputs, step.inputs[::-1]):
            labels = row.get(data.behind(_MOVES))
            if not labels or part.behind(_MOVES) is not theta or data.shape != (len(labels),):
                continue
            places = np.arange(theta.size, dtype=theta.aval.dtype)
            places = _moved(places, graph=graph, part=part).astype(int)
            if step.name == "dot_general":
                axes = step.eqn.params["dimension_numbers"][0][step.inputs.index(part)]
                places = np.moveaxis(places, axes[0], 0) if axes else places.reshape(0)
            if places.shape[:1] == data.shape:
                for position, place in np.ndenumerate(places):
                    renamed[place] = _label(names[place], labels[position[0]], position[1:])
    return tuple(renamed) if len(set(renamed)) == len(renamed) else names


@interpreted
def _moved(theta: Array, *, graph: Graph, part: Node) -> Array:
    return graph.evaluate([part], {graph.inputs[-1]: theta})[0]


def _label(old: str, column: str, rest: tuple[int, ...]) -> str:
    prefix, label = old.rpartition("[")[0] or old, ", ".join([column, *map(str, rest)])
    return label if prefix == "theta" else f"{prefix}[{label}]"
