"""Training on many devices, for torch."""
