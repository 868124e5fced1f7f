"""Plain values as JSON and arrays, with no pickle."""

from collections.abc import Mapping

import jax
import numpy as np

from jaxroot.core.arrays import PyTree


def packed(value: PyTree, arrays: dict[str, np.ndarray]) -> PyTree:
    """As JSON, in which an object's one key says what it stands for."""
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype != object:
        arrays[name := f"array{len(arrays)}"] = np.asarray(value)
        return {"array": name}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [packed(one, arrays) for one in value]
    if isinstance(value, tuple | range):
        return {"tuple": packed(list(value), arrays)}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: packed(one, arrays) for key, one in value.items()}}
    if isinstance(value, dict):
        return {"pairs": [packed(list(pair), arrays) for pair in value.items()]}
    raise TypeError(f"A {type(value).__name__} cannot be saved without pickle.")


def unpacked(value: PyTree, arrays: Mapping[str, np.ndarray]) -> PyTree:
    match value:
        case {"array": name}:
            return arrays[name][()]
        case {"tuple": parts}:
            return tuple(unpacked(parts, arrays))
        case {"dict": parts}:
            return {key: unpacked(one, arrays) for key, one in parts.items()}
        case {"pairs": parts}:
            return dict(unpacked(parts, arrays))
        case list():
            return [unpacked(one, arrays) for one in value]
    return value
