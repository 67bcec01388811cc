"""Every private name of Flax that fpmix touches, each with its reason."""
