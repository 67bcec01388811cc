"""Makes the subclass that runs a Flax module's methods under a policy."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from fpmix_core.policy.policy import Policy
from fpmix_kernels.pickling import pickled_as


def own_methods(cls: type, framework_base: type) -> dict[str, Callable[..., Any]]:
    """`__call__`, and the public methods that the model adds to the framework's base class."""
    members = {name: inspect.getattr_static(cls, name, None) for name in dir(cls)}
    fields = getattr(cls, "__dataclass_fields__", ())
    return {
        name: member
        for name, member in members.items()
        if inspect.isfunction(member)
        and name not in fields
        and (name == "__call__" or not (name.startswith("_") or hasattr(framework_base, name)))
    }


def routed(method: Callable[..., Any], run: Callable[..., Any]) -> Callable[..., Any]:
    """An override of `method` that hands it to `run(module, method, args, kwargs)`."""

    @functools.wraps(method)
    def override(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return run(self, method, args, kwargs)

    return override


def subclass(
    base: type, policy: Policy, members: dict[str, Any], factory: Callable[[type, Policy], type], **options: Any
) -> type:
    """A subclass under `base`'s own name, which Flax derives parameter names from.

    `factory(base, policy)` must return the result; pickle finds the class again through it.
    """

    def reduce(self: Any) -> tuple[Any, ...]:
        return _blank, (factory, base, policy), self.__getstate__()

    identity = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    namespace = {**members, **identity, "__reduce__": reduce, "_fpmix_base": base, "_fpmix_policy": policy}
    return type(base)(base.__name__, (base,), namespace, **options)


def unwrapped_type(module: Any) -> type:
    return vars(type(module)).get("_fpmix_base", type(module))


@pickled_as("fpmix._blank_module")
def _blank(factory: Callable[[type, Policy], type], base: type, policy: Policy) -> Any:
    return object.__new__(factory(base, policy))
