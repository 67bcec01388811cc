"""What a wrapped NNX module needs of NNX's internals."""

from flax import nnx

# The attributes in which NNX keeps its own records: those of an object that has no others.
_BOOKKEEPING = frozenset(vars(nnx.Module()))


def attributes(node: nnx.Pytree) -> dict[str, object]:
    """Those that the model has set. NNX's own iterators leave out the static ones, and visit a shared one once."""
    return {name: value for name, value in vars(node).items() if name not in _BOOKKEEPING}
