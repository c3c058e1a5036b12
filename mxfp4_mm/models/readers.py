"""Finding the layers whose `.weight` a model's own code reads, where it would expect floats.

T5 casts its activations to a weight's dtype, and torch's attention passes a weight to a kernel of
its own. The bytecode is read, since a model's source may not be at hand.
"""

import dis
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from types import CodeType, FunctionType

from torch import nn

_ANY = "*"  # stands for a layer that is reached through a variable
_SETS_UP = re.compile(r"^__(?!call__)|init|reset|tie_|resize|prune|_embeddings$|^_?(load|from)_")
_BASES = ("torch.nn.modules.module", "transformers.modeling_utils", "transformers.generation")
_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential


def _reads(code: CodeType, is_method: bool, attribute: str) -> Iterator[str]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for before, step in itertools.pairwise(steps):
        if step.argval != attribute:
            continue
        name = before.argval[-1] if isinstance(before.argval, tuple) else before.argval
        if step.opname == "LOAD_ATTR" and before.opname == "LOAD_ATTR":
            yield name
        elif step.opname in ("LOAD_ATTR", "LOAD_CONST") and not (is_method and name == "self"):
            yield _ANY
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _reads(constant, is_method, attribute)


@functools.lru_cache(maxsize=1024)
def _names_read_by(kind: type, attribute: str) -> frozenset[str]:
    """The modules whose `attribute` this class reads, itself or in a function that it calls."""
    names: set[str] = set()
    for base in kind.__mro__:
        if base.__module__.startswith((*_BASES, "builtins", "transformers.integrations")):
            continue
        for name, member in vars(base).items():
            method = inspect.unwrap(getattr(member, "fget", getattr(member, "__func__", member)))
            if isinstance(method, FunctionType) and not _SETS_UP.search(name):
                names.update(_reads(method.__code__, True, attribute))
                for called in map(method.__globals__.get, method.__code__.co_names):
                    if isinstance(called, FunctionType):
                        names.update(_reads(inspect.unwrap(called).__code__, False, attribute))
    return frozenset(names)


def weight_reader(model: nn.Module, name: str, attribute: str = "weight") -> str | None:
    """The class of a module above the layer `name` that may read that layer's weight."""
    parts, is_within_reach = name.split("."), True
    for depth in reversed(range(len(parts))):
        module = model.get_submodule(".".join(parts[:depth]))
        kind: type = type(module)
        names = _names_read_by(kind, attribute)
        if parts[-1] in names or (is_within_reach and _ANY in names):
            return type(module).__name__
        is_within_reach &= isinstance(module, _CONTAINERS)
    return None
