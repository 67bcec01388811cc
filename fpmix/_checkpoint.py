"""`save`, `load` and `export` for JAX. Arrays go through Orbax, and all else into one small file."""

import json
from pathlib import Path
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from fpmix import _trees
from fpmix._policy.call import path_name
from fpmix._trees import PyTree
from fpmix_core import files
from fpmix_core.checkpoint import checkpoints
from fpmix_core.checkpoint.checkpoints import Description, Location

_OUTLINE = "outline.json"
_PLAIN: Description = (), "a plain value"


class _Outline(TypedDict):
    """What that file holds for each part, by the leaves' paths."""

    plain: dict[str, bool | int | float | str]
    arrays: dict[str, Description]


def save(path: Location, /, **parts: PyTree) -> None:
    """Saves each part in the folder `path`, in place of the checkpoint there. Every process must call it.

    A part is a pytree of arrays and plain values, or an NNX object. If the save is cut off, the previous
    checkpoint stays whole.
    """
    import orbax.checkpoint as ocp

    outline: dict[str, _Outline] = {}
    arrays = {}
    for name, part in parts.items():
        leaves = _leaves(part)
        outline[name] = _outline_of(name, leaves)
        arrays[name] = {number: _for_orbax(x) for number, x in _numbered(leaves, outline[name]).items()}
    with checkpoints.saving(path, "jax", parts, jax.process_index() == 0, _barrier) as folder:
        with ocp.PyTreeCheckpointer() as checkpointer:
            for position, name in enumerate(outline):
                if arrays[name]:
                    checkpointer.save(folder / f"part-{position}", arrays[name])
        if jax.process_index() == 0:
            (folder / _OUTLINE).write_text(json.dumps(outline))


def load(path: Location, /, **parts: PyTree) -> dict[str, Any]:
    """Returns each saved part, in the structure and shardings of the one given. Every process must call it.

    An array may be given as a `jax.ShapeDtypeStruct`. NNX objects are updated in place, once all parts fit.
    """
    folder = checkpoints.current(path, "jax", parts)
    outline: dict[str, _Outline] = json.loads((folder / _OUTLINE).read_text())
    loaded = {}
    for name, part in parts.items():
        leaves, saved = _leaves(part), outline[name]
        _check(name, saved, leaves)
        found = _restored(folder / f"part-{list(outline).index(name)}", _numbered(leaves, saved))
        values = saved["plain"] | {key: found.get(str(i)) for i, key in enumerate(saved["arrays"])}
        keyed, structure = jax.tree.flatten_with_path(_state_of(part))
        new_leaves = [_converted(values[jax.tree_util.keystr(keys)], like) for keys, like in keyed]
        loaded[name] = jax.tree.unflatten(structure, new_leaves)

    for name, part in parts.items():
        if _trees.has_nnx_nodes(part):
            from flax import nnx

            nnx.update(part, loaded[name])
            loaded[name] = part
    return loaded


def export(path: Location, params: PyTree) -> None:
    """Writes all the arrays, whole and under the paths that rules use, as one safetensors file.

    Every process must call it.
    """
    from safetensors.numpy import save_file

    names, arrays = set(), {}
    for keys, x in jax.tree.leaves_with_path(_state_of(params)):
        if (name := path_name(keys)) in names or not hasattr(x, "shape"):
            raise ValueError(f"{name} is no array, or shares its path with another. Pass the parameters alone.")
        names.add(name)
        x = _raw(x)
        whole = x if getattr(x, "is_fully_addressable", True) else multihost_utils.process_allgather(x, tiled=True)
        if jax.process_index() == 0:
            arrays[name] = np.asarray(whole, order="C")
    if jax.process_index() == 0:
        with files.replacing(Path(path)) as temporary:
            save_file(arrays, temporary)
    _barrier()


