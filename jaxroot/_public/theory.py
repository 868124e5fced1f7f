"""Names for the top level."""

from jaxroot.theory.stability import Stability, stability

__all__ = ["Stability", "stability"]
