"""torch's compiled extension module."""

import torch


def path() -> str:
    """Symbols looked up through this file are those that torch is linked to, whichever OpenMP runtime that is."""
    return torch._C.__file__
