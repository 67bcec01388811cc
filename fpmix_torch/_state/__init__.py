"""What the scalers, the optimizers and sharding hand each other."""
