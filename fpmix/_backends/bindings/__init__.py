"""How JAX calls each back end's kernels. Each has a module of its name here, which defines `BINDING`."""

import importlib

from fpmix._backends.bindings.base import Binding
from fpmix_kernels.backends.table import BACKENDS

BINDINGS: dict[str, type[Binding]] = {name: importlib.import_module(f"{__name__}.{name}").BINDING for name in BACKENDS}
