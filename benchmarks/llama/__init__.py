"""A whole training step of a Llama-style model, in FP8 and in its peers."""
