"""What each FP8 recipe costs in loss. It takes some ten minutes, and downloads distilgpt2."""

import functools

import fpmix_torch
from benchmarks import quality
from benchmarks.workloads import RECIPES
from examples import finetune_distilgpt2 as gpt2
from examples.demo.in_torch import Run

POLICIES = ("fp32", *(f"fp8:{name}" for name in RECIPES))


def main() -> None:
    print("\nPretrained distilgpt2: loss on Python's reference text")
    model, (_, rows) = gpt2.load_model(), gpt2.load_text()
    baseline = gpt2.held_out_loss(model, rows)
    for policy in POLICIES:
        loss = gpt2.held_out_loss(fpmix_torch.wrap(model, policy), rows)
        quality.print_row(policy, [loss], baseline, None if policy == "fp32" else 0.03)
    runs = {name: (functools.partial(Run, policy=name), None if name == "fp32" else 0.015) for name in POLICIES}
    quality.compare("The demo's model in torch", runs)
