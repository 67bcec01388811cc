"""The operations, bound to JAX."""
