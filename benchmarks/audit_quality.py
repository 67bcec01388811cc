"""The audit's advice on pretrained models, tried on a batch that it has not seen. It downloads 1.3 GB."""

import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import fpmix_torch
from examples import finetune_distilgpt2 as gpt2
from examples.demo.cpu_products import QuickHalfProducts

Loss = Callable[[Any], torch.Tensor]
T5 = "google/flan-t5-base"


def distilgpt2() -> tuple[Any, list[Loss]]:
    batches = gpt2.load_text()[1].split(4)
    return gpt2.load_model(), [lambda model, x=x: model(x, labels=x).loss for x in batches]


def flan_t5() -> tuple[Any, list[Loss]]:
    """It continues passages of Python's reference."""
    tokenizer = AutoTokenizer.from_pretrained(T5)
    tokens = tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False, add_special_tokens=False).input_ids
    rows = torch.tensor(tokens).unfold(0, 96, 3000)[:16]
    rows[:, [63, -1]] = tokenizer.eos_token_id
    losses = [lambda model, x=x: model(x[:, :64], labels=x[:, 64:].contiguous()).loss for x in rows.split(4)]
    return AutoModelForSeq2SeqLM.from_pretrained(T5, dtype=torch.float32), losses


def outcome(model: Any, policy: Any, losses: list[Loss], scale: float) -> tuple[float, bool]:
    """The mean loss, and whether the first batch's gradients are finite."""
    fpmix_torch.wrap(model, policy).zero_grad()
    with QuickHalfProducts():
        (losses[0](model) * scale).backward()
        with torch.no_grad():
            loss = torch.stack([loss(model) for loss in losses]).mean().item()
    return loss, all(p.grad is None or p.grad.isfinite().all() for p in model.parameters())


def step_seconds(model: Any, loss: Loss) -> float:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    for _ in range(2):
        start = time.perf_counter()
        optimizer.zero_grad(), loss(model).backward(), optimizer.step()
    return time.perf_counter() - start


def main() -> None:
    for load in (distilgpt2, flan_t5):
        model, (seen, *unseen) = load()
        seconds, (exact, _) = step_seconds(model.eval(), seen), outcome(model, "fp32", unseen, 1)
        print(f"\n{load.__name__}: float32 loss {exact:.4f}; targets: finite, within 2%, at most 10 steps")
        for target in ("fp16", "fp8"):
            start = time.perf_counter()
            report = fpmix_torch.audit(model, seen, target)
            steps, kept = (time.perf_counter() - start) / seconds, sum(not row.advice for row in report.rows)
            print(
                f"{target}: {kept} of {len(report.rows)} products kept, scale {report.loss_scale:g}, {steps:.1f} steps"
            )
            for name, policy in (("plain", target), ("advised", report.policy)):
                loss, finite = outcome(model, policy, unseen, report.loss_scale)
                print(
                    f"  {name:<8}{loss / exact - 1:>+8.2%}, gradients {'finite' if finite else 'NOT finite'}",
                    flush=True,
                )