def _outline_of(name: str, leaves: dict[str, Any]) -> _Outline:
    plain = {key: x for key, x in leaves.items() if not hasattr(x, "shape")}
    for key, x in plain.items():
        if not isinstance(x, bool | int | float | str):
            raise TypeError(f"{name}{key} is a {type(x).__name__}. Save arrays, numbers and strings.")
    return {"plain": plain, "arrays": _described(leaves)}


def _for_orbax(x: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    """Orbax takes an array that only this process knows as NumPy's."""
    if isinstance(x, jax.Array) and len(x.sharding.device_set) > 1:
        return x
    return np.asarray(x)


def _check(name: str, saved: _Outline, leaves: dict[str, Any]) -> None:
    """A plain number may stand for a scalar array or the reverse, as a TrainState's step does."""
    theirs = saved["arrays"] | dict.fromkeys(saved["plain"], _PLAIN)
    ours = dict.fromkeys(leaves, _PLAIN) | _described(leaves)
    for key in theirs.keys() & ours.keys():
        saved_shape, _ = theirs[key]
        fits = not saved_shape if ours[key] == _PLAIN else _holds_exactly(ours[key], saved["plain"].get(key))
        if fits:
            theirs[key] = ours[key]
    checkpoints.check_arrays(name, theirs, ours)


def _holds_exactly(array: Description, value: object) -> bool:
    """Whether that array is a scalar which can take this plain value."""
    shape, dtype = array
    return isinstance(value, int | float) and not shape and np.array(value).astype(dtype).item() == value


def _state_of(part: PyTree) -> PyTree:
    if not _trees.has_nnx_nodes(part):
        return part
    from flax import nnx

    return nnx.state(part)


def _is_key(x: object) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _raw(x: Any) -> Any:
    """A random key as its integers. Any other leaf stays as it is."""
    if not _is_key(x):
        return x
    if isinstance(x, jax.Array):
        return jax.random.key_data(x)
    return jax.eval_shape(jax.random.key_data, x).update(sharding=x.sharding)


def _leaves(part: PyTree) -> dict[str, Any]:
    return {jax.tree_util.keystr(keys): _raw(x) for keys, x in jax.tree.leaves_with_path(_state_of(part))}


def _described(leaves: dict[str, Any]) -> dict[str, Description]:
    return {key: (x.shape, x.dtype.name) for key, x in leaves.items() if hasattr(x, "shape")}


def _numbered(leaves: dict[str, Any], outline: _Outline) -> dict[str, Any]:
    """The arrays that are stored, under their positions in the outline. Orbax refuses an empty one."""
    return {str(i): leaves[key] for i, (key, (shape, _)) in enumerate(outline["arrays"].items()) if 0 not in shape}


def _restored(folder: Path, like: dict[str, Any]) -> dict[str, Any]:
    """What lies on a mesh is read shard by shard, and the rest as NumPy arrays."""
    import orbax.checkpoint as ocp

    if not like:
        return {}

    def how(x: jax.Array | np.ndarray) -> object:
        sharding = getattr(x, "sharding", None)
        if isinstance(sharding, jax.sharding.NamedSharding):
            return ocp.ArrayRestoreArgs(sharding=sharding, dtype=x.dtype)
        return ocp.RestoreArgs(np.ndarray)

    with ocp.PyTreeCheckpointer() as checkpointer:
        return checkpointer.restore(folder, restore_args={key: how(x) for key, x in like.items()})


def _converted(value: Any, like: Any) -> object:
    """A loaded value as the kind of leaf that `like` is, and in its place. `None` stands for an empty array."""
    if not hasattr(like, "shape"):
        return value.item() if hasattr(value, "item") else value
    raw = _raw(like)
    if not isinstance(value, jax.Array):
        value = np.zeros(raw.shape, raw.dtype) if value is None else np.asarray(value, raw.dtype)
        if not isinstance(like, np.ndarray | np.generic):
            value = jax.device_put(value, like.sharding if getattr(like, "committed", True) else None)
    return jax.random.wrap_key_data(value, dtype=like.dtype) if _is_key(like) else value


def _barrier() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("fpmix")
