"""A contestant's training step in JAX."""

import collections
import re
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

import fpmix
from benchmarks.llama.flax_model import Llama
from benchmarks.llama.measure import Contestant, back_end_of
from benchmarks.llama.size import LEARNING_RATE, WEIGHT_DECAY, Size


class Training:
    def __init__(self, contestant: Contestant, size: Size, device: str) -> None:
        self.on_gpu = device == "cuda"
        self.tokens = jnp.asarray(size.tokens())
        model = Llama(
            size,
            dtype=jnp.bfloat16 if contestant.written_in_bf16 else None,
            dot_general_cls=nn.Fp8DirectDotGeneralOp if contestant.method == "flax" else None,
            attention="cudnn" if self.on_gpu else "xla",
        )
        # Flax keeps its FP8 scales beside the parameters, and their new values come back as their gradients.
        scales = jax.jit(model.init)(jax.random.key(0), self.tokens[:1, :-1])
        params = scales.pop("params")
        self.notes = []
        if contestant.method == "fpmix":
            self.notes.append(back_end_of(fpmix.explain(model, "fp8", self.tokens[:, :-1]), size))
            model = fpmix.wrap(model, "fp8")
        optimizer = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)

        def loss_of(params: Any, scales: Any, tokens: jax.Array) -> jax.Array:
            logits = model.apply({"params": params, **scales}, tokens[:, :-1]).astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        def step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
            params, scales, opt_state = state
            loss, (grads, scales) = jax.value_and_grad(loss_of, argnums=(0, 1))(params, scales, tokens)
            updates, opt_state = optimizer.update(grads, opt_state, params)
            return (optax.apply_updates(params, updates), scales, opt_state), loss

        self.state = params, scales, optimizer.init(params)
        self.compiled = jax.jit(step, donate_argnums=0).lower(self.state, self.tokens).compile()
        calls = collections.Counter(re.findall(r'custom_call_target="([^"]+)"', self.compiled.as_text()))
        if calls:
            self.notes.append("calls: " + ", ".join(f"{count} {name}" for name, count in calls.most_common()))

    def step(self) -> jax.Array:
        self.state, loss = self.compiled(self.state, self.tokens)
        return loss

    def wait(self) -> None:
        jax.block_until_ready(self.state)

    def peak_gpu_bytes(self) -> int:
        return jax.devices()[0].memory_stats()["peak_bytes_in_use"]

    def profile(self) -> collections.Counter[str]:
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder):
                self.step()
                self.wait()
            (path,) = Path(folder).rglob("*.xplane.pb")
            planes = jax.profiler.ProfileData.from_file(str(path)).planes
        seconds: collections.Counter[str] = collections.Counter()
        for line in (line for plane in planes for line in plane.lines):
            for event in line.events:
                # A GPU's other lines repeat its streams' time under other names.
                is_work = line.name.startswith("Stream") if self.on_gpu else "hlo_op" in dict(event.stats)
                if is_work:
                    # XLA numbers the fusions of one kind.
                    seconds[re.sub(r"[._]\d+$", "", event.name)] += event.duration_ns / 1e9
        return seconds
