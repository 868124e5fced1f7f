"""Names for the top level."""

from jaxroot.models.stacks import stack

__all__ = ["stack"]
