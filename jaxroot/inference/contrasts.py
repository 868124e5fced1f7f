"""Contrasts of the parameters as users give them: by name or place, as text, or as functions."""

import ast
import contextlib
import difflib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike

from jaxroot.core.arrays import Array, PyTree, all_finite, xp
from jaxroot.core.checks import WIDE, refuse_wide
from jaxroot.core.control import as_numbers, insist, is_traced, on_host
from jaxroot.core.pytrees import Layout
from jaxroot.data.sparse import is_sparse
from jaxroot.equations.names import Names, names_of

_HELD = 2**26  # numbers in a matrix of contrasts
# Where a block's name ends: before a dot outside brackets, or before a last pair of brackets.
_MEMBER = re.compile(r"(?<=.)(\.(?![^(\[]*[)\]])|\[[^\]]*\]$)")
_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WIDTH = 8  # of each token, once it is written for Python's parser
_SIGN = re.compile(r"\*\*|==|[-+*/=,()]")
_ENDING = re.compile(r"(?=[-+*/=,)])|$")  # what may follow a name or a number
# What was meant as a name: text in backticks, or up to a sign that is outside brackets.
_MEANT = re.compile(r"`[^`]*`?|(\([^)]*\)|\[[^\]]*\]|[^-+*/=,)])+")


class UnknownName(KeyError, ValueError):
    """Bad input, and also what a failed look-up with brackets should raise."""

    __str__ = ValueError.__str__


class NotFinite(ValueError):
    """A function of θ has no value or no derivative there."""


def positions(chosen: ArrayLike, names: Sequence[str], blocks: bool = False) -> list[int]:
    """The flat positions of parameters that are given by name or position, or as `blocks`."""
    found, directory = [], Directory(names)
    for one in [chosen] if np.ndim(chosen) == 0 else chosen:
        if isinstance(one, str):
            found += (blocks and directory.block(one)) or [directory[one]]
        elif np.ndim(one) or np.asarray(one).dtype.kind not in "iu":
            raise TypeError(f"A parameter is chosen by its name or flat position, not by {one!r}.")
        elif not -len(names) <= one < len(names):
            raise ValueError(f"There is no parameter {one}: θ has {len(names):,} entries.")
        else:
            found.append(int(one) % len(names))
    if not found:
        raise ValueError("No parameter was chosen.")
    return found


def picking(places: Sequence[int], size: int) -> np.ndarray:
    """The matrix that picks these entries of a vector."""
    refuse_many(len(places), size)
    matrix = np.zeros((len(places), size))
    matrix[np.arange(len(places)), places] = 1
    return matrix


