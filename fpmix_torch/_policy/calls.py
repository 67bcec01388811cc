"""Describes a call of one of torch's product functions, for `decide`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fpmix_core.policy.decision import Description, Exemption, Form, Terms
from fpmix_core.policy.weights import Origins, weight_of
from fpmix_kernels.formats import dtype_name
from fpmix_torch._policy import contractions, functions, marks
from fpmix_torch._policy.functions import Args, Function, Kwargs

# Looking a name up is much quicker than printing the dtype.
_NAMES = {dtype: dtype_name(dtype) for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class ProductCall:
    """One call of a function in `functions.PRODUCTS`."""

    def __init__(self, func: Function, args: Args, kwargs: Kwargs) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.function = function = functions.PRODUCTS[func]
        self.name = function.name
        if function.factors is None:
            found = functions.tensors_in([*args, *[x for keyword, x in kwargs.items() if keyword != "out"]])
            # A recurrent layer also takes the lengths of its packed sequences.
            self.factors = [x for x in found if x.is_floating_point()] if function.form is Form.COMPOUND else found
        else:
            given = [args[i] if i < len(args) else kwargs.get(keyword) for i, keyword in function.factors]
            self.factors = [x for x in given if isinstance(x, Tensor)]
        self.destination: Tensor | None = args[0] if function.is_in_place else kwargs.get("out")
        """The tensor that takes the result, if the call works in place."""
        self._contraction: contractions.Contraction | None = None

    def describe(self, is_marked: bool, exemption: Exemption | None) -> Description:
        """`is_marked` says whether the tensors that are made of parameters carry marks."""
        factors, form = self.factors, self.function.form
        if form is Form.CONTRACTION and not contractions.is_ordinary(self.name, factors, self.args, self.kwargs):
            form = Form.COMPOUND
        if self.name in contractions.LABELLED:
            form, terms = self._read_labels(form)
        else:
            terms = self._terms()

        origins: Origins
        if is_marked:
            origins = tuple([marks.origin(x) for x in factors])
        elif terms is Terms.ONE:
            origins = tuple([marks.of_parameter(x, ("",)) if isinstance(x, nn.Parameter) else None for x in factors])
        else:
            origins = (None,) * len(factors)
        if self.name == "grouped_mm" and not self._has_plain_groups(origins):
            form = Form.COMPOUND

        dtypes = tuple([_NAMES[x.dtype] for x in factors])
        writes_into = None if self.destination is None else _NAMES[self.destination.dtype]
        return Description(form, origins, terms, dtypes, exemption, writes_into)

    def as_contractions(self, contract: Callable[[Tensor, Tensor, contractions.Dimensions], Tensor]) -> Tensor:
        """The result of a call whose form is `CONTRACTION`, where `contract` does what `dot_general` would."""
        lhs, rhs = self.factors
        if self.name == "grouped_mm":
            # Rows sorted by expert, times each expert's matrix.
            *groups, unused = lhs.tensor_split(self._group_options()["offs"].tolist())
            matmul = ((1,), (0,)), ((), ())
            results = [contract(rows, expert, matmul) for rows, expert in zip(groups, rhs.unbind(), strict=True)]
            return torch.cat([*results, results[0].new_zeros((len(unused), rhs.shape[2]))])
        contraction = self._contraction or contractions.read(self.name, self.factors, self.args, self.kwargs)
        if contraction is None:
            # Its shapes do not match, which torch reports best.
            return self.func(*self.args, **self.kwargs)
        return contractions.run(contraction, lhs, rhs, contract)

    def _terms(self) -> Terms:
        name, first = self.name, self.factors[0]
        if self.function.form is not Form.CONTRACTION:
            return Terms.NO_SUM if name == "addr" else Terms.MANY
        if name == "inner" and not all(x.ndim for x in self.factors):
            return Terms.NO_SUM
        if first.is_nested or not first.ndim or not _is_one(first.shape[-1]):
            return Terms.MANY
        if name in ("addbmm", "addbmm_") and not _is_one(first.shape[0]):
            return Terms.MANY
        if name == "multi_dot" and not all(_is_one(x.shape[-1]) for x in self.factors[1:-1]):
            return Terms.MANY
        return Terms.ONE

    def _read_labels(self, form: Form) -> tuple[Form, Terms]:
        factors = self.factors
        if any(x.is_nested for x in factors):
            return Form.COMPOUND, Terms.MANY
        labels = contractions.labels_of(self.name, factors, self.args, self.kwargs)
        if labels is None:
            return Form.COMPOUND, Terms.MANY
        if form is Form.CONTRACTION:
            self._contraction = contractions.as_contraction(labels, factors)
        return Form.COMPOUND if self._contraction is None else form, _terms_between(labels, factors)

    def _group_options(self) -> Kwargs:
        return dict(zip(("offs", "bias", "out_dtype"), self.args[2:], strict=False)) | self.kwargs

    def _has_plain_groups(self, origins: Origins) -> bool:
        (x, experts), options = self.factors, self._group_options()
        if (x.ndim, experts.ndim) != (2, 3) or weight_of(origins)[0] != 1:
            return False
        return options.get("offs") is not None and options.get("bias") is None and options.get("out_dtype") is None


def _terms_between(labels: contractions.Labels, factors: list[Tensor]) -> Terms:
    """Only an axis that two factors have in full is summed between them. Any other is summed within one, beforehand."""
    sizes: dict[str, list[int]] = {}
    for axes, x in zip(labels.factors, factors, strict=True):
        for label, size in dict(zip(axes, x.shape, strict=True)).items():
            if label not in labels.result:
                sizes.setdefault(label, []).append(size)
    terms = Terms.NO_SUM
    for shared in sizes.values():
        long = [size for size in shared if not _is_one(size)]
        if len(long) > 1:
            return Terms.MANY
        if len(shared) > 1 and not long:
            terms = Terms.ONE
    return terms


def _is_one(size: int) -> bool:
    """Under `torch.compile` a size may depend on data. Then it counts as long, and adds no guard."""
    return statically_known_true(size == 1) if torch.compiler.is_compiling() else size == 1
