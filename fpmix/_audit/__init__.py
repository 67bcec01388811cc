"""`audit` for JAX."""
