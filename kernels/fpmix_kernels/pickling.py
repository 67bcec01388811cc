"""Keeps private modules out of pickles, so that code can move without breaking what users have saved."""

import inspect
import sys
from collections.abc import Callable
from typing import TypeVar

Named = TypeVar("Named", bound=Callable[..., object])


def pickled_as(public_path: str) -> Callable[[Named], Named]:
    """Makes pickle store a class or function under that path, where it must then stay for good.

    One that is private takes a name with an underscore, and the public module imports it under that name.
    """

    def rename(named: Named) -> Named:
        named.__module__, _, named.__qualname__ = public_path.rpartition(".")
        return named

    return rename


def name_functions_after(module_name: str) -> None:
    """Makes pickle store each function that this public module exports under the module's name."""
    module = sys.modules[module_name]
    for name in module.__all__:
        if inspect.isfunction(function := getattr(module, name)):
            function.__module__ = module_name
