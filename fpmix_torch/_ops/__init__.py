"""The operations, bound to torch."""
