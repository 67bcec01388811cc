"""What a policy needs to know about torch's functions."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fpmix_core.policy.decision import Form
from fpmix_core.policy.weights import Kind
from fpmix_torch._compat import dynamo, function_modes

# One of torch's functions and its arguments, as a mode gets them. What each holds depends on the function.
Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# The position and keyword of each factor, which leaves out a bias. `None` means every tensor.
Places = tuple[tuple[int, str], ...] | None


class ProductFunction(NamedTuple):
    name: str
    factors: Places
    form: Form
    """That of an ordinary call."""
    is_autocast: bool
    """Whether autocast narrows it on every device."""
    is_in_place: bool


def _spellings(*names: str) -> list[Function]:
    owners = (torch, torch.linalg, F, Tensor)
    return [getattr(owner, name) for name in names for owner in owners if hasattr(owner, name)]


def _products() -> dict[Function, ProductFunction]:
    convolutions = [f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)]
    recurrent = [f"{rnn}{cell}" for rnn in ("lstm", "gru", "rnn_tanh", "rnn_relu") for cell in ("", "_cell")]
    table: list[tuple[list[str], Places, Form]] = [
        (["linear"], ((0, "input"), (1, "weight")), Form.CONTRACTION),
        (["matmul", "__matmul__", "inner", "vdot"], ((0, "input"), (1, "other")), Form.CONTRACTION),
        (["__rmatmul__"], ((1, "other"), (0, "input")), Form.CONTRACTION),
        (["mm", "bmm"], ((0, "input"), (1, "mat2")), Form.CONTRACTION),
        (["mv"], ((0, "input"), (1, "vec")), Form.CONTRACTION),
        (["dot"], ((0, "input"), (1, "tensor")), Form.CONTRACTION),
        (["addmm", "addmm_"], ((1, "mat1"), (2, "mat2")), Form.CONTRACTION),
        (["baddbmm", "baddbmm_", "addbmm", "addbmm_"], ((1, "batch1"), (2, "batch2")), Form.CONTRACTION),
        (["addmv", "addmv_"], ((1, "mat"), (2, "vec")), Form.CONTRACTION),
        (["addr"], ((1, "vec1"), (2, "vec2")), Form.COMPOUND),
        (["tensordot"], ((0, "a"), (1, "b")), Form.CONTRACTION),
        (["vecdot"], ((0, "x"), (1, "y")), Form.CONTRACTION),
        (["einsum", "multi_dot"], None, Form.CONTRACTION),
        (["grouped_mm"], ((0, "input"), (1, "mat2")), Form.CONTRACTION),
        (["convolution", "conv_tbc", *convolutions], ((0, "input"), (1, "weight")), Form.CONVOLUTION),
        (["matrix_power"], ((0, "input"), (0, "input")), Form.COMPOUND),
        (["chain_matmul"], None, Form.COMPOUND),
        (["bilinear"], ((0, "input1"), (1, "input2"), (2, "weight")), Form.COMPOUND),
        (["scaled_dot_product_attention"], ((0, "query"), (1, "key"), (2, "value")), Form.COMPOUND),
        (recurrent, None, Form.COMPOUND),
    ]
    not_autocast = ("mv", "addmv", "dot", "vdot", "inner", "tensordot", "bilinear", "grouped_mm")
    products = {}
    for spellings, factors, form in table:
        for spelling in spellings:
            name = "matmul" if "matmul" in spelling else spelling
            found = ProductFunction(name, factors, form, name not in not_autocast, name.endswith("_"))
            products.update(dict.fromkeys(_spellings(spelling), found))
            if name == "grouped_mm":
                products[function_modes.GROUPED_MM] = found
    return products


PRODUCTS = _products()


def prepare() -> None:
    """For when a model is wrapped or loaded."""
    dynamo.show_to_modes([function_modes.GROUPED_MM, function_modes.WEIGHT_NORM, torch.addmv_])
    # Compiled, Hugging Face's float32 experts call an operator of their own, which exists once they are imported.
    operator = getattr(torch.ops.transformers, "grouped_mm_fallback", None)
    if operator is not None:
        PRODUCTS[operator] = PRODUCTS[function_modes.GROUPED_MM]._replace(factors=((0, "input"), (1, "weight")))


# Functions with products inside, each with a way to run it that a mode can look into.
COMPOSITES = {F.multi_head_attention_forward: function_modes.body_of(F.multi_head_attention_forward)}

# These refuse half-precision weights beside float32 inputs or statistics.
NORMS = frozenset(_spellings("layer_norm", "batch_norm", "group_norm", "instance_norm", "rms_norm", "prelu"))

# Where those that keep statistics take their running mean.
RUNNING_MEAN = {F.batch_norm: 1, F.instance_norm: 1, torch.batch_norm: 3, torch.instance_norm: 3}

# Where each takes its table. Their backward sums in the table's type, where 16 bits stop counting at a few hundred.
LOOKUPS: dict[Function, int] = {
    **dict.fromkeys((F.embedding, F.embedding_bag), 1),
    **dict.fromkeys(_spellings("__getitem__", "index_select", "gather"), 0),
}

# These take only a dtype, device or shape from their other tensor.
LIKE = frozenset(getattr(Tensor, name) for name in ("to", "type_as", "expand_as", "view_as", "reshape_as"))

KINDS = {
    **dict.fromkeys(_spellings("__getitem__", "index_select", "gather", "take", "take_along_dim"), Kind.INDEXING),
    **dict.fromkeys(_spellings("embedding"), Kind.INDEXING),
    **dict.fromkeys(_spellings("mul", "mul_", "multiply", "__mul__", "__rmul__"), Kind.MASKING),
    **dict.fromkeys(_spellings("div", "div_", "divide", "true_divide", "__truediv__"), Kind.MASKING),
    **dict.fromkeys(_spellings("where", "masked_fill", "masked_fill_"), Kind.MASKING),
}


_TORCH_MODULES = (None, "torch", "torch._tensor", "torch.functional", "torch.nn.functional")
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_WRITING = ("__set__", "__setitem__", "__setstate__", *[f"__i{name}__" for name in _OPERATORS])
_EXPOSING = ("data_ptr", "numpy", "storage", "untyped_storage", "__array__", "__dlpack__", "__cuda_array_interface__")


@functools.lru_cache(maxsize=4096)
def only_reads(func: Function) -> bool:
    """Whether it is one of torch's own that writes to no tensor, and hands out no memory, unless a keyword says so."""
    module, name = getattr(func, "__module__", None), getattr(func, "__name__", "_")
    if name == "__get__":
        name = getattr(getattr(func, "__self__", None), "__name__", "_")
    is_in_place = name.endswith("_") and not name.endswith("__")
    is_torchs = module in _TORCH_MODULES or str(module).startswith("torch._C")
    return is_torchs and not is_in_place and name not in _WRITING + _EXPOSING


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """The tensors among `values`, and in the lists among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def operands(func: Function, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors whose values go into the result. A table comes before its indices."""
    if func in LIKE:
        return tensors_in(args[:1])
    found = tensors_in([*args, *kwargs.values()] if kwargs else args)
    return found[::-1] if func is F.embedding else found
