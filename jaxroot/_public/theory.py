"""Names for the top level."""

from jaxroot import plot
from jaxroot.theory.stability import Stability, stability

__all__ = ["Stability", "plot", "stability"]
