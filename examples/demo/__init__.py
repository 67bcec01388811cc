"""A byte-level transformer, trained the same way in Flax and in torch. Run `make demo`."""
