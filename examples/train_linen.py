"""Fits a linen MLP to a sine wave in fp16."""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

import fpmix

x = jnp.linspace(-3, 3, 256)[:, None]
y = jnp.sin(x)

model = fpmix.wrap(nn.Sequential([nn.Dense(64), nn.gelu, nn.Dense(1)]), "fp16")
state = fpmix.linen.TrainState.create(
    apply_fn=model.apply,
    params=model.init(jax.random.key(0), x),
    tx=optax.chain(fpmix.dynamic_scale(max_norm=1.0), optax.adamw(1e-2)),
)


def loss_fn(params: dict) -> jax.Array:
    return jnp.mean((model.apply(params, x) - y) ** 2)


@jax.jit
def step(state: fpmix.linen.TrainState) -> tuple[fpmix.linen.TrainState, jax.Array]:
    loss, grads = fpmix.value_and_grad(loss_fn, state.opt_state)(state.params)  # not jax.grad: it scales the loss
    return state.apply_gradients(grads=grads), loss


for _ in range(400):
    state, loss = step(state)
print(f"loss {loss:.5f}, {fpmix.scaler_state(state).skipped_steps} steps skipped")
