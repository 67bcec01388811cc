"""Makes the subclass that runs a Flax module's methods under a policy."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import TypeVar

from fpmix_core.policy.policy import Policy
from fpmix_kernels.pickling import pickled_as

Module = TypeVar("Module")
Method = Callable[..., object]


def own_methods(cls: type, framework_base: type) -> dict[str, Method]:
    """`__call__`, and the public methods that the model adds to the framework's base class."""
    members = {name: inspect.getattr_static(cls, name, None) for name in dir(cls)}
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return {
        name: member
        for name, member in members.items()
        if inspect.isfunction(member)
        and name not in fields
        and (name == "__call__" or not (name.startswith("_") or hasattr(framework_base, name)))
    }


def routed(method: Method, run: Callable[[Module, Method, tuple[object, ...], dict[str, object]], object]) -> Method:
    """An override of `method` that hands it to `run(module, method, args, kwargs)`."""

    @functools.wraps(method)
    def override(self: Module, /, *args: object, **kwargs: object) -> object:
        return run(self, method, args, kwargs)

    return override


def subclass(
    base: type, policy: Policy, members: dict[str, Method], factory: Callable[[type, Policy], type], **options: bool
) -> type:
    """A subclass under `base`'s own name, which Flax derives parameter names from.

    `factory(base, policy)` must return the result; pickle finds the class again through it.
    """

    def reduce(self: object) -> tuple[object, ...]:
        return _blank, (factory, base, policy), self.__getstate__()

    identity = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    namespace = {**members, **identity, "__reduce__": reduce, "_fpmix_base": base, "_fpmix_policy": policy}
    return type(base)(base.__name__, (base,), namespace, **options)


def unwrapped_type(module: object) -> type:
    return vars(type(module)).get("_fpmix_base", type(module))


@pickled_as("fpmix._blank_module")
def _blank(factory: Callable[[type, Policy], type], base: type, policy: Policy) -> object:
    return object.__new__(factory(base, policy))
