"""DDP's FP8 hook on real processes: it overlaps backward, keeps the bits of `all_reduce`, and survives errors."""

import contextlib
import copy
import datetime
import gc
import pickle
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from fpmix_kernels import wire
from fpmix_torch._backends import namespace as xp
from fpmix_torch._distributed import collectives, messages, overlap
from fpmix_torch.collectives import ddp_hook
from ranks import on_ranks
from support import assert_same_bits

LAYERS = 5
# Only a broken hook waits this long.
PATIENCE = datetime.timedelta(seconds=30)


class Net(nn.Module):
    """Layers of one size, so that mixed-up buckets would go unnoticed by gloo. They do not fill their last block."""

    def __init__(self, spare=False, between=lambda index: None, reentrant=False):
        super().__init__()
        self.spare = nn.Linear(23, 23) if spare else None
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(23, 23) for _ in range(LAYERS))
        self.between, self.reentrant = between, reentrant

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = checkpoint(layer, x, use_reentrant=True) if self.reentrant and index else layer(x)
            x.register_hook(lambda _, index=index: self.between(index))
        return x.square().sum()


def blocking_hook(group, bucket):
    """What the hook must equal: the same arithmetic over plain collectives, finished on the spot."""
    parts = bucket.buffer().split([weight.numel() for weight in bucket.parameters()])
    transport = messages.Collectives(group)
    ranks = wire.Ranks(xp, collectives._OPS, transport.count, transport.exchange, transport.gather)
    done = torch.futures.Future()
    done.set_result(torch.cat(ranks.all_reduce(parts, "mean")))
    return done


def replica(model, hook=ddp_hook, group=None, **options):
    """After its first step, it has a bucket for each layer."""
    model = DistributedDataParallel(model, process_group=group, bucket_cap_mb=2000 / 2**20, **options)
    model.register_comm_hook(group, hook)
    return model


def batch(step):
    return torch.randn(3, 23, generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))


def grads_of(model):
    return [weight.grad.clone() for weight in model.parameters() if weight.grad is not None]


def step(model, number):
    model.zero_grad(set_to_none=False)
    model(batch(number)).backward()
    return grads_of(model)


def averaged(number, group=None):
    return [collectives.all_reduce(grad, group, op="mean") for grad in step(Net(), number)]


def keeping(futures):
    def hook(group, bucket):
        futures.append(ddp_hook(group, bucket))
        return futures[-1]

    return hook


def with_a_late_rank(rank):
    signals, futures = dist.new_group(timeout=PATIENCE), []
    model = replica(Net(), keeping(futures))
    step(model, 0), step(model, 1), futures.clear()
    pending, finished = [], threading.Event()

    def between(index):
        if index == (LAYERS - 1 if rank else 1):
            pending.extend(not future.done() for future in futures)
            dist.barrier(signals)
        if index == 0:
            # Both stages of these buckets must end with no help from a later call of the hook.
            torch.futures.collect_all(futures).then(lambda _: finished.set())
            assert len(futures) == LAYERS - 1 and finished.wait(PATIENCE.seconds)

    model.module.between = between
    assert_same_bits(step(model, 2), averaged(2))
    return pending


def test_backward_goes_on_while_a_rank_is_late_and_buckets_finish_during_it():
    assert on_ranks(2, with_a_late_rank) == [[True] * (LAYERS - 2), []]


def with_options(rank, net, options):
    results = []
    for hook in ddp_hook, blocking_hook:
        model = replica(Net(**net), hook, **options)
        grads = [step(model, 0), step(model, 1)]
        with model.no_sync():
            step(model, 2)
        model(batch(3)).backward()
        results.append([*grads, grads_of(model)])
    assert_same_bits(*results)
    return results[0]


