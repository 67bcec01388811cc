"""`Policy`: which precision each product runs in."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TypeVar

from fpmix_core.policy.casting import cast_tree
from fpmix_core.policy.precision import DTYPE_NAMES, as_precision
from fpmix_core.policy.recipe import Recipe, as_recipe, names_a_recipe
from fpmix_kernels.arrays import DType
from fpmix_kernels.pickling import pickled_as

Tree = TypeVar("Tree")
Compute = str | Recipe

_FP8_CHOICES = ", 'fp8', or a recipe such as 'fp8:rowwise'"

_JMP_KEYS = {
    **dict.fromkeys(("p", "param", "params"), "param"),
    **dict.fromkeys(("c", "compute"), "compute"),
    **dict.fromkeys(("o", "output"), "output"),
}


@pickled_as("fpmix.config.Policy")
@dataclasses.dataclass(frozen=True, init=False)
class Policy:
    """The precisions that a model computes in, stores its weights in and returns.

    Args:
        compute: The precision of products with a weight: "fp32", "fp16", "bf16", "fp8",
            "fp8:<recipe>" or a `Recipe`. Under FP8, convolutions run in bf16.
        param: The type that weights are stored in. `None` leaves them as they are.
        output: The type of the model's floating-point outputs.
        activations: The precision of products with no weight. `None` follows `compute`, with
            bf16 under FP8.
        rules: Globs over parameter paths, each with a `compute`. The first match wins, and one that
            matches nothing raises. `*` crosses levels; `.` and `/` are alike.
    """

    compute: Compute
    param: str | None
    output: str
    activations: str | None
    rules: tuple[tuple[str, Compute], ...]

    def __init__(
        self,
        compute: str | Recipe | DType | type,
        *,
        param: str | DType | type | None = None,
        output: str | DType | type = "fp32",
        activations: str | DType | type | None = None,
        rules: Mapping[str, object] | Iterable[tuple[str, object]] = (),
    ) -> None:
        fields = {
            "compute": _as_compute("compute", compute),
            "param": None if param is None else as_precision("param", param),
            "output": as_precision("output", output),
            "activations": None if activations is None else as_precision("activations", activations),
            "rules": _as_rules(rules),
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    @classmethod
    def parse(cls, text: "str | Recipe | Policy") -> "Policy":
        """Reads a precision such as "fp16", or one of jmp's strings such as "p=f32,c=f16,o=f32".

        fpmix's own names set `compute` alone. jmp's other bare names ("half", "float16") set
        `param` and `output` too, as they do there. A `Policy` is returned as it is.
        """
        if isinstance(text, Policy):
            return text
        if names_a_recipe(text):
            return cls(text)
        if not isinstance(text, str):
            raise TypeError(f"policy must be a Policy or a string such as 'fp16', not {text!r}.")
        if text.strip() in DTYPE_NAMES:
            return cls(text)
        if "=" not in text:
            precision = as_precision("policy", text, _FP8_CHOICES)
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
        return cls(compute, param=param, output=given.get("output", without_fp8(_as_compute("compute", compute))))

    def cast_to_compute(self, tree: Tree) -> Tree:
        """Casts a tree's floating-point arrays to `compute`, or to bf16 under FP8. Rules do not apply."""
        return cast_tree(tree, without_fp8(self.compute))

    def cast_to_param(self, tree: Tree) -> Tree:
        """Casts a tree's floating-point arrays to `param`, if that is set."""
        return tree if self.param is None else cast_tree(tree, self.param)

    def cast_to_output(self, tree: Tree) -> Tree:
        """Casts a tree's floating-point arrays to `output`."""
        return cast_tree(tree, self.output)


def without_fp8(compute: Compute) -> str:
    """The precision of whatever cannot run in FP8."""
    return "bf16" if isinstance(compute, Recipe) else compute


def policy_without_fp8(policy: Policy) -> Policy:
    rules = [(pattern, without_fp8(compute)) for pattern, compute in policy.rules]
    return dataclasses.replace(policy, compute=without_fp8(policy.compute), rules=tuple(rules))


def _as_compute(argument: str, value: object) -> Compute:
    if names_a_recipe(value):
        return as_recipe(value)
    return as_precision(argument, value, _FP8_CHOICES)


def _as_rules(rules: object) -> tuple[tuple[str, Compute], ...]:
    mistake = f"rules must map globs to precisions, like {{'head/*': 'fp32'}}, not {rules!r}."
    if isinstance(rules, str) or not isinstance(rules, Iterable):
        raise TypeError(mistake)
    pairs = list(rules.items() if isinstance(rules, Mapping) else rules)
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(mistake)
    return tuple((pattern, _as_compute(f"rules[{pattern!r}]", compute)) for pattern, compute in pairs)
