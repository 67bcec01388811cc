"""An Equinox model, with Orbax's own `CheckpointManager`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import fpmix
from support import assert_same_bits, normal

BATCHES = normal(0, 6, 8, 64)
BATCHES[1, 0, 0] = np.inf


def test_it_trains_skips_and_resumes(tmp_path):
    schedule = optax.exponential_decay(1e-2, 1, 0.9)
    tx = optax.chain(fpmix.dynamic_scale(max_norm=0.1), fpmix.adamw(schedule, opt_level="O3"))
    forward = fpmix.wrap(lambda model, x: jax.vmap(model)(x), fpmix.Policy("fp8", rules={"layers/1/*": "bf16"}))

    def fresh(seed):
        params, static = eqx.partition(eqx.nn.MLP(64, 64, 64, 1, key=jax.random.key(seed)), eqx.is_inexact_array)
        return (params, tx.init(params)), static

    run, static = fresh(0)

    def loss(params, x):
        return jnp.square(forward(eqx.combine(params, static), x) - x).mean()

    @jax.jit
    def step(params, state, x):
        params, state = fpmix.apply_gradients(tx, fpmix.value_and_grad(loss, state)(params, x)[1], state, params)
        return (params, state), fpmix.metrics(state)

    before, logged = loss(run[0], BATCHES[2]), []
    with ocp.CheckpointManager(tmp_path) as manager:
        for number, x in enumerate(BATCHES):
            run, metrics = step(*run, x)
            logged.append(jax.device_get(metrics))
            if number == 2:
                manager.save(number, args=ocp.args.StandardSave(run))
        manager.wait_until_finished()
        template = fresh(1)[0]
        resumed = manager.restore(
            2, args=ocp.args.StandardRestore(jax.tree.map(ocp.utils.to_shape_dtype_struct, template))
        )
    for x in BATCHES[3:]:
        resumed, _ = step(*resumed, x)
    assert_same_bits(resumed, run)
    assert loss(run[0], BATCHES[2]) < 0.9 * before and run[1][1].count == 5
    assert [(m["skipped_steps"], m["consecutive_skips"]) for m in logged[:3]] == [(0, 0), (1, 1), (1, 0)]
    assert logged[-1]["loss_scale"] == 2**15 and logged[-1]["grad_norm"] > 0.1
