"""Flax layers that multiply in FP8."""
