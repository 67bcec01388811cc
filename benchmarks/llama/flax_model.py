"""The Llama in Flax. It knows nothing of fpmix."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from benchmarks.llama.size import INIT_DEVIATION, NORM_EPSILON, Size

INIT = nn.initializers.normal(INIT_DEVIATION)
Dense = functools.partial(nn.Dense, use_bias=False, kernel_init=INIT)
Norm = functools.partial(nn.RMSNorm, epsilon=NORM_EPSILON)


def rotated(x: jax.Array, size: Size) -> jax.Array:
    angles = size.angles(x.shape[1])[:, None, :]
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Block(nn.Module):
    size: Size
    dtype: Any = None
    dot_general_cls: Any = None
    attention: Any = "xla"

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        size = self.size
        dense = functools.partial(Dense, dtype=self.dtype, dot_general_cls=self.dot_general_cls)

        def heads(x: jax.Array, count: int, name: str) -> jax.Array:
            return dense(count * size.head_width, name=name)(x).reshape(*x.shape[:2], count, size.head_width)

        normed = Norm(dtype=self.dtype, name="attention_norm")(x)
        query = rotated(heads(normed, size.heads, "query"), size)
        key = rotated(heads(normed, size.key_heads, "key"), size)
        value = heads(normed, size.key_heads, "value")
        # cuDNN's attention takes no float32, so every variant of the model gives it bfloat16.
        operands = [operand.astype(jnp.bfloat16) for operand in (query, key, value)]
        attended = jax.nn.dot_product_attention(*operands, is_causal=True, implementation=self.attention)
        x += dense(size.width, name="out")(attended.reshape(x.shape))

        normed = Norm(dtype=self.dtype, name="mlp_norm")(x)
        hidden = nn.silu(dense(size.hidden, name="gate")(normed)) * dense(size.hidden, name="up")(normed)
        return x + dense(size.width, name="down")(hidden)


class Llama(nn.Module):
    """Maps tokens to logits. Its weights are float32, whatever it computes in."""

    size: Size
    dtype: Any = None
    """bfloat16 gives the hand-written model."""
    dot_general_cls: Any = None
    """`nn.Fp8DirectDotGeneralOp` gives Flax's FP8."""
    attention: Any = "xla"
    """Or "cudnn", for flash attention on a GPU."""

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        size = self.size
        x = nn.Embed(size.vocabulary, size.width, embedding_init=INIT, dtype=self.dtype, name="embed")(tokens)
        for layer in range(size.layers):
            x = Block(size, self.dtype, self.dot_general_cls, self.attention, name=f"block_{layer}")(x)
        x = Norm(dtype=self.dtype, name="norm")(x)
        return Dense(size.vocabulary, dtype=self.dtype, dot_general_cls=self.dot_general_cls, name="head")(x)
