import re
import sys

import pytest

from support import ROOT, run


@pytest.mark.parametrize("name", ["linen", "nnx", "torch"])
def test_an_example_learns(name):
    output = run(sys.executable, ROOT / "examples" / f"train_{name}.py").stdout
    assert float(re.search(r"loss (\S+),", output)[1]) < 0.01


def test_the_demo_learns_a_users_text(tmp_path):
    (tmp_path / "text").write_text("Round to the nearest, and ties to even. " * 200)
    options = "--text", tmp_path / "text", "--steps", 20, "--plot", tmp_path / "plot.png"
    output = run(sys.executable, "-m", "examples.demo", *options).stdout
    losses = [float(x) for x in re.findall(r"held-out loss (\S+)", output)]
    assert len(losses) == 6 and max(losses) < 4 and output.count("native back end") == 2
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
