"""What the self-test asks of each kernel, and the right answers, worked out in NumPy."""
