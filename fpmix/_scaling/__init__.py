"""Loss scaling for optax."""
