"""What every `linear.Kernels` that runs on tensors does alike."""

import abc

import torch
from torch import Tensor

from fpmix_kernels.formats import QTensor
from fpmix_torch._backends import bf16


class LayerKernels:
    @abc.abstractmethod
    def matmul_nt(
        self, a: QTensor[Tensor], b: QTensor[Tensor], dtype: torch.dtype, fast_accumulation: bool = False
    ) -> Tensor: ...

    def input_gradient(self, dy: QTensor[Tensor], w: QTensor[Tensor], dtype: torch.dtype) -> Tensor:
        return self.matmul_nt(dy, w, dtype)

    def transposed_in_bf16(self, x: Tensor) -> Tensor:
        return bf16.transposed(x)

    def bf16_matmul_nt(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        return bf16.matmul_nt(a, b, dtype)
