"""The mode that sees every operator, below autocast and in backward too.

torch's guide to extending it teaches this class, but it lives only in a private module.
"""

from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]
