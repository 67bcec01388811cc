"""The old home of `choose`."""

from fpmix_torch._backends.choice import choose

__all__ = ["choose"]
