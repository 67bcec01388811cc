"""`save`, `load` and `export` for torch. Tensors go through DCP, and all else into one small file."""

import contextlib
import copy
import io
import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from fpmix_core import files
from fpmix_core.checkpoint import checkpoints
from fpmix_core.checkpoint.checkpoints import Location
from fpmix_kernels.formats import dtype_name
from fpmix_torch._compat import module_state, pytree
from fpmix_torch._ops import shards
from fpmix_torch._state.optimizers import parameters

# Each part's state, with a meta tensor in place of each tensor.
_OUTLINE = "outline.pt"

Shapes = list[tuple[int, ...]]


class _Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


def save(path: Location, /, **parts: object) -> None:
    """Saves each part in the folder `path`, in place of the checkpoint there. Every rank must call it.

    A part is anything with a `state_dict`, or plain values and tensors. What is not sharded is saved as
    rank 0 has it. If the save is cut off, the previous checkpoint stays whole.
    """
    states = {name: _state_of(part) for name, part in parts.items()}
    shapes = {name: _parameter_shapes(part) for name, part in parts.items()}
    outline = io.BytesIO()
    torch.save({"states": pytree.tree_map(_outlined, states), "shapes": shapes}, outline)
    try:
        torch.load(io.BytesIO(outline.getvalue()), weights_only=True)
    except pickle.UnpicklingError as error:
        raise TypeError("a part holds an object that could not be loaded safely. Save plain values.") from error
    with checkpoints.saving(path, "torch", parts, _is_first(), _barrier) as folder, _dcp() as dcp:
        if tensors := _tensors(states):
            dcp.save(tensors, checkpoint_id=folder, planner=dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True))
        if _is_first():
            (folder / _OUTLINE).write_bytes(outline.getvalue())


def load(path: Location, /, **parts: object) -> dict[str, Any]:
    """Loads those parts that have a `load_state_dict` in place, on any number of ranks. Every rank must call it.

    Returns each part, with the saved value in place of a plain one. If one does not fit, none is changed.
    """
    folder = checkpoints.current(path, "torch", parts)
    outline = torch.load(folder / _OUTLINE, weights_only=True)
    states = {}
    for name, part in parts.items():
        _check_fits(name, part, outline["states"][name], outline["shapes"][name])
        states[name] = _allocated(part, outline["states"][name])
    if tensors := _tensors(states):
        with _dcp() as dcp:
            dcp.load(tensors, checkpoint_id=folder)

    stateful = {name: _unwrapped(part) for name, part in parts.items() if hasattr(part, "load_state_dict")}
    _load_all_or_none(stateful, states)
    return {name: part if name in stateful else states[name] for name, part in parts.items()}


def export(path: Location, model: nn.Module) -> None:
    """Writes the model's whole `state_dict` as one safetensors file. Every rank must call it."""
    from safetensors.torch import save_file

    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}. Pass (path, model).")
    tensors = {}
    for name, x in _unwrapped(model).state_dict().items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}, but safetensors holds only tensors. Use save instead.")
        whole = shards.whole(x)
        if _is_first():
            tensors[name] = whole.to("cpu", copy=True, memory_format=torch.contiguous_format)
    if _is_first():
        with files.replacing(Path(path)) as temporary:
            save_file(tensors, temporary, {"format": "pt"})
    _barrier()


def _load_all_or_none(parts: dict[str, _Stateful], states: dict[str, Any]) -> None:
    """Modules are known to fit, and come last. The others are put back if a later one refuses its state."""
    with contextlib.ExitStack() as undo:
        for name, part in sorted(parts.items(), key=lambda named: isinstance(named[1], nn.Module)):
            before = part.state_dict()
            if isinstance(part, nn.Module):
                module_state.copy_layer_versions(before, states[name])
            else:
                # An optimizer replaces its state's tensors when it loads, so those need no copy.
                before = {key: x if key == "state" else copy.deepcopy(x) for key, x in before.items()}
            part.load_state_dict(states[name])
            undo.callback(part.load_state_dict, before)
        undo.pop_all()


def _unwrapped(part: object) -> Any:
    """Without DDP's and torch.compile's wrappers, which would show in the keys."""
    if isinstance(part, nn.parallel.DistributedDataParallel):
        return _unwrapped(part.module)
    if isinstance(part, nn.Module) and (inner := module_state.uncompiled(part)) is not part:
        return _unwrapped(inner)
    return part


def _state_of(part: object) -> object:
    return _unwrapped(part).state_dict() if hasattr(part, "state_dict") else part


def _parameter_shapes(part: object) -> Shapes | None:
    return [tuple(p.shape) for p in parameters(part)] if isinstance(part, torch.optim.Optimizer) else None


def _outlined(x: object) -> object:
    if isinstance(x, Tensor):
        return torch.empty(x.shape, dtype=x.dtype, device="meta")
    return x.item() if isinstance(x, np.generic) else x


def _tensors(tree: object) -> dict[str, Tensor]:
    return {pytree.keystr(keys): x for keys, x in pytree.tree_leaves_with_path(tree) if isinstance(x, Tensor)}


def _described(tensors: dict[str, Tensor]) -> dict[str, checkpoints.Description]:
    return {key: (x.shape, dtype_name(x.dtype)) for key, x in tensors.items()}


def _check_fits(name: str, part: object, outline: object, saved_shapes: Shapes | None) -> None:
    if isinstance(part, nn.Module):
        own = _tensors(_state_of(part))
        checkpoints.check_arrays(name, _described(_tensors(outline)), _described(own))
        if any(x.is_meta for x in own.values()):
            raise ValueError(f"{name} is on the meta device. Give it memory first: {name}.to_empty(device=...).")
    if saved_shapes != _parameter_shapes(part):
        raise ValueError(f"{name} is not the saved optimizer, over parameters of the same shapes. Build the same one.")


def _allocated(part: object, outline: object) -> object:
    """The outline with an empty tensor for each saved one, sharded as its place in `part` is."""
    own = _tensors(_state_of(part))
    weights = parameters(part) if isinstance(part, torch.optim.Optimizer) else []

    def allocate(keys: tuple[Any, ...], x: object) -> object:
        if not isinstance(x, Tensor):
            return x
        like: Any = own.get(pytree.keystr(keys))
        if weights and x.ndim and keys[0].key in ("state", "masters"):
            # A fresh optimizer has no state yet. What it will have for a parameter is sharded like that parameter.
            like = weights[keys[1].key]
        if shards.is_distributed(like):
            from torch.distributed.tensor import empty

            return empty(x.shape, dtype=x.dtype, device_mesh=like.device_mesh, placements=like.placements).to("cpu")
        # `load_state_dict` moves what it is given. A plain tensor is returned as it is, so it must be in its place.
        on_cpu = like is None or hasattr(part, "state_dict")
        return torch.empty_like(x, device="cpu" if on_cpu else like.device)

    return pytree.tree_map_with_path(allocate, outline)


@contextlib.contextmanager
def _dcp() -> Iterator[ModuleType]:
    import torch.distributed.checkpoint

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            yield torch.distributed.checkpoint
        except torch.distributed.checkpoint.CheckpointException as error:  # It is no `Exception`.
            raise OSError(f"the checkpoint's tensors could not be written or read: {error}") from error


def _is_first() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def _barrier() -> None:
    if dist.is_initialized():
        dist.barrier()
