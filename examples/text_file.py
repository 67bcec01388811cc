"""What train_text_flax.py and train_text_torch.py share: their options, the text, and the timed loop."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

VOCABULARY, HEAD_WIDTH = 256, 64
# These steps are not timed, since they compile the model and test the kernels.
WARM_UP = 3


def read_text(path: Path) -> np.ndarray:
    """The text's bytes in UTF-8, which are the tokens."""
    text = path.read_text("utf-8-sig")
    if "\0" in text:
        raise UnicodeError
    return np.frombuffer(text.encode(), np.uint8)


def parse_options(description: str) -> argparse.Namespace:
    """The command's options, with the file's bytes as `text`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("file", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--width", type=int, default=128, help="FP8 needs some thousands to gain on a GPU")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--context", type=int, default=64)
    options = parser.parse_args()
    for name, least in (("steps", WARM_UP + 1), ("width", HEAD_WIDTH), ("layers", 1), ("batch", 1), ("context", 1)):
        if getattr(options, name) < least:
            parser.error(f"--{name} must be at least {least}.")
    if options.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}.")
    try:
        options.text = read_text(options.file)
    except OSError as error:
        parser.error(f"cannot read {options.file}: {error.strerror}.")
    except UnicodeError:
        parser.error(f"{options.file} is not text, or has another encoding. Save it as UTF-8.")
    if len(options.text) <= options.context:
        parser.error(f"{options.file} has {len(options.text)} bytes of text. Give more than {options.context}.")
    # Adam's best rate falls as a model widens.
    options.learning_rate = 0.25 / options.width
    return options


def print_back_end(explanation: Any, device: str) -> None:
    """`explain` has a note for each recipe that does not run on the native kernels."""
    print(f"On {device}, {'; '.join(explanation.notes) or 'FP8 runs on the native back end'}.")


def train(step: Callable[[np.ndarray], Any], wait: Callable[[], Any], options: argparse.Namespace) -> None:
    """`step` takes rows in which each byte but the last predicts the next. `wait` returns once the device is idle."""
    rng = np.random.default_rng(0)
    for number in range(options.steps):
        if number == WARM_UP:
            wait()
            began = time.perf_counter()
        starts = rng.integers(len(options.text) - options.context, size=(options.batch, 1))
        loss = step(options.text[starts + np.arange(options.context + 1)].astype(np.int32))
        if number % 50 == 0 or number == options.steps - 1:
            print(f"step {number + 1}: loss {float(loss):.3f}", flush=True)
    wait()
    tokens = (options.steps - WARM_UP) * options.batch * options.context
    print(f"{tokens / (time.perf_counter() - began):,.0f} tokens a second")
