"""Fits an NNX MLP to a sine wave in fp16, with its last layer kept in float32."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import fpmix

x = jnp.linspace(-3, 3, 256)[:, None]
y = jnp.sin(x)

rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(1, 64, rngs=rngs), nnx.gelu, nnx.Linear(64, 1, rngs=rngs))
policy = fpmix.Policy("fp16", rules={"layers/2/*": "fp32"})
print(fpmix.explain(model, policy, x))

model = fpmix.wrap(model, policy)
tx = optax.chain(fpmix.dynamic_scale(max_norm=1.0), optax.adamw(1e-2))
optimizer = fpmix.nnx.Optimizer(model, tx, wrt=nnx.Param)


@nnx.jit
def step(model: nnx.Module, optimizer: fpmix.nnx.Optimizer) -> jax.Array:
    loss, grads = fpmix.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2), optimizer)(model)
    optimizer.update(model, grads)
    return loss


for _ in range(400):
    loss = step(model, optimizer)
print(f"loss {loss:.5f}, {fpmix.scaler_state(optimizer).skipped_steps} steps skipped")
