"""The arithmetic behind `fpmix` and `fpmix_torch`. Private: import from those two instead."""
