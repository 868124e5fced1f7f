"""NumPy archives with a JSON header and no pickle, in which fits and checkpoints are saved."""

import contextlib
import io
import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import jax
import numpy as np

from jaxroot.core.arrays import PyTree

_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError
_NONSENSE = LookupError, TypeError, ValueError, AttributeError, SyntaxError


class Refusal(ValueError):
    """A sound file that cannot be used as it is."""


@dataclass(frozen=True)
class Format:
    """One kind of archive. Files of every version up to `version` must go on being read."""

    name: str
    version: int
    key: str  # of the array that holds the header's bytes
    source: str  # this and the next are for the message about a damaged file
    cure: str

    def header(self, **entries: PyTree) -> dict[str, np.ndarray]:
        text = json.dumps({"format": self.name, "version": self.version, **entries})
        return {self.key: np.frombuffer(text.encode(), np.uint8)}

    def header_of(self, arrays: Mapping[str, np.ndarray]) -> PyTree:
        return json.loads(np.asarray(arrays[self.key]).tobytes())

    @contextlib.contextmanager
    def reading(self, path: str | PathLike[str]) -> Iterator[dict[str, np.ndarray]]:
        """The file's arrays. An error in making sense of them is reported as damage too."""
        contents = Path(path).read_bytes()
        try:
            arrays = dict(np.lib.npyio.NpzFile(io.BytesIO(contents), allow_pickle=False))
            if (header := self.header_of(arrays))["format"] != self.name:
                raise ValueError(f"its format is {header['format']!r}")
            if header["version"] > self.version:
                raise Refusal(
                    f"{path} has version {header['version']} of the format, and this jaxroot reads "
                    f"up to {self.version}. Upgrade jaxroot to open it."
                )
            yield arrays
        except Refusal:
            raise
        except (*_DAMAGE, *_NONSENSE) as error:
            raise ValueError(
                f"{path} is damaged, or was not written by {self.source} ({type(error).__name__}: "
                f"{error}). {self.cure}"
            ) from error


def write(
    path: str | PathLike[str], arrays: Mapping[str, np.ndarray], writer: str, compressed: bool
) -> None:
    """Whenever the disk fills or the process dies, `path` is either the old file or the new one.

    Those who may write at the same time need different names as `writer`.
    """
    target = Path(path).resolve()  # so that a link stays a link
    partial = target.with_name(f"{target.name}.{writer}.partial")
    try:
        with partial.open("wb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            # After a failure, `np.savez` in some versions leaves its archive open.
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED * compressed) as members:
                for name, array in arrays.items():
                    with members.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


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
