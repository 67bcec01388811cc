"""The levels of low-bit training, and their memory."""
