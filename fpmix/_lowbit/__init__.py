"""Low-bit training for optax."""
