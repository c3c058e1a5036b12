"""The tensors in a checkpoint's files, each with its scales, as codes or as floats."""

import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers.modeling_utils import load_state_dict

from mxfp4_mm.errors import InputError
from mxfp4_mm.format import BLOCK, FP4_DTYPES, NAN_SCALE, SCALE_DTYPES, dequantize
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.models.schemes import MXFP4, Rule

Tensor = torch.Tensor
_CODE_DTYPES = (*FP4_DTYPES, torch.int8)
_EXPONENT_DTYPES = (*SCALE_DTYPES, torch.int8)
# A layer's values, or a stack's. Its scales are under the same stem, with one of these endings.
_VALUES = re.compile(r"(.+)\.weight(?:_packed)?|(.+_proj)(?:_blocks)?")
_LAYER_SCALES = ".weight_scale", ".weight_scale_inv", ".scale"
_STACK_SCALES = "_scales", "_scale", "_scale_inv"


def damaged(what: str) -> InputError:
    return InputError(f"the checkpoint is damaged: {what}")


def incomplete(key: str) -> InputError:
    return InputError(f"the checkpoint is incomplete: it lacks {key}")


def unaccounted(key: str) -> InputError:
    return InputError(f"the checkpoint holds {key}, which its config does not account for")


class Stored(NamedTuple):
    key: str
    path: str
    mapped: Tensor  # which takes no memory until it is touched
    read: Callable[[], Tensor]  # a copy, whose memory goes when the copy does

    def is_bytes_of(self, shape: torch.Size) -> bool:
        is_alike = (self.mapped.dtype, self.mapped.shape) == (torch.uint8, shape)
        return is_alike and self.path.endswith(".safetensors")


def stored_tensors(paths: Iterable[str]) -> dict[str, Stored]:
    found = {}
    for path in map(os.path.abspath, paths):
        file = safe_open(path, "pt", backend="pread") if path.endswith(".safetensors") else None
        for key, mapped in load_state_dict(path, disable_mmap=False).items():
            read: Callable[[], Tensor] = mapped.clone
            if file and mapped.dtype is not torch.float4_e2m1fn_x2:  # which `file` misreads
                read = functools.partial(file.get_tensor, key)
            found[key] = Stored(key, path, mapped, read)
    return found


@dataclass
class Weight:
    """One tensor of the model, as the files hold it. It has a rule if it is quantized."""

    values: Stored
    scales: Stored | None = None
    rule: Rule | None = None

    @property
    def layer(self) -> str:
        """Its layer's name in the files."""
        match = _VALUES.fullmatch(self.values.key)
        return match[1] or match[2] if match else self.values.key

    @property
    def is_quantized(self) -> bool:
        is_narrow = self.values.mapped.element_size() == 1 and self.layer != self.values.key
        return bool(self.scales) or is_narrow

    @property
    def mode(self) -> str | None:
        """Its activations, if it is MXFP4."""
        return self.rule.activations if self.rule and self.rule.weights == MXFP4 else None

    def stored_scales(self) -> Stored:
        if not self.scales:
            is_stack = self.values.key.endswith(("_proj", "_blocks"))
            raise incomplete(self.layer + (_STACK_SCALES if is_stack else _LAYER_SCALES)[0])
        return self.scales

    def require_shape(self, shape: Sequence[int]) -> None:
        """`shape` is that of its floats."""
        *rows, k = shape
        values, blocks, shapes = self.values.mapped, ceil_div(k, BLOCK), [[*rows, k]]
        if self.mode:
            shapes = [[*rows, blocks * BLOCK // 2], [*rows, blocks, BLOCK // 2]]
        if [*values.shape] not in shapes or (values.dtype in _CODE_DTYPES) != bool(self.mode):
            kind = "bytes" if self.mode else "floats"
            raise damaged(f"{self.values.key} should be {kind} of shape {shapes[0]}, by its config")
        if self.mode and [*self.stored_scales().mapped.shape] != [*rows, blocks]:
            raise damaged(
                f"{self.stored_scales().key} should have one scale for each {BLOCK} weights"
            )

    def codes(self) -> Tensor:
        codes = self.values.read().view(torch.uint8)
        return codes.flatten(-2) if codes.ndim > self.stored_scales().mapped.ndim else codes

    def exponents(self) -> Tensor:
        """Its scales as E8M0 bytes."""
        scales = self.stored_scales().read()
        if scales.dtype in _EXPONENT_DTYPES:
            return scales.view(torch.uint8)
        narrowed = scales.float().to(torch.float8_e8m0fnu)
        if not (scales.is_floating_point() and torch.equal(narrowed.double(), scales.double())):
            raise damaged(f"{self.stored_scales().key} should be bytes, or powers of two")
        return narrowed.view(torch.uint8)

    def floats(self, device: Any) -> Tensor:
        """Its values times their scales."""
        if not self.rule:
            return self.values.read().to(device)
        shape = self.values.mapped.shape
        if self.mode:
            rows = shape[: max(1, self.stored_scales().mapped.ndim - 1)]
            self.require_shape([*rows, 2 * math.prod(shape[len(rows) :])])
            if ((exponents := self.exponents()) == NAN_SCALE).any():
                raise damaged(f"{self.layer} has NaN scales")
            return dequantize(self.codes().to(device), exponents.to(device), torch.bfloat16)
        self.require_shape(shape)
        return self.values.read().to(device).float() * self._fp8_scales(self.rule.block, device)

    def _fp8_scales(self, block: Sequence[int], device: Any) -> Tensor:
        """One for each value, or one that broadcasts. The last block of a row may be short."""
        scales, (*stack, n, k) = self.stored_scales().read(), self.values.mapped.shape
        is_e8m0 = scales.dtype in _EXPONENT_DTYPES
        scales = (scales.view(torch.float8_e8m0fnu) if is_e8m0 else scales).float().to(device)
        if not scales.isfinite().all():
            raise damaged(f"{self.layer} has NaN scales")
        rows, columns = block[0] or n, block[1] or k
        grid = [*stack, ceil_div(n, rows), ceil_div(k, columns)]
        if [size for size in scales.shape if size > 1] != [size for size in grid if size > 1]:
            raise damaged(f"{self.stored_scales().key} should have the shape {grid}, by its config")
        spread = scales.view(grid).repeat_interleave(rows, -2)[..., :n, :]
        return spread.repeat_interleave(columns, -1)[..., :k]


def stored_weights(tensors: dict[str, Stored]) -> dict[str, Weight]:
    """By the keys that they would have as floats."""
    weights = {key: Weight(stored) for key, stored in tensors.items()}
    for match in filter(None, map(_VALUES.fullmatch, tensors)):
        weight, (layer, stack) = weights.pop(match[0]), match.groups()
        endings = _LAYER_SCALES if layer else _STACK_SCALES
        # Norms and the like may have a `scale` of their own.
        for ending in endings if weight.is_quantized else endings[:1]:
            if not weight.scales and (key := (layer or stack) + ending) in weights:
                weight.scales = weights.pop(key).values
        weights[stack or f"{layer}.weight"] = weight
    return weights
