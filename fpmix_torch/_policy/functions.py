"""What a policy needs to know about torch's functions."""

import types
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fpmix_core.policy.weights import Kind


class Signature(NamedTuple):
    name: str
    factors: tuple[tuple[int, str], ...] | None
    """The position and keyword of each factor, which leaves out a bias. `None` means every tensor."""


def _spellings(name: str) -> list[Any]:
    return [getattr(owner, name) for owner in (torch, torch.linalg, F, Tensor) if hasattr(owner, name)]


def _products() -> dict[Any, Signature]:
    convolutions = [f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)]
    table: list[tuple[list[str], Any]] = [
        (["linear", "convolution", *convolutions], ((0, "input"), (1, "weight"))),
        (["matmul", "__matmul__", "inner", "vdot"], ((0, "input"), (1, "other"))),
        (["__rmatmul__"], ((1, "other"), (0, "input"))),
        (["mm", "bmm"], ((0, "input"), (1, "mat2"))),
        (["addmm", "addmm_"], ((1, "mat1"), (2, "mat2"))),
        (["baddbmm", "baddbmm_", "addbmm"], ((1, "batch1"), (2, "batch2"))),
        (["addmv"], ((1, "mat"), (2, "vec"))),
        (["bilinear"], ((0, "input1"), (1, "input2"), (2, "weight"))),
        (["scaled_dot_product_attention"], ((0, "query"), (1, "key"), (2, "value"))),
        (["einsum", "tensordot", "mv", "dot", "multi_dot", "vecdot"], None),
        (["grouped_mm", "_grouped_mm"], ((0, "input"), (1, "mat2"))),
        ([f"{rnn}{cell}" for rnn in ("lstm", "gru", "rnn_tanh", "rnn_relu") for cell in ("", "_cell")], None),
    ]
    return {
        function: Signature("matmul" if "matmul" in name else name.lstrip("_"), factors)
        for names, factors in table
        for name in names
        for function in _spellings(name)
    }


PRODUCTS = _products()

# Autocast skips these on some devices, so they refuse a half-precision weight beside a float32 input.
NOT_AUTOCAST = ("mv", "addmv", "dot", "vdot", "bilinear")

# These refuse half-precision weights beside float32 inputs or statistics.
NORMS = frozenset(
    function
    for name in ("layer_norm", "batch_norm", "group_norm", "instance_norm", "rms_norm", "prelu")
    for function in _spellings(name)
)

# Their backward sums in the table's type, where 16 bits stop counting at a few hundred.
LOOKUPS = {F.embedding: 1, F.embedding_bag: 1, Tensor.__getitem__: 0} | {
    function: 0 for name in ("index_select", "gather") for function in _spellings(name)
}

# Where those that keep statistics take their running mean.
RUNNING_MEAN = {F.batch_norm: 1, F.instance_norm: 1, torch.batch_norm: 3, torch.instance_norm: 3}

# These take only a dtype, device or shape from their other tensor.
LIKE = frozenset(getattr(Tensor, name) for name in ("to", "type_as", "expand_as", "view_as", "reshape_as"))

KINDS = {
    **{f: Kind.INDEXING for name in ("__getitem__", "index_select", "gather") for f in _spellings(name)},
    **{
        f: Kind.MASKING
        for name in ("mul", "__mul__", "__rmul__", "div", "__truediv__", "where", "masked_fill")
        for f in _spellings(name)
    },
}


def tensors_in(values: Any) -> list[Tensor]:
    """The tensors among `values`, and in the lists among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def factors(signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if signature.factors is None:
        return tensors_in([*args, *kwargs.values()])
    return tensors_in([args[i] if i < len(args) else kwargs.get(keyword) for i, keyword in signature.factors])


def _unguarded(function: Any) -> Any:
    """A copy of one of torch's Python functions that does not hand itself to the active mode.

    A mode is switched off inside the call that it handles, so it would not see that call's products.
    """
    scope = {**function.__globals__, "has_torch_function": lambda _: False}
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


# Functions with products inside, each with a version that a mode can look into.
COMPOSITES = {F.multi_head_attention_forward: _unguarded(F.multi_head_attention_forward)}
