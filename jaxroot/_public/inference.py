"""Names for the top level."""

from jaxroot.inference.result import Inference
from jaxroot.inference.sandwich import sandwich

__all__ = ["Inference", "sandwich"]
