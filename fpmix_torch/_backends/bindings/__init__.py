"""How torch calls each back end's kernels. Each has a module of its name here, which defines `BINDING`."""

import importlib

from fpmix_kernels.backends.table import BACKENDS
from fpmix_torch._backends.bindings.base import Binding

BINDINGS: dict[str, Binding] = {name: importlib.import_module(f"{__name__}.{name}").BINDING for name in BACKENDS}
