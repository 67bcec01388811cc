"""A contestant's training step in torch."""

import collections

import torch
import torch.nn.functional as F
from torch import Tensor

import fpmix_torch
from benchmarks.llama.measure import Contestant, back_end_of
from benchmarks.llama.size import LEARNING_RATE, WEIGHT_DECAY, Size
from benchmarks.llama.torch_model import Llama


class Training:
    def __init__(self, contestant: Contestant, size: Size, device: str, compiled: bool) -> None:
        self.on_gpu = device == "cuda"
        self.tokens = torch.from_numpy(size.tokens()).to(device, torch.long)
        torch.manual_seed(0)
        with torch.device(device):
            model = Llama(size, torch.bfloat16 if contestant.written_in_bf16 else None)
        self.notes = []
        if contestant.method == "fpmix":
            self.notes.append(back_end_of(fpmix_torch.explain(model, "fp8", self.tokens[:1, :-1]), size))
            fpmix_torch.wrap(model, "fp8")
        self.optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
        autocast = contestant.method == "autocast"

        def loss_of(tokens: Tensor) -> Tensor:
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                logits = model(tokens[:, :-1])
            return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())

        self.loss_of = loss_of
        if compiled:
            # On a CPU, Inductor would spend minutes in the C++ compiler.
            backend = "inductor" if self.on_gpu else "aot_eager"
            self.loss_of = torch.compile(loss_of, fullgraph=True, backend=backend)
            self.notes.append(f"compiled by {backend}")

    def step(self) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss_of(self.tokens)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def peak_gpu_bytes(self) -> int:
        return torch.cuda.max_memory_allocated()

    def profile(self) -> collections.Counter[str]:
        activity = torch.profiler.ProfilerActivity.CUDA if self.on_gpu else torch.profiler.ProfilerActivity.CPU
        with torch.profiler.profile(activities=[activity]) as profiler:
            self.step()
            self.wait()
        seconds: collections.Counter[str] = collections.Counter()
        for event in profiler.key_averages():
            if not event.is_user_annotation:
                seconds[event.key] += (event.self_device_time_total if self.on_gpu else event.self_cpu_time_total) / 1e6
        return seconds
