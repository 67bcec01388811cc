"""The test at first use. The emulated library stands in for a GPU's."""

import functools

import jax
import pytest
import torch

import fpmix_torch
from fpmix._ops import probe as jax_probe
from fpmix.config import Recipe
from fpmix.config.explanation import Explanation, Product
from fpmix.config.recipe import RECIPES, plan_of
from fpmix_kernels import backend, linear, selftest
from fpmix_kernels.backend import Work
from fpmix_torch._ops import probe as torch_probe

PROBES = {"jax": lambda: jax_probe.probe(jax.devices()[0]), "torch": lambda: torch_probe.probe(torch.device("cpu"))}
WORKS = [
    *map(Work, ("unscale", "measure", "update_scale", "quantize", "adam")),
    *dict.fromkeys(work for name in RECIPES for work in linear.products(plan_of(Recipe(name)), "bfloat16")),
]


@pytest.fixture(params=PROBES)
def choose(request, emulated, monkeypatch):
    """Chooses as for a GPU that has not been tried yet."""
    monkeypatch.delenv("FPMIX_BACKEND")
    backend._warn_once.cache_clear()
    trial = functools.partial(selftest.trial, object(), PROBES[request.param])
    return lambda work, requested=None: backend.choose(requested, "cuda", work, trial=trial)


def test_good_kernels_pass_even_from_inside_a_trace(choose):
    names = []
    jax.jit(lambda: names.extend(choose(work).name for work in WORKS))()
    assert names == ["native"] * len(WORKS)


def test_a_recipe_that_the_gpu_lacks_falls_back_and_explain_says_so(choose, monkeypatch):
    monkeypatch.setenv("BLAS_DOUBLE_ONLY_SCALARS", "1")
    rows = [Product("linear", "w", (1, 1), f"fp8:{name}", None) for name in ("tensorwise", "mxfp8")]
    (note,) = Explanation.of(rows, choose).notes
    assert note.startswith("fp8:mxfp8 runs on the portable back end: cuBLASLt has no FP8 product")
    with pytest.raises(RuntimeError, match="cannot serve: cuBLASLt has no FP8 product"):
        choose(WORKS[-1], "native")


@pytest.mark.parametrize("choose", ["torch"], indirect=True)
@pytest.mark.parametrize("work", WORKS[:6], ids=lambda work: work.operation)
def test_a_kernel_that_does_nothing_is_caught(choose, work, emulated_library, monkeypatch):
    kernel = work.operation.replace("measure", "unscale")
    monkeypatch.setattr(emulated_library, f"fpmix_{kernel}", lambda *_: None)
    with pytest.warns(UserWarning, match="gives wrong results in the self-test") as caught:
        assert [choose(work)[::2] for _ in range(2)] == [("portable", True)] * 2
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="'native' cannot serve"):
        choose(work, "native")


def test_a_step_reads_nothing_back_from_its_device():
    """A meta tensor has no values, so any read would raise."""
    model = torch.nn.Linear(128, 128, device="meta")
    rate = torch.ones((), device="meta")
    optimizer = fpmix_torch.AdamW(model.parameters(), rate, opt_level="O3", max_norm=1.0, capturable=True)
    scaler = fpmix_torch.GradScaler()
    for clips in (False, True):
        scaler.scale(model(model.bias).sum()).backward()
        if clips:
            scaler.clip_grad_norm_(optimizer, 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert all(x.is_meta for x in (*optimizer.state[model.weight].values(), scaler._scale))
