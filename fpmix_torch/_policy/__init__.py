"""Policies for torch."""
