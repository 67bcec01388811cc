"""Tokens a second and peak memory for forward, backward and AdamW, with an H100's target.

Within a group all contestants have the same model, attention, float32 weights and stock optimizer.
"""

import argparse
import os
import sys

from benchmarks.llama.measure import Contestant, Result, in_its_own_process
from benchmarks.llama.size import TINY, Size

TARGET, LARGEST_SHARES = 1.3, 15
BF16 = Contestant("hand-written bf16", None, written_in_bf16=True)
OURS = [
    Contestant('wrap "fp8"', "fpmix", written_in_bf16=False),
    Contestant('wrap "fp8" over bf16', "fpmix", written_in_bf16=True),
]
# Each group's second peer.
PEERS = {
    "jax": Contestant("Flax's FP8", "flax", written_in_bf16=True),
    "eager": Contestant("autocast", "autocast", written_in_bf16=False),
    "compiled": Contestant("autocast", "autocast", written_in_bf16=False),
}
TITLES = {"jax": "JAX", "eager": "torch, eager", "compiled": "torch, compiled"}


def report(contestant: Contestant, result: Result, peers: list[Result | None], size: Size, on_gpu: bool) -> None:
    ratios = [peer and peer.step_seconds / result.step_seconds for peer in peers]
    columns = [f"{size.batch * size.context / result.step_seconds:,.0f}", f"{result.peak_bytes / 2**30:.2f}"]
    columns += [f"{ratio:.2f}x" if ratio else "-" for ratio in ratios]
    verdict = ""
    if on_gpu and contestant in OURS and ratios[0]:
        verdict = f"  {TARGET}x {'met' if ratios[0] >= TARGET else 'MISSED'}"
    print(row(contestant.name, columns) + verdict)
    print("    " + "; ".join(["loss {:.3f} to {:.3f}".format(*result.losses), *result.notes]))
    if result.profile:
        total = sum(seconds for _, seconds in result.profile)
        print(f"    profile: {1e3 * total:.1f} ms of work in a step of {1e3 * result.step_seconds:.1f} ms")
        for name, seconds in result.profile[:LARGEST_SHARES]:
            print(f"    {seconds / total:>7.1%}{1e3 * seconds:>9.2f} ms  {name[:100]}")


def row(name: str, columns: list[str]) -> str:
    return f"{name:<24}" + "".join(f"{column:>15}" for column in columns)


def run_group(group: str, size: Size, options: argparse.Namespace) -> bool:
    """Prints each row as soon as it is known, and returns whether all were measured."""
    peers, results = [BF16, PEERS[group]], {}
    print("\n" + row(TITLES[group], ["tokens/s", "peak GiB", "vs bf16", f"vs {PEERS[group].name}"]))
    for contestant in [*peers, *OURS]:
        result = in_its_own_process(options.limit, group, contestant, size, options.device, options.profile)
        if isinstance(result, str):
            print(f"{contestant.name:<24}FAILED: {result}")
        else:
            results[contestant] = result
            report(contestant, result, [results.get(peer) for peer in peers], size, options.device == "cuda")
    return len(results) == len(peers) + len(OURS)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llama", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"default: {' '.join(PEERS)}")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries it on tiny sizes")
    parser.add_argument("--profile", action="store_true", help="list the largest shares of each step")
    parser.add_argument("--layers", type=positive, help="fewer compile sooner")
    parser.add_argument("--batch", type=positive, help="a smaller one needs less memory")
    parser.add_argument("--limit", type=positive, default=240, help="seconds for each contestant")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(PEERS):
        parser.error(f"no group {unknown.pop()!r}; choose from {', '.join(PEERS)}")

    size = Size() if options.device == "cuda" else TINY
    size = size._replace(layers=options.layers or size.layers, batch=options.batch or size.batch)
    # Each contestant is alone on the GPU. A pool that grows, or JAX's default share, could run out before it is full.
    os.environ.update(JAX_PLATFORMS=options.device, XLA_PYTHON_CLIENT_PREALLOCATE="true")
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    sys.stdout.reconfigure(line_buffering=True)
    print(f"Llama of {size.parameters:,} parameters, on {size.batch} x {size.context} tokens a step")
    if options.device == "cpu":
        # Tiny products take far longer on several threads.
        os.environ["OMP_NUM_THREADS"] = "1"
        print("Tiny sizes on a CPU, and the memory of the whole process: these figures mean nothing")
    complete = [run_group(group, size, options) for group in options.groups or PEERS]
    sys.exit(not all(complete))


if __name__ == "__main__":
    main()
