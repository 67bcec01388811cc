"""Adam and its stored moments as the manual defines them, in NumPy float64."""

import numpy as np

from support import to_numpy

LEVELS = ["O0", "O1", "O2", "O3"]


def adamw(weight, grads, lr, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0.0):
    weight, m, v = weight.astype(np.float64), 0, 0
    for t, grad in enumerate(grads, 1):
        grad = grad.astype(np.float64)
        m, v = b1 * m + (1 - b1) * grad, b2 * v + (1 - b2) * grad**2
        weight = weight - lr * (m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps) + weight_decay * weight)
    return weight, m, v


def decoded(m, v, m_scale=None, v_scale=None):
    """m and v of a matrix, from its codes."""
    m, v = to_numpy(m), to_numpy(v)
    if v_scale is None:
        return m, v
    m_scale, v_scale = (np.repeat(to_numpy(s).astype(float), 128, -1)[:, : m.shape[1]] for s in (m_scale, v_scale))
    sqrt_v = v_scale * (v / np.iinfo(v.dtype).max) ** 2
    return m_scale * (m / 127) * sqrt_v, sqrt_v**2