@pytest.mark.parametrize(
    ("net", "options"),
    [
        ({}, {}),
        ({}, {"gradient_as_bucket_view": True}),
        ({"reentrant": True}, {}),
        ({"spare": True}, {"static_graph": True}),
        ({"spare": True}, {"find_unused_parameters": True}),
        # The spare layer is the last bucket, for which DDP then never calls the hook.
        ({"spare": True}, {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}),
    ],
    ids=lambda options: "+".join(options) or "plain",
)
def test_ddps_options(net, options):
    assert_same_bits(*on_ranks(2, with_options, net, options))


def in_groups(rank):
    for members in [0, 1, 2], [1, 2], [1]:
        group = dist.new_group(members)
        if rank in members:
            model = replica(Net(), group=group)
            for number in range(2):
                assert_same_bits(step(model, number), averaged(number, group))


def test_three_ranks_a_subgroup_and_one_rank():
    on_ranks(3, in_groups)


def among_other_collectives(rank):
    def between(index):
        # The ranks take turns at being late, so their buckets end at different places among these sums.
        time.sleep(0.01 * ((index + rank) % 2))
        total = torch.tensor(index + rank)
        dist.all_reduce(total)
        assert total == 2 * index + 1

    first, second = replica(Net(between=between)), replica(Net(spare=True), find_unused_parameters=True)
    for number in range(3):
        first.zero_grad(), second.zero_grad()
        (first(batch(number)) + second(batch(number + 1))).backward()
        assert_same_bits([grads_of(first), grads_of(second)], [averaged(number), averaged(number + 1)])


def test_other_collectives_and_a_second_model_share_the_group():
    on_ranks(2, among_other_collectives)


def with_uneven_inputs(rank):
    results = []
    for hook in ddp_hook, blocking_hook:
        model = replica(Net(spare=True), hook, find_unused_parameters=True)
        with model.join():
            results.append([step(model, number) for number in range(1 + 2 * rank)])
    assert_same_bits(*results)


def test_join():
    on_ranks(2, with_uneven_inputs)


def with_an_infinity(rank):
    model = replica(Net())
    model.module.layers[2].bias.register_hook(lambda grad: grad + (torch.inf if rank else 0))
    step(model, 0), step(model, 1)
    return [name for name, weight in model.module.named_parameters() if not weight.grad.isfinite().all()]


def test_a_non_finite_gradient_reaches_every_rank_and_no_other_weight():
    assert on_ranks(2, with_an_infinity) == [["layers.2.bias"]] * 2


@contextlib.contextmanager
def failing(operation, call):
    """That call of one of the reduction's operations raises. The later ones are slow, to outlast backward."""
    original, calls = getattr(collectives._OPS, operation), []

    def broken(*args, **kwargs):
        calls.append(None)
        if len(calls) == call:
            raise MemoryError("no room")
        time.sleep(0.01 * (len(calls) > call))
        return original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collectives._OPS, operation, broken)
        yield


