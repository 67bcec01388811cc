"""The whole-step benchmark. `.ci/run` runs all of it on the CPU, through `make gpu-check`."""

import argparse

import jax
import numpy as np
import pytest
import torch

from benchmarks.llama import __main__ as llama
from benchmarks.llama import flax_model, measure, torch_model
from benchmarks.llama.size import TINY, Size
from support import python, relative_error


def test_the_two_frameworks_have_the_same_model():
    size = TINY._replace(layers=2, heads=4, key_heads=2)
    tokens = size.tokens()[:, :-1]
    torch.manual_seed(0)
    model, params = torch_model.Llama(size), {}
    for name, weight in model.named_parameters():
        # Large weights, so that attention and its positions matter.
        values = torch.nn.init.normal_(weight, std=1 if weight.ndim == 1 else 0.25).detach().numpy()
        *parents, layer, _ = name.replace("blocks.", "block_").split(".")
        leaf = {"embedding": values} if layer == "embed" else {"scale" if "norm" in layer else "kernel": values.T}
        (params.setdefault(parents[0], {}) if parents else params)[layer] = leaf
    logits = jax.jit(flax_model.Llama(size).apply)({"params": params}, tokens)
    # Flax's attention is in bfloat16.
    assert relative_error(logits, model(torch.from_numpy(tokens))) < 0.03
    assert sum(map(np.size, jax.tree.leaves(params))) == size.parameters
    assert 1e9 < Size().parameters < 1.2e9


def test_the_flax_model_loads_no_torch():
    assert python("import sys, benchmarks.llama.flax_model; print('torch' in sys.modules)").split()[-1] == "False"


@pytest.mark.parametrize(("limit", "message"), [(60, "its process ended"), (0.001, "out of time")])
def test_a_contestant_that_goes_wrong_gives_a_reason(limit, message):
    assert message in measure.in_its_own_process(limit, "too few arguments")


def test_a_failure_leaves_the_other_rows_and_their_verdicts(monkeypatch, capsys):
    fast, slow, bf16 = (measure.Result(seconds, 2**31, (9, 1), [], []) for seconds in (0.1, 0.125, 0.15))
    outcomes = iter([bf16, "no memory", slow, fast])
    monkeypatch.setattr(llama, "in_its_own_process", lambda *_: next(outcomes))
    assert not llama.run_group("jax", Size(), argparse.Namespace(limit=1, device="cuda", profile=False))
    output = " ".join(capsys.readouterr().out.split())
    assert "Flax's FP8 FAILED: no memory" in output
    assert "131,072 2.00 1.20x - 1.3x MISSED" in output and "163,840 2.00 1.50x - 1.3x met" in output
