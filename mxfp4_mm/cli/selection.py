"""The options that say which problems a command works on."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from typer import Option

from mxfp4_mm.errors import InputError
from mxfp4_mm.format import BLOCK
from mxfp4_mm.layouts import round_up
from mxfp4_mm.models.layers import model_problems
from mxfp4_mm.problem import TASK_OPERATION, Operation, Problem, require_activations
from mxfp4_mm.runtime.machine import default_device, target_under
from mxfp4_mm.runtime.variables import settings_without_files
from mxfp4_mm.shapes import MAX_GROUPS, Shape, require_shape
from mxfp4_mm.target import Target

_DTYPES = {"bfloat16": "bfloat16", "bf16": "bfloat16", "float16": "float16", "fp16": "float16"}
# The batches of a model's layers. A tuned choice also serves those in between.
_TOKENS, _TOKENS_ON_A_CPU = [1 << power for power in range(13)], [1, 16, 128]
_SHAPE = Option("--shape", metavar="MxNxK", help="One to use instead of the task's. Repeatable.")
_ACTIVATIONS = Option(metavar="bf16|fp16|fp8|mxfp4", help="Take `linear`, not the task's call.")
_DTYPE = Option(metavar="bfloat16|float16", help="The type of x in `linear`.")
_EXPERTS = Option(min=1, max=MAX_GROUPS, help="Take `grouped_linear`, with M rows among so many.")
_MODEL = Option(metavar="NAME", help="Take the layers of a transformers model, from its config.")


def _parse_shape(text: str, layout: str) -> Shape:
    """Read `MxNxK` or `M,N,K`. The standard layout pads K to whole blocks."""
    match = re.fullmatch(r"\s*[x,]\s*".join([r"(-?\d{1,30})"] * 3), text.strip().lower())
    if not match:
        raise InputError(f"--shape: expected MxNxK, such as 16x2112x7168, got {text!r}")
    m, n, k = map(int, match.groups())
    return require_shape(Shape(m, n, round_up(k, BLOCK if layout == "standard" else 1)), layout)


@dataclass(frozen=True)
class Selection:
    shapes: Annotated[list[str] | None, _SHAPE] = None
    activations: Annotated[str | None, _ACTIVATIONS] = None
    dtype: Annotated[str | None, _DTYPE] = None
    experts: Annotated[int | None, _EXPERTS] = None
    model: Annotated[str | None, _MODEL] = None

    def problems(self, default: Iterable[Shape], target: Target | None = None) -> list[Problem]:
        """They are for this machine unless `target` is given. Their settings hold no tables."""
        settings = settings_without_files()
        target = target or target_under(settings, default_device())
        activations = self.activations and require_activations(self.activations.strip().lower())
        dtype = self.dtype and _DTYPES.get(self.dtype.strip().lower().removeprefix("torch."))
        if self.dtype and not dtype:
            raise InputError(f"--dtype: expected bfloat16 or float16, got {self.dtype!r}")
        dtype = dtype or ("float16" if activations == "fp16" else None)
        if self.model and (self.shapes or self.experts):
            raise InputError("--model: it gives the shapes, so leave out --shape and --experts")
        if self.model:
            layers = model_problems(self.model, activations, dtype and getattr(torch, dtype))
            return [
                problem.at(tokens * problem.shape.m)._replace(target=target, settings=settings)
                for tokens in (_TOKENS_ON_A_CPU if target.kind == "cpu" else _TOKENS)
                for problem in layers
            ]
        operation = TASK_OPERATION
        if activations or dtype or self.experts:
            stack: Any = {"groups": self.experts, "grouped": True} if self.experts else {}
            operation = Operation(layout="standard", dtype=dtype or "bfloat16", **stack)
            operation = operation.rounding_to(activations or "bf16")
        shapes = [_parse_shape(text, operation.layout) for text in self.shapes or ()] or default
        return [Problem(shape, target, settings, operation) for shape in dict.fromkeys(shapes)]


def selecting(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the fields of a `Selection` as options, in the place of its first argument."""
    options, own = inspect.signature(Selection).parameters, inspect.signature(command).parameters

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(Selection(**{name: given.pop(name) for name in options}), **given)

    parameters = [*[*own.values()][1:], *options.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
