"""`shard`: carries out a plan with `shard_map`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from fpmix import _trees
from fpmix._distributed import collectives, models, recompute
from fpmix._distributed.placement import AXIS, Placement
from fpmix._state.transforms import Transform
from fpmix._trees import PyTree, TreeT
from fpmix_core.planning.plan import Plan, for_model
from fpmix_core.planning.settings import Settings
from fpmix_core.policy.precision import DTYPE_NAMES


def shard(
    model: object,
    plan: Plan,
    *,
    compute_dtype: DTypeLike | None = None,
    reduce_dtype: DTypeLike | None = None,
    fp32_outputs: bool | None = None,
    cpu_offload: bool | None = None,
    pin_memory: bool | None = None,
    memory_fraction: float | None = None,
) -> "Sharded":
    """The model as a function of sharded parameters, on the first `plan.world_size` devices.

    An option that differs from the plan's setting of that name has the planner choose again.

    Args:
        fp32_outputs: False returns the compute type. The default is the policy's, which is float32 unless set.
        pin_memory: XLA offloads only to page-locked memory, so False raises.
    """
    options = {
        "compute_dtype": compute_dtype,
        "reduce_dtype": reduce_dtype,
        "cpu_offload": cpu_offload,
        "memory_fraction": memory_fraction,
    }
    plan = for_model(plan, "jax", None, options)
    if pin_memory is False:
        raise ValueError("XLA offloads only to pinned memory. Leave out pin_memory=False.")
    if plan.world_size > jax.device_count():
        raise ValueError(f"the plan is for {plan.world_size} devices, but there are {jax.device_count()}. Plan again.")
    mesh = jax.make_mesh((plan.world_size,), (AXIS,), (AxisType.Auto,), devices=jax.devices()[: plan.world_size])
    return Sharded(plan, mesh, models.as_function(model, plan._settings, fp32_outputs))


@dataclasses.dataclass(frozen=True, eq=False)
class Sharded:
    """What `shard` returns. Call it as `sharded(params, *inputs)`, under `jit`."""

    plan: Plan
    mesh: Mesh
    """It has one axis, "data"."""
    _function: Callable[..., Any]

    def place(self, params: TreeT) -> TreeT:
        """The parameters in the plan's types and shardings. Under `jit` around `init`, they are never whole."""
        return Placement(self.plan, self.mesh).placed(params)

    def optimizer(self, tx: Transform) -> optax.GradientTransformationExtraArgs:
        """`tx` with its state sharded like the parameters, and on the host where the plan says so."""
        return Placement(self.plan, self.mesh).optimizer(tx)

    def __call__(self, params: PyTree, /, *args: PyTree, **kwargs: PyTree) -> Any:
        """Each device takes its share of every input's first axis. Results are joined, and scalars averaged."""
        if kwargs.get("mutable"):
            raise ValueError("a sharded call cannot merge the devices' mutable state. Leave out mutable.")
        placement, settings = Placement(self.plan, self.mesh), self.plan._settings
        for_model(self.plan, "jax", models.named(params), {})
        function, arrays = _trees.of_arrays(self._function, (params, *args), kwargs)
        names = [models.name_of(keys) for keys, x in jax.tree.leaves_with_path(params) if hasattr(x, "shape")]
        inputs = arrays[len(names) :]
        specs = [*map(placement.spec, names), *map(self._split, inputs)]
        batch_sizes = {x.shape[0] for x in inputs if x.ndim}
        if len(batch_sizes) > 1:
            raise ValueError(
                f"the inputs' first axes, {sorted(batch_sizes)}, differ. Close over an array that is no batch."
            )
        own_batch_size = batch_sizes.pop() // self.mesh.size if batch_sizes else None

        def on_each(*arrays: jax.Array) -> PyTree:
            given = [_own_key(x) for x in arrays]
            gathers: dict[int, Callable[[jax.Array], jax.Array]] = {}
            for i, name in enumerate(names):
                if (axis := placement.axes.get(name)) is None:
                    continue
                gather = functools.partial(_gather, settings, axis, arrays[i].dtype)
                if name in placement.resharded:
                    gathers[i] = gather
                else:
                    # Gathered once, here, and kept. Only its casts are made around each use.
                    given[i] = gather(given[i])
                    gathers[i] = jnp.asarray
            output = recompute.run(function, given, gathers, len(names))
            return jax.tree.map(functools.partial(_with_device_axis, own_batch_size), output)

        # Unchecked, because a model that was written for one device does not type its loops' carries.
        mapped = jax.shard_map(on_each, mesh=self.mesh, in_specs=tuple(specs), out_specs=P(AXIS), check_vma=False)
        return jax.tree.map(_merged, jax.jit(mapped, inline=True)(*arrays))

    def _split(self, x: jax.Array) -> P:
        if x.shape == (2,) and x.dtype == jnp.uint32:
            raise TypeError("a raw PRNGKey would be split as a batch. Make the key with jax.random.key.")
        if x.ndim and x.shape[0] % self.mesh.size:
            raise ValueError(
                f"an input has shape {x.shape}, whose first axis does not divide among "
                f"{self.mesh.size} devices. Pad the batch; close over an array that is no batch."
            )
        return P(AXIS) if x.ndim else P()


def _own_key(x: jax.Array) -> jax.Array:
    """Or every device would drop out the same values."""
    is_shared_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key) and not x.ndim
    return jax.random.fold_in(x, jax.lax.axis_index(AXIS)) if is_shared_key else x


def _with_device_axis(batch_size: int | None, result: ArrayLike) -> jax.Array:
    x = jnp.asarray(result)
    can_be_merged = x.shape[0] == batch_size if x.ndim else _trees.is_float(x)
    if not can_be_merged:
        raise ValueError(
            f"the model returns {jax.typeof(x).str_short()}, which is neither a float scalar to average nor has a "
            "row for each example. Return it for each example, and reduce it outside the sharded call."
        )
    return x[None]


def _merged(x: jax.Array) -> jax.Array:
    """The devices' scalars averaged, or their batches joined."""
    return x.mean() if x.ndim == 1 else x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


def _whole(settings: Settings, axis: int, dtype: jnp.dtype, part: jax.Array) -> jax.Array:
    """A whole weight from its parts. The weight and its gradient each travel in the plan's type for them."""
    if settings.gathered != "fp8":
        return jax.lax.all_gather(part.astype(DTYPE_NAMES[settings.gathered]), AXIS, axis=axis, tiled=True)
    whole = collectives.all_gather(jnp.moveaxis(part, axis, 0), AXIS)
    return jnp.moveaxis(whole, 0, axis).astype(jnp.bfloat16)


def _gather_forward(settings: Settings, axis: int, dtype: jnp.dtype, part: jax.Array) -> tuple[jax.Array, None]:
    return _whole(settings, axis, dtype, part), None


def _gather_backward(settings: Settings, axis: int, dtype: jnp.dtype, _: None, grad: jax.Array) -> tuple[jax.Array]:
    if settings.reduced == "fp8":
        part = collectives.reduce_scatter(jnp.moveaxis(grad.astype(jnp.float32), axis, 0), AXIS)
        part = jnp.moveaxis(part, 0, axis)
    else:
        grad = grad.astype(DTYPE_NAMES[settings.reduced])
        part = jax.lax.psum_scatter(grad, AXIS, scatter_dimension=axis, tiled=True)
    return (part.astype(dtype),)


_gather = jax.custom_vjp(_whole, nondiff_argnums=(0, 1, 2))
_gather.defvjp(_gather_forward, _gather_backward)
