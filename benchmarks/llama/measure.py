"""Measures one contestant. It has its process to itself, so that the peak memory is its own."""

import multiprocessing
import resource
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from benchmarks.llama.size import Size

WARM_UP, ROUNDS, STEPS_IN_A_ROUND = 3, 5, 4
SECONDS_TO_EXIT = 10


class Contestant(NamedTuple):
    name: str
    method: str | None
    """What narrows the products, if not the model itself: "fpmix", "flax" or "autocast"."""
    written_in_bf16: bool


class Result(NamedTuple):
    step_seconds: float
    peak_bytes: int
    losses: tuple[float, float]
    """Of the first step and the last."""
    notes: list[str]
    profile: list[tuple[str, float]]
    """Seconds in one step, the largest first."""


def back_end_of(explanation: Any, size: Size) -> str:
    in_fp8 = sum(row.precision.startswith("fp8") for row in explanation.rows)
    if in_fp8 != size.products:
        raise RuntimeError(f"{in_fp8} of {size.products} products would run in FP8:\n{explanation}")
    return "; ".join(explanation.notes) or "fp8:tensorwise runs on the native back end"


def start(group: str, contestant: Contestant, size: Size, device: str) -> Any:
    """Loads only the framework that the contestant uses."""
    if group == "jax":
        from benchmarks.llama import in_jax

        return in_jax.Training(contestant, size, device)
    from benchmarks.llama import in_torch

    return in_torch.Training(contestant, size, device, compiled=group == "compiled")


def measure(group: str, contestant: Contestant, size: Size, device: str, profile: bool) -> Result:
    training = start(group, contestant, size, device)
    losses = [training.step() for _ in range(WARM_UP)]
    training.wait()
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        # Queued back to back, as in training, so that the host's work hides behind the device's.
        losses += [training.step() for _ in range(STEPS_IN_A_ROUND)]
        training.wait()
        times.append((time.perf_counter() - began) / STEPS_IN_A_ROUND)
    first, last = float(losses[0]), float(losses[-1])
    if not last < first:
        raise RuntimeError(f"the model does not learn its one batch: the loss went from {first} to {last}.")
    peak = training.peak_gpu_bytes() if device == "cuda" else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    shares = training.profile().most_common() if profile else []
    return Result(statistics.median(times), peak, (first, last), training.notes, shares)


def send_measurement(pipe: Connection, *arguments: Any) -> None:
    pipe.send(measure(*arguments))


def in_its_own_process(limit: float, *arguments: Any) -> Result | str:
    """The result, or why there is none. A crash or a hang costs only this row."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=send_measurement, args=(sender, *arguments))
    process.start()
    sender.close()
    try:
        if not receiver.poll(limit):
            return f"out of time after {limit:g} s"
        result = receiver.recv()
        # So that it can stop its compiler's workers, which a kill would leave running.
        process.join(SECONDS_TO_EXIT)
        return result
    except EOFError:
        return "its process ended; see the error above"
    finally:
        process.kill()
        process.join()
