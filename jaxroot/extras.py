"""Optional dependencies, imported when first used."""

import importlib
from types import ModuleType


def require(module: str, extra: str, distribution: str | None = None) -> ModuleType:
    """Import `module`, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = distribution or module.partition(".")[0]
        raise ImportError(
            f"This needs {package}, which jaxroot's `{extra}` extra provides. "
            f"Install it with: pip install {package}"
        ) from error
