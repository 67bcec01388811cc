"""Every private name of torch and its trainers that fpmix touches, each with its reason."""
