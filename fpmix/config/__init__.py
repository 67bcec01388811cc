"""What a user chooses, in plain Python: shared by both front ends, and importing neither framework.

Only the names below are public. The submodules serve the front ends.
"""

from fpmix.config.planning.plan import Plan
from fpmix.config.policy import Policy
from fpmix.config.recipe import Recipe
from fpmix_kernels.scale_rule import ScalerState, ScaleRule

__all__ = ["Plan", "Policy", "Recipe", "ScaleRule", "ScalerState"]
