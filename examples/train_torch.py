"""Fits a torch MLP to a sine wave in fp16."""

import torch
from torch import nn

import fpmix_torch

torch.manual_seed(0)
x = torch.linspace(-3, 3, 256)[:, None]
y = torch.sin(x)

model = nn.Sequential(nn.Linear(1, 64), nn.GELU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
model, optimizer, criterion = fpmix_torch.configure(model, optimizer, nn.MSELoss(), policy="fp16")

skipped = 0
for _ in range(400):
    optimizer.zero_grad()
    loss = criterion(model(x), y)
    optimizer.backward(loss)
    optimizer.clip_grad_by_norm(1.0)
    optimizer.step()
    skipped += optimizer.step_was_skipped
print(f"loss {loss.item():.5f}, {skipped} steps skipped")
