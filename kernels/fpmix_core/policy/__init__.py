"""Policies and recipes, and the precision that they give each product."""
