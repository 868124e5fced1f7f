"""Names for the top level."""

from jaxroot.methods.sgd import SGD
from jaxroot.solving import paths  # noqa: F401 (registers the methods with `iterate`)

__all__ = ["SGD"]
