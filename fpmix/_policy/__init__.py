"""Policies for JAX."""
