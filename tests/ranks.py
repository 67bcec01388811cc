"""Real processes on loopback, kept alive from one test to the next."""

import atexit
import functools
import importlib.util
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

_pools = {}


def on_ranks(count, function, *args, framework="torch"):
    """Runs `function(rank, *args)`, which is defined at the top of a test file, on each rank. Returns the results."""
    if (framework, count) not in _pools:
        _pools[framework, count] = _start(framework, count)
    pipes = [pipe for _, pipe in _pools[framework, count]]
    for pipe in pipes:
        pipe.send((function.__code__.co_filename, function.__name__, args))
    results = {}
    try:
        while len(results) < count:
            ready = wait([pipe for pipe in pipes if pipe not in results], timeout=240)
            assert ready, "the ranks hang"
            failure, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
            assert not failure, failure
    except BaseException:
        _stop((framework, count))
        raise
    return [results[pipe] for pipe in pipes]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _start(framework, count):
    context, pool = multiprocessing.get_context("spawn"), []
    address = f"127.0.0.1:{free_port()}" if framework == "jax" else f"file://{tempfile.mkdtemp()}/store"
    for rank in range(count):
        ours, theirs = context.Pipe()
        pool.append((context.Process(target=_serve, args=(framework, count, rank, address, theirs), daemon=True), ours))
        pool[-1][0].start()
        theirs.close()
    return pool


@atexit.register
def _stop(*keys):
    for key in keys or list(_pools):
        for process, _ in _pools.pop(key):
            process.kill()


def _serve(framework, count, rank, address, pipe):
    os.environ.pop("FPMIX_BACKEND", None)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", JAX_NUM_CPU_DEVICES="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    if framework == "jax":
        import jax

        jax.distributed.initialize(
            address, count, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
    else:
        import torch

        torch.distributed.init_process_group("gloo", address, rank=rank, world_size=count)
    while True:
        path, name, args = pipe.recv()
        try:
            result = None, _defined_in(path)[name](rank, *args)
        except BaseException:
            result = f"rank {rank}: {traceback.format_exc(-6)}", None
        pipe.send_bytes(pickle.dumps(result))


@functools.cache
def _defined_in(path):
    """As a real module, which torch.compile must be able to import."""
    spec = importlib.util.spec_from_file_location(f"on_ranks_{Path(path).stem}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)
