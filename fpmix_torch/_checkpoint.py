"""`save`, `load` and `export` for torch. Tensors go through DCP, and all else into one small file."""

import contextlib
import copy
import io
import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fpmix_core import files
from fpmix_core.checkpoint import checkpoints
from fpmix_core.checkpoint.checkpoints import Location
from fpmix_kernels.formats import dtype_name
from fpmix_torch._ops import shards
from fpmix_torch._scaling.ledger import parameters

# Each part's state, with a meta tensor in place of each tensor.
_OUTLINE = "outline.pt"


def save(path: Location, /, **parts: Any) -> None:
    """Saves each part in the folder `path`, in place of the checkpoint there. Every rank must call it.

    A part is anything with a `state_dict`, or plain values and tensors. What is not sharded is saved as
    rank 0 has it. If the save is cut off, the previous checkpoint stays whole.
    """
    states = {name: _state_of(part) for name, part in parts.items()}
    shapes = {name: _shapes(part) for name, part in parts.items()}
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


def load(path: Location, /, **parts: Any) -> dict[str, Any]:
    """Loads those parts that have a `load_state_dict` in place, on any number of ranks. Every rank must call it.

    Returns each part, with the saved value in place of a plain one. If one does not fit, none is changed.
    """
    folder = checkpoints.current(path, "torch", parts)
    outline = torch.load(folder / _OUTLINE, weights_only=True)
    states = {name: _room(name, part, outline["states"][name], outline["shapes"][name]) for name, part in parts.items()}
    if tensors := _tensors(states):
        with _dcp() as dcp:
            dcp.load(tensors, checkpoint_id=folder)

    stateful = {name: _plain(part) for name, part in parts.items() if hasattr(part, "load_state_dict")}
    # Modules are known to fit, and come last. The others are put back if a later one refuses its state.
    with contextlib.ExitStack() as undo:
        for name, part in sorted(stateful.items(), key=lambda pair: isinstance(pair[1], nn.Module)):
            before = part.state_dict()
            if isinstance(part, nn.Module):
                states[name]._metadata = getattr(before, "_metadata", None)
            else:
                before = {k: x if k == "state" else copy.deepcopy(x) for k, x in before.items()}
            part.load_state_dict(states[name])
            undo.callback(part.load_state_dict, before)
        undo.pop_all()
    return {name: part if name in stateful else states[name] for name, part in parts.items()}


def export(path: Location, model: nn.Module) -> None:
    """Writes the model's whole `state_dict` as one safetensors file. Every rank must call it."""
    from safetensors.torch import save_file

    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}. Pass (path, model).")
    tensors = {}
    for name, x in _plain(model).state_dict().items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}, but safetensors holds only tensors. Use save instead.")
        whole = shards.whole(x)
        if _is_first():
            tensors[name] = whole.to("cpu", copy=True, memory_format=torch.contiguous_format)
    if _is_first():
        with files.replacing(Path(path)) as temporary:
            save_file(tensors, temporary, {"format": "pt"})
    _barrier()


def _plain(part: Any) -> Any:
    """Without DDP's and torch.compile's wrappers, which would show in the keys."""
    if isinstance(part, nn.parallel.DistributedDataParallel):
        return _plain(part.module)
    return _plain(part._orig_mod) if isinstance(part, nn.Module) and "_orig_mod" in part._modules else part


def _state_of(part: Any) -> Any:
    return _plain(part).state_dict() if hasattr(part, "state_dict") else part


def _shapes(part: Any) -> list[tuple[int, ...]] | None:
    return [tuple(p.shape) for p in parameters(part)] if isinstance(part, torch.optim.Optimizer) else None


def _outlined(x: Any) -> Any:
    if isinstance(x, Tensor):
        return torch.empty(x.shape, dtype=x.dtype, device="meta")
    return x.item() if isinstance(x, np.generic) else x


def _tensors(tree: Any) -> dict[str, Tensor]:
    return {pytree.keystr(keys): x for keys, x in pytree.tree_leaves_with_path(tree) if isinstance(x, Tensor)}


def _room(name: str, part: Any, outline: Any, shapes: Any) -> Any:
    """The outline with an empty tensor for each saved one, sharded as its place in `part` is."""
    own = _tensors(_state_of(part))
    if isinstance(part, nn.Module):
        described = ({k: (x.shape, dtype_name(x.dtype)) for k, x in xs.items()} for xs in (_tensors(outline), own))
        checkpoints.check_arrays(name, *described)
        if any(x.is_meta for x in own.values()):
            raise ValueError(f"{name} is on the meta device. Give it memory first: {name}.to_empty(device=...).")
    if shapes != _shapes(part):
        raise ValueError(f"{name} is not the saved optimizer, over parameters of the same shapes. Build the same one.")
    weights = parameters(part) if shapes else []

    def room(keys: Any, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        like: Any = own.get(pytree.keystr(keys))
        if weights and x.ndim and keys[0].key in ("state", "masters"):
            like = weights[keys[1].key]
        if shards.is_distributed(like):
            from torch.distributed.tensor import empty

            return empty(x.shape, dtype=x.dtype, device_mesh=like.device_mesh, placements=like.placements).to("cpu")
        return torch.empty_like(x, device="cpu" if like is None or hasattr(part, "state_dict") else like.device)

    return pytree.tree_map_with_path(room, outline)


@contextlib.contextmanager
def _dcp() -> Iterator[Any]:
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
