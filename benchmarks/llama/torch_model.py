"""The Llama in torch. It knows nothing of fpmix."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.llama.size import INIT_DEVIATION, NORM_EPSILON, Size


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(INIT_DEVIATION * torch.randn(outputs, inputs))
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight if self.dtype is None else self.weight.to(self.dtype))


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        # torch's fused kernel needs the two types alike.
        return F.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), NORM_EPSILON)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = cos.to(x.dtype), sin.to(x.dtype)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Block(nn.Module):
    def __init__(self, size: Size, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.head_width = size.head_width
        self.attention_norm = Norm(size.width)
        self.query = Dense(size.width, size.width, dtype)
        self.key = Dense(size.width, size.key_heads * size.head_width, dtype)
        self.value = Dense(size.width, size.key_heads * size.head_width, dtype)
        self.out = Dense(size.width, size.width, dtype)
        self.mlp_norm = Norm(size.width)
        self.gate = Dense(size.width, size.hidden, dtype)
        self.up = Dense(size.width, size.hidden, dtype)
        self.down = Dense(size.hidden, size.width, dtype)

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_width)).transpose(1, 2)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query = rotated(self.heads(self.query(normed)), cos, sin)
        key = rotated(self.heads(self.key(normed)), cos, sin)
        value = self.heads(self.value(normed))
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))

        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """Maps tokens to logits. Its weights are float32; a `dtype` of bfloat16 gives the hand-written model."""

    def __init__(self, size: Size, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.dtype = dtype
        self.embed = nn.Embedding(size.vocabulary, size.width)
        nn.init.normal_(self.embed.weight, std=INIT_DEVIATION)
        self.blocks = nn.ModuleList(Block(size, dtype) for _ in range(size.layers))
        self.norm = Norm(size.width)
        self.head = Dense(size.width, size.vocabulary, dtype)
        angles = torch.tensor(size.angles(size.context))
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        if self.dtype is not None:
            x = x.to(self.dtype)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.head(self.norm(x))
