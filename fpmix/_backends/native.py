"""The old home of `choose`."""

from fpmix._backends.choice import choose

__all__ = ["choose"]
