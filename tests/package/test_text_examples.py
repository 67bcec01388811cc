"""The two examples that train on a text file."""

import argparse
import codecs
import re
import sys

import numpy as np
import pytest

from examples import text_file
from support import ROOT, run

TEXT = "Round to the nearest,\nand ties to even: ½ → 0.\n" * 4


@pytest.mark.slow
@pytest.mark.parametrize(("framework", "backend"), [("flax", "native"), ("torch", "native"), ("torch", "portable")])
def test_it_learns_and_prints_its_back_end_and_speed(framework, backend, tmp_path):
    # Eight letters at random have an entropy of 2.08. A model that sees the next byte would go below that.
    (tmp_path / "text").write_text("".join(np.random.default_rng(0).choice(list("abcdefgh"), 20_000)))
    options = "--steps", 40, "--width", 64, "--layers", 1, "--batch", 8, "--context", 16
    script = ROOT / "examples" / f"train_text_{framework}.py"
    chosen = {} if backend == "native" else {"FPMIX_BACKEND": backend}
    output = run(sys.executable, script, "text", *options, cwd=tmp_path, **chosen).stdout
    first, last = map(float, re.findall(r"loss (\S+)", output))
    assert first > 5 and 2.0 < last < 2.4
    assert f"{backend} back end" in output and re.search(r"^[1-9][\d,]* tokens a second$", output, re.MULTILINE)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_text_reads_alike_however_it_was_saved(encoding, newline, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert text_file.read_text(tmp_path / "text").tobytes() == TEXT.encode()


@pytest.mark.parametrize(
    ("data", "words", "message"),
    [
        (None, ["text"], "No such file"),
        (None, ["."], "Is a directory"),
        (b"", ["text"], "has 0 bytes of text. Give more than 64"),
        (codecs.BOM_UTF8, ["text"], "has 0 bytes"),
        (b"x" * 64, ["text"], "has 64 bytes"),
        (TEXT.encode("utf-16-le"), ["text"], "Save it as UTF-8"),
        (TEXT.encode("utf-16"), ["text"], "Save it as UTF-8"),
        ("déjà vu".encode("latin-1"), ["text"], "Save it as UTF-8"),
        (b"\0" * 100, ["text"], "is not text"),
        (TEXT.encode(), ["text", "--steps", "3"], "--steps must be at least 4"),
        (TEXT.encode(), ["text", "--width", "100"], "multiple of 64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused(data, words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example", *words])
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit):
        text_file.parse_options("")
    assert message in capsys.readouterr().err


def test_the_speed_leaves_out_compilation_and_waits_for_the_device(monkeypatch, capsys):
    """On a make-believe device, whose first step takes 1,000 seconds and each later one 2."""
    queued, done = [], []

    def step(batch):
        assert batch.tolist() == [list(range(9))] * 5
        queued.append(2 if queued or done else 1000)
        return 0.0

    def wait():
        done.extend(queued)
        queued.clear()

    monkeypatch.setattr(text_file, "time", argparse.Namespace(perf_counter=lambda: sum(done)))
    text_file.train(step, wait, argparse.Namespace(text=np.arange(9), steps=10, batch=5, context=8))
    assert capsys.readouterr().out.endswith("\n20 tokens a second\n")
