"""`Policy`: which precision each product runs in."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from fpmix.config.casting import cast_tree
from fpmix.config.precision import DTYPE_NAMES, as_precision
from fpmix.config.rules import first_match

Tree = TypeVar("Tree")

_JMP_KEYS = {
    **dict.fromkeys(("p", "param", "params"), "param"),
    **dict.fromkeys(("c", "compute"), "compute"),
    **dict.fromkeys(("o", "output"), "output"),
}


@dataclasses.dataclass(frozen=True, init=False)
class Policy:
    """The precisions that a model computes in, stores its weights in and returns.

    Args:
        compute: The precision of products with a weight: "fp32", "fp16" or "bf16".
        param: The type that weights are stored in. `None` leaves them as they are.
        output: The type of the model's floating-point outputs.
        activations: The precision of products with no weight. `None` follows `compute`.
        rules: Globs over parameter paths, each with a `compute`. The first match wins, and one that
            matches nothing raises. `*` crosses levels; `.` and `/` are alike.
    """

    compute: str
    param: str | None
    output: str
    activations: str | None
    rules: tuple[tuple[str, str], ...]

    def __init__(
        self,
        compute: Any,
        *,
        param: Any = None,
        output: Any = "fp32",
        activations: Any = None,
        rules: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
    ) -> None:
        fields = {
            "compute": as_precision("compute", compute),
            "param": None if param is None else as_precision("param", param),
            "output": as_precision("output", output),
            "activations": None if activations is None else as_precision("activations", activations),
            "rules": _as_rules(rules),
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    @classmethod
    def parse(cls, text: "str | Policy") -> "Policy":
        """Reads a precision such as "fp16", or one of jmp's strings such as "p=f32,c=f16,o=f32".

        fpmix's own names set `compute` alone. jmp's other bare names ("half", "float16") set
        `param` and `output` too, as they do there. A `Policy` is returned as it is.
        """
        if isinstance(text, Policy):
            return text
        if not isinstance(text, str):
            raise TypeError(f"policy must be a Policy or a string such as 'fp16', not {text!r}.")
        if text.strip() in DTYPE_NAMES:
            return cls(text)
        if "=" not in text:
            precision = as_precision("policy", text)
            return cls(precision, param=precision, output=precision)
        given: dict[str, str] = {}
        for part in text.split(","):
            key, _, value = (word.strip() for word in part.partition("="))
            if key not in _JMP_KEYS or _JMP_KEYS[key] in given:
                raise ValueError(
                    f"policy {text!r} has an unknown or repeated key {key!r}. "
                    "Write it like 'params=fp32,compute=fp16,output=fp32'."
                )
            given[_JMP_KEYS[key]] = value
        param = given.get("param", "fp32")
        compute = given.get("compute", param)
        return cls(compute, param=param, output=given.get("output", compute))

    def cast_to_compute(self, tree: Tree) -> Tree:
        """Casts a tree's floating-point arrays to `compute`. Rules do not apply."""
        return cast_tree(tree, self.compute)

    def cast_to_param(self, tree: Tree) -> Tree:
        """Casts a tree's floating-point arrays to `param`, if that is set."""
        return tree if self.param is None else cast_tree(tree, self.param)

    def cast_to_output(self, tree: Tree) -> Tree:
        """Casts a tree's floating-point arrays to `output`."""
        return cast_tree(tree, self.output)


class Decision(NamedTuple):
    compute: str
    rule: str | None
    """The pattern that chose it, if one did."""


def decide(policy: Policy, names: Collection[str]) -> Decision:
    """The precision of a product whose weight has these names; none for a product of activations."""
    if not names:
        return Decision(policy.activations or policy.compute, None)
    pattern, compute = first_match(policy.rules, names) or (None, policy.compute)
    return Decision(compute, pattern)


def _as_rules(rules: Any) -> tuple[tuple[str, str], ...]:
    pairs = rules.items() if isinstance(rules, Mapping) else rules
    pairs = list(pairs) if isinstance(pairs, Iterable) and not isinstance(pairs, str) else [pairs]
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(f"rules must map globs to precisions, like {{'head/*': 'fp32'}}, not {rules!r}.")
    return tuple((pattern, as_precision(f"rules[{pattern!r}]", compute)) for pattern, compute in pairs)
