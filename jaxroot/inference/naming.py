"""Parameters by name, alone or in linear hypotheses such as "a - 2*b = 1, c = d"."""

import contextlib
import difflib
import itertools
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from jaxroot.core.arrays import Array
from jaxroot.core.checks import WIDE
from jaxroot.equations.parameters import Names

_HELD = 2**26  # numbers in a matrix of contrasts
# Where a block's name ends: before a dot outside brackets, or before a last pair of brackets.
_MEMBER = re.compile(r"(?<=.)(\.(?![^(\[]*[)\]])|\[[^\]]*\]$)")


class UnknownName(KeyError, ValueError):
    """Bad input, and also what a failed look-up with brackets should raise."""

    __str__ = ValueError.__str__


def positions(chosen: Array, names: Sequence[str], blocks: bool = False) -> list[int]:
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
        self._is_long = isinstance(names, Names) and len(names) > WIDE
        self._places: dict[str, list[int]] = {}
        self._blocks: dict[str, list[int]] = {}
        for place, name in enumerate(() if self._is_long else names):
            self._places.setdefault(_squeezed(name), []).append(place)
            for end in _MEMBER.finditer(name):
                self._blocks.setdefault(name[: end.start()], []).append(place)

    def find(self, name: str) -> int | None:
        alike = self._places.get(_squeezed(name), [])
        if len(alike) == 1:
            return alike[0]
        places = _likely_places(name, self._names) if self._is_long else alike
        return next((place for place in places if self._names[place] == name), None)

    def block(self, name: str) -> list[int]:
        """The parameter of this name; or else all those named like name.x or name[0]."""
        if (place := self.find(name)) is not None:
            return [place]
        if not self._is_long:
            return self._blocks.get(name, [])
        places: list[int] = []
        first = 0
        for prefix, axes in self._names.blocks:  # type: ignore[attr-defined]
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


def _likely_places(name: str, names: Array) -> Iterator[int]:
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


_SIGNS = "+-*/=,()"
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_ENDING = re.compile(r"(?=[-+*/=,)])|$")  # what may follow a name or a number

# Linear functions of θ, one in each row: its slopes, then a constant. A block's name gives several.
Linear = np.ndarray


def read_restrictions(text: str, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The R and r of R·θ = r. An expression with no "=" is set to zero."""
    rows = np.vstack(_Parser(text, names).equations())
    if not np.isfinite(rows).all():
        raise ValueError(f"{text!r} divides by zero, or holds a number that is too large.")
    if not rows[:, :-1].any(axis=1).all():
        raise ValueError(
            f"An equation in {text!r} involves no parameter. A name that is a number goes in "
            "backticks, as in `2020` = 0."
        )
    return rows[:, :-1], -rows[:, -1]


class _Parser:
    """Recursive descent. Names may hold signs and spaces, so the longest that fits is taken."""

    def __init__(self, text: str, names: Sequence[str]) -> None:
        self._text, self._rest = text, text.strip()
        self._directory, self._size = Directory(names), len(names)

    def equations(self) -> list[Linear]:
        rows = self._equation()
        while self._take(","):
            rows += self._equation()
        if self._rest:
            raise self._unreadable()
        return rows

    def _equation(self) -> list[Linear]:
        sides = [self._sum()]
        while self._take("==") or self._take("="):
            sides.append(self._sum())
        return [self._plus(left, -right) for left, right in itertools.pairwise(sides)] or sides

    def _sum(self) -> Linear:
        total = self._product()
        while sign := self._take("+") or self._take("-"):
            total = self._plus(total, self._product() * (1 if sign == "+" else -1))
        return total

    def _plus(self, left: Linear, right: Linear) -> Linear:
        if len(left) != len(right) and min(len(left), len(right)) > 1:
            raise ValueError(
                f"{self._text!r} combines a block of {len(left)} parameters with one of "
                f"{len(right)}. Name the parameters to compare."
            )
        return left + right

    def _product(self) -> Linear:
        left = self._factor()
        while sign := self._take("**") or self._take("*") or self._take("/"):
            right = self._factor()
            if sign == "*" and not left[:, :-1].any():
                left, right = right, left
            if sign == "**" or right[:, :-1].any():
                raise ValueError(
                    f"{self._text!r} is not linear. Pass a function instead, as in "
                    'wald(lambda b: b["x"] / b["z"], value=1).'
                )
            left = left * right[0, -1] if sign == "*" else left / right[0, -1]
        return left

    def _factor(self) -> Linear:
        if (found := self._name_or_number()) is not None:
            return found
        if sign := self._take("+") or self._take("-"):
            return self._factor() * (1 if sign == "+" else -1)
        if self._take("("):
            inside = self._sum()
            if self._take(")"):
                return inside
        elif self._take("`"):
            name, _, rest = self._rest.partition("`")
            self._rest = rest.lstrip()
            return self._entries(self._directory.block(name) or [self._directory[name]])
        elif self._rest and self._rest[0] not in _SIGNS:
            self._directory[self._word()]  # which raises, with suggestions
        raise self._unreadable()

    def _name_or_number(self) -> Linear | None:
        for end in reversed([found.start() for found in _ENDING.finditer(self._rest)]):
            word = self._rest[:end].strip()
            if number := _NUMBER.fullmatch(word.removeprefix("-")):
                places = [self._size]
            elif not (places := self._directory.block(word)):
                continue
            self._rest = self._rest[end:]
            return self._entries(places, float(word) if number else 1.0)
        return None

    def _word(self) -> str:
        """What was meant as a name: the text up to a sign that is outside brackets."""
        depth = 0
        for end, letter in enumerate(self._rest):
            if depth == 0 and letter in _SIGNS and letter != "(":
                return self._rest[:end].strip()
            depth += (letter in "([") - (letter in ")]")
        return self._rest

    def _entries(self, places: list[int], value: float = 1.0) -> Linear:
        return np.where(picking(places, self._size + 1), value, 0.0)

    def _take(self, sign: str) -> str:
        if not self._rest.startswith(sign):
            return ""
        self._rest = self._rest[len(sign) :].lstrip()
        return sign

    def _unreadable(self) -> ValueError:
        where = f"at {self._rest!r}" if self._rest else "at its end"
        return ValueError(
            f'Cannot read {self._text!r} {where}. Write equations such as "a - 2*b = 1, c = d".'
        )
