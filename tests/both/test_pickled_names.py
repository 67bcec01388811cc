"""A pickle names only public modules, and the private paths in an old one still lead somewhere."""

import importlib
import io
import pickle
import pkgutil
import sys

import pytest
import torch

import fpmix_torch
import stored
from fpmix_core.old_names import OLD_NAMES
from support import FIXTURES, run

PUBLIC = {"fpmix", "fpmix.config", "fpmix.linen", "fpmix.nnx", "fpmix_torch"}
FOLDER = FIXTURES / "commit_8d42a6d" / "files"
# A scaler's state is a plain dict.
FILES = sorted(path for path in FOLDER.glob("*.pkl") if not path.name.startswith("scaler_state"))


class Recorder(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.modules = set()

    def find_class(self, module, name):
        self.modules.add(module)
        return super().find_class(module, name)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_stored_thing_is_pickled_again_under_public_names(path):
    recorder = Recorder(pickle.dumps(stored.read(path)))
    recorder.load()
    ours = {module for module in recorder.modules if module.startswith("fpmix")}
    assert ours and ours <= PUBLIC


@pytest.mark.parametrize("front", ["fpmix", "fpmix_torch"])
@pytest.mark.parametrize("submodule", ["", ".ops", ".collectives"])
def test_each_public_name_is_pickled_under_a_public_module(front, submodule):
    module = importlib.import_module(front + submodule)
    things = [thing for name in module.__all__ if callable(thing := getattr(module, name))]
    recorder = Recorder(pickle.dumps(things))
    assert recorder.load() == things
    assert recorder.modules <= PUBLIC | {module.__name__}


@pytest.mark.parametrize("make", [torch.nn.MSELoss, lambda: torch.nn.functional.mse_loss], ids=["module", "function"])
def test_a_configured_criterion_is_pickled_under_public_names(make):
    _, _, criterion = fpmix_torch.configure(torch.nn.Linear(1, 1), None, make())
    recorder = Recorder(pickle.dumps(criterion))
    loss = recorder.load()(torch.full((1,), 300.0).half(), torch.zeros(1).half())
    assert loss == 300**2  # beyond float16
    assert {module for module in recorder.modules if module.startswith("fpmix")} == {"fpmix_torch"}


@pytest.mark.parametrize("name", ["GradScaler", "TensorScaler"])
def test_an_old_scaler_has_the_attributes_of_a_new_one(name):
    old = stored.read(FOLDER / f"torch_scaler-{name}.pkl")
    assert vars(old).keys() == vars(getattr(fpmix_torch, name)()).keys()


@pytest.mark.parametrize("public_path", OLD_NAMES.values())
def test_each_public_path_holds_the_thing_that_names_it(public_path):
    module, _, name = public_path.rpartition(".")
    found = pkgutil.resolve_name(f"{module}:{name}")
    assert module in PUBLIC and (found.__module__, found.__qualname__) == (module, name)


@pytest.mark.parametrize(
    ("packages", "unused"), [(("fpmix_torch", "fpmix.config", "fpmix_kernels"), "jax"), ("fpmix._", "torch")]
)
@pytest.mark.slow
def test_old_paths_work_in_a_process_that_has_imported_nothing(packages, unused):
    paths = {old: new for old, new in OLD_NAMES.items() if old.startswith(packages)}
    script = f"""
import pickle, sys
for old, new in {paths}.items():
    found = pickle.loads("c{{}}\\n{{}}\\n.".format(*old.rsplit(".", 1)).encode())
    assert f"{{found.__module__}}.{{found.__qualname__}}" == new, old
print({unused!r} in sys.modules)
"""
    assert run(sys.executable, "-c", script).stdout == "False\n"


def test_an_old_file_loads_with_torchs_list_of_safe_classes():
    path = FOLDER / "qtensor-torch.pt"
    with torch.serialization.safe_globals([fpmix_torch.ops.QTensor]):
        assert isinstance(torch.load(path, weights_only=True), fpmix_torch.ops.QTensor)