def with_an_error(rank, operation, call, tagged, pause):
    futures, group = [], dist.new_group(timeout=PATIENCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(messages, "can_send_tagged", lambda *_: tagged)
        model = replica(Net(), keeping(futures), group, gradient_as_bucket_view=True)
        step(model, 0), step(model, 1)
    if rank:
        is_finite = all(grad.isfinite().all() for grad in step(model, 2))
    else:
        # With a pause the error is known before the later buckets come. Without, they are all queued by then.
        model.module.between = lambda index: time.sleep(pause * (index == LAYERS - 2))
        with failing(operation, call), pytest.raises(RuntimeError, match="MemoryError: no room"):
            step(model, 2)
        assert all(future.done() for future in futures)
        is_finite = None
    assert_same_bits(step(model, 3), averaged(3))
    return is_finite


@pytest.mark.parametrize(("tagged", "pause"), [(True, 0), (True, 0.05), (False, 0)], ids=["early", "late", "untagged"])
@pytest.mark.parametrize(
    ("operation", "call", "others_get_the_mean"),
    [("quantize", 1, False), ("unscale", 1, False), ("dequantize", 3, True)],
    ids=["before-sending", "in-the-sum", "after-gathering"],
)
def test_one_ranks_error_reaches_its_backward_and_spares_the_next_step(
    operation, call, others_get_the_mean, tagged, pause
):
    assert on_ranks(2, with_an_error, operation, call, tagged, pause)[1] == others_get_the_mean


def with_a_failed_collective(rank, name):
    model, original, calls = replica(Net()), getattr(messages.TaggedMessages, name), []

    def broken(self, rows):
        calls.append(original(self, rows))
        if len(calls) == 2:
            raise dist.DistBackendError("garbled")
        return calls[-1]

    step(model, 0)
    with pytest.MonkeyPatch.context() as patch:
        if rank:
            step(model, 1)
        else:
            patch.setattr(messages.TaggedMessages, name, broken)
            with pytest.raises(RuntimeError, match="garbled"):
                step(model, 1)
    assert_same_bits(step(model, 2), averaged(2))


@pytest.mark.parametrize("name", ["exchange", "gather"])
def test_a_failed_collective_is_not_sent_twice(name):
    on_ranks(2, with_a_failed_collective, name)


def after_an_error_with_a_late_rank(rank):
    model = replica(Net())
    step(model, 0)
    with failing("unscale", 1), pytest.raises(RuntimeError, match="no room"):
        step(model, 1)
    step(model, 2)
    return with_a_late_rank(rank)


def test_the_overlap_returns_after_an_error():
    assert on_ranks(2, after_an_error_with_a_late_rank)[0] == [True] * (LAYERS - 2)


def with_a_missing_rank(rank):
    group = dist.new_group()
    model = replica(Net(), group=group)
    step(model, 0), step(model, 1)
    dist.barrier()
    if rank:
        del model
        dist.destroy_process_group(group)
        del group
        gc.collect()
    else:
        with pytest.raises(RuntimeError, match="FP8 reduction of a bucket failed"):
            step(model, 2)
    dist.barrier()


def test_a_rank_that_leaves_raises_in_the_others_backward():
    """Its connections close only if the hook has kept no hold on the group."""
    on_ranks(2, with_a_missing_rank)


@contextlib.contextmanager
def detailed_debugging():
    level = dist.get_debug_level()
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        yield
    finally:
        dist.set_debug_level(level)


def while_debugging(rank):
    def between(index):
        time.sleep(0.01 * ((index + rank) % 2))
        dist.all_reduce(torch.ones(1), group=group)

    with detailed_debugging():
        group = dist.new_group(timeout=PATIENCE)
    # Only the hook gets that group: in torch 2.13, DDP's own constructor crashes on it.
    model = replica(Net(between=between), lambda _, bucket: ddp_hook(group, bucket))
    with detailed_debugging():
        for number in range(3):
            assert_same_bits(step(model, number), averaged(number))


def test_torchs_detailed_debugging_finds_no_mismatch():
    on_ranks(2, while_debugging)


def copied(rank):
    model = replica(nn.Linear(23, 1))
    model(batch(0)).sum().backward()
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        twin.register_comm_hook(None, ddp_hook)
        twin.zero_grad()
        twin(batch(0)).sum().backward()
        assert_same_bits(grads_of(twin), grads_of(model))


def test_a_model_that_has_used_the_hook_can_be_copied():
    on_ranks(2, copied)


def compiled(rank):
    def run(model):
        model.zero_grad()
        model(batch(0)).square().sum().backward()

    # Dynamo splits the graph where DDP's buckets end, and takes none below 1 MiB.
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(23, 512), nn.Linear(512, 512), nn.Linear(512, 512))
    model = DistributedDataParallel(copy.deepcopy(plain), bucket_cap_mb=1)
    model.register_comm_hook(None, ddp_hook)
    run(plain)
    expected = [collectives.all_reduce(grad, op="mean") for grad in grads_of(plain)]
    for _ in range(2):
        run(torch.compile(model, backend="aot_eager"))
        assert_same_bits(grads_of(model), expected)
    torch.compile(run, backend="eager")(model)
    assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(overlap.BucketQueue.start), "Dynamo traced the hook"
    assert_same_bits(grads_of(model), expected)


def test_compiled():
    on_ranks(2, compiled)
