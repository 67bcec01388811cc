"""The state of `fpmix.adamw`: making it, checking it, and filling it from optax's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import PyTreeDef

from fpmix import _trees
from fpmix._trees import KeyPath, PyTree, TreeT
from fpmix_core.optim import levels
from fpmix_kernels import formats, moments
from fpmix_kernels.backends.portable import adam as portable
from fpmix_kernels.moments import Moments
from fpmix_kernels.pickling import pickled_as


@pickled_as("fpmix._AdamState")
class AdamState(NamedTuple):
    """Plain arrays. The four trees are shaped like the parameters; a float32 moment's scale is `None`."""

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree
    mu_scale: PyTree
    nu_scale: PyTree
    nonfinite_steps: jax.Array
    """Steps that the optimizer itself skipped, with no loss scaler ahead of it."""
    format: dict[str, jax.Array]
    """Its one key names the version and the codes, so that loading refuses others instead of casting them."""

    def moments(self, structure: PyTreeDef) -> list[Moments]:
        """Those of each leaf of the parameters, which have this structure."""
        columns = [structure.flatten_up_to(tree) for tree in (self.mu, self.nu, self.mu_scale, self.nu_scale)]
        return [Moments(*arrays) for arrays in zip(*columns, strict=True)]

    def with_moments(self, structure: PyTreeDef, new: list[Moments]) -> "AdamState":
        return self._replace(
            mu=structure.unflatten([x.m for x in new]),
            nu=structure.unflatten([x.v for x in new]),
            mu_scale=structure.unflatten([x.m_scale for x in new]),
            nu_scale=structure.unflatten([x.v_scale for x in new]),
        )


def _format_key(level: levels.Level) -> str:
    return f"version_{moments.FORMAT}_{level.v_dtype}"


def initial(params: PyTree, level: levels.Level) -> AdamState:
    def zeros(path: KeyPath, weight: jax.Array) -> Moments:
        if not _trees.is_inexact(weight):
            return Moments(None, None)
        formats.check_float(f"params{jax.tree_util.keystr(path)}", jnp.result_type(weight))
        m, v, *scales = moments.layout(jnp.shape(weight), levels.v_dtype(level, jnp.shape(weight)))
        zero_scales = [None if x is None else _scales_like(weight, x[0]) for x in scales]
        return Moments(jnp.zeros_like(weight, m[1]), jnp.zeros_like(weight, v[1]), *zero_scales)

    keyed, structure = jax.tree.flatten_with_path(params)
    empty = AdamState(
        jnp.int32(0), None, None, None, None, jnp.int32(0), {_format_key(level): jnp.int32(moments.FORMAT)}
    )
    return empty.with_moments(structure, [zeros(*pair) for pair in keyed])


def _scales_like(weight: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Zeros that are sharded as the weight's rows are."""
    sharding = jax.typeof(weight).sharding if isinstance(weight, jax.core.Tracer) else getattr(weight, "sharding", None)
    if not isinstance(sharding, jax.sharding.NamedSharding) or not any(sharding.spec):
        return jnp.zeros(shape, jnp.float32)
    sharding = sharding.update(spec=jax.sharding.PartitionSpec(*tuple(sharding.spec)[: len(shape) - 1]))
    place = "out_sharding" if isinstance(weight, jax.core.Tracer) else "device"
    return jnp.zeros(shape, jnp.float32, **{place: sharding})


def check_format(state: PyTree, level: levels.Level) -> None:
    if not isinstance(state, AdamState):
        raise TypeError(
            f"this optimizer's state is a {type(state).__name__}, not its own. Make it with tx.init(params), "
            "and to continue from optax's, fill it with fpmix.adam_from_optax."
        )
    if list(state.format) != [_format_key(level)]:
        raise ValueError(
            f"the optimizer's state has format {', '.join(state.format)}, but this opt_level takes "
            f"{_format_key(level)}. Use the opt_level that it was saved with; for a later version, upgrade fpmix."
        )


def check_moments(path: KeyPath, shape: tuple[int, ...], found: Moments, level: levels.Level) -> None:
    """Inside `shard_map` the shape is a shard's, so the state itself says whether it is coded."""
    if found.v_scale is None:
        expected = moments.layout(shape, "float32")
    else:
        expected = moments.layout(shape, level.v_dtype, found.v_scale.ndim - 1)
    actual = tuple(None if x is None else (tuple(x.shape), x.dtype.name) for x in found)
    if actual != expected:
        raise ValueError(
            f"the optimizer's state for params{jax.tree_util.keystr(path)} is {actual}, but that parameter needs "
            f"{tuple(expected)}. Restore the state of this model, or make a new one with tx.init(params)."
        )


def adam_from_optax(opt_state: TreeT, saved: PyTree) -> TreeT:
    """A copy of `opt_state` whose fpmix Adam has the moments and count of the optax Adam in `saved`."""
    ours, theirs = _trees.find(opt_state, AdamState), _trees.find(saved, optax.ScaleByAdamState)
    if len(ours) != 1 or len(theirs) != 1:
        raise ValueError(
            f"opt_state must hold one state of fpmix.adamw, not {len(ours)}, and saved one of optax's Adam, not "
            f"{len(theirs)}. Under optax.partition, convert each branch's state."
        )
    shapes = [[(path, x.shape) for path, x in jax.tree.leaves_with_path(s.nu)] for s in (ours[0], theirs[0])]
    if shapes[0] != shapes[1]:
        differing = sorted(f"{jax.tree_util.keystr(path)} {shape}" for path, shape in set(shapes[0]) ^ set(shapes[1]))
        raise ValueError(f"the saved moments are another model's: the two differ in {', '.join(differing[:4])}.")
    structure = jax.tree.structure(ours[0].nu)
    new = [
        portable.encode(jnp, jnp.asarray(m, jnp.float32), jnp.asarray(v, jnp.float32), like.dtype.name)
        for m, v, like in zip(*map(jax.tree.leaves, (theirs[0].mu, theirs[0].nu, ours[0].nu)), strict=True)
    ]
    count = jax.tree.map(lambda _, x: jnp.int32(x), ours[0].count, theirs[0].count)
    return _trees.replace(opt_state, AdamState, ours[0].with_moments(structure, new)._replace(count=count))
