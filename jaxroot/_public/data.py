"""Public names for kinds of data."""

from jaxroot.data.stream import Stream

__all__ = ["Stream"]
