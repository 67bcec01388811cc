"""Trains a transformer in FP8 on the bytes of a text file, in Flax, on whichever device is there."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
import text_file
from flax import linen as nn

import fpmix


class Transformer(nn.Module):
    width: int
    layers: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        length = tokens.shape[1]
        x = nn.Embed(text_file.VOCABULARY, self.width)(tokens) + nn.Embed(length, self.width)(jnp.arange(length))
        for _ in range(self.layers):
            attention = nn.MultiHeadAttention(self.width // text_file.HEAD_WIDTH)
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            hidden = nn.Dense(4 * self.width)(nn.LayerNorm()(x))
            x += nn.Dense(self.width)(nn.gelu(hidden))
        return nn.Dense(text_file.VOCABULARY)(nn.LayerNorm()(x))


options = text_file.parse_options(__doc__)
model = Transformer(options.width, options.layers)
sample = jnp.zeros((options.batch, options.context), jnp.int32)
params = jax.jit(model.init)(jax.random.key(0), sample)
text_file.print_back_end(fpmix.explain(model, "fp8", params, sample), jax.devices()[0].device_kind)

model = fpmix.wrap(model, "fp8")
tx = fpmix.adamw(options.learning_rate, max_norm=1.0)
opt_state = tx.init(params)


def loss_of(params: Any, batch: jax.Array) -> jax.Array:
    logits = model.apply(params, batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


@functools.partial(jax.jit, donate_argnums=(0, 1))
def update(params: Any, opt_state: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array]:
    loss, grads = jax.value_and_grad(loss_of)(params, batch)
    params, opt_state = fpmix.apply_gradients(tx, grads, opt_state, params)
    return params, opt_state, loss


def step(batch: Any) -> jax.Array:
    global params, opt_state
    params, opt_state, loss = update(params, opt_state, batch)
    return loss


text_file.train(step, lambda: jax.block_until_ready(params), options)
