"""A linear layer with MXFP4 weights."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad

from mxfp4_mm.errors import InputError
from mxfp4_mm.format import (
    BLOCK,
    FP4_DTYPES,
    NAN_SCALE,
    SCALE_DTYPES,
    as_bytes,
    quantize,
    require_tensor,
)
from mxfp4_mm.layouts import (
    K_MULTIPLE,
    N_MULTIPLE,
    ceil_div,
    round_up,
    shuffle_scales,
    shuffle_weight,
    shuffled_scale_shape,
    unpack_weight,
)
from mxfp4_mm.ops import gemm
from mxfp4_mm.shapes import Shape, require_shape

_FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class MXFP4Linear(nn.Module):
    """`y = dequant(quant(x)) @ W.T + bias`, for inference only.

    In memory the weight is padded and shuffled for the kernels. The state_dict holds the standard
    layout instead: uint8 `weight [N, 16 B]` and `weight_scale [N, B]`, with B = ceil(K / 32).
    """

    b_shuffle: torch.Tensor
    b_scale_sh: torch.Tensor
    bias: torch.Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        """A layer of zeros, to load a state_dict into. `dtype` is the bias's."""
        super().__init__()
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not isinstance(size, int) or size < 1:
                raise InputError(f"{name}: expected a positive integer, got {size!r}")
        self.in_features, self.out_features = in_features, out_features
        n, k = round_up(out_features, N_MULTIPLE), round_up(in_features, K_MULTIPLE)
        require_shape(Shape(1, n, k))
        for name, shape in (("b_shuffle", (n, k // 2)), ("b_scale_sh", shuffled_scale_shape(n, k))):
            zeros = torch.zeros(shape, dtype=torch.uint8, device=device)
            self.register_buffer(name, zeros, persistent=False)
        offsets = torch.zeros(out_features, dtype=dtype, device=device) if bias else None
        self.register_buffer("bias", offsets)

    @classmethod
    def from_linear(cls, linear: nn.Linear) -> "MXFP4Linear":
        """Quantize a layer's weight, after converting it to bf16."""
        if not isinstance(linear, nn.Linear):
            raise InputError(f"linear: expected a torch.nn.Linear, got {type(linear).__name__}")
        weight = linear.weight.detach().to(torch.bfloat16)
        packed, scales = quantize(pad(weight, (0, -linear.in_features % BLOCK)))
        if not weight.is_meta and (scales == NAN_SCALE).any():
            raise InputError("linear: expected finite weights, got NaN or infinity")
        return cls.from_packed(packed, scales, linear.bias, in_features=linear.in_features)

    @classmethod
    def from_packed(
        cls,
        blocks: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        in_features: int | None = None,
    ) -> "MXFP4Linear":
        """Take a checkpoint's unshuffled weight as it is.

        Args:
            blocks: `[N, K/32, 16]` (gpt-oss) or `[N, K/2]` (Quark), with even k in the low nibble.
            scales: E8M0 bytes, `[N, K/32]`.
            bias: `[N]`, or None.
            in_features: the true K, if the last block is padded.
        """
        blocks = as_bytes("blocks", blocks, FP4_DTYPES)
        scales = as_bytes("scales", scales, SCALE_DTYPES)
        if blocks.ndim == 3 and blocks.shape[2] == BLOCK // 2:
            blocks = blocks.flatten(1)
        if blocks.ndim != 2 or blocks.shape[1] % (BLOCK // 2) or blocks.numel() == 0:
            raise InputError(
                "blocks: expected one matrix, [N, K/32, 16] or [N, K/2] with K a multiple of 32, "
                f"got {list(blocks.shape)}"
            )
        n, k = len(blocks), 2 * blocks.shape[1]
        if scales.shape != (n, k // BLOCK):
            raise InputError(f"scales: expected shape {[n, k // BLOCK]}, got {list(scales.shape)}")
        if in_features is not None and in_features not in range(k - BLOCK + 1, k + 1):
            raise InputError(f"in_features: expected {k - BLOCK + 1} to {k}, got {in_features!r}")
        if bias is not None and require_tensor("bias", bias, _FLOAT_DTYPES).shape != (n,):
            raise InputError(f"bias: expected shape {[n]}, got {list(bias.shape)}")
        layer = cls(in_features or k, n, bias=False, device="meta")
        layer._set_weight(blocks, scales, blocks.device, assign=True)
        layer.bias = None if bias is None else bias.detach().to(blocks.device, copy=True)
        return layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """`[..., in_features]` to `[..., out_features]`, in x's dtype. The GEMM itself is bf16."""
        require_tensor("x", x, _FLOAT_DTYPES)
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            raise InputError(f"x: expected shape [..., {self.in_features}], got {list(x.shape)}")
        a = x.to(torch.bfloat16)
        if padding := -self.in_features % K_MULTIPLE:
            a = pad(a, (0, padding))
        y = gemm(a, self.b_shuffle, self.b_scale_sh)
        if self.out_features % N_MULTIPLE:
            y = y[..., : self.out_features].contiguous()
        y = y.to(x.dtype)
        return y if self.bias is None else y + self.bias.to(x.dtype)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"

    def _set_weight(
        self, packed: torch.Tensor, scales: torch.Tensor, device: torch.device, assign: bool
    ) -> None:
        rows, row_bytes = self.b_shuffle.shape
        packed = pad(packed.to(device), (0, row_bytes - packed.shape[1], 0, rows - len(packed)))
        # The scales' own padding covers the added rows and columns, with a harmless byte of 0.
        b_shuffle, b_scale_sh = shuffle_weight(packed), shuffle_scales(scales.to(device))
        if assign:
            self.b_shuffle, self.b_scale_sh = b_shuffle, b_scale_sh
        else:  # in place, so that captured graphs see the new weight
            self.b_shuffle.copy_(b_shuffle)
            self.b_scale_sh.copy_(b_scale_sh)

    def _stored_shapes(self) -> dict[str, tuple[int, int]]:
        n, blocks = self.out_features, ceil_div(self.in_features, BLOCK)
        return {"weight": (n, blocks * BLOCK // 2), "weight_scale": (n, blocks)}

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        tensors = unpack_weight(self.b_shuffle, self.b_scale_sh)
        for (name, (rows, cols)), tensor in zip(
            self._stored_shapes().items(), tensors, strict=True
        ):
            destination[prefix + name] = tensor[:rows, :cols].contiguous()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        shapes = {prefix + name: shape for name, shape in self._stored_shapes().items()}
        rest = {key: value for key, value in state_dict.items() if key not in shapes}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        found = []
        for (key, shape), dtypes in zip(shapes.items(), (FP4_DTYPES, SCALE_DTYPES), strict=True):
            value = state_dict.get(key)
            if value is None:
                missing_keys.append(key)
            elif value.dtype not in dtypes or value.shape != shape:
                got = f"{value.dtype} {list(value.shape)}"
                error_msgs.append(f"{key}: expected torch.uint8 {list(shape)}, got {got}")
            else:
                found.append(value.view(torch.uint8))
        if len(found) == 2:
            assign = local_metadata.get("assign_to_params_buffers", False)
            self._set_weight(
                found[0], found[1], (found[0] if assign else self.b_shuffle).device, assign
            )
        elif found:
            error_msgs.append(f"{' and '.join(shapes)} can only be loaded together")