def refuse_many(count: int, size: int) -> None:
    if count > (most := min(WIDE, max(_HELD // size, 1))):
        raise ValueError(
            f"{count:,} contrasts of {size:,} parameters need {count * (size + count) * 8e-9:,.1f} "
            f"GB for each of several matrices. Ask for at most {most:,} at a time."
        )


class Directory:
    """From names to flat positions. Spaces within brackets matter only to tell names apart."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._long = names if isinstance(names, Names) and len(names) > WIDE else None
        self._places: dict[str, list[int]] = {}
        self._blocks: dict[str, list[int]] = {}
        for place, name in enumerate(() if self._long else names):
            self._places.setdefault(_squeezed(name), []).append(place)
            for end in _MEMBER.finditer(name):
                self._blocks.setdefault(name[: end.start()], []).append(place)

    def find(self, name: str) -> int | None:
        alike = self._places.get(_squeezed(name), [])
        if len(alike) == 1:
            return alike[0]
        places = _likely_places(name, self._long) if self._long else alike
        return next((place for place in places if self._names[place] == name), None)

    def block(self, name: str) -> list[int]:
        """The parameter of this name; or else all those named like name.x or name[0]."""
        if (place := self.find(name)) is not None:
            return [place]
        if not self._long:
            return self._blocks.get(name, [])
        places: list[int] = []
        first = 0
        for prefix, axes in self._long.blocks:
            own = range(first, first := first + math.prod(map(len, axes)))
            places += own if name and f"{prefix}.".startswith(f"{name}.") else ()
        return places

    def __getitem__(self, name: str) -> int:
        if (place := self.find(name)) is None:
            near = difflib.get_close_matches(name, self._names[:1000], cutoff=0)
            raise UnknownName(f"No parameter is named {name!r}. The nearest names: {near}.")
        return place


def _squeezed(name: str) -> str:
    return re.sub(r"[(\[].*[)\]]", lambda inside: "".join(inside[0].split()), name)


def _likely_places(name: str, names: Names) -> Iterator[int]:
    """Read the labels back from a name, since writing out millions of names is slow."""
    first = 0
    for prefix, axes in names.blocks:
        labels = name[len(prefix) + 1 : -1] if prefix else name
        shape = tuple(map(len, axes))
        with contextlib.suppress(ValueError):
            position = [
                axis.index(int(label))
                if isinstance(axis, range)
                else [*map(str, axis)].index(label)
                for axis, label in zip(axes, labels.rsplit(", ", len(axes) - 1), strict=False)
            ]
            yield first + (int(np.ravel_multi_index(position, shape)) if axes else 0)
        first += math.prod(shape)


def checked_matrix(matrix: ArrayLike, size: int) -> Array:
    """One row for each linear combination of the parameters."""
    if is_sparse(matrix):
        refuse_many(matrix.shape[0] if matrix.ndim == 2 else 1, size)
        matrix = matrix.toarray()
    matrix = xp.atleast_2d(as_numbers(matrix).astype(float))
    if matrix.ndim > 2 or matrix.shape[1] != size or not len(matrix):
        raise ValueError(
            f"A matrix of contrasts needs a column for each of the {size:,} parameters, but has "
            f"shape {matrix.shape}."
        )
    insist(all_finite(matrix), lambda: ValueError("The matrix of contrasts holds NaN or infinity."))
    refuse_many(len(matrix), size)
    return matrix


def as_matrix(restriction: ArrayLike, names: Sequence[str]) -> Array:
    is_matrix = is_traced(restriction) or np.ndim(restriction) == 2
    if is_matrix or (np.asarray(restriction).dtype.kind == "f" and np.size(restriction)):
        return checked_matrix(restriction, len(names))
    places = positions(restriction, names, blocks=True)
    if len(set(places)) < len(places):
        raise ValueError("A parameter is listed twice. To give one contrast, write it as [[…]].")
    return picking(places, len(names))


def read_restrictions(text: str, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The R and r of R·θ = r, from text such as "a - 2*b = 1, c = d". It is parsed, never run.

    Each node stands for linear functions of θ, one in each row: its slopes, then a constant.
    """
    tokens = list(_tokens(text, names))
    source = "".join((sign or f"_{i}").ljust(_WIDTH) for i, (sign, _, _) in enumerate(tokens))

    def unreadable(offset: int) -> ValueError:
        where = next(
            (repr(rest) for _, _, rest in tokens[offset // _WIDTH :] if offset >= 0), "its end"
        )
        return ValueError(
            f'Cannot read {text!r} at {where}. Write equations such as "a - 2*b = 1, c = d".'
        )

    try:
        tree: Any = ast.parse(f"[{source}]", mode="eval").body
    except SyntaxError as error:
        raise unreadable((error.offset or 0) - 2) from None
    found: dict[ast.AST, np.ndarray] = {}
    for node in reversed([x for x in ast.walk(tree) if isinstance(x, ast.expr)]):
        match node:
            case ast.Name(name):
                found[node] = tokens[int(name[1:])][1]
            case ast.UnaryOp(sign, operand):
                found[node] = -found[operand] if isinstance(sign, ast.USub) else found[operand]
            case ast.BinOp(left, operator, right):
                found[node] = _combined(text, found[left], operator, found[right])
            case ast.Compare(left, _, others) if node in tree.elts:
                pairs = itertools.pairwise(found[side] for side in (left, *others))
                found[node] = np.vstack([_combined(text, a, ast.Sub(), b) for a, b in pairs])
            case ast.List([_, *_] as equations):
                found[node] = np.vstack([found[one] for one in equations])
            case _:
                raise unreadable(node.col_offset - 1)
    if not np.isfinite(rows := found[tree]).all():
        raise ValueError(f"{text!r} divides by zero, or holds a number that is too large.")
    if not rows[:, :-1].any(axis=1).all():
        raise ValueError(
            f"An equation in {text!r} involves no parameter. A name that is a number goes in "
            "backticks, as in `2020` = 0."
        )
    return rows[:, :-1], -rows[:, -1]


def _tokens(text: str, names: Sequence[str]) -> Iterator[tuple[str, Array | None, str]]:
    """Python's signs, or the linear function of a name or number; each with the text from there.

    Names may hold signs and spaces, so the longest that fits is taken.
    """
    directory, size = Directory(names), len(names)
    while text := text.strip():
        for end in reversed([found.start() for found in _ENDING.finditer(text)]):
            word = text[:end].strip()
            if (number := _NUMBER.fullmatch(word)) or (places := directory.block(word)):
                break
        else:
            if sign := _SIGN.match(text):
                yield "==" if sign[0] == "=" else sign[0], None, text
                text = text[sign.end() :]
                continue
            meant: Any = _MEANT.match(text)
            word, end = meant[0].strip().strip("`"), meant.end()
            places = directory.block(word) or [directory[word]]  # which raises, with suggestions
        if number and word[0] == "-":
            yield "-", None, text
        places, value = ([size], abs(float(word))) if number else (places, 1)
        yield "", np.where(picking(places, size + 1), value, 0.0), text
        text = text[end:]


def _combined(text: str, left: Array, operator: ast.operator, right: Array) -> Array:
    if isinstance(operator, ast.Add | ast.Sub):
        if len(left) != len(right) and min(len(left), len(right)) > 1:
            raise ValueError(
                f"{text!r} combines a block of {len(left)} parameters with one of {len(right)}. "
                "Name the parameters to compare."
            )
        return left + right if isinstance(operator, ast.Add) else left - right
    if isinstance(operator, ast.Mult) and not left[:, :-1].any():
        left, right = right, left
    if isinstance(operator, ast.Pow) or right[:, :-1].any():
        raise ValueError(
            f"{text!r} is not linear. Pass a function instead, as in "
            'wald(lambda b: b["x"] / b["z"], value=1).'
        )
    return left * right[0, -1] if isinstance(operator, ast.Mult) else left / right[0, -1]


def linearised(
    function: Callable[[PyTree], PyTree], theta: PyTree, names: Sequence[str]
) -> tuple[PyTree, Array]:
    """`function(θ)`, and its Jacobian in flat order."""
    if not callable(function):
        raise TypeError(f"`delta` needs a function of θ, not {type(function).__name__}.")

    def flat_function(flat: Array, unravel: Callable[[Array], PyTree]) -> tuple[Array, PyTree]:
        value = jax.tree.map(jnp.asarray, _call(function, _ByName(unravel(flat), flat, names)))
        flat_value = ravel_pytree(value)[0]
        real = all(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(value))
        if not (real and flat_value.size):
            raise TypeError("The function must return real numbers that vary smoothly with θ.")
        refuse_wide(flat_value.size, flat.dtype, "The delta method", "Return fewer values.")
        return flat_value, jax.tree.map(lambda x: x.astype(flat.dtype), value)

    slopes, value = jax.jacfwd(flat_function, has_aux=True)(*ravel_pytree(theta))
    finite = xp.all(xp.array([all_finite(x) for x in jax.tree.leaves(on_host((value, slopes)))]))
    insist(finite, lambda: NotFinite("The function or its derivative is NaN or infinite at θ."))
    return value, slopes


def derived_names(
    value: Layout, slopes: Array, theta: Layout, names: Sequence[str]
) -> Sequence[str]:
    """Entries that each transform one parameter keep its name, unless they have new keys."""
    if not is_traced(slopes):
        uses = np.asarray(slopes) != 0
        if value == theta and not (uses & ~np.eye(len(uses), dtype=bool)).any():
            return names
        one_to_one = (uses.sum(axis=1) == 1).all() and uses.sum(axis=0).max() == 1
        if one_to_one and value.tree.num_nodes == 1:
            return tuple(names[place] for place in uses.argmax(axis=1))
    return names_of(value)


class _ByName:
    """A stand-in for θ that can also be indexed by the parameters' names."""

    def __init__(self, theta: PyTree, flat: Array, names: Sequence[str]) -> None:
        self.theta, self._flat, self._names = theta, flat, names
        self.was_used = False

    def __getitem__(self, key: PyTree) -> PyTree:
        keys = key if isinstance(key, list) else [key]
        is_own = isinstance(key, str) and isinstance(self.theta, Mapping) and key in self.theta
        if is_own or not all(isinstance(one, str) for one in keys):
            return self.theta[key]
        self.was_used, directory = True, Directory(self._names)
        places = np.array([directory[name] for name in keys])
        return self._flat[places if keys is key else places[0]]


def _call(function: Callable[[PyTree], PyTree], by_name: _ByName) -> PyTree:
    """Nothing can be a JAX array and take names too, so a function gets θ itself if it can."""
    try:
        return function(by_name.theta)
    except (TypeError, LookupError, ValueError) as error:
        first = error
    try:
        return function(by_name)
    except Exception as error:
        if by_name.was_used:
            raise
        if "string" in str(first) and "_ByName" in str(error):
            first.add_note("A function that picks parameters by name cannot also use θ whole.")
    raise first
