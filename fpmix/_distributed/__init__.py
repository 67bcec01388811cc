"""Training on many devices, for JAX."""
