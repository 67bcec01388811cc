"""A checkpoint's folder."""
