"""The fused optimizers, and gradients that are stored in FP8."""
