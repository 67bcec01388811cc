"""The types that the scalers, the optimizers and the policies hand each other."""
