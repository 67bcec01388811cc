"""Low-bit training for torch."""
