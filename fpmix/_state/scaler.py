"""One scaler's settings, and its three jobs: check the gradients, unscale them, move the scale."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp

from fpmix._ops import partitioned
from fpmix._ops import scaling as ops
from fpmix._ops.leaves import Leaves
from fpmix._ops.varying import varying_axes
from fpmix._trees import PyTree, TreeT
from fpmix_kernels.backends.portable import scaling as portable
from fpmix_kernels.scale_rule import ScalerState, ScaleRule


@dataclasses.dataclass(frozen=True)
class Scaler:
    rule: ScaleRule
    max_norm: float | jax.Array | None
    axis_names: tuple[Hashable, ...]

    def check(self, grads: PyTree, state: ScalerState) -> ScalerState:
        """The state after this step, whose `found_inf` and `grad_norm` all devices agree on."""
        arrays = Leaves(grads).arrays
        # Under pmap, vmap or check_vma=False, a value's type does not say along which axes it varies.
        untyped = frozenset(a for a in self.axis_names if a not in varying_axes(jax.lax.axis_index(a)))
        if untyped and self.max_norm is not None:
            raise ValueError(
                f"max_norm cannot tell whether the devices along {set(untyped)} hold copies or parts of the "
                "gradients. If they are copies, as after pmean, leave out axis_name. If they are parts, "
                "use jax.shard_map with check_vma=True."
            )
        # Along an axis on which the scale itself varies, each device trains a model of its own.
        apart = varying_axes(state.loss_scale) - set(self.axis_names)

        found_inf, norm = measure_everywhere(arrays, state.loss_scale, apart, untyped)
        return ops.update_scale(state._replace(grad_norm=norm), found_inf, self.rule)

    def unscale(self, grads: TreeT, scale: jax.Array, norm: jax.Array) -> TreeT:
        """Unscales and clips in plain operations, which XLA fuses into the optimizer's own pass."""
        leaves = Leaves(grads)
        # Only on a GPU does XLA keep subnormals. Elsewhere flushing by hand would cost it a temporary.
        multiply = portable.product if jax.default_backend() == "gpu" else portable.scaled
        inverse = portable.inverse_scale(jnp, scale)
        arrays = [multiply(jnp, x, inverse) for x in leaves.arrays]
        if self.max_norm is not None:
            factor = self.clip_factor(norm)
            arrays = [portable.scaled(jnp, x, factor) for x in arrays]
        return leaves.rebuild(arrays)

    def clip_factor(self, norm: jax.Array) -> jax.Array:
        if self.max_norm is None:
            return jnp.float32(1)
        return portable.clip_factor(jnp, norm, jnp.asarray(self.max_norm, jnp.float32))


def measure_everywhere(
    arrays: list[jax.Array],
    scale: jax.Array,
    apart: frozenset[Hashable] = frozenset(),
    also: frozenset[Hashable] = frozenset(),
) -> tuple[jax.Array, jax.Array]:
    """The flag and norm of `arrays / scale`, over the axes that each varies along: less `apart`, plus `also`."""
    flags, norms = [], []
    for axes, members in ops.group_by_axes(arrays, lambda x: (varying_axes(x) - apart) | also).items():
        found_inf, norm = ops.measure([arrays[i] for i in members], scale)
        found_inf, norm = partitioned.across(tuple(sorted(axes, key=str)), found_inf, norm)
        flags.append(found_inf)
        norms.append(norm)
    return portable.merge(jnp, flags, norms)
