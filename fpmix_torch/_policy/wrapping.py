"""`Wrapping`: what all the modules of one wrapped model share."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fpmix_core.policy import rules
from fpmix_core.policy.decision import Decision
from fpmix_core.policy.explanation import Product, Untouched
from fpmix_core.policy.policy import Policy, without_fp8
from fpmix_core.policy.recipe import Recipe
from fpmix_core.policy.weights import is_thin
from fpmix_kernels.pickling import pickled_as
from fpmix_torch._ops.layer import Layer
from fpmix_torch._policy import functions, marks
from fpmix_torch._policy.calls import ProductCall
from fpmix_torch._policy.functions import Function
from fpmix_torch._policy.products import Route

# torch.compile cannot trace a glob, and need not.
torch.compiler.assume_constant_result(rules.matches)

_NO_RULE = -1


class ProductObserver(Protocol):
    """What runs the products during an audit."""

    def run(self, call: ProductCall, decision: Decision) -> object: ...

    def follow(self, func: Function, operands: list[Tensor], result: object) -> None:
        """Is told of each other operation, once that has run."""


@pickled_as("fpmix_torch._Wrapping")
@dataclasses.dataclass(eq=False)
class Wrapping:
    policy: Policy
    aliases: dict[str, tuple[str, ...]]
    """Every name of each parameter that has several."""
    warned: set[Untouched] = dataclasses.field(default_factory=set)
    rows: list[Product | Untouched] | None = None
    """Where `explain` collects what happens."""
    passive: bool = False
    """For layers that set their own precisions."""
    observer: ProductObserver | None = None
    has_thin_layers: bool = False
    """Whether a layer may have one input feature. Only its weight tells its product from a position table."""
    examples: dict[int, str] = dataclasses.field(default_factory=dict)
    """For each result of `_run_of_rules`, the name of one parameter that has it."""

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle that lacks a field gets its default."""
        Wrapping.__init__(self, **state)
        functions.prepare()

    @functools.cached_property
    def routes(self) -> dict[Hashable, Route]:
        """How each kind of call has been decided."""
        return {}

    @functools.cached_property
    def linear_ways(self) -> dict[Hashable, Layer | str]:
        """The same for a stock `nn.Linear`."""
        return {}

    @functools.cached_property
    def _marks(self) -> dict[tuple[str, torch.Size], marks.Marks]:
        return {}

    @property
    def ambient(self) -> str:
        """The precision that autocast is set to."""
        ambient = without_fp8(self.policy.compute)
        # In an audit, autocast only shows where the model turns it off. What sees it anyway must not underflow.
        return "bf16" if self.observer is not None and ambient == "fp16" else ambient

    @property
    def needs_weights(self) -> bool:
        """Whether it matters which parameter a product uses."""
        policy = self.policy
        if policy.rules or policy.activations or isinstance(policy.compute, Recipe):
            return True
        return self.has_thin_layers or self.is_a_trial

    @property
    def is_a_trial(self) -> bool:
        """Whether it is `explain`'s or `audit`'s, and will be taken off again."""
        return self.observer is not None or self.rows is not None

    def mark_parameters(self, module: nn.Module, prefix: str) -> None:
        """Finds the module's parameters by name: `deepcopy` and `functional_call` replace the tensors."""
        is_lasting = not self.is_a_trial
        for name, parameter in module.named_parameters(prefix):
            if not isinstance(parameter, nn.UninitializedParameter):
                marks.mark_parameter(parameter, self._remembered_marks(name, parameter), is_lasting)

    def _remembered_marks(self, name: str, parameter: Tensor) -> marks.Marks:
        if torch.compiler.is_compiling():
            return self._marks_for(name, parameter)
        key = name, parameter.shape
        if key not in self._marks:
            self._marks[key] = self._marks_for(name, parameter)
        return self._marks[key]

    def _marks_for(self, name: str, parameter: Tensor) -> marks.Marks:
        own, alike = self.aliases.get(name, (name,)), (self.example_for(name),)
        return tuple(marks.of_parameter(parameter, own)), tuple(marks.of_parameter(parameter, alike))

    def example_for(self, name: str) -> str:
        """The name that compiled code knows this parameter by."""
        return self.examples.get(_run_of_rules(self.policy, self.aliases.get(name, (name,))), name)


def wrapping_for(model: nn.Module, policy: Policy) -> Wrapping:
    functions.prepare()
    names: dict[int, list[str]] = {}
    examples: dict[int, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
        examples.setdefault(_run_of_rules(policy, (name,)), name)
    if not policy.rules:
        # Then another model of the same class can use the same compiled code.
        examples = {_NO_RULE: "weight"}
    aliases = {name: tuple(tied) for tied in names.values() if len(tied) > 1 for name in tied}
    return Wrapping(policy, aliases, has_thin_layers=any(map(_may_have_one_input, model.modules())), examples=examples)


def _run_of_rules(policy: Policy, names: tuple[str, ...]) -> int:
    """Where the rule for these names lies. Neighbours of one precision count as one rule, since their order is moot."""
    start = 0
    for position, (pattern, compute) in enumerate(policy.rules):
        if compute != policy.rules[start][1]:
            start = position
        if any([rules.matches(pattern, name) for name in names]):
            return start
    return _NO_RULE


def _may_have_one_input(module: nn.Module) -> bool:
    """Following weights slows every operation, so the common thin parameters, such as a head's, do not ask for it."""
    if isinstance(module, nn.Linear) and module.in_features != 1:
        return False
    parameters = [p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p)]
    return any(p.ndim == 2 and is_thin(p.shape) for p in parameters)
