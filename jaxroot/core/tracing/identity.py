"""Telling that a function would trace as it did before.

That is so if its code is the same, and so is all that the code can reach: its closure, its defaults
and the globals that it names. Anything whose changes could go unseen, such as an object of a user's
class, a user's module or a large array, leaves the function with no identity.
"""

import dataclasses
import dis
import enum
import functools
import types
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np

SMALL = 2**12  # numbers in an array that may be compared, and kept alive by a cache
_MOST_PARTS = 2000  # beyond which tracing is as quick
_DEEPEST = 40

# Their modules, classes and globals are taken not to change.
_LIBRARIES = {"builtins", "jax", "jaxlib", "jaxroot", "math", "numpy", "operator", "optax", "scipy"}
_UNSEEN = {"eval", "exec", "globals", "open", "__import__"}
_PLAIN = types.NoneType, bool, int, str, bytes, range, enum.Enum, np.dtype, jax.ShapeDtypeStruct


class Value:
    """A class whose instances never change, and are equal only if they would trace alike."""


class _Unknown(Exception):
    pass


@dataclasses.dataclass(frozen=True, eq=False)
class _Itself:
    """Equal only to the very same object, which it keeps alive."""

    value: object

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and self.value is other.value


def identity(value: object) -> Hashable | None:
    found: list[Any] = []
    try:
        _describe(value, found, ())
    except _Unknown:
        return None
    return tuple(found)


def _describe(value: Any, found: list[Any], above: tuple[int, ...]) -> None:
    if len(found) > _MOST_PARTS or len(above) > _DEEPEST:
        raise _Unknown
    if id(value) in above:  # a function that calls itself
        found.append(above.index(id(value)))
        return
    own, parts = _taken_apart(value)
    found.append((type(value), own, len(parts)))
    for part in parts:
        _describe(part, found, (*above, id(value)))


def _taken_apart(value: Any) -> tuple[Hashable, list[Any]]:
    """What can be compared as it is, and the parts that must be described in turn."""
    if isinstance(value, (*_PLAIN, Value)):
        return value, []
    if isinstance(value, float | complex | np.generic):
        return np.asarray(value).tobytes(), []  # NaN is then itself, and −0 is not 0
    if isinstance(value, types.FunctionType):
        return value.__code__, [*_reached(value), value.__defaults__, value.__kwdefaults__]
    if isinstance(value, functools.partial):
        return None, [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return None, [value.__func__, value.__self__]
    if isinstance(value, types.ModuleType | type):
        _check_library(value.__module__ if isinstance(value, type) else value.__name__)
        return value, []
    _check_library(type(value).__module__)
    if isinstance(value, tuple | list | dict):
        return None, list(value.items() if isinstance(value, dict) else value)
    if isinstance(value, np.ndarray | jax.Array):
        if isinstance(value, jax.core.Tracer) or value.size > SMALL or value.dtype == object:
            raise _Unknown
        held = (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else None
        return (_Itself(value), held), []
    if isinstance(value, jax.tree_util.PyTreeDef):
        return None, [value.node_data(), value.children()]
    if dataclasses.is_dataclass(value):
        return None, [getattr(value, field.name) for field in dataclasses.fields(value)]
    # `jit` too takes a function that it has traced to stay as it was.
    if isinstance(value, jax.stages.Wrapped | np.ufunc | jax.numpy.ufunc):
        return _Itself(value), []
    if isinstance(value, types.BuiltinFunctionType):
        return value.__name__, [value.__self__]
    if hasattr(value, "__dict__"):
        return None, [vars(value)]
    raise _Unknown


def _reached(function: types.FunctionType) -> Iterator[Any]:
    try:
        yield from [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError as error:  # a variable that has no value yet
        raise _Unknown from error
    # `functools.wraps` changes a function's `__module__`, but not its globals.
    if function.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES:
        if (names := _globals_of(function.__code__)) is None:
            raise _Unknown
        yield {name: function.__globals__[name] for name in names if name in function.__globals__}
        yield vars(function)


@functools.lru_cache(maxsize=256)
def _globals_of(code: types.CodeType) -> tuple[str, ...] | None:
    """With those of the functions inside it. None if it can reach others too."""
    steps = list(dis.get_instructions(code))
    inner = [_globals_of(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    names = {step.argval for step in steps if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
    if None in inner or names & _UNSEEN or any(step.opname == "IMPORT_NAME" for step in steps):
        return None
    return tuple(sorted(names.union(*filter(None, inner))))


def _check_library(module: str) -> None:
    if module.partition(".")[0] not in _LIBRARIES:
        raise _Unknown
