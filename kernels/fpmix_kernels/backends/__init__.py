"""The ways to run an operation, and the choice among them."""
