"""Unscale and the FP8 product in Pallas. This package imports JAX. On a CPU its kernels are interpreted."""
