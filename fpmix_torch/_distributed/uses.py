"""Finds when, and inside which modules, a forward pass reads each parameter."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from fpmix_torch._compat.dispatch import TorchDispatchMode
from fpmix_torch._compat.pytree import tree_leaves


@dataclasses.dataclass
class _Use:
    turn: int
    """How many parameters were read before this one."""
    inside: set[str]
    """The modules that were running at every read."""


class ParameterUses(TorchDispatchMode):
    """Watches one forward pass. It leaves its hooks on the model, which must be a copy."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.running: list[str] = []
        self.called: set[str] = set()
        # Both by the parameter's `id`. One that is tied has several names.
        self.uses: dict[int, _Use] = {}
        self.names: dict[int, list[str]] = {}
        for name, p in model.named_parameters(remove_duplicate=False):
            self.names.setdefault(id(p), []).append(name)
        for name, module in model.named_modules():
            module.register_forward_pre_hook(functools.partial(self.enter, name), prepend=True)
            module.register_forward_hook(self.leave)

    def enter(self, name: str, module: nn.Module, args: object) -> None:
        self.running.append(name)
        self.called.add(name)

    def leave(self, module: nn.Module, args: object, output: object) -> None:
        self.running.pop()

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        # An operator in "prim" asks about a tensor, such as for its device, and reads no values.
        if getattr(func, "namespace", None) != "prim":
            for x in tree_leaves((args, kwargs)):
                if id(x) in self.names:
                    use = self.uses.setdefault(id(x), _Use(len(self.uses), set(self.running)))
                    use.inside.intersection_update(self.running)
        return func(*args, **(kwargs or {}))

    def turn_of(self, p: Tensor) -> int:
        """A parameter that was never read comes last."""
        return self.uses[id(p)].turn if id(p) in self.uses else len(self.uses)

    def possible_groups(self) -> dict[int, tuple[str, ...]]:
        """For each parameter's `id`, those of its modules that can be a group of FSDP2's, outermost first.

        A group takes all that its module holds, and gathers it only while the module is being called. So a module
        cannot be one if any of its parameters is read outside its call, or is tied to one outside it.
        """
        possible = set(self.called)
        for key, names in self.names.items():
            owners = [_owners(name) for name in names]
            inside = self.uses[key].inside if key in self.uses else self.called
            hold_it = set().union(*owners)
            enclose_it = inside.intersection(*owners)
            possible -= hold_it - enclose_it
        return {key: tuple(path for path in _owners(names[0]) if path in possible) for key, names in self.names.items()}


def _owners(name: str) -> list[str]:
    """For "a.b.weight", the modules "a" and "a.b"."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts))]
