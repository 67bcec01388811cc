"""The fused optimizers and master weights, for optax."""
