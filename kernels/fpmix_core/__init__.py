"""What both front ends share, in plain Python. Private: import from `fpmix`, `fpmix.config` or `fpmix_torch`."""
