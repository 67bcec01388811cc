"""Each operation written once over an array namespace: the specification of the native kernels.

Every function takes `xp` first: `jax.numpy`, or an object with the same functions for torch.
"""
