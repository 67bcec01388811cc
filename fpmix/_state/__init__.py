"""What the scaler, the optimizers and sharding hand each other."""
