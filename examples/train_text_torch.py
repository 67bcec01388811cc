"""Trains a transformer in FP8 on the bytes of a text file, in torch, on whichever device is there."""

import numpy as np
import text_file
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fpmix_torch


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(text_file.VOCABULARY, width), nn.Embedding(context, width)
        heads = width // text_file.HEAD_WIDTH
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, text_file.VOCABULARY)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(context))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return self.head(self.norm(x))


options = text_file.parse_options(__doc__)
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = Transformer(options.width, options.layers, options.context).to(device)
sample = torch.zeros(options.batch, options.context, dtype=torch.long, device=device)
text_file.print_back_end(fpmix_torch.explain(model, "fp8", sample), device)

model = fpmix_torch.wrap(model, "fp8")
optimizer = fpmix_torch.AdamW(model.parameters(), lr=options.learning_rate, max_norm=1.0)


def step(batch: np.ndarray) -> Tensor:
    tokens = torch.from_numpy(batch).to(device, torch.long)
    optimizer.zero_grad()
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    return loss.detach()


text_file.train(step, torch.get_device_module(device).synchronize, options)
