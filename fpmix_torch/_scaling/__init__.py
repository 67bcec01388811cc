"""Loss scaling for torch."""
