"""`audit` for torch."""
